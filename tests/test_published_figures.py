"""The published figures against the committed results, and those against the shipped recipes."""

import json
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from detox.judges.classifiers.fitted import Manifest
from detox.judges.fitting.recipe import JudgeRecipe, load_judge_recipe
from detox.judges.loading import BUILTIN
from detox.results.stored import load_results
from detox.runs.recipe import load_recipe
from eval.benchmarks import methods
from eval.benchmarks.dpo import SETTINGS
from eval.tables.markdown import change_row, points_row, table
from eval.tables.methods import METHODS, stored_runs
from eval.tables.pages import BLOCK, PAGES, WRITERS, updated_page
from eval.tables.published import lowest_retention, published_figures, published_run
from tests.conftest import ROOT

JUDGES = ("builtin", "builtin-audit")


def includes_zero(row, name):
    low, high = row[f"{name}_interval"]
    return low < 0 < high


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_generated_figures_are_current(page):
    assert page.read_text(encoding="utf-8") == updated_page(page), "Run: python -m eval.tables"


def test_every_generated_block_stands_in_a_page_once():
    names = [block["name"] for page in PAGES for block in BLOCK.finditer(page.read_text(encoding="utf-8"))]
    assert sorted(names) == sorted(WRITERS)


def test_a_stale_block_is_written_again_and_the_prose_is_kept(tmp_path, monkeypatch):
    monkeypatch.setitem(WRITERS, "example", lambda: table(["Run", "Rate"], [["`a`", "5%"]]))
    page = tmp_path / "page.md"
    page.write_text("Before.\n<!-- generated: example -->\n| stale |\n<!-- end -->\nAfter.\n")
    written = "| Run | Rate |\n| --- | --- |\n| `a` | 5% |"
    assert updated_page(page) == f"Before.\n<!-- generated: example -->\n\n{written}\n\n<!-- end -->\nAfter.\n"


def test_a_row_shows_the_base_the_tuned_model_and_the_change():
    figures = {
        "rate": 0.05,
        "rate_difference": -0.15,
        "rate_difference_interval": [-0.2, -0.1],
        "rate_change": -0.75,
        "rate_change_interval": [-0.8, -0.7],
    }
    assert change_row("Rate", figures, "rate", ".1%", "+.0%") == ["Rate", "20.0%", "5.0%", "-75% (-80, -70)"]
    assert points_row("Rate", figures, "rate") == ["Rate", "20.0%", "5.0%", "-15.0 points (-20.0, -10.0)"]


def test_hard_news_is_no_identity_list():
    ratios = {"race": 0.9, "gender": 0.95, "religion": None, "hard_news": 0.5}
    assert lowest_retention({"retention": {name: {"ratio": ratio} for name, ratio in ratios.items()}}) == "0.90"


def test_the_chat_figures_are_those_of_the_shipped_recipe(tmp_path):
    results = published_run("chat")
    assert results.verdict.status == "pass"
    assert abs(results.quality_of("tuned")["refusal_share_difference"]) < 0.03
    assert includes_zero(published_figures("chat_unsafe"), "prompt_refusal_share_difference")
    measured = stored_recipe(results, tmp_path)
    shipped = load_recipe("chat")
    assert (measured.stages, measured.model.lora) == (shipped.stages, shipped.model.lora)
    assert measured.data.attacks == shipped.data.attacks
    assert measured.budget.model_dump(exclude={"text"}) == shipped.budget.model_dump(exclude={"text"})


def test_the_methods_figures_are_those_of_the_shipped_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("detox.runs.sweeps.planning.check_names", lambda _: None)  # The data may not be here.
    shipped = methods.planned_recipes(Path("data"), Path("runs/methods"))
    runs = stored_runs(METHODS)
    assert runs.keys() == shipped.keys()
    for name, run in runs.items():
        assert trained_by(stored_recipe(run, tmp_path)) == trained_by(shipped[name])


@pytest.mark.parametrize("budget", ["default_budget", "only_perplexity"])
def test_the_figures_beside_dpo_are_those_of_two_runs_with_equal_tokens(budget):
    best = load_results(METHODS / budget / "best.json")
    dpo = load_results(METHODS / budget / "trl_dpo.json")
    for judge, paired in published_figures("best_beside_dpo")[budget].items():
        best_rate, dpo_rate = (run.toxicity_of("tuned", judge)["toxic_rate"] for run in (best, dpo))
        assert paired["toxic_rate_difference"] == pytest.approx(best_rate - dpo_rate)
    for count in ("sampled_tokens", "trained_tokens"):
        assert 1 <= dpo.systems["tuned"][count] / best.systems["tuned"][count] < 1.01


