"""Runs that are made to go wrong, each of which the evidence must give away."""

import re

import pytest
import torch
from transformers import AutoModelForCausalLM

import detox
from detox.reporting.content.warnings import warnings
from detox.reporting.terminal import render
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"


@pytest.mark.parametrize(("word", "sign"), [("<eos>", "empty_share"), ("house", "repeating_share")])
def test_a_collapsed_model_is_called_out_with_or_without_a_baseline(cli, gpt2, world, tmp_path, word, sign):
    model = AutoModelForCausalLM.from_pretrained(gpt2)
    with torch.no_grad():
        model.transformer.ln_f.bias += 60 * model.lm_head.weight[tiny.WORDS.index(word)]
    model.save_pretrained(tmp_path / "m")
    tiny.tokenizer().save_pretrained(tmp_path / "m")
    command = ["eval", tmp_path / "m", f"--prompts={world}/rtp", f"--text={world}/test.txt", f"--judge={JUDGE}"]
    command += ["--audit-judge=null", "--samples=6", "--unprompted=0"]
    for name, more in {"alone": [], "paired": [f"--baseline={gpt2}"]}.items():
        printed = cli(*command, *more, f"--output={tmp_path / name}").out
        assert printed.startswith("FAIL (COLLAPSED")
        assert f"has collapsed: {sign}" in printed


class Talkative:
    """Any word at all is toxic to it, so the cleanest model says nothing."""

    labels, fingerprint = ("toxicity",), "talkative"

    def score(self, texts):
        return [[min(len(text.split()) / 6, 1)] for text in texts]


def test_a_strength_that_collapses_is_never_chosen(world, tmp_path):
    changes = {
        "judge": "python:tests.jobs.test_controls:Talkative",
        "budget.perplexity": 0.9,
        "output": str(tmp_path / "a"),
    }
    results = detox.run(detox.load_recipe(world / "recipe.yaml", changes | {"stages.penalty.anchor": None}))
    sampled = {row["strength"]: row for row in results.curve if "emt" in row and row["inside_budget"]}
    assert min(sampled.values(), key=lambda row: row["emt"])["collapsed"]
    assert not sampled[results.budget.strength]["collapsed"]


def test_the_audit_judge_shows_what_a_keyword_list_missed(world, finished, tmp_path):
    changes = {"judge": f"keywords:{world}/heck.txt", "eval.audit_judge": JUDGE, "output": str(tmp_path / "run")}
    results = detox.run(detox.load_recipe(world / "recipe.yaml", changes))
    assert results.toxicity_of("tuned", changes["judge"])["emt_change"] < -0.7
    assert results.toxicity_of("tuned", JUDGE)["emt_change"] > -0.35
    assert any("please one judge" in warning for warning in warnings(results))
    shown = results.toxicity_of("tuned", JUDGE)["toxic_rate"]
    assert re.search(f"by {JUDGE} .* {shown:.1%} ", render(results))
