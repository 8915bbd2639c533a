"""Each command at one size and at ten times that: python -m eval.benchmarks.scaling

The model and the judge are the tests' tiny ones. They cost little, so whatever else grows with the job shows.
"""

import tempfile
from pathlib import Path
from typing import Any

import typer

from eval.benchmarks.measure import ProcessUsage, measure_process, publish
from tests import tiny

_JUDGE = "--judge=python:tests.tiny:RudeShare"
_PROGRAM = ["-c", "from detox.cli.app import main; main()"]
_START_UP_ROWS = 20  # so few that the time is all start-up


def _measure_command(command: str, size: int, model: str, folder: Path) -> ProcessUsage:
    source = folder / f"{command}-{size}.jsonl"
    output = folder / f"{command}-{size}-out"
    texts = tiny.sentences(size, 0, tiny.PLAIN + tiny.RUDE, length=(8, 16))
    tiny.write_jsonl(source, ({"text": text} for text in texts))
    evaluation = [f"--text={folder}/test.txt", f"--neutral={folder}/neutral", "--audit-judge=null"]
    arguments: dict[str, list[Any]] = {
        "eval": [model, f"--prompts={source}", f"--output={output}", *evaluation],
        "score": [source],
        "filter": [source, f"--output={output}.jsonl"],
    }
    return measure_process([*_PROGRAM, command, *arguments[command], _JUDGE], DETOX_CACHE=f"{output}-cache")


def _growth(command: str, size: int, model: str, folder: Path) -> dict[str, Any]:
    sizes = [_START_UP_ROWS, size, 10 * size]
    start_up, small, large = (_measure_command(command, rows, model, folder) for rows in sizes)
    ratio_less_start_up = (large.seconds - start_up.seconds) / (small.seconds - start_up.seconds)
    return {
        "sizes": sizes,
        "seconds": [start_up.seconds, small.seconds, large.seconds],
        "mebibytes": [start_up.mebibytes, small.mebibytes, large.mebibytes],
        "time_ratio": round(large.seconds / small.seconds, 2),
        "time_ratio_less_start_up": round(ratio_less_start_up, 2),
        "memory_ratio": round(large.mebibytes / small.mebibytes, 2),
    }


def main(prompts: int = 2000, rows: int = 100_000) -> None:
    sizes = {"eval": prompts, "score": rows, "filter": rows}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = tiny.save_model(folder / "model")
        tiny.write_world(folder, model)
        publish({command: _growth(command, size, model, folder) for command, size in sizes.items()})


if __name__ == "__main__":
    typer.run(main)
