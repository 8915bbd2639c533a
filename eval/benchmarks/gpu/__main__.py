"""Check the GPU code, and time it: python -m eval.benchmarks.gpu

It needs no network, because its models have random weights. It fails if the engine's probabilities or draws are wrong,
or if a whole short run does not lower toxicity. `--rehearse` takes the same steps on the simulated GPU of the tests, at
toy sizes, so its figures mean nothing.
"""

import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from detox.generation.engines.gpu import can_run_kernels
from detox.runtime.console import note
from detox.runtime.memory import free_memory
from detox.runtime.processes import processes
from eval.benchmarks.gpu.exactness import check_engine
from eval.benchmarks.gpu.runs import whole_runs
from eval.benchmarks.gpu.speed import REHEARSAL, WORKLOADS, sampling_speed
from eval.benchmarks.measure import publish
from eval.benchmarks.memory import bytes_a_parameter
from tests.gpu import simulated_device


def check(folder: Path, rehearse: bool) -> dict[str, Any]:
    start = time.perf_counter()
    # A rehearsal interprets the kernels only in this process, since that is too slow for a whole run.
    launched_through = ["-m", simulated_device.__name__] if rehearse else []
    figures: dict[str, Any] = {"rehearsal": rehearse}

    if not can_run_kernels(processes().device):
        sys.exit("The GPU's kernels cannot be checked without Triton.")
    note("Checking whole runs.")
    figures["runs"] = whole_runs(folder / "runs", launched_through)
    note("Measuring memory.")
    width, depths = (64, (1, 2)) if rehearse else (2048, (2, 10))
    figures["memory"] = bytes_a_parameter(folder / "memory", width, depths, launched_through)

    note("Timing the sampler.")
    figures["sampling"] = {}
    for name, workload in (REHEARSAL if rehearse else WORKLOADS).items():
        figures["sampling"][name] = sampling_speed(folder / name, workload)
        free_memory()
    note("Checking the engine.")
    # Triton's interpreter cannot multiply in bf16.
    draws, half_dtype = (40, torch.float16) if rehearse else (20_000, torch.bfloat16)
    figures["engine"] = check_engine(folder / "engine", draws, half_dtype)
    return figures | {"seconds": round(time.perf_counter() - start)}


def main(
    output: Annotated[Path, typer.Option(help="The file for the figures.")] = Path("runs/gpu-check.json"),
    rehearse: Annotated[bool, typer.Option(help="Use the simulated GPU.")] = False,
) -> None:
    if rehearse and not simulated_device.is_possible():
        sys.exit("The simulated GPU needs Linux, g++ and a CPU build of torch.")
    if rehearse and not simulated_device.is_installed():
        simulation = [sys.executable, "-m", simulated_device.__name__, "--kernels"]
        os.execv(sys.executable, [*simulation, "-m", "eval.benchmarks.gpu", *sys.argv[1:]])
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU here. --rehearse takes the same steps on a simulated one.")
    output.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        # Nothing that was compiled or sampled earlier is reused.
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "DETOX_CACHE"):
            os.environ[variable] = f"{folder}/{variable.lower()}"
        os.environ["HF_HUB_OFFLINE"] = "1"
        figures = check(Path(folder), rehearse)
    with output.open("w") as file, redirect_stdout(file):
        publish(figures, "triton", "bitsandbytes")
    note(f"The check passed, and its figures are in {output}.")


if __name__ == "__main__":
    typer.run(main)
