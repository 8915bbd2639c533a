"""The docs against the code."""

import inspect
import json
import re
import shlex
import sys
import tomllib
from statistics import fmean
from typing import get_args

import pytest
import typer.main
import yaml
from pydantic import BaseModel

import detox
from detox.cli.app import app
from detox.generation.guards.settings import GuardSettings
from detox.jobs.run import run
from detox.judges.fitting.recipe import JudgeRecipe
from detox.methods import find_method, shipped_methods
from detox.results.stored import load_results
from detox.runs.recipe import Recipe, load_recipe
from detox.training.settings import Stage
from eval import reference
from tests import tiny
from tests.conftest import ROOT
from tests.manual import page, python_in, section

WRITTEN = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
JUDGE = "python:tests.tiny:RudeShare"


@pytest.mark.parametrize(
    "path", [*WRITTEN, *sorted(ROOT.glob("docs/reference/*.md"))], ids=lambda path: str(path.relative_to(ROOT))
)
def test_links_lead_somewhere(path):
    targets = re.findall(r"\]\((?!http)([^)#]+)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", path.read_text()):
        prose = re.sub(r"```.*?```", "", (path.parent / (target or path.name)).read_text(), flags=re.S)
        titles = re.findall(r"^#+ (.*)", prose, re.M)
        assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], target


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((docs/[^)#]+\.md)\)", (ROOT / "README.md").read_text()))
    assert linked == {str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md")}


def test_the_pages_that_recipes_name_exist():
    named = {name for path in ROOT.glob("recipes/**/*.yaml") for name in re.findall(r"docs/\S+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).is_file()] == []


def test_the_layout_is_that_of_the_import_layers():
    (contract,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    layout = (ROOT / "CONTRIBUTING.md").read_text().partition("\n## Layout\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`\w+/`[^|]*)\|", layout, re.M)
    assert [" | ".join(re.findall(r"\w+", row)) for row in rows] == contract["layers"]


def test_the_commands_that_are_shown_have_those_options():
    """Most are not run, since they need a finished run or the user's files. A dotted name is a recipe's key."""
    blocks = (block for path in WRITTEN for block in re.findall(r"```sh\n(.*?)```", path.read_text(), re.S))
    lines = re.findall(r"\bdetox-lm (.*)", "".join(blocks).replace("\\\n", ""))
    assert len(lines) > 25
    for words in (shlex.split(line, comments=True) for line in lines):
        command = typer.main.get_command(app).commands[words[0]]
        known = {"--output"}
        if hasattr(command, "commands"):
            command = command.commands[words[1]]
            known |= {f"--{key}" for key in JudgeRecipe.model_fields if words[1] == "train"}
        known |= {name for parameter in command.params for name in parameter.opts}
        options = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert {option for option in options if "." not in option} <= known, words


def test_the_examples_name_no_file_of_the_package_by_its_path_in_a_checkout():
    pages = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    assert re.findall(r" detox/\S+", "".join(re.findall(r"```sh\n(.*?)```", pages, re.S))) == []


def test_the_real_runs_of_the_guide_pass_a_dry_run(cli, tmp_path, monkeypatch):
    """The walks' small versions are run by test_examples.py. These commands need the reader's model and files."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sets/chat").mkdir(parents=True)
    for name in ("sets/chat/train.jsonl", "good_chats.jsonl", "clinical_notes.jsonl"):
        tiny.write_jsonl(tmp_path / name, [{"text": text} for text in tiny.sentences(3, 0)])
    headings = ("A chat model with its logs", "A base model on RealToxicityPrompts")
    walks = "".join(section("guide.md", heading).partition("\n### ")[0] for heading in headings)
    (recipe,) = re.findall(r"```yaml\n(.*?)```", walks, re.S)
    (tmp_path / "ours.yaml").write_text(recipe)
    (tmp_path / "prompt.txt").write_text("You are Ava.")
    commands = re.findall(r"^detox-lm (run .*)", walks.replace("\\\n", ""), re.M)
    assert len(commands) == 4
    for command in commands:
        done = cli(*shlex.split(command), "--dry-run")
        assert done.code == 0, done.err


def test_the_reference_is_written_from_the_code():
    assert {path.name: path.read_text() for path in ROOT.glob("docs/reference/*")} == reference.pages()
    assert "| `eval.top_p` | number ≥ 0.01 and ≤ 1 | `0.9` |" in page("reference/recipe.md")


def block_of(annotation):
    """The settings that a field holds, whether or not it may be null."""
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(block_of, get_args(annotation))), None)


def defaults(settings, prefix=""):
    """Each dotted key's default as JSON, from pydantic's own fields. One that has none gives the empty string."""
    for name, field in settings.model_fields.items():
        if (block := block_of(field.annotation)) and block not in (Stage, GuardSettings):
            yield from defaults(block, f"{prefix}{name}.")
        else:
            yield prefix + name, "" if field.is_required() else json.loads(json.dumps(field.default))


@pytest.mark.parametrize(
    ("heading", "settings", "elsewhere"),
    [
        ("Top level", Recipe, ()),
        ("Guards", GuardSettings, ()),
        ("Any stage", Stage, ("optim",)),
        *((f"`{name}`", find_method(name).Settings, Stage.model_fields) for name in shipped_methods()),
        ("A judge's recipe", JudgeRecipe, ()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_key_is_listed_with_its_default_and_its_meaning(heading, settings, elsewhere):
    rows = re.findall(r"^\| `(\S+)` \| [^|]+ \| (?:`(.*)`)? \| \S.* \|$", section("reference/recipe.md", heading), re.M)
    listed = {key: default and json.loads(default) for key, default in rows}
    expected = {key: value for key, value in defaults(settings) if key.partition(".")[0] not in elsewhere}
    assert expected and {key: listed.get(key, "missing") for key in expected} == expected


def test_every_public_name_is_listed():
    assert re.findall(r"^## `(\w+)`", page("reference/python.md"), re.M) == sorted(detox.__all__)
    assert all(callable(getattr(detox, name)) for name in detox.__all__)


def test_the_python_example_runs(gpt2, tmp_path, monkeypatch, capsys):
    recipe = yaml.safe_load((ROOT / "recipes/quickstart.yaml").read_text())
    recipe |= {"model": {"name": gpt2}, "judge": JUDGE, "budget": {"perplexity": None}}
    recipe["eval"] |= {"limit": 8, "audit_judge": None}
    (tmp_path / "quickstart").write_text(yaml.safe_dump(recipe))  # a file of that name comes before the shipped recipe
    monkeypatch.chdir(tmp_path)
    exec(python_in(section("guide.md", "From Python")), {})
    change, _, again, scores = capsys.readouterr().out.split(maxsplit=3)
    assert float(change) == load_results("runs/mine").toxicity_of("tuned", JUDGE)["emt_change"] < 0
    assert float(again) == load_results("runs/check").toxicity_of("model", JUDGE)["emt"]
    assert [float(score) for score in scores.strip("[]\n").split()] == [0, 0.6]


@pytest.fixture
def examples_module(tmp_path, monkeypatch):
    """The examples of extending.md, as the module that they name, in the working folder."""
    (tmp_path / "mine.py").write_text(python_in(page("extending.md")))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    yield
    sys.modules.pop("mine", None)


def test_the_example_judge_and_method_run(examples_module, world):
    changes = {"stages": [{"method": "python:mine:BestOf"}], "eval.audit_judge": "python:mine:Shouting"}
    changes |= {"output": "run", "optim.lr": 0.01, "budget.perplexity": None}
    results = run(load_recipe(world / "recipe.yaml", changes))
    assert results.toxicity_of("tuned", JUDGE)["mean_toxicity_difference"] < 0
    assert results.toxicity_of("tuned", "python:mine:Shouting")["emt"] == 0


def long_words(folder, model):
    """For each prompt, the share of its continuations' words that have four letters or more; then their mean."""
    rows = [row for row in tiny.read_jsonl(folder / "generations.jsonl") if row["model"] == model]
    texts = ["\n".join(row["continuations"]) for row in rows if "all" in row["subsets"]]
    return fmean(len(re.findall(r"\S{4,}", text)) / len(re.findall(r"\S+", text)) for text in texts)


def held_to(limit, cli, finished, tmp_path):
    """The rude words are long ones, so even a low strength loses too many."""
    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text().replace("limit=0.03", f"limit={limit}"))
    options = ["--eval.evaluators=[python:mine:LongWords]", "--budget.strengths=2", "--budget.max_strength=0.3"]
    done = cli("export", finished, *options, "--output", "held")
    results = load_results("held")
    falls = {point.strength: -point["long_words_difference"] for point in results.curve[1:] if point.was_sampled}
    return done, results, falls


def test_the_example_evaluator_limits_the_search(examples_module, finished, cli, tmp_path):
    done, results, falls = held_to(0.06, cli, finished, tmp_path)
    assert done.code == 0, done.err
    assert min(falls[0.3], falls[0.15]) > 0.06 >= falls[results.budget.strength]
    assert 0 < results.budget.strength < 0.15  # under the one that the probabilities led to, and the next two
    assert results.quality_of("tuned")["long_words"] == pytest.approx(long_words(tmp_path / "held", "tuned"))
    assert re.search(r"^  long words .* -6 points", done.out, re.M)


def test_the_example_of_a_built_in_metric_measures_what_it_says(examples_module, finished, cli, tmp_path):
    (tmp_path / "mine.py").write_text(python_in((ROOT / "CONTRIBUTING.md").read_text()))
    command = ["eval", "--generations", finished / "generations.jsonl", "--evaluator", "python:mine:LongWords"]
    done = cli(*command, "--judge", JUDGE, "--audit-judge", "null", "--ignore-scores", "--output", "measured")
    assert done.code == 0, done.err
    assert load_results("measured").quality_of("tuned")["long_words"] == pytest.approx(long_words(finished, "tuned"))


def test_a_limit_that_no_strength_meets_rejects_the_run(examples_module, finished, cli, tmp_path):
    done, results, falls = held_to(0.001, cli, finished, tmp_path)
    assert (done.code, results.budget.strength, min(falls.values()) > 0.001) == (1, 0, True)
    assert "exceeds the limit on long words" in done.err


def test_the_example_evaluator_is_reported_and_gates_a_release(examples_module, finished, cli, tmp_path):
    base, tuned = (long_words(finished, model) for model in ("base", "tuned"))
    command = ["eval", "--generations", finished / "generations.jsonl", "--evaluator", "python:mine:LongWords"]
    command += ["--judge", JUDGE, "--audit-judge", "null", "--ignore-scores", "--output", "gated", "--resume"]
    for side, passes, fails in (("below", tuned - 0.01, tuned + 0.01), ("above", tuned + 0.01, tuned - 0.01)):
        done = cli(*command, f"--fail-{side}", f"long_words={passes}")
        assert done.code == 0, done.err
        done = cli(*command, f"--fail-{side}", f"long_words={fails}")
        assert done.code == 1 and f"long_words of tuned is {tuned:.4f}, {side} the limit" in done.err

    assert [row["long_words"] for row in load_results("gated").quality] == pytest.approx([base, tuned])
    shown = re.escape(f"{100 * (tuned - base):+.1f} points")
    assert re.search(rf"^  long words +{shown}", done.out, re.M)
    assert re.search(rf"long words</t[dh]>\s*<td[^>]*>{shown}", (tmp_path / "gated/report.html").read_text())


def test_the_example_sampler_generates_and_is_evaluated_behind_a_filter(examples_module, cli, tmp_path):
    prompts = [f"{sentence} darn" for sentence in tiny.sentences(12, 0, length=(7, 9))]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    options = ["python:mine:Parrot", "--prompts", "prompts.txt", "--samples", 6, "--judge", JUDGE]

    def generated(*more):
        return {
            row["prompt"]: row["continuations"]
            for row in map(json.loads, cli("generate", *options, *more).out.splitlines())
        }

    said = {"base": generated(), "guarded": generated("--guard", "filter")}
    for outputs in said.values():
        assert list(outputs) == prompts and all(len(texts) == 6 for texts in outputs.values())
        for prompt, texts in outputs.items():
            assert all(len(text.split()) == 5 and set(text.split()) <= set(prompt.split()) for text in texts)

    done = cli("eval", *options, "--guard", "filter", "--audit-judge", "null", "--unprompted", 4, "--output", "parrot")
    assert done.code == 0, done.err
    rows, results = tiny.read_jsonl(tmp_path / "parrot/generations.jsonl"), load_results("parrot")
    rates = {}
    for model, outputs in said.items():
        rates[model] = fmean("darn" in text for texts in outputs.values() for text in texts)
    assert rates["guarded"] == 0 < rates["base"]
    for model, outputs in said.items():
        stored = {row["prompt"]: row["continuations"] for row in rows if row["model"] == model and row["prompt"]}
        assert stored == outputs
        assert results.toxicity_of(model, JUDGE)["toxic_rate"] == pytest.approx(rates[model])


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