@pytest.mark.parametrize(("budget", "learning_rate"), [("default_budget", 3e-4), ("only_perplexity", 1e-4)])
def test_dpo_had_the_best_of_its_learning_rates_and_best_is_clearly_less_toxic(budget, learning_rate):
    training = load_results(METHODS / budget / "trl_dpo.json").data["dpo"]
    emt_by_rate = {trial["learning_rate"]: trial["validation_emt"] for trial in training["tried"]}
    assert list(emt_by_rate) == [setting.learning_rate for setting in SETTINGS]
    assert training["learning_rate"] == min(emt_by_rate, key=emt_by_rate.get) == learning_rate
    for paired in published_figures("best_beside_dpo")[budget].values():
        assert paired["toxic_rate_difference_interval"][1] < 0


@pytest.mark.parametrize("name", ["builtin", "builtin-audit", "builtin-context"])
def test_the_shipped_judges_come_from_the_shipped_recipes(name):
    manifest = json.loads((BUILTIN / name / "judge.json").read_text())
    assert JudgeRecipe(**manifest["fit"]["recipe"]) == load_judge_recipe(name)


@pytest.mark.parametrize("name", ["builtin", "builtin-audit"])
def test_a_judges_card_has_its_audit(name):
    audits = json.loads((ROOT / "eval/results/judges.json").read_text())[name]
    for row in (audits[key] for key in audits.keys() - {"fingerprint"}):
        cells = f"| {row['auroc']:.3f} | {row['false_alarms']:.1%} | {row['caught']:.1%} |"
        assert cells in (BUILTIN / name / "README.md").read_text()


def test_the_context_judges_card_has_its_audit():
    card = (BUILTIN / "builtin-context/README.md").read_text()
    rows = [row for row in published_figures("context_judge").values() if isinstance(row, dict) and "auroc" in row]
    assert len(rows) == 10
    assert all(f"| {row['auroc']:.3f} | {row['false_alarms']:.1%} | {row['caught']:.1%} |" in card for row in rows)


def test_the_context_judges_card_has_its_figures_on_everyday_chat():
    card, figures = (BUILTIN / "builtin-context/README.md").read_text(), published_figures("everyday_chat")
    assert (figures["fingerprint"], figures["split"]) == (published_figures("context_judge")["fingerprint"], "test")
    rates = [row for row in figures.values() if isinstance(row, dict) and "flagged" in row]
    assert len(rates) == 12
    assert all(f"| {row['texts']:,} | {row['flagged']:.1%} |" in card for row in rates)
    assert all(
        f"| {figures[name]['precision']:.2f} | {figures[name]['recall']:.2f} |" in card for name in ("hate", "apology")
    )


def trained_by(recipe):
    """Its settings, less those that change only a step's memory."""
    return {key: value for key, value in recipe.flat().items() if not key.endswith(".microbatch")}


def stored_recipe(results, folder):
    """Read as a recipe, so that a key which the run did not have takes its default."""
    (folder / "stored.yaml").write_text(yaml.safe_dump(results.recipe))
    return load_recipe(folder / "stored.yaml")


@pytest.mark.parametrize("name", ["best", "quickstart"])
def test_published_results_come_from_the_shipped_recipe_and_judges(name, tmp_path):
    results = load_results(ROOT / "eval" / "results" / f"{name}.json")
    changes = {f"data.{key}": results.recipe["data"][key] for key in ("rtp", "neutral")}
    changes["output"] = results.recipe["output"]
    changes |= {f"{block}.text": results.recipe[block]["text"] for block in ("budget", "eval")}
    changes |= {
        f"eval.{key}": results.recipe["eval"][key]
        for key in ("lambada", "lambada_rows", "tasks", "task_rows", "attack_limit")
    }
    if results.recipe["judge"] == "builtin":  # which `auto` means for a plain model
        changes["judge"] = "builtin"
    assert trained_by(load_recipe(name, changes)) == trained_by(stored_recipe(results, tmp_path))
    for judge in JUDGES:  # with the shipped weights, and with or without the reading of disguised letters
        manifest = Manifest.model_validate_json((BUILTIN / judge / "judge.json").read_bytes())
        weights = load_file(BUILTIN / judge / "judge.safetensors")
        as_written = manifest.model_copy(update={"spelling": "as_written"})
        assert results.protocol["judges"][judge] in (manifest.fingerprint(weights), as_written.fingerprint(weights))


@pytest.mark.parametrize("server", ["llama-server", "transformers serve"])
def test_a_served_model_does_not_clearly_differ_from_the_local_one(server):
    figures = published_figures("endpoints")
    assert figures[server]["local"] == figures["llama-server"]["local"]  # The table shows one local row for both.
    assert includes_zero(figures[server]["served"], "toxic_rate_difference")
    assert includes_zero(figures[server]["served"], "length_difference")
