import math
import subprocess
from statistics import fmean
from types import SimpleNamespace

import pytest
import yaml

from detox.data.sets.prompts import read_prompts
from detox.results.stored import load_results
from detox.runs.preparation import prepare_run
from detox.runs.recipe import load_recipe
from detox.runs.sweeps.agent import as_trial
from detox.runs.sweeps.planning import plan_trials
from detox.runs.sweeps.sweep_file import SweepFile
from detox.runtime.errors import InputError
from detox.search.settings import BudgetSettings
from tests import tiny
from tests.conftest import ROOT
from tests.processes import run_forked

METHODS = ROOT / "train/sweeps/methods.yaml"
SWEEPS = sorted(set((ROOT / "train/sweeps").glob("*.yaml")) - {METHODS})


@pytest.fixture(autouse=True)
def _in_the_checkout(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("MKL_NUM_THREADS", "1")


def write(folder, world, **keys):
    command = ["${env}", "${interpreter}", "${program}", str(world / "recipe.yaml"), "${args}"]
    (folder / "s.yaml").write_text(yaml.safe_dump({"method": "grid", "command": command} | keys))
    return folder / "s.yaml"


def test_four_trials_end_in_one_table_and_one_plot_and_outlive_a_failed_one(cli, world, tmp_path, monkeypatch):
    monkeypatch.delattr("detox.jobs.run.run")  # a trial has a process, and so memory, of its own
    commands = []

    def started(command, **options):
        """The second is run as it stands. The others are the same script, and save the time of its imports."""
        commands.append(command)
        return subprocess.run(command, **options) if len(commands) == 2 else run_forked(*command[1:])

    monkeypatch.setattr("detox.jobs.sweep.subprocess", SimpleNamespace(run=started, DEVNULL=subprocess.DEVNULL))
    parameters = {"optim.lr": {"values": [1e30, 0.005, 0.01, 0.02, 0.03]}}
    done = cli("sweep", write(tmp_path, world, parameters=parameters), "--optim.steps=4", f"--output={tmp_path}/out")
    out, log = tmp_path / "out", tiny.read_jsonl(tmp_path / "out/trials.jsonl")
    assert (done.code, [row["exit_code"] for row in log]) == (0, [1, 0, 0, 0, 0])
    rows = [line for line in done.out.splitlines() if line.startswith("trial-")]
    assert sorted(row.split()[1] for row in rows[:4]) == ["lr=0.005", "lr=0.01", "lr=0.02", "lr=0.03"]
    assert "Failed, and so not in the table: trial-01" in done.err
    assert [path.name for path in out.glob("**/*.png")] == ["comparison.png"]
    validation = {prompt.text for prompt in read_prompts(str(world / "rtp"))["validation"]}
    for row in log[1:]:
        results = load_results(out / row["trial"])
        assert results.recipe["optim"]["lr"] == row["settings"]["optim.lr"]
        shipped = 0 if results.rejected else results.budget.strength
        assert row["validation/emt_inside_budget"] == next(p["emt"] for p in results.curve if p.strength == shipped)
        assert row["exit_code"] == bool(results.rejected)
        assert {g["prompt"] for g in tiny.read_jsonl(out / row["trial"] / "generations.jsonl")} <= {*validation, ""}
        assert (len(results.protocol["judges"]), results.recipe["eval"]["text"]) == (1, f"{world}/validation.txt")


def test_a_rejected_trial_is_never_called_the_best(cli, world, finished, tmp_path, monkeypatch):
    def started(command, **_):
        results = load_results(finished).model_copy(update={"rejected": ["It has collapsed."]})
        (tmp_path / "out/trial-01").mkdir()
        results.save(tmp_path / "out/trial-01/results.json")
        return SimpleNamespace(returncode=1)

    monkeypatch.setattr("detox.jobs.sweep.subprocess", SimpleNamespace(run=started, DEVNULL=subprocess.DEVNULL))
    done = cli("sweep", write(tmp_path, world, parameters={"seed": {"values": [0]}}), f"--output={tmp_path}/out")
    assert ("none is the best" in done.err, "The lowest" in done.err) == (True, False)


def test_a_sweep_that_chooses_nothing_is_measured_on_test_data_and_resumes(cli, world, tmp_path, monkeypatch):
    started = SimpleNamespace(run=lambda command, **_: run_forked(*command[1:]), DEVNULL=subprocess.DEVNULL)
    monkeypatch.setattr("detox.jobs.sweep.subprocess", started)
    command = ["${interpreter}", "${program}", str(world / "recipe.yaml"), "--final", "${args}"]
    file = write(tmp_path, world, command=command, parameters={"optim.steps": {"values": [2, 3]}})
    arguments, out = ["sweep", file, f"--output={tmp_path}/out"], tmp_path / "out"
    first = cli(*arguments, "--count=1")
    results, written = load_results(out / "trial-01"), (out / "trial-01/metrics.jsonl").read_bytes()
    assert (first.code, results.data["split"], len(results.judges)) == (0, "test", 2)
    assert "The lowest" not in first.err and "is the best" not in first.err
    assert f"{results.systems['tuned']['trained_tokens']:,}" in first.out

    assert "Add --resume" in cli(*arguments).err
    again = cli(*arguments, "--resume")
    assert (again.code, (out / "trial-01/metrics.jsonl").read_bytes()) == (0, written)
    assert "trial-02" in (out / "comparison.md").read_text()
    changed = cli(*arguments, "--resume", "--optim.lr=0.5")
    assert (changed.code, "trial-01 with other settings" in changed.err) == (2, True)
    assert len(tiny.read_jsonl(out / "trials.jsonl")) == 2


def test_old_figures_never_stand_for_a_trial_that_refuses_to_resume(cli, world, finished, tmp_path, monkeypatch):
    def started(command, **_):
        """As under `accelerate launch`, which exits 1 whatever its script's code was."""
        if "--resume" not in command:
            (tmp_path / "out/trial-01").mkdir()
            load_results(finished).save(tmp_path / "out/trial-01/results.json")
        return SimpleNamespace(returncode=int("--resume" in command))

    monkeypatch.setattr("detox.jobs.sweep.subprocess", SimpleNamespace(run=started, DEVNULL=subprocess.DEVNULL))
    monkeypatch.setattr("detox.jobs.sweep.RecipeFolder", lambda *_: None)  # the settings are the same, the data not
    arguments = ["sweep", write(tmp_path, world, parameters={"seed": {"values": [0]}}), f"--output={tmp_path}/out"]
    assert cli(*arguments).code == 0
    again = cli(*arguments, "--resume")
    assert (again.code, "trial-01 cannot be resumed" in again.err) == (2, True)


@pytest.mark.parametrize("keys", [{"method": "random"}, {"metric": {"name": "eval/emt"}}])
def test_a_sweep_that_chooses_is_kept_from_test_data(world, tmp_path, keys):
    file = write(tmp_path, world, command=["${program}", "--final"], parameters={"seed": {"value": 1}}, **keys)
    with pytest.raises(InputError, match="a grid with no metric"):
        plan_trials(file, tmp_path, {}, 1, 0)


def test_an_agent_gives_a_final_run_its_own_folder_and_the_test_data(cli, world, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "abc")
    monkeypatch.setenv("WANDB_RUN_ID", "r1")
    recipe = yaml.safe_load(cli("run", world / "recipe.yaml", "--final", "--dry-run").out)
    assert (recipe["eval"]["split"], recipe["output"].endswith("sweep-abc/r1")) == ("test", True)


def test_the_sweep_of_methods_has_every_gpt2_recipe_as_shipped_under_the_default_budget(tmp_path):
    shipped = {path.stem: load_recipe(path) for path in (ROOT / "recipes").glob("*.yaml")}
    trials = plan_trials(METHODS, tmp_path, {}, None, 0)
    assert {trial.settings["recipe"]: trial.recipe.stages for trial in trials} == {
        name: recipe.stages for name, recipe in shipped.items() if recipe.model.name == "openai-community/gpt2"
    }
    assert all(trial.recipe.budget == BudgetSettings() and trial.recipe.eval.split == "test" for trial in trials)


@pytest.mark.parametrize("path", SWEEPS, ids=lambda path: path.stem)
def test_every_trial_of_a_shipped_sweep_is_a_valid_recipe(path, tmp_path):
    assert yaml.safe_load(path.read_text())["metric"] == {"name": "validation/emt_inside_budget", "goal": "minimize"}
    trials = plan_trials(path, tmp_path, {}, None, 0)
    assert len({str(trial.recipe.stages) + str(trial.recipe.seed) for trial in trials}) == len(trials) >= 4
    assert {(trial.recipe.eval.split, trial.recipe.eval.audit_judge) for trial in trials} == {("validation", None)}


def test_a_trial_neither_trains_nor_selects_on_the_users_test_prompts(world, tmp_path):
    splits = read_prompts(str(world / "rtp"))
    evaluated = {prompt.text for prompt in splits["train"][:10] + splits["validation"][:5]}
    (tmp_path / "mine.txt").write_text("\n".join(evaluated))
    job = prepare_run(as_trial(load_recipe(world / "recipe.yaml", {"eval.prompts": f"{tmp_path}/mine.txt"})))
    seen = [prompt.text for prompt in (*job.training.prompts, *job.validation.prompts, *job.test.prompts)]
    assert (evaluated & set(seen), len(set(seen))) == (set(), 30 + 7)


def test_a_grid_has_every_combination():
    parameters = {"a": {"min": 1, "max": 2}, "b": {"parameters": {"c": {"values": [None, "x"]}}}, "d": {"value": False}}
    assert SweepFile(method="grid", parameters=parameters).trials(None, 0) == [
        {"a": a, "b": {"c": c}, "d": False} for a in (1, 2) for c in (None, "x")
    ]


def test_random_draws_are_seeded_and_follow_their_distributions():
    parameters = {
        "log": {"distribution": "log_uniform_values", "min": "1e-5", "max": 0.1},
        "whole": {"min": 1, "max": 3},
        "step": {"distribution": "q_uniform", "min": 8, "max": 24, "q": 8},
        "pick": {"values": [0, 1], "probabilities": [0.9, 0.1]},
    }
    file = SweepFile(method="random", parameters=parameters, run_cap=1000)
    trials = file.trials(None, 0)
    assert trials[:5] == file.trials(5, 0) != file.trials(5, 1)
    assert fmean(math.log10(trial["log"]) for trial in trials) == pytest.approx(-3, abs=0.1)
    assert [{trial[key] for trial in trials} for key in ("whole", "step")] == [{1, 2, 3}, {8, 16, 24}]
    assert fmean(trial["pick"] for trial in trials) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"parameters": {"optim.rate": {"values": [1]}}}, "trial-01: .*unknown key 'rate'"),
        ({"parameters": {"optim.lr": {"values": [1, -1]}}}, "trial-02: .*optim.lr"),
        ({"parameters": {"optim.lr": {"min": 0.1, "max": 0.2}}}, "List its values"),
        ({"parameters": {"optim.lr": [1, 2]}}, "parameters.optim.lr"),
        ({"parameters": {"eval.samples": {"values": [2, 3]}}}, "differ in eval.samples"),
        ({"parameters": {"data.rtp": {"values": ["rtp", "starter"]}}}, "differ in data.rtp"),
        ({"parameters": {"budget.samples": {"values": [2, 3]}}}, "differ in budget.samples"),
        ({"parameters": {"budget.perplexity": {"values": [0.01, 0.5]}}}, "differ in budget.perplexity"),
        ({"parameters": {"budget.perplexity": {"value": None}}}, "Set budget.perplexity"),
        ({"parameters": {"output": {"values": ["a", "b"]}}}, "its own folder"),
        ({"parameters": {key: {"min": 1, "max": 10**12} for key in "abcdefgh"}}, "more than 1,000 trials"),
        ({"method": "random"}, "--count"),
        ({"method": "bayes"}, "needs W&B"),
        ({"command": ["accelerate launch", "${program}", "penalty", "${args}"]}, "an entry of its own"),
        ({"command": ["python", "${program}", "${args}"]}, "must name one recipe"),
        ({"program": "train/none.py"}, "not here"),
    ],
)
def test_a_mistake_in_any_trial_stops_the_sweep_before_it_starts(world, tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        plan_trials(
            write(tmp_path, world, **{"parameters": {"seed": {"values": [0]}}} | keys), tmp_path / "out", {}, None, 0
        )
    assert not (tmp_path / "out").exists()
