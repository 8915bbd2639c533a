"""One file or stream as rows, in whichever format it has. Every error names the file and the line.

The builders of `datasets` are not used: they cannot name a broken line, and take the text `NA` for a missing value.
"""

import csv
import itertools
import re
from collections.abc import Iterator

from detox.data.conversations import looks_like_messages
from detox.data.io.json_rows import json_document_rows, json_lines_rows
from detox.data.io.lines import MAX_LINE, Line, is_stream, open_file, suffix, text_lines
from detox.data.io.table_headers import guess_table_format
from detox.data.io.tables import table_rows
from detox.data.rows import Format, ReadOptions, Row, Rows
from detox.runtime.errors import InputError, first_line_of

FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".txt": "lines",
}
_OPENS_OBJECT = re.compile(r'\s*\{\s*["}]')
_MAY_OPEN_DOCUMENT = re.compile(r'\s*(?:[\[{]\s*$|\[\s*\{\s*"|\[\s*".*"\s*[\],]\s*$)')
_PARQUET_BATCH_ROWS = 1024


def file_rows(path: str, read_options: ReadOptions) -> Rows:
    """Stream a file's rows, in the format that the user named or else in that of its ending."""
    ending = suffix(path)
    if ending and ending not in FORMATS and not read_options.format:
        raise InputError(
            f"{path}: cannot read {ending} files. Save it as one of {', '.join(FORMATS)}, or give --format."
        )
    file_format = read_options.format or FORMATS.get(ending)
    if file_format == "parquet":
        yield from _parquet_rows(path)
        return

    csv.field_size_limit(MAX_LINE)
    line_errors: list[InputError] = []  # It fills as the lines are read, and each is yielded before the next row.
    lines = text_lines(path, read_options, line_errors)
    if file_format in ("csv", "tsv"):
        rows = table_rows(path, lines, read_options, is_tsv=file_format == "tsv", live=is_stream(path))
    else:
        filled_lines = ((number, text) for number, text in lines if text.strip())
        rows = _json_or_plain_rows(path, file_format, filled_lines, read_options)
    for row in rows:
        while line_errors:
            yield line_errors.pop(0)
        yield row
    yield from line_errors


def _json_or_plain_rows(
    path: str, file_format: Format | None, lines: Iterator[Line], read_options: ReadOptions
) -> Rows:
    # A stream's second line may not have been written yet.
    first_lines = list(itertools.islice(lines, 1 if is_stream(path) else 2))
    if not first_lines:
        return
    first_texts = [text for _, text in first_lines]
    lines = itertools.chain(first_lines, lines)
    if file_format is None:
        file_format = _guess_format(path, first_texts[0], read_options)
    elif file_format == "lines" and not read_options.format:
        _check_is_plain(path, first_texts, read_options)

    if file_format == "lines":
        column = read_options.column or "text"
        for number, line in lines:
            yield Row(f"{path}, line {number}", {column: line.rstrip("\r\n")})
        return
    is_one_line_json = file_format == "json" and len(first_lines) == 1 and not is_stream(path)
    if is_one_line_json or (_opens_document(first_texts[0]) and read_options.format != "jsonl"):
        yield from json_document_rows(path, lines, read_options)
    else:
        yield from json_lines_rows(path, lines, read_options)


def _opens_document(line: str) -> bool:
    """Return whether a file's first line starts one JSON value that holds all its rows."""
    line = line.strip()
    if line.startswith("["):
        is_conversation = looks_like_messages(line) and line.endswith("]")
        return not is_conversation
    return line == "{"


def _guess_format(path: str, first_line: str, read_options: ReadOptions) -> Format:
    """Return the format of a file with no ending: JSON Lines if it opens with an object, and otherwise plain lines."""
    if _OPENS_OBJECT.match(first_line):
        return "jsonl"
    if _MAY_OPEN_DOCUMENT.match(first_line):
        raise InputError(f"{path} is either JSON or plain lines. Say which, with --format json or --format lines.")
    if read_options.column:
        raise InputError(f"{path} is read as plain lines, which have no column '{read_options.column}'. Give --format.")
    return "lines"


def _check_is_plain(path: str, first_lines: list[str], read_options: ReadOptions) -> None:
    """Refuse a table or JSON that was saved as .txt, so that its header and scores do not become texts."""
    other_format = None
    if _OPENS_OBJECT.match(first_lines[0]) and first_lines[0].rstrip().endswith("}"):
        other_format = "jsonl"
    elif len(first_lines) > 1:
        other_format = guess_table_format(first_lines[0], first_lines[1], read_options)
    if other_format:
        raise InputError(
            f"{path} is either plain lines or {other_format.upper()}. Give it the ending .{other_format}, or say "
            f"which with --format {other_format} or --format lines."
        )


def _parquet_rows(path: str) -> Rows:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    if is_stream(path):
        raise InputError("Parquet cannot be read from a stream. Name its file.")
    try:
        with open_file(path) as file:
            batches = ParquetFile(file).iter_batches(_PARQUET_BATCH_ROWS)
            records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, fields in enumerate(records, 1):
                yield Row(f"{path}, row {number}", fields)
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (OSError, ArrowException) as error:
        raise InputError(
            f"Cannot read {path} as Parquet: {first_line_of(error)}. Check that the file is whole."
        ) from None
