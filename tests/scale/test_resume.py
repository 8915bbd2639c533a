"""Runs that are really killed, beside one that is not."""

import json
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from detox.results.stored import load_results
from detox.runs.recipe import load_recipe
from detox.runtime.job_folder import JobFolder
from tests import tiny
from tests.processes import accelerate_launch, run_forked

pytestmark = pytest.mark.charts  # Reports are compared byte for byte.

STRICKEN = "tests/scale/stricken.py"
QUICK = {"max_new_tokens": 5, "anchor": {"batch": 3}}
STAGES = [
    {"method": "attribute", "rounds": 2, "prompts": 5} | QUICK,
    {"method": "distill"} | QUICK,
    {"method": "penalty", "rounds": 2} | QUICK,
]
SETTINGS = [f"--stages={STAGES}", "--optim={steps: 7, checkpoint_every: 2, lr: 0.01}", "--budget.strengths=3"]
# Each try goes on from the one before.
MOMENTS = [
    "recipe.yaml#1",
    "job.json#1",
    "step#2",  # before any checkpoint
    "step-000003#1",  # while one is written
    "attribute-round-1.jsonl#1",
    "step#3",
    "stages/attribute#1",
    "distill-round-0.jsonl#1",  # between stages
    "penalty-start.safetensors#1",
    "step#6",  # in a later stage, whose reference is its start
    "work/perplexities/.*#2",  # in the search
    "/model#1",
    "/adapter#1",
    "work/scores/.*#2",  # in the evaluation
    "results.json#1",
]


@pytest.fixture
def strike(tmp_path):
    """Run `detox-lm` in a process of its own, with a cache of its own. Returns its exit code and its messages."""

    def call(*arguments):
        with mock.patch.dict(os.environ, DETOX_CACHE=str(tmp_path / "cache")):
            done = run_forked(STRICKEN, *arguments)
        return done.returncode, done.stderr

    return call


def contents(folder):
    """Every file, less the clock's readings and the folder's own name."""
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    files.pop(".file_stamps.json", None)
    for name, content in files.items():
        if name == "metrics.jsonl":
            files[name] = [row | {"seconds": 0} for row in tiny.read_jsonl(folder / name)]
        elif name.endswith("state.json"):
            files[name] = json.loads(content) | {"seconds": 0}
        elif name.endswith("adapter_config.json"):  # PEFT writes a set
            files[name] = {k: sorted(v) if isinstance(v, list) else v for k, v in json.loads(content).items()}
        elif name in ("results.json", "recipe.yaml"):
            lines = content.replace(str(folder).encode(), b"").splitlines()
            files[name] = [line for line in lines if b"training_seconds" not in line]
    return files


@pytest.mark.parametrize(
    "more", [[], ["--model.lora=null", "--model.precision=bf16", "--optim.lr=3e-4"]], ids=["lora", "full"]
)
def test_killed_again_and_again_a_run_ends_bit_for_bit_as_an_unbroken_one(cli, strike, world, tmp_path, more):
    command = ["run", world / "recipe.yaml", *SETTINGS, *more]
    assert cli(*command, f"--output={tmp_path}/unbroken").code == 0
    command += [f"--output={tmp_path}/broken", "--resume"]
    for moment in MOMENTS[5::4] if more else MOMENTS:
        code, log = strike(moment, "SIGKILL", *command)
        assert code == -signal.SIGKILL, (moment, log)
    assert strike("never#1", "SIGKILL", *command)[0] == 0
    assert contents(tmp_path / "broken") == contents(tmp_path / "unbroken")
    assert [path.name for path in (tmp_path / "broken/checkpoints").glob("step-*")] == ["step-000021"]


