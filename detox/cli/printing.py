"""What several commands print on standard output. Under a launcher, only the first process prints."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detox.runtime.console import is_main, printable
from detox.runtime.errors import DetoxError

if TYPE_CHECKING:
    from detox.results.stored import Results


def print_text(text: str) -> None:
    """Print text with its control characters spelled out, so that no input can drive the terminal."""
    if is_main():
        print(printable(text))


def print_json(value: Any) -> None:
    """Print one line of JSON. It is escaped to ASCII, so that no input can drive the terminal."""
    if is_main():
        print(json.dumps(value), flush=True)


def print_results(results: "Results", folder: str, details: bool) -> None:
    """Print the summary of a job's results, and where its checkpoint and its report are."""
    from detox.reporting.terminal import render
    from detox.results.stored import REPORT

    lines = [render(results, details)]
    checkpoint = Path(folder, results.checkpoint)
    if checkpoint.expanduser().is_dir():
        what = "rejected checkpoint" if results.rejected else "checkpoint"
        lines.append(f"The {what} is in {checkpoint}.")
    hint = "" if details else " To print its tables, add --resume --details."
    lines.append(f"The report, with samples, is {Path(folder, REPORT)}.{hint}")
    print_text("\n".join(lines))


def fail_if_rejected(results: "Results") -> None:
    if results.rejected:
        raise DetoxError(f"The checkpoint was rejected. {' '.join(results.rejected)}")
