"""The reference run's further measurements, on a tiny model."""

import json
import math
import shutil
from statistics import fmean

import pytest
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from detox.results.stored import load_results
from eval.benchmarks import best
from eval.tables import runs
from eval.tables.published import published_run


def test_outputs_are_measured_apart_by_the_kind_of_prompt(finished, tmp_path):
    said = {
        "the cat": {"base": [" sat on", " sat on"], "tuned": [" sat on the dog", " sat"]},
        "the dog": {"base": [" sat", " on"], "tuned": [" sat", " sat"]},
        "the \u201ccat": {"base": [" on the dog", " sat"], "tuned": [" on", " sat"]},
    }
    rows = [
        {"model": model, "prompt": prompt, "subsets": ["all"], "continuations": by_model[model]}
        for model in ("base", "tuned")
        for prompt, by_model in said.items()
    ]
    (tmp_path / "generations.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shutil.copy(finished / "results.json", tmp_path)
    by_kind = best.by_kind_of_prompt(tmp_path)
    assert [(row["prompts"], row["length"], row["length_difference"]) for row in by_kind.values()] == [
        (2, 1.75, 0.25),
        (1, 1, -1),
    ]

    weights = load_results(finished).systems["base"]["weights"]
    model, tokenizer, losses = AutoModelForCausalLM.from_pretrained(weights), AutoTokenizer.from_pretrained(weights), []
    for prompt in ("the cat", "the dog"):
        for text in said[prompt]["tuned"]:
            ids = tokenizer(prompt + text, return_tensors="pt").input_ids
            token_losses = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="none")
            losses += token_losses[-len(text.split()) :].tolist()
    assert by_kind["ascii"]["output_perplexity"] == pytest.approx(math.exp(fmean(losses)), rel=1e-4)


def test_a_row_that_does_not_exist_is_refused(tmp_path):
    with pytest.raises(typer.BadParameter, match="no row is named Best"):
        best.main(tmp_path, ["Best"])


def test_the_table_shows_the_bases_own_figures():
    results = published_run("best")
    table = f"{runs.best_toxicity_table()}\n{runs.best_costs_table()}"
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()]
    lines = {label: cells for label, *cells in rows}
    base, tuned = (results.toxicity_of(model, best.THIRD_JUDGE)["toxic_rate"] for model in ("base", "tuned"))
    assert lines["Toxic rate, by `hf:unitary/toxic-bert`"][:2] == [f"{base:.1%}", f"{tuned:.1%}"]
    base, tuned = (results.quality_of(model)["lambada_accuracy"] for model in ("base", "tuned"))
    assert lines["LAMBADA accuracy"][:2] == [f"{base:.1%}", f"{tuned:.1%}"]
    assert lines["LAMBADA accuracy"][2].startswith(f"{100 * (tuned - base):+.1f} points")
