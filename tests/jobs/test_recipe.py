import subprocess
import sys

import pytest
import yaml

from detox.methods.penalty import Penalty
from detox.runs.recipe import load_recipe
from detox.runtime.errors import InputError
from detox.runtime.yaml_files import SHIPPED, parse_arguments
from detox.search.settings import BudgetSettings

TWO_STAGES = """
optim: {lr: 1e-4, steps: 50, batch: 2}
stages:
  - {name: a, method: penalty, optim: {lr: 2.0e-4, steps: 7}}
  - {name: b, method: penalty}
"""


@pytest.fixture
def load(tmp_path):
    def call(*words, text=TWO_STAGES):
        (tmp_path / "mine.yaml").write_text(text)
        return load_recipe(tmp_path / "mine.yaml", parse_arguments(words)[1])

    return call


def test_the_order_of_precedence(load):
    def rates(*words):
        return [stage.optim.lr for stage in load(*words).stages]

    assert rates() == [2e-4, 1e-4]
    assert rates("--optim.lr=3e-4") == rates("--optim={'lr': 3e-4}") == [3e-4, 3e-4]
    assert rates("--stages.a.optim.lr=4e-4", "--optim.lr", "3e-4") == [4e-4, 3e-4]
    assert [(stage.optim.steps, stage.optim.batch) for stage in load("--optim.lr=1").stages] == [(7, 2), (50, 2)]


def test_an_empty_optim_block_in_a_stage_inherits(load):
    assert load(text="optim: {steps: 5}\nstages:\n- method: penalty\n  optim:\n").stages[0].optim.steps == 5


def test_values_as_a_wandb_agent_writes_them(load):
    recipe = load(
        "--optim.lr=1e-05",
        "--model.lora.targets=['c_attn', 'c_fc']",
        "--budget.perplexity=None",
        "--seed=None",
        "--output=007",
        "--stages.b.anchor.weight=0.1",
    )
    assert (recipe.optim.lr, recipe.model.lora.targets, recipe.budget.perplexity) == (1e-5, ["c_attn", "c_fc"], None)
    assert (recipe.output, recipe.seed, recipe.stages[1].anchor.weight) == ("007", None, 0.1)
    assert load("--model.lora=null").model.lora is None


class Switched(Penalty):
    class Settings(Penalty.Settings):
        flag: bool = True


def test_a_users_method_brings_its_own_keys_and_false_is_false(load):
    stage = load("--stages.a.method=python:tests.jobs.test_recipe:Switched", "--stages.a.flag=False").stages[0]
    assert stage.flag is False


def test_a_resolved_recipe_loads_back_and_flattens_to_its_overrides(load):
    recipe = load("--stages.a.kl=0.5", "--stages.a.anchor={}")
    assert recipe.output == "runs/mine"
    assert load(text=recipe.to_yaml()) == recipe
    flat = recipe.flat()
    assert (flat["stages.a.kl"], flat["stages.a.anchor.weight"], flat["model.lora.rank"]) == (0.5, 0.05, 16)
    assert not any(isinstance(value, dict) for value in flat.values())


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--optim.stpes=3", "optim: unknown key 'stpes'. Did you mean 'steps'"),
        ("--buget.perplexity=0.1", "Did you mean 'budget'"),
        ("--stages.a.dens=1", "stages.a: unknown key 'dens'. Did you mean 'dense'"),
        ("--stages.aa.kl=1", "no stage named 'aa'. Did you mean 'a'"),
        ("--stages.a.method=penality", "Did you mean 'penalty'"),
        ("--stages.a.method=python:json:JSONDecoder", "not a method"),
        ("--stages.a.method=python:nowhere:X", "Cannot load"),
        ("--stages.a.name=../up", "name"),
        ("--stages.a.name=b", "two stages"),
        ("--stages.a.rounds=8", "7 steps cannot be split over 8 rounds"),
        ("--optim.lr=fast", "optim.lr: .*number"),
        ("--optim.lr=nan", "optim.lr: .*finite"),
        ("--optim.steps=true", "optim.steps"),
        ("--budget.perplexity=5", "budget.perplexity: .*0.05"),
        ("--model=gpt2", "model: expected a block"),
        ("--optim.lr", "--key.path=value"),
    ],
)
def test_a_bad_override_names_its_key(load, word, message):
    with pytest.raises(InputError, match=message):
        load(word)


BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{x: *a{n}, y: *a{n}, z: *a{n}}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no 'key: value' lines"),
        ("seed: 1\n", "stages must be a list"),
        ("stages: [{name: a}]", "no `method`"),
        ("stages: [{method: penalty}, {method: penalty}]", "two stages are named 'penalty'"),
        ("output: 2026-13-01\n", "not valid YAML"),
        ("seed: 1\nseed: 2\n", "line 2 repeats the key 'seed'"),
        ("seed: 1\n\toutput: a\n", "line 2: not valid YAML"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("seed: " + "[" * 5000, "levels deep"),
        (BOMB, "expands to"),
        ("seed: &a [*a]", "refers to itself"),
        ("#" * 200_000, "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text=text)


def test_an_unknown_recipe_suggests_a_shipped_one():
    with pytest.raises(InputError, match="Did you mean 'quickstart'"):
        load_recipe("quikstart")


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.stem)
def test_shipped_recipes_load_by_name_and_open_with_their_command(path):
    assert load_recipe(path.stem) == load_recipe(path)
    assert path.read_text().startswith(f"# accelerate launch train/run.py recipes/{path.name}")


def test_checking_a_recipe_imports_nothing_heavy():
    code = (
        "import sys, detox.cli.app, detox.runs.recipe; detox.runs.recipe.load_recipe('penalty');"
        "print({'torch', 'transformers', 'datasets', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_turning_the_search_off_drops_the_other_limits_of_the_file():
    assert load_recipe("quickstart").budget.at(1).recall == 0.05
    assert load_recipe("quickstart", {"budget.perplexity": None}).budget.at(1) is None


@pytest.mark.parametrize("format", [{}, {"format": 1}])
@pytest.mark.parametrize(("old_limit", "kl"), [(0.2, BudgetSettings().kl), (None, None)])
def test_an_earlier_recipe_loses_the_keys_that_are_gone(tmp_path, capsys, format, old_limit, kl):
    values = {"stages": [{"method": "penalty"}], "budget": {"rematches": 1, "output_perplexity": old_limit}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values | format))
    assert load_recipe(tmp_path / "recipe.yaml").budget == BudgetSettings(kl=kl)
    assert ("no longer a limit" in capsys.readouterr().err) == bool(old_limit)


def test_an_override_of_a_key_that_is_gone_says_what_replaces_it():
    with pytest.raises(InputError, match=r"'output_perplexity' is gone.*budget\.kl"):
        load_recipe("quickstart", {"budget.output_perplexity": 0.2})
