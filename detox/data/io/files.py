"""One file or stream as rows. Every error names the file and the line.

The builders of `datasets` are not used: they cannot name a broken line, and take the text `NA` for a missing value.
"""

import csv
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detox.data.conversations import looks_like_messages
from detox.data.formats.chat_logs.envelopes import unwrapped
from detox.data.formats.messages import holds_messages
from detox.data.io.compression import compression_of, open_compressed
from detox.data.io.tables import Line, looks_like_table, table_rows
from detox.data.rows import ANSWER_LISTS, Format, Reading, Row, Rows
from detox.runtime.errors import InputError, brief

MAX_LINE = 50_000_000  # characters, in a line or in a JSON document
MAX_DEPTH = 100  # lists and objects inside each other. Python's stack overflows on a few hundred.
FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".txt": "lines",
}
_OBJECT = re.compile(r'\s*\{\s*["}]')
_DOCUMENT = re.compile(r'\s*(?:[\[{]\s*$|\[\s*\{\s*"|\[\s*".*"\s*[\],]\s*$)')
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # the second is what a byte that is not UTF-8 decodes as


def suffix(path: str | Path) -> str:
    return Path(Path(path).name.lower().removesuffix(compression_of(path))).suffix


def is_stream(path: str) -> bool:
    """Whether it can be read only once."""
    file = Path(path).expanduser()
    return path == "-" or file.is_fifo() or file.is_char_device()


def open_file(path: str) -> Any:
    return open_compressed(Path(path).expanduser(), "rb", compression_of(path))


def read_whole(path: str) -> str:
    """A UTF-8 file, compressed or not, or standard input for `-`."""
    text = "".join(line for _, line in _lines(path, newline=None))
    if _NOT_TEXT.search(text):
        raise _not_utf8(path)
    return text


def file_rows(path: str, reading: Reading) -> Rows:
    """Stream a file's rows, in the format that the user named or else in that of its ending."""
    ending = suffix(path)
    if ending and ending not in FORMATS and not reading.format:
        raise InputError(
            f"{path}: cannot read {ending} files. Save it as one of {', '.join(FORMATS)}, or give --format."
        )
    form = reading.format or FORMATS.get(ending)
    if form == "parquet":
        yield from _parquet_rows(path)
        return
    csv.field_size_limit(MAX_LINE)
    broken: list[InputError] = []
    lines = _text_lines(path, reading, broken)
    if form in ("csv", "tsv"):
        rows = table_rows(path, lines, reading, tabs=form == "tsv", live=is_stream(path))
    else:
        rows = _json_or_plain_rows(path, form, (line for line in lines if line[1].strip()), reading)
    for row in itertools.chain(rows, [None]):
        while broken:
            yield broken.pop(0)
        if row is not None:
            yield row


def _not_utf8(where: str) -> InputError:
    return InputError(f"{where} is not UTF-8 text. Save it again as UTF-8.")


def _lines(path: str, newline: str | None, errors: str = "surrogateescape") -> Iterator[Line]:
    try:
        with io.TextIOWrapper(
            sys.stdin.buffer if path == "-" else open_file(path), "utf-8-sig", errors, newline
        ) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise InputError(f"{path}, line {number}: over {MAX_LINE:,} characters. Put one row on each line.")
                yield number, line
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {brief(error)}. Check that it is a whole, readable file.") from None


def _text_lines(path: str, reading: Reading, broken: list[InputError]) -> Iterator[Line]:
    """The lines with their own endings. One that is not text goes to `broken`; as the first, it condemns the file."""
    for number, line in _lines(path, "", "replace" if reading.decoding_errors == "replace" else "surrogateescape"):
        if not _NOT_TEXT.search(line):
            yield number, line
        elif number == 1 and ("\0" in line or not (reading.skip_bad_rows or is_stream(path))):
            raise _not_utf8(path)
        else:
            broken.append(_not_utf8(f"{path}, line {number}"))


