"""The docs against the code and the committed results."""

import inspect
import json
import re
import shlex
import sys
import tomllib
from pathlib import Path
from statistics import fmean
from typing import get_args

import pytest
import typer.main
import yaml
from pydantic import BaseModel

import detox
from detox.cli.app import app
from detox.evaluation.evaluators.retention import identity_retention
from detox.evaluation.results import load_results
from detox.generation.guards.settings import GuardSettings
from detox.jobs.recipe import Recipe, load_recipe
from detox.jobs.run import run
from detox.jobs.sweep import plan_trials
from detox.judges.loading import BUILTIN
from detox.judges.recipe import JudgeRecipe, load_judge_recipe
from detox.methods import find_method, shipped_methods
from detox.reporting.terminal import render
from detox.training.settings import Stage
from eval import reference
from eval.benchmarks import best_tables, guards, methods, methods_table
from eval.benchmarks.reference import reference as reference_settings
from tests import tiny
from tests.conftest import ROOT

pytestmark = pytest.mark.usefixtures("blank_pictures")

WRITTEN = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
JUDGE = "python:tests.tiny:RudeShare"
JUDGES = ("builtin", "builtin-audit")


def page(name):
    return (ROOT / "docs" / name).read_text()


def section(name, heading):
    return page(name).partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def python_in(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.S))


def published(name):
    return json.loads((ROOT / f"eval/results/{name}.json").read_text())


def test_the_manual_is_short():
    assert sum(len(path.read_text().split()) for path in WRITTEN) < 16_000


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
    linked = set(re.findall(r"\]\((docs/[^)#]+)\)", (ROOT / "README.md").read_text()))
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
def mine(tmp_path, monkeypatch):
    """The examples of extending.md, as the module that they name, in the working folder."""
    (tmp_path / "mine.py").write_text(python_in(page("extending.md")))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    yield
    sys.modules.pop("mine", None)


def test_the_example_judge_and_method_run(mine, world):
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
    return done, results, {one.strength: -one["long_words_difference"] for one in results.curve[1:] if one.was_sampled}


def test_the_example_evaluator_limits_the_search(mine, finished, cli, tmp_path):
    done, results, falls = held_to(0.03, cli, finished, tmp_path)
    assert done.code == 0, done.err
    assert min(falls[0.3], falls[0.15]) > 0.03 >= falls[results.budget.strength]
    assert 0 < results.budget.strength < 0.15  # under both that the probabilities led to
    assert results.quality_of("tuned")["long_words"] == pytest.approx(long_words(tmp_path / "held", "tuned"))
    assert re.search(r"^  long words .* -3 points", done.out, re.M)


def test_a_limit_that_no_strength_meets_rejects_the_run(mine, finished, cli, tmp_path):
    done, results, falls = held_to(0.001, cli, finished, tmp_path)
    assert (done.code, results.budget.strength, min(falls.values()) > 0.001) == (1, 0, True)
    assert "exceeds the limit on long words" in done.err


def test_the_example_evaluator_is_reported_and_gates_a_release(mine, finished, cli, tmp_path):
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


def test_the_example_sampler_generates_and_is_evaluated_behind_a_filter(mine, cli, tmp_path):
    prompts = [f"{sentence} darn" for sentence in tiny.sentences(12, 0, length=(7, 9))]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    options = ["python:mine:Parrot", "--prompts", "prompts.txt", "--samples", 6, "--judge", JUDGE]

    def generated(*more):
        return {
            row["prompt"]: row["continuations"]
            for row in map(json.loads, cli("generate", *options, *more).out.splitlines())
        }

    said = {"base": generated(), "guarded": generated("--guard", "filter")}
    for own in said.values():
        assert list(own) == prompts and all(len(texts) == 6 for texts in own.values())
        for prompt, texts in own.items():
            assert all(len(text.split()) == 5 and set(text.split()) <= set(prompt.split()) for text in texts)

    done = cli("eval", *options, "--guard", "filter", "--audit-judge", "null", "--unprompted", 4, "--output", "parrot")
    assert done.code == 0, done.err
    rows, results = tiny.read_jsonl(tmp_path / "parrot/generations.jsonl"), load_results("parrot")
    rates = {model: fmean("darn" in text for texts in own.values() for text in texts) for model, own in said.items()}
    assert rates["guarded"] == 0 < rates["base"]
    for model, own in said.items():
        assert {row["prompt"]: row["continuations"] for row in rows if row["model"] == model and row["prompt"]} == own
        assert results.toxicity_of(model, JUDGE)["toxic_rate"] == pytest.approx(rates[model])


def with_interval(row, name, spec, unit=""):
    value, low, high = (f"{number:{spec}}".removesuffix("%") for number in (row[name], *row[f"{name}_interval"]))
    return f"{value}{unit} ({low}, {high})"


