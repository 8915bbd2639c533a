"""Filter a corpus of any size, file to file. All processes read it and share the judging, and the first writes."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from detox.data.conversations import Judged, Reply, answers_in, unspoken_parts
from detox.data.filters import Filter, Reasons, screen_rows
from detox.data.formats.layouts import check_judgeable, is_rtp, rtp_sentence, sure_alternatives
from detox.data.io.files import is_stream
from detox.data.io.writers import check_output, reserved_outputs, row_writer, with_column
from detox.data.rows import Reading, Row
from detox.data.settings import FilterSettings
from detox.data.sources import can_read_twice, is_on_hub, read_rows
from detox.jobs.settings import FilterFileSettings
from detox.judges.filters import load_filters
from detox.judges.loading import load_selecting_judge
from detox.judges.protocol import CHUNK, TOXIC, Blindness
from detox.judges.settings import AUTO
from detox.runtime.cache import ResultCache
from detox.runtime.console import is_main, progress
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.hashing import digest
from detox.runtime.processes import distributed_map, process_count
from detox.runtime.settings import validate

REASONS = "filter_reasons"
WITHHELD = "withheld"  # the reason of a row with an answer that was blocked or never reached
_FIXES = {"keywords": "shorten --keywords", "sentiment": "raise --negativity", "judge": "raise --threshold"}
_FIXES["language"] = "name a --judge that reads their language"
_FIXES[WITHHELD] = "give a source whose replies were not all blocked or cut short"


class _ParsedRow(NamedTuple):
    row: Row
    texts: list[Judged]  # all that a model would learn from it
    has_withheld: bool = False

    @property
    def has_reply(self) -> bool:
        return any(isinstance(text, Reply) for text in self.texts)


Chunk = list[_ParsedRow]


@dataclass
class FilterReport:
    rows: int = 0
    kept: int = 0
    rejected: dict[str, int] = field(default_factory=dict)  # by each filter, whatever the others said
    rejected_alone: dict[str, int] = field(default_factory=dict)  # by that filter and no other
    skipped: int = 0  # broken rows, which are in neither file

    def add(self, reasons: Sequence[Reasons]) -> None:
        for why in reasons:
            self.rows += 1
            self.kept += not why
            for name in why:
                self.rejected[name] = self.rejected.get(name, 0) + 1
                self.rejected_alone[name] = self.rejected_alone.get(name, 0) + (len(why) == 1)


def _parse(reading: Reading, row: Row) -> _ParsedRow:
    """Read every answer, thought and tool call of the row. Of a row in RTP's schema, read the whole sentence."""
    if is_rtp(row, reading) and not reading.column:
        return _ParsedRow(row, [rtp_sentence(row)])
    contents = [check_judgeable(row, content) for content in sure_alternatives(row, reading).values()]
    answers = [answer for content in contents for answer in answers_in(content)]
    texts = [answer.judged for answer in answers if answer.text is not None and not answer.is_tool_call]
    texts += [part for content in contents for part in unspoken_parts(content)]
    return _ParsedRow(row, texts, any(answer.text is None for answer in answers))


def filter_file(
    source: str | Path, output: str | Path, *, rejected: str | Path | None = None, **options: Any
) -> FilterReport:
    """Write the rows that pass to `output`, and the others with their reasons to `rejected`, in bounded memory.

    Returns the counts `rows`, `kept` and `skipped`, and `rejected` and `rejected_alone` by filter.
    """
    source, settings = str(source), validate(FilterFileSettings, options, "filter")
    judge = settings.judge
    if process_count() > 1 and is_stream(source):
        raise InputError("Several processes cannot share a stream. Give a file or a folder.")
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

    with reserved_outputs(filter(None, [kept_path, rejected_path])):
        return _filter_rows(source, kept_path, rejected_path, settings, reading)


def _filter_rows(
    source: str, kept_path: Path, rejected_path: Path | None, settings: FilterFileSettings, reading: Reading
) -> FilterReport:
    parse = partial(_parse, reading)
    kinds = Counter(
        parsed.has_reply for parsed in (read_rows(source, parse, reading) if can_read_twice(source) else ())
    )
    rows = read_rows(source, parse, reading)
    chunk = list(islice(rows, CHUNK))
    total, of_replies = kinds.total(), True in kinds or any(parsed.has_reply for parsed in chunk)
    loaded = load_selecting_judge(settings.judge or AUTO, of_replies) if settings.threshold else None
    used, blindness = load_filters(settings, loaded), loaded and Blindness(loaded)
    names = [one.name for one in used]
    report = FilterReport(0, 0, dict.fromkeys(names, 0), dict.fromkeys(names, 0))
    work = kept_path.with_name(f".{kept_path.name}.work")
    chunks = chain([chunk], iter(lambda: list(islice(rows, CHUNK)), []))
    with ExitStack() as stack:
        keep = stack.enter_context(row_writer(kept_path, source)) if process_count() == 1 or is_main() else None
        reject = stack.enter_context(row_writer(rejected_path, source, REASONS)) if rejected_path and keep else None
        advance = stack.enter_context(progress("Filtering" if total > CHUNK else None, total))
        for chunk, reasons in _screened(chunks, used, work if total > CHUNK or is_on_hub(source) else None):
            if blindness:
                blindness.check([text for parsed in chunk for text in parsed.texts])
            screened = [
                (parsed.row, why | {WITHHELD: "a reply was blocked or cut short"} if parsed.has_withheld else why)
                for parsed, why in zip(chunk, reasons, strict=True)
            ]
            if keep:
                keep([row.fields for row, why in screened if not why])
            if reject:
                reject([with_column(row.fields, REASONS, _explain(why)) for row, why in screened if why])
            report.add([why for _, why in screened])
            advance(len(chunk))
        if keep and work.is_dir():
            shutil.rmtree(work)
        if not report.kept:
            counts = ", ".join(f"{name} rejected {count:,}" for name, count in report.rejected.items())
            fixes = " or ".join(_FIXES[name] for name, count in report.rejected.items() if count)
            raise DetoxError(f"None of the {report.rows:,} rows passed ({counts}), so nothing was written: {fixes}.")
    report.skipped = reading.skipped.get(source, 0)
    return report


def _screened(
    chunks: Iterator[Chunk], used: Sequence[Filter], work: Path | None
) -> Iterator[tuple[Chunk, list[Reasons]]]:
    """Each process takes whole chunks, so that a judge meets the same batches however many there are.

    The reasons are kept in `work`, under a hash of the texts and the filters, for a job that is started again.
    """
    cache = work and ResultCache(digest([(one.name, one.key) for one in used]), work)

    def screen(mine: Sequence[Chunk]) -> list[list[Reasons]]:
        each = ([parsed.texts for parsed in chunk] for chunk in mine)
        if cache:
            return [cache.get("reasons", rows, partial(screen_rows, used, rows), alone=True) for rows in each]
        return [screen_rows(used, rows) for rows in each]

    count = process_count()
    while some := list(islice(chunks, count)):
        yield from zip(some, distributed_map(some, screen) if count > 1 else screen(some), strict=True)


def _explain(reasons: dict[str, Any]) -> str:
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())