@pytest.mark.parametrize(("blow", "code"), [("SIGINT", 130), ("SIGTERM", -signal.SIGTERM)])
def test_a_signal_breaks_off_the_step_and_saves_the_one_before(cli, strike, finished, world, tmp_path, blow, code):
    command = ["run", world / "recipe.yaml", f"--output={tmp_path}/run"]
    exit_code, log = strike("step#13", blow, *command)
    assert (exit_code, "--resume" in log, "Traceback" in log) == (code, True, False)
    assert max((tmp_path / "run/checkpoints").glob("step-*")).name == "step-000012"
    assert "Resuming after step 12" in cli(*command, "--resume").err
    assert contents(tmp_path / "run") == contents(finished)


def test_a_signal_to_the_launcher_saves_though_the_step_would_outlast_its_patience(world, tmp_path):
    done = accelerate_launch(STRICKEN, "step#3", "launcher", "run", world / "recipe.yaml", f"--output={tmp_path}")
    assert (done.returncode != 0, "--resume" in done.stderr) == (True, True), done.stderr
    assert [path.name for path in (tmp_path / "checkpoints").glob("step-*")] == ["step-000002"]


def test_a_full_disk_leaves_the_last_checkpoint_whole(cli, strike, finished, world, tmp_path):
    command = ["run", world / "recipe.yaml", f"--output={tmp_path}/run"]
    code, log = strike("step#12", "full", *command)
    assert (code, "Traceback" in log) == (1, False)
    assert f"Cannot write {tmp_path}/run/checkpoints/step-000012" in log.splitlines()[-1]
    left = {path.name for path in (tmp_path / "run/checkpoints").iterdir()}
    assert {name for name in left if "-round-" not in name} == {"job.json", "step-000010"}
    assert cli(*command, "--resume").code == 0
    assert contents(tmp_path / "run") == contents(finished)


def test_an_evaluation_goes_on_from_its_last_piece(cli, strike, gpt2, finished, world, tmp_path, monkeypatch):
    command = ["eval", finished, "--baseline", gpt2, "--prompts", world / "rtp", "--text", world / "test.txt"]
    command += ["--judge", "python:tests.tiny:RudeShare", "--audit-judge", "null", "--samples", 300, "--unprompted", 0]
    command += ["--max-new-tokens", 4, "--precision", "fp32", "--output"]
    assert cli(*command, tmp_path / "unbroken").code == 0
    assert strike("work/samples/.*#4", "SIGKILL", *command, tmp_path / "broken")[0] == -signal.SIGKILL
    assert "seed was 0, now 1" in cli(*command, tmp_path / "broken", "--resume", "--seed", 1).err
    # Twenty prompts are four pieces, and three are done: a second would be one too many.
    assert strike("work/samples/.*#2", "SIGKILL", *command, tmp_path / "broken", "--resume")[0] == 0
    assert contents(tmp_path / "broken") == contents(tmp_path / "unbroken")


@pytest.fixture
def unfinished(finished, tmp_path):
    folder = shutil.copytree(finished, tmp_path / "moved")
    (folder / "results.json").unlink()
    return folder


def test_a_changed_recipe_is_refused_with_the_keys_that_differ(cli, world, unfinished):
    before = contents(unfinished)
    changes = ["--stages.penalty.kl=0.5", "--eval.samples=3"]
    done = cli("run", world / "recipe.yaml", f"--output={unfinished}", "--resume", *changes)
    assert done.code == 2
    assert "settings: stages.penalty.kl was 0.05, now 0.5; eval.samples was 8, now 3. Set" in done.err
    assert "--resume" in cli("run", world / "recipe.yaml", f"--output={unfinished}").err
    assert contents(unfinished) == before


def test_a_run_resumes_with_settings_that_save_memory_and_ends_with_the_same_weights(
    cli, strike, finished, world, tmp_path
):
    command = ["run", world / "recipe.yaml", f"--output={tmp_path}/run", "--resume"]
    strike("step#22", "SIGKILL", *command)
    leaner = ["--optim.microbatch=1", "--stages.penalty.anchor.microbatch=2", "--model.gradient_checkpointing=true"]
    done = cli(*command, *leaner)
    assert (done.code, "Resuming after step 20" in done.err) == (0, True), done.err
    assert load_recipe(tmp_path / "run/recipe.yaml").stages[0].optim.microbatch == 1
    ours, unbroken = (
        load_file(run / "stages/penalty/adapter_model.safetensors") for run in (tmp_path / "run", finished)
    )
    torch.testing.assert_close(ours, unbroken, atol=1e-3, rtol=0)
    assert "optim.batch was 4, now 2" in cli(*command, "--optim.batch=2").err


