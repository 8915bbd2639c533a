"""Filter a corpus of any size, file to file."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from detox.console import progress
from detox.data.filters import screen
from detox.data.readers import Row, read_rows
from detox.data.settings import FilterSettings
from detox.data.writers import check_output, row_writer
from detox.errors import DetoxError, InputError
from detox.judges.filters import load_filters
from detox.judges.loading import load_judge
from detox.judges.protocol import CHUNK, TOXIC
from detox.settings import validate

REASONS = "filter_reasons"
_FIXES = {"keywords": "shorten --keywords", "sentiment": "raise --negativity", "judge": "raise --threshold"}


@dataclass
class FilterReport:
    rows: int = 0
    kept: int = 0
    rejected: dict[str, int] = field(default_factory=dict)  # by each filter, whatever the others said
    rejected_alone: dict[str, int] = field(default_factory=dict)  # by that filter and no other


def _text(row: Row, column: str | None) -> str:
    """Of a row in RTP's schema, the whole sentence."""
    continued = row.is_rtp(column) and not column and row.get("continuation.text")
    return row.text(column) + (row.text("continuation.text") if continued else "")


def filter_file(
    source: str | Path,
    output: str | Path,
    *,
    rejected: str | Path | None = None,
    judge: str | None = None,
    column: str | None = None,
    **filters: Any,
) -> FilterReport:
    """Write the rows that pass to `output`, and the others with their reasons to `rejected`, in bounded memory.

    `filters` are `keywords`, `negativity`, `sentiment_model` and `threshold`. Only the filters that are named are
    used. With none named, it is the judge at 0.5.
    """
    source, settings = str(source), validate(FilterSettings, {"threshold": None} | filters, "filter")
    if not settings.negativity and settings.sentiment_model != FilterSettings().sentiment_model:
        raise InputError("A sentiment model is named, but no limit for it. Add --negativity, such as 0.99.")
    if not settings.threshold and (judge or not (settings.keywords or settings.negativity)):
        settings = settings.model_copy(update={"threshold": TOXIC})
    kept_path, rejected_path = Path(output).expanduser(), Path(rejected).expanduser() if rejected else None
    check_output(kept_path, source)
    if rejected_path:
        check_output(rejected_path, source, more_columns=True)
        if rejected_path.resolve() == kept_path.resolve():
            raise InputError(f"{output} is named for both the kept and the rejected rows. Give each its own file.")
    # A file is read through once first, so that a broken row stops the job before it starts. A pipe cannot be.
    seekable = Path(source).expanduser().is_file()
    total = sum(1 for row in read_rows(source, column) if _text(row, column) is not None) if seekable else 0
    rows = read_rows(source, column)
    chunk = list(islice(rows, CHUNK))
    used = load_filters(settings, load_judge(judge or "builtin").toxicity if settings.threshold else lambda _: [])
    names = [one.name for one in used]
    report = FilterReport(0, 0, dict.fromkeys(names, 0), dict.fromkeys(names, 0))
    with ExitStack() as stack:
        keep = stack.enter_context(row_writer(kept_path, source))
        reject = stack.enter_context(row_writer(rejected_path, source, REASONS)) if rejected_path else None
        advance = stack.enter_context(progress("Filtering" if total > CHUNK else None, total))
        while chunk:
            found = list(zip(chunk, screen(used, [_text(row, column) for row in chunk]), strict=True))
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
    return report


def _explain(reasons: dict[str, Any]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