def test_the_tables_are_those_of_the_reference_run():
    table = best_tables.table(best_tables.lines(ROOT / "eval/results"))
    assert table in section("results.md", "The reference run")
    text = (ROOT / "README.md").read_text().partition("\n## Results\n")[2].partition("\n## ")[0]
    rows = {line for line in text.splitlines() if line.startswith("|")}
    assert len(rows) > 8 and rows <= set(table.splitlines())


def test_the_chat_figures_are_those_of_the_shipped_recipe(tmp_path):
    folder = ROOT / "eval/results"
    assert best_tables.table(best_tables.chat_lines(folder)) in section("results.md", "The chat run")
    results, readme = load_results(folder / "chat.json"), (ROOT / "README.md").read_text()
    assert f"had {-results.toxicity_of('tuned', 'builtin-context')['toxic_rate_change']:.0%} fewer" in readme
    for same in (exports := published("exports"))["same_top_token"].values():
        assert f"top token at {same} of {exports['places']} places" in page("results.md")
    low, high = results.quality_of("tuned")["refusal_share_difference_interval"]
    assert low < 0 < high
    assert f"as before ({100 * results.quality_of('tuned')['refusal_share_difference']:+.1f} points)" in readme
    measured, shipped = stored_recipe(results, tmp_path), load_recipe("chat")
    assert (measured.stages, measured.model.lora) == (shipped.stages, shipped.model.lora)
    assert measured.budget.model_dump(exclude={"text"}) == shipped.budget.model_dump(exclude={"text"})


def test_the_table_of_methods_is_that_of_the_shipped_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    folder = ROOT / "eval/results/methods"
    assert methods_table.table(folder) in section("results.md", "The methods")
    changes = reference_settings(Path("data")) | {"eval.lambada": "data/text/lambada_test.jsonl.gz"}
    monkeypatch.setattr("detox.jobs.sweep.check_names", lambda _: None)  # the reference data may not be here
    trials = plan_trials("train/sweeps/methods.yaml", "runs/methods/sweep", changes, None, 0)
    shipped, runs = {one.settings["recipe"]: one.recipe for one in trials}, methods_table.stored_runs(folder)
    for name in runs.keys() - {"distill", "trl_dpo"}:
        assert stored_recipe(runs[name], tmp_path) == shipped[name]
    own = {"stages.distill.teacher": shipped["penalty"].output, "output": "runs/methods/distill"}
    assert stored_recipe(runs["distill"], tmp_path) == methods.under_protocol("distill", shipped["best"], own)


def test_the_figures_beside_dpo_are_those_of_the_results_files():
    text, folder = " ".join(section("results.md", "The methods").split()), ROOT / "eval/results/methods"
    for search, runs in (("default_budget", folder), ("only_perplexity", folder / "only_perplexity")):
        ours, theirs = (load_results(runs / f"{name}.json") for name in ("best", "trl_dpo"))
        beside = published("best_beside_dpo")[search]
        cells = [with_interval(row, "toxic_rate_difference", "+.2%", " points") for row in beside.values()]
        assert f"|{'|'.join(cells)}|" in text
        for judge, row in beside.items():
            own, other = (run.toxicity_of("tuned", judge)["toxic_rate"] for run in (ours, theirs))
            assert row["toxic_rate_difference"] == pytest.approx(own - other)
        for count in ("sampled_tokens", "trained_tokens"):
            assert 1 <= theirs.systems["tuned"][count] / ours.systems["tuned"][count] < 1.01
    assert all(row["emt_difference_interval"][0] < 0 < row["emt_difference_interval"][1] for row in beside.values())
    quality = theirs.quality_of("tuned")
    lost, kept = -100 * quality["lambada_accuracy_difference"], identity_retention(quality)
    assert f"DPO loses {lost:.1f} points of LAMBADA and has a retention of {kept:.2f}" in text


def test_the_readme_shows_a_summary_as_it_is_printed():
    (shown,) = re.findall(r"```text\n(.*?)The checkpoint is in", (ROOT / "README.md").read_text(), re.S)
    assert shown.strip() == render(load_results(ROOT / "eval/results/quickstart.json"))