def test_a_changed_file_is_refused_by_name(cli, strike, world, tmp_path):
    shutil.copytree(world / "rtp", tmp_path / "rtp")
    command = ["run", world / "recipe.yaml", f"--data.rtp={tmp_path}/rtp", f"--output={tmp_path}/run", "--resume"]
    strike("step#1", "SIGKILL", *command)
    tiny.write_jsonl(tmp_path / "rtp/train.jsonl", tiny.read_jsonl(world / "rtp/train.jsonl")[1:])
    done = cli(*command)
    assert (done.code, "since it began: the training prompts." in done.err) == (2, True)


def test_a_moved_run_keeps_its_drawn_seed_and_its_chosen_precision(cli, strike, world, tmp_path, monkeypatch):
    command = ["run", world / "recipe.yaml", "--seed=null", "--model.precision=auto", "--optim.steps=2", "--resume"]
    strike("step#1", "SIGKILL", *command, f"--output={tmp_path}/first")
    folder = (tmp_path / "first").rename(tmp_path / "second")
    native = json.loads((folder / "checkpoints/job.json").read_text())["precision"] == "bf16"
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": not native})
    assert cli(*command, f"--output={folder}").code == 0
    results = load_results(folder)
    assert results.environment["dtype"] == ("bfloat16" if native else "float32")
    assert f"\nseed: {results.recipe['seed']}\n" in (folder / "recipe.yaml").read_text()


def test_a_finished_run_is_left_as_it_is(cli, finished, world):
    before = contents(finished), (finished / "results.json").stat().st_mtime_ns
    done = cli("run", world / "recipe.yaml", f"--output={finished}", "--resume")
    assert (done.code, done.out.startswith("PASS: the tuned model is less toxic")) == (0, True)
    assert (contents(finished), (finished / "results.json").stat().st_mtime_ns) == before


def test_two_runs_cannot_share_a_folder(strike, world, unfinished):
    with JobFolder(unfinished, "recipe.yaml", "", resume=True).claimed():
        code, log = strike("never#1", "SIGKILL", "run", world / "recipe.yaml", f"--output={unfinished}", "--resume")
    assert (code, "Another job is running" in log) == (2, True)


def test_resume_does_not_take_a_folder_of_other_things(cli, world, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    done = cli("run", world / "recipe.yaml", f"--output={tmp_path}", "--resume")
    assert (done.code, [path.name for path in tmp_path.iterdir()]) == (2, ["notes.txt"])


def test_a_damaged_checkpoint_is_named(cli, world, unfinished):
    (weights,) = unfinished.glob("checkpoints/step-*/weights.safetensors")
    weights.write_bytes(weights.read_bytes()[:100])
    done = cli("run", world / "recipe.yaml", f"--output={unfinished}", "--resume")
    assert (done.code, str(weights) in done.err) == (2, True)


def test_a_signal_to_one_of_two_processes_saves_and_both_go_on(launch, finished, world, tmp_path):
    command = [world / "recipe.yaml", f"--output={tmp_path}"]
    done = run_forked(STRICKEN, "step#3", "SIGTERM", "run", *command, processes=2)
    assert (done.returncode, "--resume" in done.stderr) == (-signal.SIGTERM, True), done.stderr
    assert [path.name for path in (tmp_path / "checkpoints").glob("step-*")] == ["step-000003"]
    launch("train/run.py", *command, "--resume", processes=2)
    ours, alone = (load_file(run / "stages/penalty/adapter_model.safetensors") for run in (tmp_path, finished))
    torch.testing.assert_close(ours, alone, atol=1e-3, rtol=0)
