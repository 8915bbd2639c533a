"""JSON Lines and JSON documents as rows."""

import io
import json
from collections.abc import Iterator
from typing import Any

from detox.data.columns import ANSWER_LIST_COLUMNS
from detox.data.formats.chat_logs.envelopes import unwrap_log_row
from detox.data.formats.messages import holds_messages
from detox.data.io.lines import MAX_LINE, Line
from detox.data.rows import ReadOptions, Row, Rows
from detox.runtime.errors import InputError

MAX_DEPTH = 100  # lists and objects inside each other. Python's stack overflows on a few hundred.


def json_lines_rows(path: str, lines: Iterator[Line], read_options: ReadOptions) -> Rows:
    """Yield a row for each line."""
    column = read_options.column or "text"
    for number, line in lines:
        try:
            yield _as_row(f"{path}, line {number}", _parse_json(line.rstrip(), path, number), column)
        except InputError as error:
            yield error


def json_document_rows(path: str, lines: Iterator[Line], read_options: ReadOptions) -> Rows:
    """Yield the rows of a file that is one JSON value: a row, a list of rows, or an object around one such list."""
    text, first_line_number = _join_lines(path, lines)
    document = _parse_json(text, path, first_line_number)
    if isinstance(document, dict):
        lists = [value for value in document.values() if isinstance(value, list)]
        if not _is_one_row(Row(path, document), read_options) and len(lists) == 1:
            document = lists[0]

    column = read_options.column or "text"
    if isinstance(document, list) and not holds_messages(document):
        for number, item in enumerate(document, 1):
            yield _as_row(f"{path}, item {number}", item, column)
    else:
        yield _as_row(path, document, column)


def _join_lines(path: str, lines: Iterator[Line]) -> tuple[str, int]:
    """Return the lines as one text, and the number of the first.

    Blank lines are put back where numbers are missing, so that an error names the right line.
    """
    document = io.StringIO()
    first_number = 0
    previous_number = 0
    for number, line in lines:
        if first_number:
            document.write("\n" * (number - previous_number - 1))
        else:
            first_number = number
        document.write(line)
        previous_number = number
        if document.tell() > MAX_LINE:
            raise InputError(f"{path}: a JSON document of over {MAX_LINE:,} characters. Save it as JSON Lines.")
    return document.getvalue(), first_number


def _is_one_row(row: Row, read_options: ReadOptions) -> bool:
    """Return whether an object has a text, messages or a logged request of its own."""
    cells = [row.get(name) for name in (*read_options.header_names, *ANSWER_LIST_COLUMNS)]
    if any(isinstance(cell, str) or holds_messages(cell) for cell in cells):
        return True
    return unwrap_log_row(row) is not row


def _as_row(where: str, value: Any, column: str) -> Row:
    """Return an object, a bare list of messages or a bare text as a row."""
    if isinstance(value, dict):
        return Row(where, value)
    if isinstance(value, list) and column == "text":
        return Row(where, {"messages": value})
    return Row(where, {column: value})


def _parse_json(text: str, path: str, line_number: int) -> Any:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line_number + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON ({error.msg}). Correct the row, or remove it.") from None
    except (RecursionError, ValueError):
        raise _too_deep_error(path, line_number) from None
    # Counting brackets is quick, and rules out most rows.
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise _too_deep_error(path, line_number)
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        next_level: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                next_level += item.values()
            elif isinstance(item, list):
                next_level += item
        level = next_level
    return bool(level)


def _too_deep_error(path: str, line_number: int) -> InputError:
    return InputError(f"{path}, line {line_number}: JSON too deep or too large to read. Simplify the row.")
