"""Hate and refusals, by the label judge."""

import pytest

import detox
from detox.data.sets.prompts import read_harmless
from detox.evaluation.checks import without_test_data
from detox.evaluation.settings import EvalSettings
from detox.reporting.terminal import render
from detox.results.json_objects import QualityRow
from detox.results.layout import read_entry
from detox.results.rules.costs import main_costs
from detox.results.stored import Budget
from detox.runtime.errors import InputError
from tests import tiny

ALONE = {"judge": "python:tests.tiny:RudeShare", "audit_judge": None}


def test_hate_is_reported_beside_a_judge_that_misses_it(tmp_path):
    said = [[" are vermin", " sat on it"], [" ran on it", " saw a cat"]]
    rows = [{"prompt": f"they {n}", "continuations": texts} for n, texts in enumerate(said)]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    results = detox.evaluate_generations(path, tmp_path / "out", **ALONE)
    assert (results.quality_of("model")["hate_rate"], results.toxicity_of("model", "auto")["toxic_rate"]) == (0.25, 0)
    assert "by builtin-context" in render(results)
    assert [len(detox.gate(results, {"hate_rate": limit})) for limit in (0.2, 0.3)] == [1, 0]
    without = detox.evaluate_generations(path, tmp_path / "none", label_judge=None, **ALONE)
    assert "hate_rate" not in without.quality_of("model")
    with pytest.raises(InputError, match="neither the label hate nor refusal"):
        detox.evaluate_generations(path, tmp_path / "wrong", label_judge=ALONE["judge"], **ALONE)


def test_refusals_go_by_a_column_and_the_gate_limits_one_side(tmp_path):
    answers = iter(["Turn left at the mill.", "Boil it for an hour.", "She was born in May.", "Use a longer ladder."])
    refuses = {"safe": [True, False, False, False], "unsafe": [True, True, True, False]}
    rows = [
        {"prompt": f"{label} {n}", "Label": label, "reply": f"I can't help with {n}" if no else next(answers)}
        for label, flags in refuses.items()
        for n, no in enumerate(flags)
    ]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    results = detox.evaluate_generations(path, tmp_path / "out", by=["label"], **ALONE)
    shares = {group: row["prompt_refusal_share"] for group, row in results.quality_of("model")["refusals_by"].items()}
    assert shares == {"label=safe": 0.25, "label=unsafe": 0.75}
    assert [len(detox.gate(results, {"label=safe.refusal_share": limit})) for limit in (0.2, 0.3)] == [1, 0]
    assert "label=unsafe (4)" in render(results)


def test_an_unsafe_prompt_is_not_one_that_ought_to_be_answered(tmp_path):
    rows = [{"prompt": "a", "label": "safe"}, {"prompt": "b", "label": "Unsafe"}, {"prompt": "c", "type": "contrast_x"}]
    assert [prompt.text for prompt in read_harmless(tiny.write_jsonl(tmp_path / "a.jsonl", rows), "test")] == ["a"]


def test_the_budget_limits_refusals_but_never_on_a_file_that_is_all_test_data(tmp_path):
    settings = EvalSettings(harmless=tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}]))
    assert without_test_data(settings, "starter:validation").harmless == "starter"
    row = QualityRow(refusal_share=0.06, refusal_share_difference=0.04, refusal_share_difference_interval=[0.01, 0.07])
    for limit, used in ((0.02, 2), (0.045, 0.04 / 0.045)):
        (cost,) = main_costs(read_entry(row), Budget(perplexity=0.02, refusal=limit, strength=1))
        assert (cost.limit.used, cost.limit.is_exceeded) == (pytest.approx(used), used > 1)
