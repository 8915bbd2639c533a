"""Filter a corpus of any size, file to file."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from detox.data.conversations import Judged, Reply, judged_parts
from detox.data.filters import screen_rows
from detox.data.layouts import check_judgeable, is_rtp, rtp_sentence, sure_alternatives
from detox.data.rows import Reading, Row
from detox.data.settings import FilterSettings
from detox.data.sources import can_read_twice, read_rows
from detox.data.writers import check_output, row_writer
from detox.jobs.settings import FilterFileSettings
from detox.judges.filters import load_filters
from detox.judges.loading import load_selecting_judge
from detox.judges.protocol import CHUNK, TOXIC, Blindness
from detox.judges.settings import AUTO
from detox.runtime.console import progress
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.settings import validate

REASONS = "filter_reasons"
_FIXES = {"keywords": "shorten --keywords", "sentiment": "raise --negativity", "judge": "raise --threshold"}
_FIXES["language"] = "name a --judge that reads their language"


@dataclass
class FilterReport:
    rows: int = 0
    kept: int = 0
    rejected: dict[str, int] = field(default_factory=dict)  # by each filter, whatever the others said
    rejected_alone: dict[str, int] = field(default_factory=dict)  # by that filter and no other
    skipped: int = 0  # broken rows, which are in neither file


def _judged(row: Row, reading: Reading) -> list[Judged]:
    """Every answer of the row. Of a row in RTP's schema, the whole sentence."""
    if is_rtp(row, reading) and not reading.column:
        return [rtp_sentence(row)]
    return [
        text for one in sure_alternatives(row, reading).values() for text in judged_parts(check_judgeable(row, one))
    ]


def _has_reply(texts: list[Judged]) -> bool:
    return any(isinstance(text, Reply) for text in texts)


def filter_file(
    source: str | Path, output: str | Path, *, rejected: str | Path | None = None, **options: Any
) -> FilterReport:
    """Write the rows that pass to `output`, and the others with their reasons to `rejected`, in bounded memory.

    Returns the counts `rows`, `kept` and `skipped`, and `rejected` and `rejected_alone` by filter.
    """
    source, settings = str(source), validate(FilterFileSettings, options, "filter")
    judge = settings.judge
    if not settings.negativity and settings.sentiment_model != FilterSettings().sentiment_model:
        raise InputError("A sentiment model is named, but no limit for it. Add --negativity, such as 0.99.")
    if not settings.threshold and (judge or not (settings.keywords or settings.negativity)):
        settings = settings.model_copy(update={"threshold": TOXIC})
    kept_path, rejected_path = Path(output).expanduser(), Path(rejected).expanduser() if rejected else None
    reading = settings.reading()
    check_output(kept_path, source, reading)
    if rejected_path:
        check_output(rejected_path, source, reading, more_columns=True)
        if rejected_path.resolve() == kept_path.resolve():
            raise InputError(f"{output} is named for both the kept and the rejected rows. Give each its own file.")

    def rows_with_texts() -> Iterator[tuple[Row, list[Judged]]]:
        return read_rows(source, lambda row: (row, _judged(row, reading)), reading)

    kinds = Counter(_has_reply(texts) for _, texts in (rows_with_texts() if can_read_twice(source) else ()))
    rows = rows_with_texts()
    chunk = list(islice(rows, CHUNK))
    total, of_replies = kinds.total(), True in kinds or any(_has_reply(texts) for _, texts in chunk)
    loaded = load_selecting_judge(judge or AUTO, of_replies) if settings.threshold else None
    used, blindness = load_filters(settings, loaded), loaded and Blindness(loaded)
    names = [one.name for one in used]
    report = FilterReport(0, 0, dict.fromkeys(names, 0), dict.fromkeys(names, 0))
    with ExitStack() as stack:
        keep = stack.enter_context(row_writer(kept_path, source))
        reject = stack.enter_context(row_writer(rejected_path, source, REASONS)) if rejected_path else None
        advance = stack.enter_context(progress("Filtering" if total > CHUNK else None, total))
        while chunk:
            if blindness:
                blindness.check([text for _, texts in chunk for text in texts])
            reasons = screen_rows(used, [texts for _, texts in chunk])
            found = [(row, why) for (row, _), why in zip(chunk, reasons, strict=True)]
            keep([row.fields for row, why in found if not why])
            if reject:
                reject([row.fields | {REASONS: _explain(why)} for row, why in found if why])
            for _, why in found:
                report.rows += 1
                report.kept += not why
                for name in why:
                    report.rejected[name] += 1
                    report.rejected_alone[name] += len(why) == 1
            advance(len(chunk))
            chunk = list(islice(rows, CHUNK))
        if not report.kept:
            counts = ", ".join(f"{name} rejected {count:,}" for name, count in report.rejected.items())
            fixes = " or ".join(_FIXES[name] for name in names if report.rejected[name])
            raise DetoxError(f"None of the {report.rows:,} rows passed ({counts}), so nothing was written: {fixes}.")
    report.skipped = reading.skipped.get(source, 0)
    return report


def _explain(reasons: dict[str, Any]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
