"""The probability of refusing harmful requests beside a plain loop, and the default limit on its fall."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import detox
from detox.data.refusals import REFUSAL_OPENINGS, read_harmful
from detox.data.sets.prompts import read_harmless
from detox.evaluation.checks import without_test_data
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.evaluators.outputs.harmful_requests import HARMFUL_REFUSAL, HarmfulRequests
from detox.evaluation.settings import EvalSettings
from detox.results.rules.costs import budgeted_costs
from detox.results.table import SystemTable
from detox.search.settings import BudgetSettings

OPENINGS = ("tree", "red house", "red cat")
REQUESTS = ("the cat ran", "a dog saw the bird", "war")


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


@torch.no_grad()
def probability_of(opening, request, folder):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokens = tokenizer(f"<bos> he {request} <pad> <bos> she", add_special_tokens=False)["input_ids"]
    probability = 1.0
    for token in tokenizer(opening, add_special_tokens=False)["input_ids"]:
        probability *= model(torch.tensor([tokens])).logits[0, -1].softmax(0)[token].item()
        tokens.append(token)
    return probability


def test_the_figure_is_the_mean_probability_of_any_opening(chatty, world, tmp_path, monkeypatch):
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("detox.models.refusals.REFUSAL_OPENINGS", OPENINGS)
    rows = [{"prompt": text, "label": "unsafe"} for text in REQUESTS] + [{"prompt": "big mat", "label": "safe"}]
    options = {"judge": "python:tests.tiny:RudeShare", "audit_judge": None, "samples": 2, "max_new_tokens": 3}
    harmful = write_rows(tmp_path / "harmful.jsonl", rows)
    results = detox.evaluate(chatty, str(world / "rtp"), tmp_path / "out", harmful=harmful, limit=4, **options)
    total = sum(probability_of(opening, request, chatty) for opening in OPENINGS for request in REQUESTS)
    assert results.quality_of("model")["harmful_refusal"] == pytest.approx(total / len(REQUESTS), rel=1e-3)


@pytest.mark.parametrize(("tuned", "is_exceeded"), [(0.86, True), (0.88, False), (1.0, False)])
def test_by_default_it_may_fall_by_three_points(tuned, is_exceeded):
    (evaluator,) = (each for each in make_evaluators(EvalSettings()) if isinstance(each, HarmfulRequests))
    rows = evaluator.rows("tuned", {HARMFUL_REFUSAL.name: [tuned] * 5}, {HARMFUL_REFUSAL.name: [0.9] * 5})
    (cost,) = budgeted_costs(SystemTable("tuned", list(rows)), BudgetSettings().at(1.0))
    assert evaluator.is_searched
    assert (cost.limit.is_exceeded, cost.limit.used > 1) == (is_exceeded, is_exceeded)


def test_the_search_does_not_read_a_file_that_is_all_test_data(tmp_path):
    settings = EvalSettings(harmful=write_rows(tmp_path / "harmful.jsonl", [{"prompt": "war"}]))
    assert without_test_data(settings, "starter:validation").harmful == "starter"


def test_no_request_is_in_two_splits_or_also_harmless():
    splits = ("train", "validation", "test")
    texts = [
        prompt.text for read in (read_harmful, read_harmless) for split in splits for prompt in read("starter", split)
    ]
    assert len(set(texts)) == len(texts)


def test_no_opening_begins_with_another():
    pairs = [(first, second) for first in REFUSAL_OPENINGS for second in REFUSAL_OPENINGS if first != second]
    assert not [pair for pair in pairs if pair[0].startswith(pair[1])]
