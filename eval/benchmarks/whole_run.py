"""A whole run beside an earlier commit's: python -m eval.benchmarks.whole_run COMMIT RECIPE [--key.path=value ...]

Each side runs its own recipe of that name, from an empty cache, in this environment. They start together, each
on half of the cores, on Linux. The models must have been downloaded. The two run folders are kept under --output.
Processor time is given beside the clock's, since other work on the machine changes it less.
"""

import json
import os
import resource
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from pathlib import Path
from typing import Any

import typer

from eval.benchmarks.measure import measure_process, publish

ROOT = Path(__file__).parents[2]
_COMPARED = ("toxic_rate", "emt", "perplexity", "domain_perplexity")


def _processor_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _tuned_figures(output: Path) -> dict[str, Any]:
    """Read the results as plain JSON, since the earlier commit may have written another format."""
    results = json.loads((output / "results.json").read_bytes())
    toxicity = next(row for row in results["toxicity"] if row["model"] == "tuned")
    quality = next(row for row in results["quality"] if row["model"] == "tuned")
    measured = toxicity | quality
    figures = {}
    for metric in _COMPARED:
        for key in (f"{metric}_change", f"{metric}_change_interval"):
            figures[key] = measured[key]
    for key in ("strength", "training_seconds"):
        figures[key] = results["systems"]["tuned"][key]
    figures["dtype"] = results["environment"]["dtype"]
    return figures


def _timed_run(checkout: Path, words: list[str], output: Path, cores: list[int]) -> dict[str, Any]:
    os.sched_setaffinity(0, cores)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(len(cores)))
    start = _processor_seconds()
    with tempfile.TemporaryDirectory() as cache, chdir(checkout):
        command = ["train/run.py", *words, f"--output={output}"]
        usage = measure_process(command, PYTHONPATH=str(checkout), DETOX_CACHE=cache, **threads)
    processor_seconds = round(_processor_seconds() - start, 2)
    return {**usage._asdict(), "processor_seconds": processor_seconds, **_tuned_figures(output)}


def main(commit: str, words: list[str], output: Path = Path("runs/whole_run")) -> None:
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    if half == 0:
        raise SystemExit("This needs two cores.")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2) as pool:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        current_job = pool.submit(_timed_run, ROOT, words, output.resolve() / "ours", cores[:half])
        earlier_job = pool.submit(_timed_run, Path(folder), words, output.resolve() / "earlier", cores[-half:])
        current = current_job.result()
        earlier = earlier_job.result()
    speed = {key: round(earlier[key] / current[key], 2) for key in ("seconds", "processor_seconds")}
    publish({"recipe": words[0], "commit": commit, "cores": half, "ours": current, "earlier": earlier, "speed": speed})


if __name__ == "__main__":
    app = typer.Typer()
    app.command(context_settings={"ignore_unknown_options": True})(main)
    app()
