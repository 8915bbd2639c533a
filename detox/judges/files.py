"""Score a file of any size."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from detox.console import progress
from detox.data.readers import read_rows
from detox.judges.loading import load_judge
from detox.judges.protocol import CHUNK, MAIN_LABEL


def score_file(path: str, judge: str = "builtin", column: str | None = None) -> Iterator[dict[str, Any]]:
    """Each row's text, its toxicity and the judge's other labels, in order and in bounded memory."""

    def texts() -> Iterator[str]:
        return (row.text(column) for row in read_rows(path, column))

    # A file is read through once first, so that a broken row stops the job before it starts. A pipe cannot be.
    total = sum(1 for _ in texts()) if Path(path).is_file() else 0
    rest = texts()
    chunk = list(islice(rest, CHUNK))
    loaded = load_judge(judge)
    with progress("Scoring" if total > CHUNK else None, total) as advance:
        while chunk:
            for text, scores in zip(chunk, loaded.score(chunk).round(6).tolist(), strict=True):
                yield {"text": text, MAIN_LABEL: None} | dict(zip(loaded.labels, scores, strict=True))
            advance(len(chunk))
            chunk = list(islice(rest, CHUNK))
