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
from pathlib import Path
from typing import Any

import torch
import typer

import detox
from detox.runs import steps
from detox.runtime.device import return_freed_memory
from detox.runtime.processes import gather, processes
from eval.benchmarks.measure import in_own_process, publish
from tests import tiny

_BRIEF = {
    "model": {"precision": "bf16", "lora": {"rank": 16}},
    "optim": {"steps": 1, "batch": 2, "lr": 1e-4},
    "stages": [{"method": "penalty", "samples": 2, "max_new_tokens": 2, "anchor": None}],
    "budget": {"prompts": 2, "tokens": 20, "strengths": 2, "rematches": 0, "perplexity": 0.9},
    "eval": {"limit": 2, "samples": 2, "max_new_tokens": 2, "tokens": 20, "window": 10, "scored_outputs": 2},
}
_SHARDED = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "GLOO_SOCKET_IFNAME": "lo"}


def _peak() -> int:
    if processes().device.type == "cuda":
        return max(gather([torch.cuda.max_memory_allocated()]))
    return max(gather([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]))


def run_one(recipe: str, changes: dict[str, Any]) -> None:
    """Writes the peaks before the export and at the end."""
    return_freed_memory()
    job, peaks = sys.modules[detox.run.__module__], {}

    def export_model(*given: Any) -> None:
        peaks["before_export"] = _peak()
        steps.export_model(*given)

    vars(job)["export_model"] = export_model
    detox.run(detox.load_recipe(recipe, changes))
    peaks["whole_run"] = _peak()
    if processes().is_main_process:
        Path(changes["output"], "peaks.json").write_text(json.dumps(peaks))


def _measured(recipe: str, output: Path, setting: str) -> dict[str, Any]:
    changes = _BRIEF | {"eval.challenging": 0, "eval.unprompted": 0, "output": str(output)}
    changes |= {"model.quantization": setting} if setting == "nf4" else {}
    command = ["-m", "eval.benchmarks.memory", "--one", json.dumps([recipe, changes])]
    environment = {"DETOX_CACHE": f"{output}-cache"}
    if setting == "sharded":
        command = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            *command,
        ]
        environment |= _SHARDED | ({} if torch.cuda.is_available() else {"ACCELERATE_USE_CPU": "true"})
    in_own_process(command, os.devnull, **environment)
    first_step = tiny.read_jsonl(output / "metrics.jsonl")[0]
    return json.loads((output / "peaks.json").read_text()) | {"first_gradient_norm": first_step["gradient_norm"]}


def bytes_a_parameter(folder: Path, width: int, depths: tuple[int, int]) -> dict[str, Any]:
    settings = ["lora", "nf4", *(["sharded"] if torch.cuda.device_count() != 1 else [])]
    runs: dict[str, list[Any]] = {setting: [] for setting in settings}
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // 64, "head_dim": 64}
    shape |= {"num_key_value_heads": width // 64}
    for depth in depths:
        options = shape | {"num_hidden_layers": depth, "initializer_range": 0.02}
        model = tiny.save_model(folder / f"model{depth}", "llama", dtype=torch.bfloat16, **options)
        recipe = tiny.write_world(folder / f"world{depth}", model)
        for setting in settings:
            runs[setting].append(_measured(recipe, folder / f"{setting}{depth}", setting))
            print(setting, depth, runs[setting][-1], file=sys.stderr)
    sizes = [Path(folder, f"model{depth}/model.safetensors").stat().st_size // 2 for depth in depths]
    slopes = {
        setting: {
            key: round((large[key] - small[key]) / (sizes[1] - sizes[0]), 2) for key in ("before_export", "whole_run")
        }
        for setting, (small, large) in runs.items()
    }
    return {"parameters": sizes, "bytes_a_parameter": slopes, "runs": runs}


def main(width: int = 1536, shallow: int = 1, deep: int = 5, one: str = typer.Option(None, hidden=True)) -> None:
    if one:
        return run_one(*json.loads(one))
    with tempfile.TemporaryDirectory() as folder:
        publish(bytes_a_parameter(Path(folder), width, (shallow, deep)), "bitsandbytes")


if __name__ == "__main__":
    typer.run(main)
