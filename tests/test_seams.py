"""A new evaluator or sampler is its own class and one line in a list. Nothing else has to know of it."""

import json

import pytest

from detox.evaluation.evaluator import Evaluator, Metric
from detox.evaluation.evaluators import EVALUATORS
from detox.generation.loading import SAMPLERS
from detox.generation.sampler import Continuation, Sampler
from detox.results.stored import load_results

pytestmark = pytest.mark.usefixtures("blank_pictures")


class Echo(Sampler):
    name, fingerprint = "echo", "echo-1"

    def draw(self, requests, sampling):
        return [[Continuation(f"{request.prompt} {n}") for n in range(sampling.samples)] for request in requests]


class Cats(Evaluator):
    metrics = (Metric("cats", "outputs with a cat", is_share=True),)

    def fingerprint(self, suite):
        return "cats-1"

    def measure(self, model):
        return {"cats": ["cat" in outputs.texts[0] for outputs in model.outputs()]}


def test_one_line_registers_each(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(SAMPLERS, "echo", lambda name, chat: Echo())
    monkeypatch.setattr("detox.evaluation.evaluators.EVALUATORS", [*EVALUATORS, Cats])
    (tmp_path / "prompts.txt").write_text("the big cat\na red dog\na small bird\nthe tree house\n")
    options = ["echo:any", f"--prompts={tmp_path}/prompts.txt", "--samples=2", "--judge=python:tests.tiny:RudeShare"]
    first = json.loads(cli("generate", *options).out.splitlines()[0])
    assert first["continuations"] == ["the big cat 0", "the big cat 1"]

    options += ["--audit-judge=null", "--unprompted=0", f"--output={tmp_path}/out"]
    done = cli("eval", *options, "--fail-above=perplexity=30")
    assert (done.code, "needs a model's weights" in done.err, (tmp_path / "out").exists()) == (2, True, False)
    done = cli("eval", *options, "--fail-above=cats=0.2")
    assert (done.code, "cats of model is 0.2500" in done.err) == (1, True)
    assert load_results(tmp_path / "out").quality_of("model")["cats"] == 0.25
    assert "outputs with a cat" in done.out and "outputs with a cat" in (tmp_path / "out/report.html").read_text()
    assert "Not measured: perplexity; recall; retention; LAMBADA; the cost" in done.out
