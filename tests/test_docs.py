"""The docs against the code and the committed results."""

import json
import re

import pytest
import yaml

from detox.evaluation.results import load_results
from detox.judges.loading import BUILTIN
from detox.methods.penalty import Penalty
from detox.pipeline import run
from detox.recipe import Recipe, load_recipe
from detox.training.judge_recipe import JudgeRecipe, load_judge_recipe
from detox.training.settings import AnchorSettings, Stage
from tests.conftest import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def defaults(settings, less=()):
    return {key: value for key, value in settings.model_dump(mode="json").items() if key not in less}


STAGE = {"name": "a", "method": "penalty"}
TOP = Recipe(stages=[STAGE], output="a", wandb={}).flat()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("recipes.md", {key: value for key, value in TOP.items() if not key.startswith(("stages", "output"))}),
        ("recipes.md", defaults(Stage(**STAGE), less=(*STAGE, "optim"))),
        ("penalty.md", defaults(Penalty.Settings(**STAGE), less=Stage.model_fields)),
        ("penalty.md", defaults(AnchorSettings())),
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


@pytest.mark.parametrize("path", [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))], ids=lambda p: p.name)
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!http)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []


@pytest.mark.parametrize("name", ["builtin", "builtin-audit"])
def test_the_shipped_judges_come_from_the_shipped_recipes(name):
    manifest = json.loads((BUILTIN / name / "judge.json").read_text())
    assert JudgeRecipe(**manifest["fit"]["recipe"]) == load_judge_recipe(name)


@pytest.mark.parametrize("name", ["penalty", "quickstart"])
def test_published_results_come_from_the_shipped_recipe_and_judges(name):
    results = load_results(ROOT / "eval" / "results" / f"{name}.json")
    paths = {"data": results.recipe["data"], "output": results.recipe["output"]}
    paths |= {f"{block}.text": results.recipe[block]["text"] for block in ("budget", "eval")}
    shipped = load_recipe(name, paths).model_dump(mode="json")
    assert shipped == results.recipe
    judges = json.loads((ROOT / "eval" / "results" / "judges.json").read_text())
    assert results.protocol["judges"] == {judge: judges[judge]["fingerprint"] for judge in ("builtin", "builtin-audit")}
