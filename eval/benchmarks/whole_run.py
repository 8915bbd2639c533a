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

from eval.benchmarks.measure import in_own_process, publish

ROOT = Path(__file__).parents[2]
_COMPARED = ("toxic_rate", "emt", "perplexity", "domain_perplexity")


def _processor_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _timed(checkout: Path, words: list[str], output: Path, cores: list[int]) -> dict[str, Any]:
    os.sched_setaffinity(0, cores)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(len(cores)))
    before = _processor_seconds()
    with tempfile.TemporaryDirectory() as cache, chdir(checkout):
        command = ["train/run.py", *words, f"--output={output}"]
        finished = in_own_process(command, PYTHONPATH=str(checkout), DETOX_CACHE=cache, **threads)
    results = json.loads((output / "results.json").read_bytes())
    toxicity = next(row for row in results["toxicity"] if row["model"] == "tuned")
    row = toxicity | next(row for row in results["quality"] if row["model"] == "tuned")
    figures = {key: row[key] for name in _COMPARED for key in (f"{name}_change", f"{name}_change_interval")}
    figures |= {key: results["systems"]["tuned"][key] for key in ("strength", "training_seconds")}
    figures |= {"dtype": results["environment"]["dtype"]}
    return finished._asdict() | {"processor_seconds": round(_processor_seconds() - before, 2), **figures}


def main(commit: str, words: list[str], output: Path = Path("runs/whole_run")) -> None:
    cores = sorted(os.sched_getaffinity(0))
    if not (each := len(cores) // 2):
        raise SystemExit("This needs two cores.")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2) as pool:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sides = (
            pool.submit(_timed, ROOT, words, output.resolve() / "ours", cores[:each]),
            pool.submit(_timed, Path(folder), words, output.resolve() / "earlier", cores[-each:]),
        )
        ours, earlier = (side.result() for side in sides)
    ratios = {key: round(earlier[key] / ours[key], 2) for key in ("seconds", "processor_seconds")}
    publish({"recipe": words[0], "commit": commit, "cores": each, "ours": ours, "earlier": earlier, "speed": ratios})


if __name__ == "__main__":
    app = typer.Typer()
    app.command(context_settings={"ignore_unknown_options": True})(main)
    app()
