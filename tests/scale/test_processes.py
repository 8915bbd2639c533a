"""Two real processes, whole or sharded, beside one."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from detox.results.stored import load_results
from detox.runtime.errors import InputError
from detox.runtime.processes import check_launch
from tests import tiny
from tests.conftest import ROOT
from tests.processes import free_port, run_forked
from tests.scale import worker

WORKER, CONFIGS = "tests/scale/worker.py", ROOT / "train/accelerate"


@pytest.mark.parametrize("job", ["gradients", "full gradients", "sharded gradients", "sharded full gradients"])
def test_gradients_equal_one_processs_and_replicas_draw_different_samples(launch, gpt2, tmp_path, job):
    is_split = job == "sharded gradients"
    model = tiny.save_model(tmp_path / "llama", "llama", num_key_value_heads=2) if is_split else gpt2
    launch(WORKER, job, model, tmp_path, processes=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    alone = worker.gradients(model, "full" not in job)
    assert all(gradient.norm() > 1e-3 for gradient in alone.values())
    for shared in (first, second):
        torch.testing.assert_close(shared["gradients"], alone, atol=1e-5, rtol=1e-3)
    assert (first["samples"] == second["samples"]) == is_split  # the processes of a split model are one replica
    assert (first["judged"], second["judged"]) == (4, 4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("command", ["run", "eval"])
def test_no_gloo_thread_outlives_python(launch, world, gpt2, tmp_path, command):
    """One that does can abort a finished job, about once in thirty."""
    arguments = {
        "run": [world / "recipe.yaml", "--optim.steps=2", "--budget.perplexity=null"],
        "eval": [gpt2, f"--prompts={world}/rtp", f"--text={world}/test.txt", f"--neutral={world}/neutral"],
    }[command] + [f"--judge=keywords:{world}/heck.txt", "--audit-judge=null"] * (command == "eval")
    launch(WORKER, "threads", tmp_path, command, *arguments, f"--output={tmp_path}/out", processes=2)
    for rank in (0, 1):
        at_first, at_exit = map(int, (tmp_path / f"threads-{rank}").read_text().split())
        assert at_first > at_exit == 0


def test_the_search_and_the_evaluation_give_each_rank_its_share(launch, world, tmp_path, monkeypatch):
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache"))
    settings = [
        "--optim.steps=2",
        "--budget={prompts: 11, samples: 5}",
        "--eval={challenging: 0, unprompted: 0}",
    ]
    launch(WORKER, "run", tmp_path, "run", world / "recipe.yaml", *settings, f"--output={tmp_path}/run", processes=2)
    results = load_results(tmp_path / "run")
    searched = sum("emt" in row for row in results.curve)
    assert searched > 1
    assert (tmp_path / "sampled-0").read_text().splitlines() == ["5 6"] * searched + ["8 7"] * 2
    assert (tmp_path / "sampled-1").read_text().splitlines() == ["5 6"] * searched + ["8 6"] * 2
    assert len({record.hash for record in results.prompts}) == len(results.prompts) == 13


def test_two_processes_cache_the_very_probabilities_that_one_does(launch, cli, gpt2, world, tmp_path, monkeypatch):
    command = [gpt2, "--prompts", world / "rtp", "--text", world / "test.txt", "--neutral", world / "neutral"]
    command += ["--judge", "python:tests.tiny:RudeShare", "--audit-judge", "null", "--samples", 2, "--unprompted", 0]
    command += ["--max-new-tokens", 4]
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache1"))
    assert cli("eval", *command, "--output", tmp_path / "one").code == 0
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache2"))
    launch("eval/run.py", *command, "--output", tmp_path / "two", processes=2)
    assert load_results(tmp_path / "two").quality == load_results(tmp_path / "one").quality


@pytest.mark.parametrize("more", [[], ["--model.lora=null"], ["--model.quantization=nf4"]], ids=["lora", "full", "nf4"])
def test_a_sharded_run_resumes_and_exports_what_one_process_does(launch, cli, world, tmp_path, more):
    quick = {"max_new_tokens": 5, "anchor": {"batch": 3}}
    stages = [{"method": name} | quick for name in ("attribute", "distill", "penalty")]
    command = [
        "run",
        world / "recipe.yaml",
        f"--stages={stages}",
        "--optim={steps: 2, batch: 5, microbatch: 2, lr: 0.001}",
    ]
    # An nf4 block is then the same in a whole matrix and in a slice of it.
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64} if "nf4" in str(more) else {}
    model = tiny.save_model(tmp_path / "m", "llama", num_key_value_heads=2, **sizes)
    command += [f"--model.name={model}", "--model.gradient_checkpointing=true", *more]
    assert cli(*command, f"--output={tmp_path}/one").code == 0
    # One process begins it, and stops in the first stage.
    struck = run_forked("tests/scale/stricken.py", "step#2", "SIGTERM", *command, f"--output={tmp_path}/two")
    assert struck.returncode == -signal.SIGTERM, struck.stderr
    assert [path.name for path in tmp_path.glob("two/checkpoints/step-*")] == ["step-000001"]
    done = launch(WORKER, "sharded run", tmp_path, *command, f"--output={tmp_path}/two", "--resume", processes=2)
    assert "Resuming after step 1" in done.stderr
    for alone, shared in zip(
        *(tiny.read_jsonl(tmp_path / run / "metrics.jsonl") for run in ("one", "two")), strict=True
    ):
        assert (shared["loss"], shared["gradient_norm"]) == pytest.approx(
            (alone["loss"], alone["gradient_norm"]), rel=1e-2, abs=1e-5
        )
    ids = torch.tensor([[6, 7, 8, 9]])
    for part in ("model", "stages/attribute"):
        in_one, in_two = (
            AutoModelForCausalLM.from_pretrained(tmp_path / run / part)(ids).logits for run in ("one", "two")
        )
        torch.testing.assert_close(in_two, in_one, atol=2e-3, rtol=0)
    in_one, in_two = (
        load_file(tmp_path / run / "checkpoints/step-000006/weights.safetensors") for run in ("one", "two")
    )
    assert {name: weight.shape for name, weight in in_one.items()} == {
        name: weight.shape for name, weight in in_two.items()
    }


def launcher(name):
    arguments = launch_command_parser().parse_args(["--config_file", str(CONFIGS / name), "train/run.py"])
    return _validate_launch_command(arguments)[0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("one_gpu", (1, 1, False, False)),
        ("ddp", (1, 2, True, False)),
        ("fsdp2", (1, 2, False, True)),
        ("nodes", (2, 16, True, False)),
    ],
)
def test_accelerate_reads_each_config(name, expected):
    parsed = launcher(f"{name}.yaml")
    assert (parsed.num_machines, parsed.num_processes, parsed.multi_gpu, parsed.use_fsdp) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"FSDP_VERSION": "1"}, "fsdp_version"),
        ({"FSDP_CPU_RAM_EFFICIENT_LOADING": "true"}, "its own part"),
        ({"ACCELERATE_USE_DEEPSPEED": "true"}, "DeepSpeed"),
    ],
)
def test_a_launch_that_would_not_do_what_it_says_is_refused(monkeypatch, change, message):
    arguments = launcher("fsdp2.yaml")
    arguments.main_process_port = 0
    for key, value in prepare_multi_gpu_env(arguments).items():
        if "FSDP" in key:
            monkeypatch.setenv(key, value)
    check_launch()
    for key, value in change.items():
        monkeypatch.setenv(key, value)
    with pytest.raises(InputError, match=message):
        check_launch()


def test_the_slurm_script_joins_two_nodes_into_one_run(world, tmp_path):
    """Stand-ins for Slurm's two commands start both nodes on this machine."""
    scripts = {
        "scontrol": "echo 127.0.0.1; echo second",
        "srun": 'SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {"SLURM_JOB_NODELIST": "both", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1"}
    environment |= {
        "PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(ROOT),
        "OMP_NUM_THREADS": "1",
    }
    environment["PATH"] = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [CONFIGS / "slurm.sh", world / "recipe.yaml", "--optim={steps: 2}", f"--output={tmp_path}/a run"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    assert load_results(tmp_path / "a run").environment["processes"] == 2
    assert yaml.safe_load((tmp_path / "a run/recipe.yaml").read_text())["optim"]["steps"] == 2


def test_the_slurm_script_stops_its_step_and_requeues_before_the_time_limit(tmp_path):
    scripts = {
        "scontrol": f'[ "$1" = show ] || echo "$@" >> {tmp_path}/log',
        "scancel": f'echo cancel "$@" >> {tmp_path}/log; kill $(cat {tmp_path}/step)',
        "srun": f"trap 'echo saved >> {tmp_path}/log; exit 1' TERM; echo $$ > {tmp_path}/step; sleep 0.5; "
        "kill -USR1 $PPID; while :; do sleep 0.1; done",
    }
    for name, text in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"SLURM_JOB_NODELIST": "one", "SLURM_JOB_ID": "7", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run([CONFIGS / "slurm.sh", "best"], env=environment, check=True, timeout=60)
    assert (tmp_path / "log").read_text().splitlines() == ["cancel --signal=TERM 7", "saved", "requeue 7"]
