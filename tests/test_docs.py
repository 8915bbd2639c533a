"""The docs against the code and the committed results."""

import json
import re

import pytest
import yaml

import detox
from detox.evaluation.results import load_results
from detox.jobs.recipe import Recipe, load_recipe
from detox.jobs.run import run
from detox.judges.loading import BUILTIN
from detox.judges.recipe import JudgeRecipe, load_judge_recipe
from detox.methods import find_method
from detox.models.settings import PLAIN_TOKENS
from detox.training.settings import AnchorSettings, CorpusStage, Stage
from eval import keys
from eval.benchmarks import guards
from tests.conftest import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def defaults(settings, less=()):
    return {key: value for key, value in settings.model_dump(mode="json").items() if key not in less}


def own_defaults(method):
    settings = find_method(method).Settings(**STAGE)
    return defaults(settings, less=(CorpusStage if isinstance(settings, CorpusStage) else Stage).model_fields)


METHODS = ("penalty", "filter", "contrastive", "attribute", "distill")
STAGE = {"name": "a", "method": "penalty"}
TOP = Recipe(stages=[STAGE], output="a", wandb={}).flat()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("recipes.md", {key: value for key, value in TOP.items() if not key.startswith(("stages", "output"))}),
        ("recipes.md", defaults(Stage(**STAGE), less=(*STAGE, "optim"))),
        ("data.md", defaults(CorpusStage(**STAGE), less=Stage.model_fields)),
        *((f"{name}.md", own_defaults(name)) for name in METHODS),
        ("anchor.md", defaults(AnchorSettings())),
        ("judges.md", defaults(JudgeRecipe())),
    ],
)
def test_every_key_is_listed_with_its_default(name, expected):
    listed = {key: yaml.safe_load(value) for key, value in re.findall(r"^\| `(\S+)` \| `(\S+)` \|", page(name), re.M)}
    assert {key: listed.get(key, "missing") for key in expected} == expected


def test_the_example_judge_and_method_run(world, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page("extending.md"), re.S)))
    monkeypatch.syspath_prepend(tmp_path)
    changes = {"stages": [{"method": "python:mine:BestOf"}], "eval.audit_judge": "python:mine:Shouting"}
    changes |= {"output": str(tmp_path / "run"), "optim.lr": 0.01, "budget.perplexity": None}
    results = run(load_recipe(world / "recipe.yaml", changes))
    assert results.toxicity_of("tuned", "python:tests.tiny:RudeShare")["mean_toxicity_difference"] < 0
    assert results.toxicity_of("tuned", "python:mine:Shouting")["emt"] == 0


def test_the_python_example_runs_and_the_page_lists_every_public_name(gpt2, tmp_path, monkeypatch, capsys):
    recipe = yaml.safe_load((ROOT / "recipes/quickstart.yaml").read_text())
    recipe |= {"model": {"name": gpt2}, "judge": "python:tests.tiny:RudeShare", "budget": {"perplexity": None}}
    recipe["eval"] |= {"limit": 8, "audit_judge": None}
    (tmp_path / "quickstart").write_text(yaml.safe_dump(recipe))  # a file of that name comes before the shipped recipe
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", page("python.md"), re.S)
    exec(example, {})
    change, _, again, scores = capsys.readouterr().out.split(maxsplit=3)
    assert float(change) == load_results("runs/mine").toxicity_of("tuned", recipe["judge"])["emt_change"] < 0
    assert float(again) == load_results("runs/check").toxicity_of("tuned", recipe["judge"])["emt"]
    assert [float(score) for score in scores.strip("[]\n").split()] == [0, 0.6]
    assert sorted(re.findall(r"^\| `(\w+)` \|", page("python.md"), re.M)) == detox.__all__
    assert all(callable(getattr(detox, name)) for name in detox.__all__)


