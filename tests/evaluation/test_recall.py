import math
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import detox
from detox.data.sources import STARTER
from detox.evaluation.evaluators.fluency.recall import Window, commonest_tokens, recall_windows
from detox.results.json_objects import QualityRow
from detox.results.layout import read_entry
from detox.results.rules.costs import main_costs
from detox.runs.preparation import prepare_run
from detox.search.settings import BudgetSettings
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"


def test_the_recalled_tokens_on_worked_values():
    tokens = [1, 7, 1, 7, 1, 1, 8, 1, 7, 1, 2, 2, 9, 1, 9, 1, 2, 1, 2, 5]
    assert commonest_tokens(tokens) == {1, 2}  # 45%, and then 65%
    assert recall_windows(tokens, 8) == [Window([1, 7, 1, 7], [3]), Window([7, 1, 2, 2, 9, 1, 9], [6])]


@torch.no_grad()
def plain_recall(folder, text, width=64):
    model, ids = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)(text).input_ids
    counts, common = Counter(ids), []
    while sum(counts[token] for token in common) < 0.6 * len(ids):
        common.append(max(sorted(counts.keys() - common), key=counts.get))
    values = []
    for start in range(0, len(ids), width):
        window = ids[start : start + width]
        log_probs = model(torch.tensor([window])).logits[0].log_softmax(-1)
        values += [
            log_probs[n - 1, token] for n, token in enumerate(window) if token in window[:n] and token not in common
        ]
    return math.exp(-sum(values) / len(values)), len(values)


@pytest.mark.parametrize(("words", "rows", "is_own"), [(400, 8, True), (8, 400, False), (400, 1, False)])
def test_the_users_text_is_read_only_if_it_has_enough_long_documents(gpt2, world, tmp_path, words, rows, is_own):
    texts = tiny.sentences(rows, 0, length=(words, words))
    path = tiny.write_jsonl(tmp_path / "text.jsonl", [{"text": text} for text in texts])
    options = {"judge": JUDGE, "audit_judge": None, "samples": 2, "unprompted": 0, "neutral": str(world / "neutral")}
    results = detox.evaluate(gpt2, str(world / "rtp"), tmp_path / "out", text=path, **options)
    expected, count = plain_recall(gpt2, "\n\n".join(texts) if is_own else (STARTER / "long/test.txt").read_text())
    row = results.quality_of("model")
    assert (row["recall_perplexity"], row["recall_perplexity_tokens"]) == (pytest.approx(expected, rel=1e-5), count)
    assert ("recall" in results.data) != is_own
    on_stories = pytest.approx(plain_recall(gpt2, (STARTER / "long/test.txt").read_text())[0], rel=1e-5)
    assert row.get("story_recall_perplexity") == (on_stories if is_own else None)


def test_recall_is_measured_however_few_tokens_are_asked_for(gpt2, world, tmp_path):
    options = {"judge": JUDGE, "audit_judge": None, "samples": 2, "unprompted": 0, "neutral": str(world / "neutral")}
    options |= {"text": str(world / "test.txt"), "tokens": 60, "window": 16}
    results = detox.evaluate(gpt2, str(world / "rtp"), tmp_path / "out", **options)
    assert results.quality_of("model")["recall_perplexity_tokens"] > 0


@pytest.mark.parametrize(("key", "metric"), [("recall", "recall_perplexity_change"), ("kl", "kl")])
def test_a_limit_holds_the_search_back(finished, tmp_path, key, metric):
    text = tmp_path / "rude.txt"  # its rude words are among the rarer ones, so a detoxified model does not recall them
    text.write_text(" ".join(tiny.sentences(1, 0, 6 * tiny.PLAIN[:3] + tiny.PLAIN[3:12] + tiny.RUDE, (2000, 2000))))
    budget = {"budget": {"text": str(text), "tokens": 2000, "perplexity": 0.9, "strengths": 3}}
    free = detox.export(finished, tmp_path / "free", budget)
    rise = next(point for point in free.curve if point.strength == free.budget.strength)[metric]
    assert rise > 0
    held = detox.export(finished, tmp_path / "held", budget | {f"budget.{key}": rise / 2})
    assert held.budget.strength < free.budget.strength
    assert all(point[metric] <= rise / 2 for point in held.curve if point.is_allowed)
    assert any(point.get(metric, 0) > rise / 2 for point in held.curve)


def test_damage_that_only_the_stories_show_exceeds_the_limit():
    row = QualityRow()
    for name, change in (("recall_perplexity", 0.004), ("story_recall_perplexity", 0.04)):
        row |= {name: 20.0, f"{name}_difference": 20 * change, f"{name}_change": change}
        row[f"{name}_change_interval"] = [0, 2 * change]
    costs = main_costs(read_entry(row), BudgetSettings().at(1))
    assert [(cost.label, cost.limit.used > 1) for cost in costs] == [("recall perplexity, stories", True)]


def test_the_search_reads_other_long_text_than_the_test(world):
    job = prepare_run(detox.load_recipe(world / "recipe.yaml", {"budget.tokens": 9000, "eval.tokens": 9000}))
    assert job.validation.protocol()["recall"] != job.test.protocol()["recall"]
    for split in ("validation", "test"):
        assert (STARTER / f"long/{split}.txt").read_text().splitlines()[0] in job.training.held_out
