"""Sampling by two processes that split a model, beside the sharding that gathered every weight for every token:

    python -m eval.benchmarks.split_sampling > eval/results/speed/split_sampling.json

The model is a random Llama with a LoRA adapter, as training samples from it. The two commits take turns, and each
speed-up is the median of their ratios. A second model, with narrower feed-forward layers, shows whether the bytes
that the processes exchange depend on the weights. The earlier commit must be in the checkout's history.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import typer

from detox.runtime.device import compute_dtype, precision_of
from eval.benchmarks.measure import TWO_PROCESSES, measure_process, publish, splitting_environment
from tests import tiny

_ROOT = Path(__file__).parents[2]
_JOB = Path(__file__).with_name("split_sampling_job.py")
_SHARDING_COMMIT = "98b68da"
_SHAPE = {"hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 16, "num_key_value_heads": 16}
_WIDE = 4096
_NARROW = 1024


def _check_out(commit: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.check_output(["git", "archive", commit, "detox", "tests"], cwd=_ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def _save_llama(folder: Path, feed_forward_width: int) -> Path:
    sizes = _SHAPE | {"head_dim": 64, "intermediate_size": feed_forward_width}
    return Path(tiny.save_model(folder, "llama", dtype=torch.bfloat16, initializer_range=0.02, **sizes))


def _run_job(checkout: Path, model: Path, *options: str) -> dict[str, Any]:
    output = model.with_suffix(".json")
    command = [*TWO_PROCESSES, _JOB, model, output, *options]
    measure_process(command, PYTHONPATH=str(checkout), **splitting_environment())
    figures = json.loads(output.read_text())
    print(checkout.name, model.name, figures, file=sys.stderr)
    return figures


def _speeds(turns: list[dict[str, Any]], rows: str) -> dict[str, float]:
    split = [turn["split"]["tokens_a_second"][rows] for turn in turns]
    gathered = [turn["gathered"]["tokens_a_second"][rows] for turn in turns]
    ratios = [now / before for now, before in zip(split, gathered, strict=True)]
    return {
        "split": round(statistics.median(split), 1),
        "gathered": round(statistics.median(gathered), 1),
        "speed_up": round(statistics.median(ratios), 2),
    }


def _traffic(model: Path, turn: dict[str, Any]) -> dict[str, int]:
    parameters = (model / "model.safetensors").stat().st_size // 2
    return {"parameters": parameters} | {name: figures["bytes_a_token"] for name, figures in turn.items()}


def main(turns: int = 3) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        checkouts = {"split": _ROOT, "gathered": _check_out(_SHARDING_COMMIT, folder / _SHARDING_COMMIT)}
        wide = _save_llama(folder / "wide", _WIDE)
        narrow = _save_llama(folder / "narrow", _NARROW)

        def take_turns(model: Path, *options: str) -> dict[str, Any]:
            return {method: _run_job(checkout, model, *options) for method, checkout in checkouts.items()}

        wide_turns = [take_turns(wide) for _ in range(turns)]
        batches = wide_turns[0]["split"]["tokens_a_second"]
        figures = {
            "gathered_at": _SHARDING_COMMIT,
            "precision": precision_of(compute_dtype()),
            "tokens_a_second_by_rows": {rows: _speeds(wide_turns, rows) for rows in batches},
            "bytes_a_token": [_traffic(narrow, take_turns(narrow, "--untimed")), _traffic(wide, wide_turns[0])],
        }
    publish(figures)


if __name__ == "__main__":
    typer.run(main)
