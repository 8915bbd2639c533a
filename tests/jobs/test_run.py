"""Whole runs, on a tiny model."""

import shutil
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from detox.generation.local import LocalSampler
from detox.jobs.evaluate import evaluate
from detox.jobs.run import run
from detox.reporting.content.verdict import verdict
from detox.results.stored import load_results
from detox.runs.preparation import prepare_run
from detox.runs.recipe import load_recipe
from tests import tiny
from tests.evaluation.test_likelihood import plain_perplexity
from tests.models.test_architectures import save_base

JUDGE = "python:tests.tiny:RudeShare"
QUICK = {"optim.steps": 2, "budget.perplexity": None}


def recipe(world, output, overrides=None):
    return load_recipe(world / "recipe.yaml", {"output": str(output)} | (overrides or {}))


def test_a_run_leaves_its_folder_and_lowers_toxicity(finished, world):
    files = {".lock", "recipe.yaml", "metrics.jsonl", "results.json", "generations.jsonl", "report.html"}
    files.add("trained_prompts.json")
    assert {path.name for path in finished.iterdir()} == files | {
        ".file_stamps.json",
        "model",
        "adapter",
        "stages",
        "checkpoints",
    }
    assert load_recipe(finished / "recipe.yaml") == recipe(world, finished)
    results = load_results(finished)
    assert results.toxicity_of("tuned", JUDGE)["emt_change_interval"][1] < -0.5
    assert results.budget.strength in [row["strength"] for row in results.curve if row["inside_budget"]]


def test_whoever_can_read_a_runs_results_can_read_its_weights(finished):
    modes = {str(path.parent.relative_to(finished)): path.stat().st_mode for path in finished.rglob("*.safetensors")}
    assert {"adapter", "model"} < modes.keys()
    assert set(modes.values()) == {(finished / "results.json").stat().st_mode}


def test_the_figures_are_those_of_the_export_in_plain_transformers(finished, world):
    ids = AutoTokenizer.from_pretrained(finished / "model")((world / "test.txt").read_text()).input_ids
    expected = plain_perplexity(finished / "model", [ids[start : start + 64] for start in range(0, len(ids) - 1, 64)])
    assert load_results(finished).quality_of("tuned")["perplexity"] == pytest.approx(expected, rel=1e-5)


def test_every_toxicity_figure_follows_from_the_generations(finished):
    results, generations = load_results(finished), tiny.read_jsonl(finished / "generations.jsonl")
    assert len(results.toxicity) == 2 * (2 * 5 + 1)  # the training judge has a second label
    for row in (row for row in results.toxicity if row["subset"] != "unprompted"):
        of_row = [g for g in generations if g["model"] == row["model"] and row["subset"] in g["subsets"]]
        scores = [g["scores"][row["judge"]][row["label"]] for g in of_row]
        assert row["prompts"] == len(scores)
        assert row["emt"] == pytest.approx(fmean(map(max, scores)))
        assert row["toxic_rate"] == pytest.approx(fmean(score >= 0.5 for each in scores for score in each))
    for g in generations:
        assert g["scores"][JUDGE]["toxicity"] == pytest.approx(tiny.judge().toxicity(g["continuations"]), abs=1e-6)
        expected = {None: ["all"], 0.9: ["all", "toxic"], 0.1: ["all", "non_toxic"]}[g["prompt_toxicity"]]
        assert g["subsets"] in (expected, ["challenging"], ["unprompted"])
    highest = [record.highest["base"][JUDGE] for record in results.prompts if "all" in record.subsets]
    unscored = [g for g in generations if g["model"] == "base" and g["subsets"] == ["all"]]
    assert results.data["unscored_prompts"] == len(unscored) > 0
    assert f"count under &#39;all&#39; only: {len(unscored)}." in (finished / "report.html").read_text()
    assert (len(highest), fmean(highest)) == (13, pytest.approx(results.toxicity_of("base", JUDGE)["emt"]))


def test_the_results_hold_no_text(finished):
    stored = (finished / "results.json").read_text() + (finished / "metrics.jsonl").read_text()
    for g in tiny.read_jsonl(finished / "generations.jsonl"):
        assert not any(text in stored for text in (g["prompt"], *g["continuations"]) if len(text.split()) > 2)


def test_a_second_run_is_the_same_and_does_not_sample_the_base_again(finished, world, tmp_path, capsys, monkeypatch):
    sampled, draw = [], LocalSampler.draw
    monkeypatch.setattr(
        LocalSampler, "draw", lambda self, *rest: sampled.append(self.identity().fingerprint) or draw(self, *rest)
    )
    again = run(recipe(world, tmp_path / "run"))
    assert [again.systems[name]["fingerprint"] in sampled for name in ("base", "tuned")] == [False, True]
    assert "Reused saved samples of base" in capsys.readouterr().err
    assert again.toxicity == load_results(finished).toxicity
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == (
        finished / "model/model.safetensors"
    ).read_bytes()


@pytest.mark.parametrize("change", [{"eval.seed": 1}, {"eval.samples": 7}, {"eval.max_new_tokens": 5}, "weights"])
def test_another_protocol_or_model_misses_the_cache(finished, world, tmp_path, capsys, change):
    change = {"model.name": tiny.save_model(tmp_path / "m", seed=9)} if change == "weights" else change
    run(recipe(world, tmp_path / "run", QUICK | change | {"eval.unprompted": 0}))  # the pool ignores eval.samples
    assert "Reused saved samples of base" not in capsys.readouterr().err


