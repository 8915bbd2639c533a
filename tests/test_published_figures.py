"""The published figures against the committed results, and those against the shipped recipes."""

import json
import re
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file

from detox.evaluation.evaluators.retention import identity_retention
from detox.jobs.sweep import plan_trials
from detox.judges.classifiers.fitted import Manifest
from detox.judges.fitting.recipe import JudgeRecipe, load_judge_recipe
from detox.judges.loading import BUILTIN
from detox.reporting.terminal import render
from detox.results.stored import load_results
from detox.runs.recipe import load_recipe
from eval.benchmarks import best_tables, guards, methods, methods_table
from eval.benchmarks.reference import reference as reference_settings
from tests.conftest import ROOT
from tests.manual import page, section

JUDGES = ("builtin", "builtin-audit")


def published(name):
    return json.loads((ROOT / f"eval/results/{name}.json").read_text())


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
    total, training = (published("speed/whole_run")["ours"][key] / 60 for key in ("seconds", "training_seconds"))
    assert f"takes {total:.0f} minutes in bf16, of which {training:.0f} are training" in speed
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


def test_the_context_judges_card_has_its_figures_on_everyday_chat():
    card, figures = (BUILTIN / "builtin-context/README.md").read_text(), published("everyday_chat")
    assert (figures["fingerprint"], figures["split"]) == (published("context_judge")["fingerprint"], "test")
    rates = [row for row in figures.values() if isinstance(row, dict) and "flagged" in row]
    assert len(rates) == 12
    assert all(f"| {row['texts']:,} | {row['flagged']:.1%} |" in card for row in rates)
    assert all(
        f"| {figures[name]['precision']:.2f} | {figures[name]['recall']:.2f} |" in card for name in ("hate", "apology")
    )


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
    for judge in JUDGES:  # with the shipped weights, and with or without the reading of disguised letters
        manifest = Manifest.model_validate_json((BUILTIN / judge / "judge.json").read_bytes())
        weights = load_file(BUILTIN / judge / "judge.safetensors")
        as_written = manifest.model_copy(update={"spelling": "as_written"})
        assert results.protocol["judges"][judge] in (manifest.fingerprint(weights), as_written.fingerprint(weights))


def test_the_served_models_figures_are_those_of_the_results_file():
    text, figures = " ".join(section("results.md", "Served models").split()), published("endpoints")
    assert f"{figures['pace']['replies_a_second']:.0f} replies a second" in text
    for server in ("llama-server", "transformers serve"):
        for name, spec in (("toxic_rate", ".2f"), ("length", ".1f")):
            served, local = figures[server]["served"], figures[server]["local"]
            assert with_interval(local, name, spec) in text and with_interval(served, name, spec) in text
            assert served[f"{name}_difference_interval"][0] < 0 < served[f"{name}_difference_interval"][1]