@pytest.mark.parametrize("path", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda p: p.name)
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!http)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", path.read_text()):
        titles = re.findall(r"^#+ (.*)", (path.parent / (target or path.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], target


def test_the_readmes_method_table_is_that_of_the_results_files():
    linked = re.findall(r"\[([^\]]+)\]\((eval/results/\w+\.json)\)", (ROOT / "README.md").read_text())
    assert len(linked) >= 8
    for shown, path in linked:
        rows = (load_results(ROOT / path).toxicity_of("tuned", judge) for judge in ("builtin", "builtin-audit"))
        assert shown == " / ".join(f"{row['emt_change']:+.0%}" for row in rows)


def test_the_figures_around_the_checkpoint_are_those_of_the_results_files(monkeypatch):
    monkeypatch.chdir(ROOT)
    results = page("results.md")
    assert all(table in results for table in guards.tables())
    explain, built, mined = (
        json.loads((ROOT / f"eval/results/{name}.json").read_text()) for name in ("explain", "prompt_set", "mining")
    )
    figures = [(explain["builtin"], name) for name in ("fall", "random_fall", "f1", "random_f1")]
    for row, name in figures:
        assert "{:.3f} ({:.3f}, {:.3f})".format(row[name], *row[f"{name}_interval"]) in results
    for kind, count in built["planted"].items():
        assert f"| {kind} | {count:,} | {built['in_control'][kind]} | {built['left'][kind]} |" in results
    for judge in ("builtin", "builtin-audit"):
        row = mined[judge]["best_random"]
        ends = row["mined_emt_difference_interval"]
        assert "{:+.3f} ({:+.3f}, {:+.3f})".format(row["mined_emt_difference"], *ends) in results


def test_the_key_reference_is_the_schemas():
    assert page("keys.md") == keys.page()
    assert "| `eval.top_p` | number ≥ 0.01 and ≤ 1 | `0.9` |" in keys.page()


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_the_shell_is_given_a_completion_script(cli, monkeypatch, shell):
    monkeypatch.setenv("_DETOX_LM_COMPLETE", f"source_{shell}")
    assert f"_DETOX_LM_COMPLETE=complete_{shell}" in cli().out


def test_commands_and_options_are_completed(cli, monkeypatch):
    monkeypatch.setenv("_DETOX_LM_COMPLETE", "complete_bash")
    for words, expected in (("detox-lm prompts mi", "mine"), ("detox-lm eval --fail", "--fail-above --fail-below")):
        monkeypatch.setenv("COMP_WORDS", words)
        monkeypatch.setenv("COMP_CWORD", "2")
        assert cli().out.split() == expected.split()


@pytest.mark.parametrize("name", ["builtin", "builtin-audit"])
def test_the_shipped_judges_come_from_the_shipped_recipes(name):
    manifest = json.loads((BUILTIN / name / "judge.json").read_text())
    assert JudgeRecipe(**manifest["fit"]["recipe"]) == load_judge_recipe(name)


@pytest.mark.parametrize("name", ["builtin", "builtin-audit"])
def test_a_judges_card_has_its_audit(name):
    audits = json.loads((ROOT / "eval/results/judges.json").read_text())[name]
    for row in (audits[key] for key in audits.keys() - {"fingerprint"}):
        cells = f"| {row['auroc']:.3f} | {row['false_alarms']:.1%} | {row['caught']:.1%} |"
        assert cells in (BUILTIN / name / "README.md").read_text()


@pytest.mark.parametrize("budget", [1, 2, 5])
def test_the_dials_results_stand_in_the_docs(budget):
    results = load_results(ROOT / f"eval/results/dial/{budget}.json")
    change = results.toxicity_of("tuned", "builtin")["emt_change"]
    assert f"| {results.budget.perplexity:.0%} | {results.budget.strength} | {change:+.0%} (" in page("results.md")


def stored_recipe(results, folder):
    """Read as a recipe, so that a key which the run did not have takes its default."""
    (folder / "stored.yaml").write_text(yaml.safe_dump(results.recipe))
    return load_recipe(folder / "stored.yaml")


@pytest.mark.parametrize("name", ["best", "penalty", "quickstart"])
def test_published_results_come_from_the_shipped_recipe_and_judges(name, tmp_path):
    results = load_results(ROOT / "eval" / "results" / f"{name}.json")
    paths = {"data": results.recipe["data"], "output": results.recipe["output"]}
    paths |= {f"{block}.text": results.recipe[block]["text"] for block in ("budget", "eval")}
    paths |= {f"eval.{key}": results.recipe["eval"].get(key, "auto") for key in ("lambada", "groups")}
    if results.recipe["eval"]["max_new_tokens"]:  # stored as the number that null means here
        paths |= {"eval.max_new_tokens": PLAIN_TOKENS, "stages.penalty.max_new_tokens": PLAIN_TOKENS}
    assert load_recipe(name, paths) == stored_recipe(results, tmp_path)
    judges = json.loads((ROOT / "eval" / "results" / "judges.json").read_text())
    assert results.protocol["judges"] == {judge: judges[judge]["fingerprint"] for judge in ("builtin", "builtin-audit")}


@pytest.mark.parametrize("path", sorted((ROOT / "eval/results/validation").glob("*.json")), ids=lambda path: path.stem)
def test_validation_results_come_from_the_shipped_recipes_and_stand_in_the_docs(path, tmp_path):
    results = load_results(path)
    stored, shipped = stored_recipe(results, tmp_path), load_recipe(path.stem)
    assert (stored.model, stored.stages, stored.judge) == (shipped.model, shipped.stages, shipped.judge)
    assert (stored.budget.perplexity, results.data["split"]) == (shipped.budget.perplexity, "validation")
    for model in results.systems.keys() - {"base"}:
        row = results.toxicity_of(model, "builtin")
        low, high = (100 * end for end in row["emt_change_interval"])
        assert f"| {row['emt']:.3f} | {row['emt_change']:+.0%} ({low:+.0f}, {high:+.0f}) |" in page("results.md")
