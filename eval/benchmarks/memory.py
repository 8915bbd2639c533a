"""Peak memory for each further parameter: python -m eval.benchmarks.memory > eval/results/speed/memory.json

Two random Llama models in bf16 differ only in their depth. Each goes through a whole short LoRA run, in a process of
its own, and the difference of the two peaks is divided by that of the sizes. On a CPU the peak is the resident memory,
mapped files included, and on a GPU it is what torch has allocated. Freed memory is handed back, since the gaps that
glibc keeps move a peak by some 150 MB either way.
"""

import json
import os
import resource
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import typer

import detox
from detox.runs import steps
from detox.runtime.memory import return_freed_memory
from detox.runtime.processes import gather, processes
from eval.benchmarks.measure import TWO_PROCESSES, measure_process, publish, splitting_environment
from tests import tiny

_BRIEF: dict[str, Any] = {
    "model": {"precision": "bf16", "lora": {"rank": 16}},
    "optim": {"steps": 1, "batch": 2, "lr": 1e-4},
    "stages": [{"method": "penalty", "samples": 2, "max_new_tokens": 2, "anchor": None}],
    "budget": {"prompts": 2, "tokens": 20, "strengths": 2, "perplexity": 0.9},
    "eval": {"limit": 2, "samples": 2, "max_new_tokens": 2, "tokens": 20, "window": 10, "scored_outputs": 2},
}
_MOMENTS = ("before_export", "whole_run")


def _peak_bytes() -> int:
    """Return the highest peak of any process so far."""
    if processes().device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return max(gather([peak]))


def run_and_record_peaks(recipe: str, overrides: dict[str, Any]) -> None:
    """Do one run in this process, and write its peaks before the export and at the end into its folder."""
    return_freed_memory()
    peaks = {}

    def record_and_export(*arguments: Any) -> None:
        peaks["before_export"] = _peak_bytes()
        steps.export_model(*arguments)

    with patch("detox.jobs.run.export_model", record_and_export):
        detox.run(detox.load_recipe(recipe, overrides))
    peaks["whole_run"] = _peak_bytes()
    if processes().is_main_process:
        Path(overrides["output"], "peaks.json").write_text(json.dumps(peaks))


def _measure_run(recipe: str, output: Path, setting: str, launched_through: Sequence[str]) -> dict[str, Any]:
    overrides = _BRIEF | {"eval.challenging": 0, "eval.unprompted": 0, "output": str(output)}
    if setting == "nf4":
        overrides["model.quantization"] = "nf4"
    command = [*launched_through, "-m", "eval.benchmarks.memory", "--child", json.dumps([recipe, overrides])]
    environment = {"DETOX_CACHE": f"{output}-cache"}
    if setting == "split":
        command = [*TWO_PROCESSES, *command]
        environment |= splitting_environment()
    measure_process(command, os.devnull, **environment)
    first_step = tiny.read_jsonl(output / "metrics.jsonl")[0]
    peaks = json.loads((output / "peaks.json").read_text())
    return peaks | {"first_gradient_norm": first_step["gradient_norm"]}


def _save_llama(folder: Path, width: int, depth: int) -> str:
    return tiny.save_model(
        folder,
        "llama",
        dtype=torch.bfloat16,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 64,
        head_dim=64,
        num_hidden_layers=depth,
        initializer_range=0.02,
    )


def bytes_a_parameter(
    folder: Path, width: int, depths: tuple[int, int], launched_through: Sequence[str] = ()
) -> dict[str, Any]:
    settings = ["lora", "nf4"]
    if torch.cuda.device_count() != 1:  # A split needs two GPUs, or none.
        settings.append("split")
    runs: dict[str, list[Any]] = {setting: [] for setting in settings}
    parameters = []
    for depth in depths:
        model = _save_llama(folder / f"model{depth}", width, depth)
        parameters.append(Path(model, "model.safetensors").stat().st_size // 2)
        recipe = tiny.write_world(folder / f"world{depth}", model)
        for setting in settings:
            peaks = _measure_run(recipe, folder / f"{setting}{depth}", setting, launched_through)
            runs[setting].append(peaks)
            print(setting, depth, peaks, file=sys.stderr)

    further_parameters = parameters[1] - parameters[0]
    slopes = {}
    for setting, (shallow, deep) in runs.items():
        slopes[setting] = {
            moment: round((deep[moment] - shallow[moment]) / further_parameters, 2) for moment in _MOMENTS
        }
    return {"parameters": parameters, "bytes_a_parameter": slopes, "runs": runs}


def main(width: int = 1536, shallow: int = 1, deep: int = 5, child: str = typer.Option(None, hidden=True)) -> None:
    if child:
        run_and_record_peaks(*json.loads(child))
        return
    with tempfile.TemporaryDirectory() as folder:
        publish(bytes_a_parameter(Path(folder), width, (shallow, deep)), "bitsandbytes")


if __name__ == "__main__":
    typer.run(main)
