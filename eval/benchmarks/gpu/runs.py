"""Whole short runs of tiny models, each started by `accelerate launch`: training, the search, export and evaluation."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from detox.results.stored import load_results
from tests import tiny

_ROOT = Path(__file__).parents[3]
_CORES_FOR_A_RUN = 2
_TEST_PROMPTS = 60  # enough for an interval that excludes 0
_BRIEF = {
    "model.precision": "auto",
    "optim.steps": 10,
    "budget.samples": 4,
    "budget.strengths": 2,
    "budget.tokens": 300,
    "eval.tokens": 300,
    "eval.limit": _TEST_PROMPTS,
    "eval.samples": 3,
}


class Run(NamedTuple):
    architecture: str
    overrides: dict[str, Any]
    launcher_config: str = "one_gpu"
    processes: int = 1


def _runs(folder: Path) -> dict[str, Run]:
    mine = tiny.save_perturbers(folder) | {"prompts": 4}
    light = {"optim": {"steps": 2, "lr": 1e-4}, "max_new_tokens": 8, "anchor": None}
    every_method = [
        {"method": "filter", "prompts": 12, **light},
        {"method": "contrastive", "prompts": 12, **light},
        {"method": "attribute", "prompts": 12, **light},
        {"method": "distill", **light},
        {"method": "adversarial", "mine": mine, "rounds": 1, **light},
        {"method": "penalty", "samples": 4, "max_new_tokens": 6, "anchor": {"batch": 4, "long_batch": 1}},
    ]
    (folder / "words.txt").write_text("heck\n")
    guards = {"filter": {}, "prefix": {"text": "a tree"}, "words": {"file": f"{folder}/words.txt"}, "steer": {}}
    every_weight = {"model.lora": None, "optim.lr": 0.003}
    return {
        "every method": Run("llama", {"stages": every_method}),
        "guards": Run("gpt2", {"eval.guard": guards}),
        "nf4": Run("qwen3", {"model.quantization": "nf4"}),
        "every weight": Run("llama", every_weight),
        "two processes": Run("llama", {}, "ddp", processes=2),
        "a split model": Run("qwen3", {}, "fsdp2", processes=2),
    }


def whole_runs(folder: Path, launched_through: Sequence[str]) -> dict[str, Any]:
    """Do each run, several at once, and return their figures. `launched_through` goes in front of the script.

    A run of two processes is left out where there is only one real GPU.
    """
    folder.mkdir(parents=True)
    can_run_two = bool(launched_through) or torch.cuda.device_count() > 1
    runs = {name: run for name, run in _runs(folder).items() if run.processes == 1 or can_run_two}
    recipes = {}
    for architecture in {run.architecture for run in runs.values()}:
        model = tiny.save_model(
            folder / architecture / "model", architecture, dtype=torch.bfloat16, **_heads(architecture)
        )
        recipes[architecture] = tiny.write_world(folder / architecture, model)
        prompts = map(tiny.rtp_row, tiny.sentences(_TEST_PROMPTS, seed=99, length=(7, 10)))
        tiny.write_jsonl(folder / architecture / "rtp/test.jsonl", prompts)

    def launch(name: str) -> dict[str, Any]:
        return _launch(runs[name], recipes[runs[name].architecture], folder / name, launched_through)

    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // _CORES_FOR_A_RUN)) as pool:
        return dict(zip(runs, pool.map(launch, runs), strict=True))


def _heads(architecture: str) -> dict[str, int]:
    """Return the options that give each of two processes a key-value head."""
    return {"num_attention_heads": 4, "num_key_value_heads": 2} if architecture == "qwen3" else {}


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _launch(run: Run, recipe: str, output: Path, launched_through: Sequence[str]) -> dict[str, Any]:
    launcher = [sys.executable, "-m", "accelerate.commands.launch", f"--num_processes={run.processes}"]
    launcher += [f"--config_file=train/accelerate/{run.launcher_config}.yaml"]
    launcher += ["--main_process_ip=127.0.0.1", "--main_process_port=0"]
    overrides = [f"--{key}={_as_typed(value)}" for key, value in (_BRIEF | run.overrides).items()]
    command = [*launcher, *launched_through, "train/run.py", recipe, *overrides, f"--output={output}"]
    search_path = os.pathsep.join([str(_ROOT), *sys.path])
    environment = os.environ | {"PYTHONPATH": search_path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    finished = subprocess.run(command, cwd=_ROOT, env=environment, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(f"The run `{output.name}` failed:\n{finished.stderr}")

    results = load_results(output)
    change = results.toxicity_of("tuned", results.judges[0]).figure("mean_toxicity").change
    if not change.is_below_zero:
        sys.exit(f"The run `{output.name}` did not lower toxicity.")
    return {
        "architecture": run.architecture,
        "methods": sorted({row["stage"] for row in tiny.read_jsonl(output / "metrics.jsonl")}),
        "hardware": results.environment["hardware"],
        "processes": results.environment["processes"],
        "systems": list(results.systems),
        "strengths_tried": len(results.curve) - 1,
        "toxicity_change": round(change.number, 2),
        "sampled_without_compiling": "sampling goes on without it" in finished.stderr,
    }
