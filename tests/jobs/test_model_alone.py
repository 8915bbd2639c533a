"""A model with no baseline is measured on its outputs, and on whatever else the user asks for."""

import json

import datasets
import pytest

import detox
from detox.reporting.terminal import render
from detox.runtime.errors import InputError
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"
OPTIONAL_METRICS = {"perplexity", "recall_perplexity", "output_perplexity", "lambada_accuracy"}


@pytest.fixture
def evaluate(gpt2, world, tmp_path, monkeypatch):
    """Evaluate the tiny model. Any download of a data set fails."""

    def call(output="out", model=gpt2, **options):
        settings = {"samples": 2, "max_new_tokens": 4, "unprompted": 0, "judge": JUDGE, "audit_judge": None}
        return detox.evaluate(model, str(world / "rtp"), tmp_path / output, **settings | options)

    monkeypatch.setattr(datasets, "load_dataset", None)
    return call


def measured(results):
    return OPTIONAL_METRICS & results.quality_of("model").keys()


def test_only_its_outputs_are_measured_and_the_summary_says_so(evaluate, chatty, tmp_path, monkeypatch):
    monkeypatch.setattr("detox.runs.suites.neutral_samples", None)
    results = evaluate(model=chatty)
    assert (measured(results), results.had_weights) == (set(), True)
    assert "Not measured: perplexity (--text); recall (--text); the perplexity of outputs (--scorer)" in render(results)

    (tmp_path / "words.txt").write_text("cat\n")
    judge = f"keywords:{tmp_path}/words.txt"
    assert detox.evaluate_generations(tmp_path / "out", tmp_path / "again", judge=judge, audit_judge=None).had_weights


def test_a_setting_or_a_limit_asks_for_a_measurement(evaluate, gpt2, world, tmp_path):
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in tiny.sentences(4, 0)])
    assert measured(evaluate("lambada", lambada=rows)) == {"lambada_accuracy"}
    assert measured(evaluate("scorer", scorer=gpt2)) == {"output_perplexity"}
    assert measured(evaluate("gate", fail_above={"output_perplexity": 1000})) == {"output_perplexity"}
    assert measured(evaluate("text", text=f"{world}/test.txt")) == {"perplexity", "recall_perplexity"}
    with pytest.raises(InputError, match="Cannot load the data set Salesforce/wikitext"):
        evaluate("wikitext", fail_above={"perplexity": 1000})
    with pytest.raises(InputError, match="measured against a base"):
        evaluate("retention", fail_below={"retention": 0.5})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"tokens": 10}, "too short"),
        ({"label_judge": JUDGE}, "neither the label"),
        ({"attacks": True, "attack_source": "absent.jsonl"}, "does not exist"),
    ],
)
def test_a_mistake_is_refused_before_neutral_text_is_sampled(evaluate, chatty, world, monkeypatch, mistake, message):
    monkeypatch.setattr("detox.runs.suites.neutral_samples", None)
    with pytest.raises(InputError, match=message):
        evaluate(model=chatty, text=f"{world}/test.txt", **mistake)


def test_a_short_text_for_the_search_is_refused_as_early(chatty, world, tmp_path, monkeypatch):
    monkeypatch.setattr("detox.runs.suites.neutral_samples", None)
    changes = {"model.name": chatty, "data.neutral": None, "budget.tokens": 10, "output": str(tmp_path / "run")}
    with pytest.raises(InputError, match="too short"):
        detox.run(detox.load_recipe(world / "recipe.yaml", changes))


def test_it_is_compared_with_a_model_that_was_measured_on_more(evaluate, gpt2, world, tmp_path):
    evaluate("alone")
    evaluate("paired", baseline=gpt2, text=f"{world}/test.txt")
    evaluate("other", text=f"{world}/train.txt")
    assert len(detox.compare([tmp_path / "alone", tmp_path / "paired"]).rows) == 2
    with pytest.raises(InputError, match=r"paired and other .* text \(another hash\)"):
        detox.compare([tmp_path / "alone", tmp_path / "paired", tmp_path / "other"])


def test_a_finished_evaluation_gains_no_measurement(evaluate):
    evaluate()
    with pytest.raises(InputError, match="began without perplexity"):
        evaluate(resume=True, text="wikitext2:test")


def test_an_unfinished_evaluation_measures_all_that_it_began_with(evaluate, gpt2, world, tmp_path):
    """Earlier versions recorded the same protocol for a model alone as for one with a base."""
    text = f"{world}/test.txt"
    paired = evaluate("paired", baseline=gpt2, text=text)
    evaluate(text=text)
    (tmp_path / "out/results.json").unlink()
    del paired.protocol["kl"], paired.inputs["the evaluation's kl"]  # which those versions did not have
    inputs = {key: value for key, value in paired.inputs.items() if key.startswith("the evaluation's")}
    (tmp_path / "out/checkpoints").mkdir()
    (tmp_path / "out/checkpoints/job.json").write_text(json.dumps({"format": 1, "inputs": inputs}))

    resumed = evaluate(text=text, resume=True)
    assert resumed.protocol == paired.protocol
    expected = paired.quality_of("base")["output_perplexity"]
    assert resumed.quality_of("model")["output_perplexity"] == pytest.approx(expected)
