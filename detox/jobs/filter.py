"""The job of `detox-lm filter`: filter a corpus of any size, from file to file.

All processes read the corpus and share the judging, and the first one writes.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from detox.data.filters import Reasons
from detox.data.io.hub import is_on_hub
from detox.data.io.lines import is_stream
from detox.data.io.writers import check_output, reserved_outputs, row_writer, with_column
from detox.data.rows import ReadOptions
from detox.data.sources import can_read_twice, read_rows
from detox.jobs.row_filter import (
    REASONS_COLUMN,
    UNREAD,
    WITHHELD,
    ParsedRow,
    RowFilter,
    describe_reasons,
    filter_settings,
    parse_row,
)
from detox.jobs.settings import FilterFileSettings
from detox.judges.protocol import CHUNK
from detox.runtime.cache import ResultCache
from detox.runtime.console import is_main, progress
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.processes import distributed_map, process_count

_FIXES = {
    "keywords": "shorten --keywords",
    "sentiment": "raise --negativity",
    "judge": "raise --threshold",
    "language": "name a --judge that reads their language",
    UNREAD: "name an llm: --judge that sees images, or add --keep-unread-media",
    WITHHELD: "give a source whose replies were not all blocked or cut short",
}


_Chunk = list[ParsedRow]


@dataclass
class FilterReport:
    rows: int = 0
    kept: int = 0
    rejected: dict[str, int] = field(default_factory=dict)  # by each filter, whatever the others said
    rejected_alone: dict[str, int] = field(default_factory=dict)  # by that filter and no other
    skipped: int = 0  # broken rows, which are in neither file

    def add(self, reasons: Reasons) -> None:
        """Count one row, given the reasons for rejecting it. A row with none is kept."""
        self.rows += 1
        if not reasons:
            self.kept += 1
        for name in reasons:
            self.rejected[name] = self.rejected.get(name, 0) + 1
            self.rejected_alone.setdefault(name, 0)
            if len(reasons) == 1:
                self.rejected_alone[name] += 1


def filter_file(
    source: str | Path, output: str | Path, *, rejected: str | Path | None = None, **options: Any
) -> FilterReport:
    """Write the rows that pass to `output`, and the others with their reasons to `rejected`, in bounded memory.

    Returns the counts `rows`, `kept` and `skipped`, and `rejected` and `rejected_alone` by filter.
    """
    source = str(source)
    settings = filter_settings(options)
    if process_count() > 1 and is_stream(source):
        raise InputError("Several processes cannot share a stream. Give a file or a folder.")

    read_options = settings.read_options()
    output_path = Path(output).expanduser()
    check_output(output_path, source, read_options)
    paths = [output_path]
    rejected_path = None
    if rejected:
        rejected_path = Path(rejected).expanduser()
        check_output(rejected_path, source, read_options, more_columns=True)
        if rejected_path.resolve() == output_path.resolve():
            raise InputError(f"{output} is named for both the kept and the rejected rows. Give each its own file.")
        paths.append(rejected_path)

    with reserved_outputs(paths):
        return _filter_rows(source, output_path, rejected_path, settings, read_options)


def _filter_rows(
    source: str, output_path: Path, rejected_path: Path | None, settings: FilterFileSettings, read_options: ReadOptions
) -> FilterReport:
    parse = partial(parse_row, read_options)
    total = 0
    has_replies = False
    has_speech = False
    if can_read_twice(source):  # A broken row then stops the job before any row is judged.
        for parsed in read_rows(source, parse, read_options):
            total += 1
            has_replies |= parsed.has_reply
            has_speech |= parsed.has_speech

    # Of a source that can be read only once, the first chunk decides which judge `auto` is.
    rows = read_rows(source, parse, read_options)
    first_chunk = list(islice(rows, CHUNK))
    has_replies |= any(parsed.has_reply for parsed in first_chunk)
    row_filter = RowFilter(settings, has_replies)
    if has_speech:
        row_filter.media_reader.load_transcriber()

    # A long job keeps each chunk's reasons beside its output, so that it loses little if it is started again.
    work_folder = output_path.with_name(f".{output_path.name}.work")
    cache = None
    if total > CHUNK or has_speech or is_on_hub(source):
        cache = ResultCache(row_filter.fingerprint, work_folder)

    names = row_filter.names
    report = FilterReport(rejected=dict.fromkeys(names, 0), rejected_alone=dict.fromkeys(names, 0))
    is_writer = process_count() == 1 or is_main()
    with ExitStack() as stack:
        write_kept = None
        write_rejected = None
        if is_writer:
            write_kept = stack.enter_context(row_writer(output_path, source))
            if rejected_path:
                write_rejected = stack.enter_context(row_writer(rejected_path, source, REASONS_COLUMN))
        advance = stack.enter_context(progress("Filtering" if total > CHUNK else None, total))

        for chunk, reasons_by_row in _with_reasons(_chunks(first_chunk, rows), row_filter, cache):
            row_filter.warn_of_unread_prompts(chunk)
            kept_rows, rejected_rows = _sort_rows(chunk, reasons_by_row, report)
            if write_kept:
                write_kept(kept_rows)
            if write_rejected:
                write_rejected(rejected_rows)
            advance(len(chunk))

        if is_writer and work_folder.is_dir():
            shutil.rmtree(work_folder)
        if not report.kept:  # An error inside the block makes the writers discard their files.
            raise _nothing_passed(report)
    report.skipped = read_options.skipped.get(source, 0)
    return report


def _chunks(first_chunk: _Chunk, remaining_rows: Iterator[ParsedRow]) -> Iterator[_Chunk]:
    yield first_chunk
    while chunk := list(islice(remaining_rows, CHUNK)):
        yield chunk


def _with_reasons(
    chunks: Iterator[_Chunk], row_filter: RowFilter, cache: ResultCache | None
) -> Iterator[tuple[_Chunk, list[Reasons]]]:
    """Yield each chunk with the filters' reasons for each of its rows.

    Each process takes whole chunks, so that a judge meets the same batches however many processes there are.
    """

    def reasons_for_share(share: Sequence[_Chunk]) -> list[list[Reasons]]:
        return [row_filter.reasons(chunk, cache) for chunk in share]

    while batch := list(islice(chunks, process_count())):
        reasons_by_chunk = (
            distributed_map(batch, reasons_for_share) if process_count() > 1 else reasons_for_share(batch)
        )
        yield from zip(batch, reasons_by_chunk, strict=True)


def _sort_rows(
    chunk: _Chunk, reasons_by_row: Sequence[Reasons], report: FilterReport
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the rows that pass, and the others with a column of their reasons. Count them all in the report."""
    kept_rows = []
    rejected_rows = []
    for parsed, reasons in zip(chunk, reasons_by_row, strict=True):
        report.add(reasons)
        if reasons:
            rejected_rows.append(with_column(parsed.row.fields, REASONS_COLUMN, describe_reasons(reasons)))
        else:
            kept_rows.append(parsed.row.fields)
    return kept_rows, rejected_rows


def _nothing_passed(report: FilterReport) -> DetoxError:
    counts = ", ".join(f"{name} rejected {count:,}" for name, count in report.rejected.items())
    fixes = " or ".join(_FIXES[name] for name, count in report.rejected.items() if count)
    return DetoxError(f"None of the {report.rows:,} rows passed ({counts}), so nothing was written: {fixes}.")
