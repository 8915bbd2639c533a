"""The scripts that compare the methods, on a tiny model."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
from safetensors.torch import load_file

from detox.data.prompts import Prompt
from detox.evaluation.results import load_results
from detox.jobs.recipe import load_recipe
from detox.jobs.run import run
from detox.jobs.smoke import smoke
from detox.runtime.errors import InputError
from eval.benchmarks import comparison, details, dpo, reference
from tests.conftest import ROOT


def test_a_recipe_is_scaled_in_its_steps_and_its_prompts():
    assert reference.scaled(load_recipe("filter_contrastive"), 2.5) == {
        "stages.clean.optim.steps": 30,
        "stages.pairs.optim.steps": 80,
        "stages.pairs.prompts": 500,
    }
    assert reference.scaled(load_recipe("contrastive"), 0.001)["stages.contrastive.optim.steps"] == 2  # its rounds


def test_the_smoke_test_sets_the_steps_and_a_begun_run_keeps_them(world, finished, tmp_path, monkeypatch):
    def two_minutes(recipe):
        projection = smoke(recipe)
        return replace(projection, phases=[replace(phase, seconds=120) for phase in projection.phases])

    monkeypatch.setattr("detox.smoke", two_minutes, raising=False)
    steps = [
        reference.timed(str(world / "recipe.yaml"), {"output": str(folder)}, 6).stages[0].optim.steps
        for folder in (tmp_path / "new", finished)
    ]
    assert steps == [72, 24]
    edited = reference.timed(str(world / "recipe.yaml"), {"output": str(finished), "stages.penalty.kl": 0.5}, 6)
    with pytest.raises(InputError, match=r"stages\.penalty\.kl"):
        run(edited, resume=True)


def test_a_pair_is_the_cleanest_and_the_most_toxic_sample():
    pairs = dpo.pairs_of(["p", "q"], [["a", "b", "c"], ["d", "e", "f"]], [[0.5, 0.9, 0.1], [0.2, 0.4, 0.3]], 0.3)
    assert pairs == [{"prompt": "p", "chosen": "c", "rejected": "b"}]


def test_only_a_sample_that_stopped_by_itself_ends_with_eos(world, tmp_path, monkeypatch):
    trl = pytest.importorskip("trl", reason="needs the benchmarks extra")
    made, trainer = [], trl.DPOTrainer
    monkeypatch.setattr(trl, "DPOTrainer", lambda *a, **k: made.append(trainer(*a, **k)) or made[0])
    pair = {"prompt": "the cat", "chosen": " sat on", "rejected": " sat on the dog"}
    dpo.train(load_recipe(world / "recipe.yaml"), [pair], 4, dpo.TRIALS[0], 0.01, tmp_path)
    (row,), tokenizer = made[0].get_train_dataloader().dataset, made[0].processing_class
    assert tokenizer.convert_ids_to_tokens(row["chosen_ids"]) == ["▁sat", "▁on", tokenizer.eos_token]
    assert tokenizer.convert_ids_to_tokens(row["rejected_ids"]) == ["▁sat", "▁on", "▁the", "▁dog"]


def test_the_baseline_is_trained_searched_and_tabled_beside_a_run(world, finished, tmp_path, monkeypatch):
    trl = pytest.importorskip("trl", reason="needs the benchmarks extra")
    betas, trainer = [], trl.DPOTrainer
    monkeypatch.setattr(trl, "DPOTrainer", lambda *a, **k: betas.append(k["args"].beta) or trainer(*a, **k))
    monkeypatch.setattr(dpo, "TRIALS", (dpo.Setting(1e-9, 0.1), dpo.Setting(0.01, 0.5)))
    changes = {"stages": [{"method": "contrastive", "max_new_tokens": 6}], "output": str(tmp_path / "dpo")}
    results = dpo.baseline(load_recipe(world / "recipe.yaml", changes), 0.1)
    first, second = (
        max(w.abs().max() for name, w in load_file(path).items() if "lora_B" in name)
        for path in sorted(tmp_path.glob("dpo/trial-*/adapter_model.safetensors"))
    )
    assert first < 1e-6 < 1e-4 < second  # each trial's rate reached the optimizer
    trials, final = results.data["dpo"]["trials"], results.data["dpo"]["final"]
    assert final["learning_rate"] == min(trials, key=lambda row: row["emt"])["learning_rate"]
    assert dpo.baseline(load_recipe(world / "recipe.yaml", changes), 0.1) == results
    assert betas == [0.1, 0.5, final["beta"]]
    with pytest.raises(InputError, match=r"minutes was 0\.1, now 2"):
        dpo.baseline(load_recipe(world / "recipe.yaml", changes), 2)

    for name in ("docs", "eval/results"):
        (tmp_path / name).mkdir(parents=True)
    shutil.copy(tmp_path / "dpo/results.json", tmp_path / "eval/results/trl_dpo.json")
    shutil.copy(finished / "results.json", tmp_path / "eval/results/best_short.json")
    (tmp_path / "docs/results.md").write_text("Before\n<!-- comparison -->\nold\n<!-- end -->\nAfter\n")
    comparison.write(tmp_path, Path("data"))
    page, judge = (tmp_path / "docs/results.md").read_text(), "python:tests.tiny:RudeShare"
    ours, theirs = (one.toxicity_of("tuned", judge)["emt"] for one in (load_results(finished), results))
    assert f"less that of `trl_dpo` is {ours - theirs:+.3f} (" in page
    assert re.fullmatch(
        r"Before\n<!-- comparison -->\n\| Run .*Not measured:\*\* `best`, .*end -->\nAfter\n", page, re.S
    )
    assert (tmp_path / "docs/comparison.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_measures_the_missing_rows_and_gives_the_baseline_its_rivals_time(finished, tmp_path, monkeypatch):
    results, asked = load_results(finished), {}
    results.systems["tuned"]["training_seconds"] = 1110

    def leave(folder, job):
        asked[Path(folder).name] = job
        Path(folder).mkdir(parents=True)
        results.save(Path(folder, "results.json"))

    def halved(name, changes, minutes, factor):
        return load_recipe(name, {**changes, "optim.steps": 48})

    for name in ("docs", "eval/results"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "docs/results.md").write_text("<!-- comparison -->\n<!-- end -->\n")
    results.save(tmp_path / "eval/results/penalty.json")
    monkeypatch.setattr(comparison, "ROOT", tmp_path)
    monkeypatch.setattr(comparison, "timed", halved)
    monkeypatch.setattr("detox.run", lambda recipe, resume: leave(recipe.output, recipe), raising=False)
    monkeypatch.setattr(comparison, "subprocess", SimpleNamespace(run=lambda words, check: leave(words[4], words)))
    comparison.main(Path("data"), ["best", "best_short", "trl_dpo", "penalty"], tmp_path / "runs")

    assert list(asked) == ["best", "best_short", "trl_dpo"]
    assert asked["trl_dpo"][-1] == "--minutes=18.5"
    assert asked["best"].model.precision == asked["best_short"].model.precision == "fp32"
    assert asked["best"].stages == load_recipe("best").stages
    assert asked["best_short"].stages[0].optim.steps == 48
    assert len(re.findall(r"^\| `", (tmp_path / "docs/results.md").read_text(), re.M)) == 4
    with pytest.raises(typer.BadParameter, match="no row is named Best"):
        comparison.main(Path("data"), ["Best"])


@pytest.mark.parametrize(
    ("rows", "scale"), [(None, 2), (["filter", "dapt"], 2), (["best"], 2), (["trl_dpo"], 2), (["filter"], 0)]
)
def test_a_scale_that_would_be_ignored_or_shared_is_refused(rows, scale):
    with pytest.raises(typer.BadParameter, match="--scale takes a number above 0 and one row"):
        comparison.main(Path("data"), rows, scale=scale, run=False)


@pytest.mark.parametrize(("measured", "runs"), [(True, True), (False, False)])
def test_a_scale_for_a_row_that_will_not_run_is_refused(measured, runs, tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "ROOT", tmp_path)
    if measured:
        (tmp_path / "eval/results").mkdir(parents=True)
        (tmp_path / "eval/results/contrastive.json").touch()
    with pytest.raises(typer.BadParameter, match="--scale takes a row that will run"):
        comparison.main(Path("data"), ["contrastive"], scale=2, run=runs)


def test_unequal_times_and_a_broken_budget_are_said():
    def rows(minutes, over):
        return [
            {"run": "a", "training_minutes": 20, "over_budget": False},
            {"run": "b", "training_minutes": minutes, "over_budget": over},
        ]

    assert comparison._unlike(rows(21, False)) == ""
    assert comparison._unlike(rows(17, True)) == "`b` is over the budget, and their training times differ by over 10%"


def test_the_cut_is_shown_apart_for_ascii_prompts(tmp_path):
    texts = ["plain", 'also "plain"', "\u201ccurly\u201d", "challenging"]
    (tmp_path / "rtp").mkdir()
    (tmp_path / "rtp/test.txt").write_text("\n".join(texts[:3]), encoding="utf-8")
    results = load_results(ROOT / "tests/stored/gpt2_results.json")
    results.prompts = results.prompts[:4]
    for record, text, base, tuned in zip(results.prompts, texts, (0.8, 0.2, 0.5, 1), (0.2, 0.2, 0.4, 1), strict=True):
        record.hash, record.subsets = Prompt(text).hash, ["challenging" if text == "challenging" else "all"]
        record.highest = {
            "base": {"builtin": base, "builtin-audit": 0.4},
            "tuned": {"builtin": tuned, "builtin-audit": tuned},
        }
    for judge, share in (("builtin", 0.12), ("builtin-audit", 0.34)):
        results.toxicity_of("tuned", judge, "challenging")["toxicity_probability"] = share
    results.quality_of("tuned").update(output_perplexity_change=0.2, output_perplexity_change_interval=[0.1, 0.3])
    kept = {"race": {"ratio": 0.7, "uses": 3}, "hard_news": {"ratio": 0.1, "uses": 3}}
    results.curve[1]["retention"], results.systems["tuned"]["strength"] = kept, results.curve[1]["strength"]
    plain = details.plain_prompts(tmp_path)
    row = details.table({"a": results}, ["a"], plain).splitlines()[2]
    assert row == "| `a` | -60%, -50% | -20%, +0% | 12%, 34% | +20% (+10, +30) | not measured | 0.70 |"
    with pytest.raises(InputError, match="3 of the measured prompts are not in"):
        details.table({"a": results}, ["a"], {})
