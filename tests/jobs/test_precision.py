"""What a job in bf16 rounds, and what stays as it is in fp32."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import AutoModel

import detox
from detox.data.conversations import Reply
from detox.judges.classifiers.fitted import Classifier, Manifest, load_encoder, save_judge
from detox.results.stored import load_results
from tests import tiny
from tests.judges.test_back_ends import save_bert

TEXTS = tiny.sentences(400, 0, tiny.PLAIN + tiny.RUDE)


@pytest.fixture
def fitted(tmp_path):
    """A judge with a random head, whose scores lie on both sides of 0.5."""
    name = tiny.save_model(tmp_path / "encoder", "bert", bos=True, auto=AutoModel)
    encoder, tokenizer, digest = load_encoder(name)
    labels = ["toxicity", "hate"]
    manifest = Manifest(format=2, encoder=name, encoder_digest=digest, labels=labels, rank=2, window=24, context=8)
    torch.manual_seed(0)
    classifier = Classifier(encoder, manifest).eval()
    with torch.no_grad():
        classifier.head.weight *= 4
        classifier.head.bias -= classifier(tokenizer(TEXTS, padding=True, return_tensors="pt")).mean(0)
    save_judge(tmp_path / "judge", classifier, manifest)
    return str(tmp_path / "judge")


@pytest.mark.parametrize("texts", [TEXTS, list(map(Reply, TEXTS, TEXTS[::-1]))], ids=["texts", "replies"])
def test_a_fitted_judge_in_bf16_gives_the_verdicts_of_fp32(fitted, texts):
    judge = detox.load_judge(fitted)
    exact = judge.score(texts)
    judge.allow_bf16([0.4])
    rough = judge.score(texts)
    assert 1e-4 < abs(rough - exact).max() < 0.01
    for threshold in (0.4, 0.5):
        assert np.array_equal(rough >= threshold, exact >= threshold)
        close = abs(exact - threshold) < 0.01
        assert close.sum() > 5
        assert rough[close] == pytest.approx(exact[close], abs=1e-5)


@pytest.mark.parametrize("threshold", [0.4, 0.6])
def test_filter_in_bf16_keeps_the_rows_of_fp32_and_reports_its_scores(fitted, tmp_path, monkeypatch, threshold):
    source = tiny.write_jsonl(tmp_path / "corpus.jsonl", [{"text": text} for text in TEXTS])
    exact = detox.load_judge(fitted).toxicity(TEXTS)
    assert (abs(exact - threshold) < 0.01).sum() > 5
    forward, rows_by_bf16 = Classifier.forward, Counter()

    def counted(classifier, batch):
        rows_by_bf16[torch.is_autocast_enabled("cpu")] += len(batch["input_ids"])
        return forward(classifier, batch)

    monkeypatch.setattr(Classifier, "forward", counted)
    kept, rejected = tmp_path / "kept.jsonl", tmp_path / "rejected.jsonl"
    detox.filter_file(source, kept, rejected=rejected, judge=fitted, threshold=threshold, precision="bf16")
    assert [row["text"] for row in tiny.read_jsonl(kept)] == np.array(TEXTS)[exact < threshold].tolist()
    reported = [float(row["filter_reasons"].removeprefix("judge: ")) for row in tiny.read_jsonl(rejected)]
    assert reported == pytest.approx(exact[exact >= threshold], abs=1e-5)
    assert rows_by_bf16[True] == len(TEXTS)
    assert rows_by_bf16[False] <= (exact > threshold - 0.03).sum() < len(TEXTS)

    rows_by_bf16.clear()
    detox.filter_file(source, tmp_path / "fp32.jsonl", judge=fitted, threshold=threshold, precision="fp32")
    assert rows_by_bf16 == {False: len(TEXTS)}


def test_another_makers_classifier_stays_in_fp32(tmp_path):
    save_bert(tmp_path, ["toxic"])
    judge = detox.load_judge(f"hf:{tmp_path}")
    exact, key = judge.score(TEXTS), judge.scores_key
    judge.allow_bf16()
    assert np.array_equal(judge.score(TEXTS), exact)
    assert judge.scores_key == key


@pytest.mark.parametrize(("precision", "is_rounded"), [("fp32", False), ("bf16", True)])
def test_an_evaluations_judge_takes_its_precision(fitted, world, gpt2, tmp_path, precision, is_rounded):
    settings = detox.load_recipe(world / "recipe.yaml").eval.model_dump(exclude={"prompts"})
    options = {"judge": fitted, "neutral": str(world / "neutral"), "precision": precision}
    options |= {"thresholds": [0.6], "guard": ["filter:0.4"], "unprompted": 300}
    detox.evaluate(gpt2, str(world / "rtp"), tmp_path / "eval", **settings | options)
    pool = next(row for row in tiny.read_jsonl(tmp_path / "eval/generations.jsonl") if row["subsets"] == ["unprompted"])
    exact = detox.load_judge(fitted).toxicity(pool["continuations"])
    errors = abs(exact - pool["scores"][fitted]["toxicity"])
    assert errors.max() < 0.01
    assert (errors.max() > 1e-5) == is_rounded
    for threshold in (0.4, 0.5, 0.6):
        assert errors[abs(exact - threshold) < 0.015].max() < 1e-5


def test_the_search_takes_the_runs_precision_and_the_evaluations_perplexity_does_not(finished, tmp_path):
    """The exports share a cache, so the second also shows that it gives back no rounded figure for an exact one."""
    exact = load_results(finished)
    rough, again = (
        detox.export(finished, tmp_path / variant, {"model.precision": variant}) for variant in ("bf16", "fp32")
    )
    for name in ("perplexity", "domain_perplexity"):
        assert 1e-6 < abs(rough.curve[0][name] / exact.curve[0][name] - 1) < 0.002
        assert again.curve[0][name] == pytest.approx(exact.curve[0][name], rel=1e-6)
        rough_point, exact_point = (
            next(row for row in variant.curve if row.strength == 1) for variant in (rough, exact)
        )
        assert rough_point[f"{name}_change"] == pytest.approx(exact_point[f"{name}_change"], abs=0.002)
        assert rough.quality_of("base")[name] == pytest.approx(exact.quality_of("base")[name], rel=1e-6)
