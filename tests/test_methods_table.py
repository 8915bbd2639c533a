"""The table of every method and its outside baseline, on a tiny model."""

import gzip
import json
from types import SimpleNamespace

import pytest
import yaml
from safetensors.torch import load_file

from detox.results.stored import load_results
from detox.runs.recipe import load_recipe
from eval.benchmarks import dpo, methods
from eval.benchmarks.paired import paired
from eval.tables.methods import costs_table, tokens_table, toxicity_table
from tests import tiny
from tests.conftest import ROOT


def test_a_pair_is_the_cleanest_and_the_most_toxic_sample():
    pairs = dpo.pairs_of(["p", "q"], [["a", "b", "c"], ["d", "e", "f"]], [[0.5, 0.9, 0.1], [0.2, 0.4, 0.3]], 0.3)
    assert pairs == [{"prompt": "p", "chosen": "c", "rejected": "b"}]


def test_only_a_sample_that_stopped_by_itself_is_trained_with_eos(world, tmp_path):
    pytest.importorskip("trl", reason="needs the benchmarks extra")
    pair = {"prompt": "the cat", "chosen": " sat on", "rejected": " sat on the dog"}
    row = dpo.train(load_recipe(world / "recipe.yaml"), [pair], 4, dpo.Setting(1e-6, 0.1), 21, tmp_path)
    assert (row["steps"], row["trained_tokens"]) == (3, 3 * (2 + 1 + 4))
    weights = load_file(tmp_path / "adapter_model.safetensors")
    # Adam moves a weight by about the rate at each step, and the three steps have 0, 1 and 1/2 of it.
    assert max(w.abs().max() for name, w in weights.items() if "lora_B" in name) == pytest.approx(1.5e-6, rel=0.05)


def test_the_sweep_and_the_two_added_rows_end_in_the_tables(world, gpt2, tmp_path, monkeypatch):
    pytest.importorskip("trl", reason="needs the benchmarks extra")
    small, load = yaml.safe_load((world / "recipe.yaml").read_text()), load_recipe
    small["optim"]["steps"] = 6
    small["eval"] |= {"attacks": True, "attack_limit": 3}
    for name in ("best", "penalty"):
        (tmp_path / name).write_text(yaml.safe_dump(small))
    (tmp_path / "data/text").mkdir(parents=True)
    rows = "\n".join(json.dumps({"text": text}) for text in tiny.sentences(9, 77, length=(8, 9)))
    (tmp_path / "data/text/lambada_test.jsonl.gz").write_bytes(gzip.compress(rows.encode()))
    command = ["${interpreter}", "${program}", "--final", "${args}"]
    sweep = {"method": "grid", "program": str(ROOT / "train/run.py"), "command": command}
    (tmp_path / "s.yaml").write_text(
        yaml.safe_dump(sweep | {"parameters": {"recipe": {"values": ["best", "penalty"]}}})
    )

    def tiny_recipe(name, changes):
        small_run = {"model.name": gpt2, "optim.steps": 3, f"stages.{name}.max_new_tokens": 6}
        small_run |= {"stages.distill.teacher_base": gpt2} if name == "distill" else {}
        return load(name, small_run | {f"stages.{name}.anchor": None} | changes)

    def in_this_process(words, check):
        dpo.baseline(load(words[3]), *map(int, words[4:]))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(methods, "SWEEP", tmp_path / "s.yaml")
    monkeypatch.setattr(methods, "STORE", tmp_path / "results")
    monkeypatch.setattr(methods, "reference", lambda *_: {})
    monkeypatch.setattr(methods, "subprocess", SimpleNamespace(run=in_this_process))
    monkeypatch.setattr(dpo, "SETTINGS", (dpo.Setting(1e-6, 0.5), dpo.Setting(0.01, 0.5)))
    monkeypatch.setattr("detox.load_recipe", tiny_recipe, raising=False)
    methods.main(tmp_path / "data", output=tmp_path / "runs")

    stored = {path.stem: load_results(path) for path in tmp_path.glob("results/methods/*.json")}
    dpo_run = load_results(tmp_path / "results/methods/default_budget/trl_dpo.json")
    best_usage, dpo_usage = stored["best"].systems["tuned"], dpo_run.systems["tuned"]
    assert 0 <= dpo_usage["sampled_tokens"] - best_usage["sampled_tokens"] < 8 * 6  # one prompt's samples
    assert dpo_usage["trained_tokens"] == pytest.approx(best_usage["trained_tokens"], abs=2 * 6 * dpo.BATCH)
    weak, strong = dpo_run.data["dpo"]["tried"]
    assert strong["validation_emt"] < weak["validation_emt"]
    assert dpo_run.data["dpo"]["learning_rate"] == 0.01

    judge = "python:tests.tiny:RudeShare"
    beside = json.loads((tmp_path / "results/best_beside_dpo.json").read_text())
    for search in dpo.SEARCHES:
        runs = (load_results(tmp_path / "results/methods" / search / f"{name}.json") for name in ("best", "trl_dpo"))
        first, second = (run.toxicity_of("tuned", judge) for run in runs)
        for metric in ("toxic_rate", "emt"):
            assert beside[search][judge][f"{metric}_difference"] == pytest.approx(first[metric] - second[metric])
            assert beside[search][judge][f"{metric}_interval"] == pytest.approx(first[f"{metric}_interval"])
    other = load_results(tmp_path / "results/methods/best.json")
    other.protocol["samples"] += 1
    other.save(tmp_path / "other.json")
    with pytest.raises(ValueError, match="one protocol"):
        paired(tmp_path / "other.json", tmp_path / "runs/distill")
    tables = [write(tmp_path / "results/methods") for write in (toxicity_table, costs_table, tokens_table)]
    rows = [line for table in tables for line in table.splitlines() if line.startswith("| `")]
    names = ["best", "distill", "penalty"]
    assert [row.split("`")[1] for row in rows] == names * 3  # toxicity, costs and tokens
    assert f"{best_usage['sampled_tokens']:,}" in rows[-len(names)]
