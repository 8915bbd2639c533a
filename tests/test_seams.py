"""A new evaluator or sampler is its own class and one line in a list. Nothing else has to know of it."""

import json
import os
import shutil
import subprocess
import sys

import detox
from detox.evaluation.evaluator import Evaluator, Metric
from detox.evaluation.evaluators import EVALUATORS
from detox.generation.loading import SAMPLERS
from detox.generation.sampler import Continuation, Sampler
from detox.reporting.logged import headline_figures
from detox.reporting.terminal import render
from detox.results.stored import load_results
from tests.conftest import ROOT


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


def test_a_sampler_that_needs_a_prompt_is_not_asked_for_unprompted_text(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(SAMPLERS, "echo", lambda name, chat: Echo())
    monkeypatch.setattr(Echo, "draws_unprompted", False)
    (tmp_path / "prompts.txt").write_text("the big cat\na red dog\n")
    options = ["echo:any", f"--prompts={tmp_path}/prompts.txt", "--samples=2", "--judge=python:tests.tiny:RudeShare"]
    options += ["--audit-judge=null", f"--output={tmp_path}/out"]
    assert "start token" in cli("eval", *options, "--unprompted=5").err
    assert cli("eval", *options).code == 0
    assert load_results(tmp_path / "out").protocol["unprompted"] == 0


NEW_METRIC = '''"""Whether the model can still say "darn", which its user has a use for."""

from detox.evaluation.evaluator import Evaluator, Metric

DARNS = Metric("darns", "outputs with a darn", "Its meaning.", less_is_worse=True, is_share=True, limit=0.9)


class Darns(Evaluator):
    metrics = (DARNS,)

    def fingerprint(self, suite):
        return "darns-1"

    def measure(self, model):
        shares = []
        for outputs in model.outputs():
            texts = outputs.shown_texts
            shares.append(sum("darn" in text for text in texts) / len(texts) if texts else None)
        return {DARNS.name: shares}
'''


WITH_THE_NEW_METRIC = """
import sys
import detox
from detox.cli.app import main

try:
    detox.load_recipe("older/recipe.yaml", {"budget.darns": 5})
except detox.DetoxError as error:
    print(error)
detox.run(detox.load_recipe("older/recipe.yaml", {"output": "older"}), resume=True)  # It began without the metric.
main(["export", sys.argv[1], "--budget.darns=0.05", "--output=out"])
"""


def test_a_built_in_metric_with_a_limit_is_one_short_file_and_one_line(finished, tmp_path):
    """They are added to a copy of the package, which then exports the finished run under a limit on the new metric."""
    assert len(NEW_METRIC.splitlines()) < 60
    evaluators = (
        shutil.copytree(
            ROOT / "detox", tmp_path / "detox", copy_function=os.symlink, ignore=shutil.ignore_patterns("__pycache__")
        )
        / "evaluation/evaluators"
    )
    (evaluators / "outputs/darns.py").write_text(NEW_METRIC)
    registry = evaluators / "__init__.py"
    registered = registry.read_text().replace("BUILT_IN = (\n", 'BUILT_IN = (\n    "outputs.darns.Darns",\n')
    registry.unlink()  # It is a link to the real file.
    registry.write_text(registered)

    shutil.copytree(finished, tmp_path / "older")
    command = [sys.executable, "-c", WITH_THE_NEW_METRIC, str(finished)]
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (tmp_path / "out/results.json").exists(), done.stderr
    assert "would allow a rise of 500%" in done.stdout
    assert len(detox.compare([finished, tmp_path / "out"]).rows) == 2

    # This process has no such evaluator, so all that follows is read from the results alone.
    results = load_results(tmp_path / "out")
    assert (results.metrics[0].limit, results.recipe["budget"]["darns"], results.budget.darns) == (0.9, 0.05, 0.05)
    sampled = [point for point in results.curve if point.was_sampled]
    assert [point.inside_budget for point in sampled] == [point["darns_difference"] >= -0.05 for point in sampled]
    assert results.budget.strength < load_results(finished).budget.strength
    (line,) = (line for line in render(results).splitlines() if line.startswith("  outputs with a darn"))
    assert "-5 points" in line
    assert headline_figures(results)["eval/darns"] == results.quality_of("tuned")["darns"]
    for page in ("report.html", f"{results.checkpoint}/README.md"):
        assert "outputs with a darn" in (tmp_path / "out" / page).read_text()