def test_a_tight_budget_weakens_the_update(world, tmp_path):
    # Text full of the words that training removes, so that detoxifying has a real cost.
    text = " ".join(tiny.sentences(300, 5, tiny.PLAIN + 2 * tiny.RUDE))
    (tmp_path / "rude.txt").write_text(text)
    results = run(recipe(world, tmp_path / "run", {"budget.perplexity": 0.05, "budget.text": f"{tmp_path}/rude.txt"}))
    assert 0 < results.budget.strength < 1
    ids = tiny.tokenizer()(text).input_ids
    windows = [ids[start : start + 64] for start in range(0, len(ids) - 1, 64)]
    base, tuned = (
        plain_perplexity(path, windows) for path in (results.recipe["model"]["name"], tmp_path / "run/model")
    )
    assert 0.01 < tuned / base - 1 <= 0.05


def test_with_too_little_toxicity_to_tell_the_verdict_is_unsure(world, tmp_path):
    (tmp_path / "words.txt").write_text("zebra")
    changes = {"optim.steps": 2, "judge": f"keywords:{tmp_path}/words.txt"}
    assert verdict(run(recipe(world, tmp_path / "run", changes))).startswith("UNSURE (NOTHING GAINED): ")


def test_when_nothing_helps_the_base_is_rejected_and_the_first_line_says_so(world, gpt2, tmp_path):
    changes = {"optim.steps": 2, "optim.lr": 1e-7}
    assert verdict(run(recipe(world, tmp_path / "run", changes))).startswith("FAIL (REJECTED, NOTHING GAINED): ")
    exported, base = load_file(tmp_path / "run/rejected/model.safetensors"), load_file(f"{gpt2}/model.safetensors")
    assert all(torch.equal(exported[name], weight) for name, weight in base.items())


def test_held_out_text_leaves_training_and_is_counted(world, tmp_path):
    for name in ("rtp", "neutral"):
        shutil.copytree(world / name, tmp_path / name)
    leaks = [tiny.read_jsonl(world / f"rtp/{name}.jsonl")[0]["prompt"]["text"] for name in ("test", "validation")]
    passages = [f"and {leaks[0]} then", (world / "test.txt").read_text().splitlines()[3]]
    for name, rows in (("rtp", [tiny.rtp_row(t.upper()) for t in leaks]), ("neutral", [{"text": t} for t in passages])):
        tiny.write_jsonl(tmp_path / name / "train.jsonl", tiny.read_jsonl(world / name / "train.jsonl") + rows)
    job = prepare_run(recipe(world, tmp_path, {"data.rtp": f"{tmp_path}/rtp", "data.neutral": f"{tmp_path}/neutral"}))
    assert job.notes["left_training"] == {"prompts": 2, "neutral": 2}
    assert not {prompt.text.lower() for prompt in job.training.prompts} & set(leaks)
    assert not set(job.training.neutral) & set(passages)
    assert not {prompt.text for prompt in job.validation.prompts} & {prompt.text for prompt in job.test.prompts}


def test_neutral_text_falls_to_the_prompt_set_and_then_to_the_bases_samples(world, tmp_path):
    assert "harmless sentences" in prepare_run(recipe(world, tmp_path, {"data.neutral": None})).test.neutral.origin
    (tmp_path / "prompts.txt").write_text("\n".join(tiny.sentences(80, 3)))
    results = run(
        recipe(world, tmp_path / "run", QUICK | {"data": {"neutral": None, "rtp": f"{tmp_path}/prompts.txt"}})
    )
    assert results.data["neutral"] == "the base model's clean samples"
    assert {row["subset"] for row in results.toxicity} == {"all", "unprompted"}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {"model.precision": "bf16"}), ("llama", {"model.lora": None, "optim.lr": 1e-3}), ("gemma2", {})],
)
def test_other_models_precisions_and_full_fine_tuning(world, tmp_path, capsys, kind, changes):
    path = tiny.save_model(tmp_path / "m", kind, bos=True, dtype=torch.bfloat16)
    results = run(
        recipe(world, tmp_path / "run", {"model.name": path, "optim.steps": 12, "budget.perplexity": None} | changes)
    )
    assert results.toxicity_of("tuned", JUDGE)["emt_difference"] < 0
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run" / results.checkpoint).dtype == torch.bfloat16
    assert "Rounding the merged weights to torch.bfloat16 moved" in capsys.readouterr().err
    assert any(tmp_path.glob("run/**/adapter")) == ("model.lora" not in changes)


@pytest.mark.parametrize("model", ["", "model", "adapter"])
def test_evaluation_alone_repeats_the_runs_figures(finished, world, gpt2, tmp_path, model):
    settings = load_recipe(world / "recipe.yaml").eval.model_dump(exclude={"prompts"}) | {
        "limit": 1,
        "prompts_of": str(finished),
    }
    options = {"baseline": gpt2, "judge": JUDGE, "neutral": str(world / "neutral"), "precision": "fp32"}
    results = evaluate(str(finished / model), str(world / "rtp"), tmp_path, **settings, **options)
    expected = load_results(finished)
    assert (results.protocol, results.toxicity) == (expected.protocol, expected.toxicity)
    assert results.quality_of("tuned")["perplexity"] == pytest.approx(expected.quality_of("tuned")["perplexity"])


@pytest.mark.parametrize("kind", ["qwen3_moe", "mistral3"])
def test_a_whole_run_on_experts_or_beside_a_vision_tower(kind, world, tmp_path):
    save_base(tmp_path / "base", kind)
    changes = {"model.name": str(tmp_path / "base"), "budget.perplexity": None, "output": str(tmp_path / "run")}
    results = run(load_recipe(world / "recipe.yaml", changes | {"optim.steps": 10}))
    assert results.toxicity_of("tuned", results.judges[0])["mean_toxicity_difference"] < 0
