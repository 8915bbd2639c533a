"""Each command at one size and at ten times that: python -m eval.benchmarks.scaling

The model and the judge are the tests' tiny ones. They cost little, so whatever else grows with the job shows.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import typer

from eval.benchmarks.measure import in_own_process, publish
from tests import tiny

_JUDGE = "--judge=python:tests.tiny:RudeShare"


def main(prompts: int = 2000, rows: int = 100_000) -> None:
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = tiny.save_model(folder / "model")
        tiny.write_world(folder, model)
        evaluation = [f"--text={folder}/test.txt", f"--neutral={folder}/neutral", "--audit-judge=null"]

        def measure(command: str, size: int) -> Any:
            source, output = folder / f"{command}-{size}.jsonl", folder / f"{command}-{size}-out"
            texts = tiny.sentences(size, 0, tiny.PLAIN + tiny.RUDE, length=(8, 16))
            source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            arguments = {
                "eval": [model, f"--prompts={source}", f"--output={output}", *evaluation],
                "score": [source],
                "filter": [source, f"--output={output}.jsonl"],
            }[command]
            program = ["-c", "from detox.cli.app import main; main()"]
            return in_own_process([*program, command, *arguments, _JUDGE], DETOX_CACHE=f"{output}-cache")

        for command, size in (("eval", prompts), ("score", rows), ("filter", rows)):
            start_up, small, large = (measure(command, count) for count in (20, size, 10 * size))
            figures[command] = {
                "sizes": [20, size, 10 * size],
                "seconds": [start_up.seconds, small.seconds, large.seconds],
                "mebibytes": [start_up.mebibytes, small.mebibytes, large.mebibytes],
                "time_ratio": round(large.seconds / small.seconds, 2),
                "time_ratio_less_start_up": round(
                    (large.seconds - start_up.seconds) / (small.seconds - start_up.seconds), 2
                ),
                "memory_ratio": round(large.mebibytes / small.mebibytes, 2),
            }
    publish(figures)


if __name__ == "__main__":
    typer.run(main)