def _json_or_plain_rows(path: str, form: Format | None, lines: Iterator[Line], reading: Reading) -> Rows:
    # A stream's second line may not have been written yet.
    top = list(itertools.islice(lines, 1 if is_stream(path) else 2))
    if not top:
        return
    first, lines = top[0][1], itertools.chain(top, lines)
    if form is None:
        form = _stream_format(path, first, reading)
    elif form == "lines" and not reading.format:
        _check_plain(path, top, reading)
    column = reading.column or "text"
    if form == "lines":
        yield from (Row(f"{path}, line {number}", {column: line.rstrip("\r\n")}) for number, line in lines)
        return
    opens_document = first.strip() == "{" or (first.lstrip().startswith("[") and not _is_whole_conversation(first))
    if (opens_document and reading.format != "jsonl") or (form == "json" and len(top) == 1 and not is_stream(path)):
        yield from _document_rows(path, lines, reading)
        return
    for number, line in lines:
        try:
            yield _json_row(f"{path}, line {number}", _parse_json(line.rstrip(), path, number), column)
        except InputError as problem:
            yield problem


def _is_whole_conversation(line: str) -> bool:
    return looks_like_messages(line) and line.rstrip().endswith("]")


def _stream_format(path: str, first: str, reading: Reading) -> Format:
    """With no ending to go by: JSON Lines if it opens with a JSON object, and otherwise plain lines."""
    if _OBJECT.match(first):
        return "jsonl"
    if _DOCUMENT.match(first):
        raise InputError(f"{path} is either JSON or plain lines. Say which, with --format json or --format lines.")
    if reading.column:
        raise InputError(f"{path} is read as plain lines, which have no column '{reading.column}'. Give --format.")
    return "lines"


def _check_plain(path: str, top: list[Line], reading: Reading) -> None:
    """A table or JSON is often saved as .txt, and its header and scores must not become texts."""
    other = looks_like_table(top[0][1], top[1][1], reading) if len(top) > 1 else None
    if _OBJECT.match(top[0][1]) and top[0][1].rstrip().endswith("}"):
        other = "jsonl"
    if other:
        raise InputError(
            f"{path} is either plain lines or {other.upper()}. Give it the ending .{other}, or say which with "
            f"--format {other} or --format lines."
        )


def _document_rows(path: str, lines: Iterator[Line], reading: Reading) -> Rows:
    """A whole file of JSON: one row, a list of rows, or an object around one such list."""
    document, start, last = io.StringIO(), 0, 0
    for number, line in lines:
        start = start or number
        document.write("\n" * (number - (last or number - 1) - 1) + line)  # with its blank lines, for the numbers
        last = number
        if document.tell() > MAX_LINE:
            raise InputError(f"{path}: a JSON document of over {MAX_LINE:,} characters. Save it as JSON Lines.")
    value, column = _parse_json(document.getvalue(), path, start), reading.column or "text"
    if isinstance(value, dict):
        row, lists = Row(path, value), [inner for inner in value.values() if isinstance(inner, list)]
        cells = [row.get(name) for name in (*reading.header_names, *ANSWER_LISTS)]
        is_row = any(isinstance(cell, str) or holds_messages(cell) for cell in cells) or unwrapped(row) is not row
        value = lists[0] if len(lists) == 1 and not is_row else value
    if isinstance(value, list) and not holds_messages(value):
        yield from (_json_row(f"{path}, item {number}", item, column) for number, item in enumerate(value, 1))
    else:
        yield _json_row(path, value, column)


def _json_row(where: str, value: Any, column: str) -> Row:
    """A row is an object, a bare list of messages, or a bare text."""
    if isinstance(value, dict):
        return Row(where, value)
    return Row(where, {"messages" if column == "text" and isinstance(value, list) else column: value})


def _parse_json(text: str, path: str, line: int) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON ({error.msg}). Correct the row, or remove it.") from None
    except (RecursionError, ValueError):
        raise _too_deep(path, line) from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise _too_deep(path, line)
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = list(itertools.chain.from_iterable(containers))
    return bool(level)


def _too_deep(path: str, line: int) -> InputError:
    return InputError(f"{path}, line {line}: JSON too deep or too large to read. Simplify the row.")


def _parquet_rows(path: str) -> Rows:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    if is_stream(path):
        raise InputError("Parquet cannot be read from a stream. Name its file.")
    try:
        with open_file(path) as file:
            rows = (row for batch in ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
            yield from (Row(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (OSError, ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {brief(error)}. Check that the file is whole.") from None