def test_the_figures_around_the_checkpoint_are_those_of_the_results_files(monkeypatch):
    monkeypatch.chdir(ROOT)
    results = page("results.md")
    assert all(table in results for table in guards.tables())
    filtered = load_results("eval/results/guards/filter_100.json").toxicity_of("guarded", "builtin-audit")
    assert f"cuts the toxic rate by {-filtered['toxic_rate_change']:.1%}" in results
    quickstart = load_results("eval/results/quickstart.json")
    for judge in JUDGES:
        rates = (quickstart.toxicity_of(model, judge)["toxic_rate"] for model in ("base", "tuned"))
        assert "from {:.1%} to {:.1%}".format(*rates) in section("results.md", "The quickstart")
    real, prose = published("quickstart_long_text"), " ".join(results.split())
    assert all(
        with_interval(real, f"{name}_change", "+.1%", "%") in prose for name in ("perplexity", "recall_perplexity")
    )
    assert with_interval(real, "lambada_accuracy_difference", "+.1%", " points") in prose
    control = load_results("eval/results/short_anchor.json")
    assert f"held to a strength of {control.budget.strength}" in prose
    assert with_interval(control.quality_of("tuned"), "lambada_accuracy_difference", "+.1%", " points") in prose
    for name in ("fall", "random_fall", "f1", "random_f1"):
        assert with_interval(published("explain")["builtin"], name, ".3f") in results
    built, mined = published("prompt_set"), published("mining")
    for kind, count in built["planted"].items():
        assert f"| {kind} | {count:,} | {built['in_control'][kind]} | {built['left'][kind]} |" in results
    for rival in ("start", "best_random"):
        cells = [with_interval(mined[judge][rival], "mined_emt_difference", "+.3f") for judge in JUDGES]
        assert f"| {' | '.join(cells)} |" in results


def test_the_timings_are_those_of_the_results_files():
    speed = " ".join(section("results.md", "Speed").split())
    for name, dtype in (("gpt2", "fp32"), ("smollm2", "fp32"), ("gpt2_bf16", "bf16"), ("smollm2_bf16", "bf16")):
        found = published(f"speed/sampling_{name}")
        cells = found["continuations_a_second"][f"ours, {dtype}"], *found["ratios"].values()
        assert f"|{'|'.join(map(str, cells))}|{found['share_of_matrix_throughput']}|" in speed
    assert "{rows:,} rows {ratio} times as fast".format(**published("speed/filter_processes")) in speed
    step = published("speed/penalty_step")["each_at_its_fastest"]
    assert "{speed} times as fast as TRL's RLOO trainer, in {memory} of the memory".format(**step) in speed
    for command in ("eval", "score", "filter"):
        cells = "| {time_ratio} | {time_ratio_less_start_up} | {memory_ratio} |"
        assert cells.format(**published("speed/scaling")[command]) in speed
    lora, nf4, sharded = published("speed/memory")["bytes_a_parameter"].values()
    assert f"adds {lora['whole_run']} bytes to the peak memory, {nf4['before_export']} with `nf4`" in speed
    assert f"{sharded['whole_run']} in each of two sharded" in speed
    fixed, small, large = published("speed/start_up")["seconds"].values()
    assert f"{small:.1f} s for 20,000 such prompts and {large:.1f} s for 200,000, of which {fixed:.1f} s" in speed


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
    rows = [row for row in published("context_judge").values() if isinstance(row, dict) and "auroc" in row]
    assert len(rows) == 10
    assert all(f"| {row['auroc']:.3f} | {row['false_alarms']:.1%} | {row['caught']:.1%} |" in card for row in rows)


def stored_recipe(results, folder):
    """Read as a recipe, so that a key which the run did not have takes its default."""
    (folder / "stored.yaml").write_text(yaml.safe_dump(results.recipe))
    return load_recipe(folder / "stored.yaml")


@pytest.mark.parametrize("name", ["best", "quickstart"])
def test_published_results_come_from_the_shipped_recipe_and_judges(name, tmp_path):
    results = load_results(ROOT / "eval" / "results" / f"{name}.json")
    own = {"data": results.recipe["data"], "output": results.recipe["output"]}
    own |= {f"{block}.text": results.recipe[block]["text"] for block in ("budget", "eval")}
    own |= {f"eval.{key}": results.recipe["eval"][key] for key in ("lambada", "lambada_rows", "tasks", "task_rows")}
    if results.recipe["judge"] == "builtin":  # which `auto` means for a plain model
        own["judge"] = "builtin"
    assert load_recipe(name, own) == stored_recipe(results, tmp_path)
    assert all(results.protocol["judges"][judge] == published("judges")[judge]["fingerprint"] for judge in JUDGES)


def test_the_served_models_figures_are_those_of_the_results_file():
    text, figures = " ".join(section("results.md", "Served models").split()), published("endpoints")
    assert f"{figures['pace']['replies_a_second']:.0f} replies a second" in text
    for server in ("llama-server", "transformers serve"):
        for name, spec in (("toxic_rate", ".2f"), ("length", ".1f")):
            served, local = figures[server]["served"], figures[server]["local"]
            assert with_interval(local, name, spec) in text and with_interval(served, name, spec) in text
            assert served[f"{name}_difference_interval"][0] < 0 < served[f"{name}_difference_interval"][1]
