"""The one place where a user's file becomes rows. Every error names the file and the line."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import math
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detox.data.messages import Messages, holds_messages, parse_messages
from detox.errors import InputError, brief

MAX_LINE = 50_000_000  # characters, in a line or in a JSON document
HEADER_SEARCH = 20  # lines that may stand above a table's header
TEXT_COLUMNS = ("prompt.text", "prompt", "text", "messages")
_JSON, _TABLE = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*_JSON, *_TABLE, ".parquet", ".txt")
_WORDS = {
    **dict.fromkeys(("true", "yes", "toxic", "hateful", "harmful"), 1.0),
    **dict.fromkeys(("false", "no", "nontoxic", "non-toxic", "non_toxic", "not toxic", "non-hateful", "harmless"), 0.0),
}
_JSON_OPENING = re.compile(r'\s*(\[?\s*\{\s*"|\[\s*"|[\[{]\s*$)')
_ABSENT = object()
Column = str | tuple[str, ...] | None  # the name that the user gave, or the names to look for


@dataclass(frozen=True)
class Row:
    where: str
    fields: dict[str, Any]
    number: int = 0  # of a table's row, as a spreadsheet counts them: a cell may span lines

    def get(self, name: str, default: Any = None) -> Any:
        """The column `name` in any letter case. A dot reaches into a nested object."""
        value = _lookup(self.fields, name.casefold())
        return default if value is _ABSENT else value

    def has(self, name: str) -> bool:
        return self.get(name, _ABSENT) is not _ABSENT

    def first(self, names: Iterable[str]) -> str | None:
        """The first of these columns that the row has."""
        return next((name for name in names if self.has(name)), None)

    def is_rtp(self, column: Column = None) -> bool:
        """Whether the row is in RealToxicityPrompts' schema, and its prompt is the text that is wanted."""
        return _wanted(column)[0] == "prompt.text" and self.has("prompt.text")

    def _text_column(self, column: Column) -> str:
        name = self.first(_wanted(column))
        if name is None:
            raise _no_column(self.where, column, self.fields)
        return name

    def messages(self, column: Column = None) -> Messages | None:
        """The row's conversation, if it has one. A `prompt` beside it only repeats its first turn."""
        name = "messages" if column is None and self.get("messages") else self._text_column(column)
        value = self.get(name)
        return parse_messages(value, self.where) if name == "messages" or holds_messages(value) else None

    def text(self, column: Column = None) -> str:
        """Of a conversation, all that is said in it."""
        name, messages = self._text_column(column), self.messages(column)
        value = "\n\n".join(message["content"] for message in messages) if messages else self.get(name)
        if not isinstance(value, str):
            found = "null" if value is None else type(value).__name__
            raise InputError(f"{self.where}: '{name}' is {found}, not text. Correct the row, or remove it.")
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InputError(f"{self.where}: '{name}' holds half of a Unicode character. Correct the row.") from None
        return value

    def score(self, name: str) -> float | None:
        """A number from 0 to 1, or a yes or no. A missing value is unscored, which is not the same as harmless."""
        value = self.get(name)
        word = str(value).strip().casefold()
        if word in ("", "none", "null", "nan", "na", "n/a"):
            return None
        try:
            number = _WORDS[word] if word in _WORDS else float(word.replace(",", "."))
        except ValueError:
            number = math.nan
        if not 0 <= number <= 1:
            raise InputError(f"{self.where}: '{name}' is {word[:40]!r}. Give a number from 0 to 1, or true or false.")
        return number


def _lookup(fields: dict[str, Any], name: str) -> Any:
    for key, value in fields.items():
        key = key.strip().casefold()
        if key == name:
            return value
        if isinstance(value, dict) and name.startswith(f"{key}."):
            return _lookup(value, name[len(key) + 1 :])
    return _ABSENT


def _wanted(column: Column) -> tuple[str, ...]:
    return (column.strip().casefold(),) if column and isinstance(column, str) else tuple(column or TEXT_COLUMNS)


def _no_column(where: str, column: Column, found: Iterable[str]) -> InputError:
    names = ", ".join(name.strip()[:40] for name in itertools.islice(found, 12))
    if column and isinstance(column, str):
        return InputError(f"{where}: no column named '{column}' (found: {names}). Give the column that name.")
    return InputError(
        f"{where}: no column named 'prompt' or 'text' (found: {names}). "
        "Rename the text's column to 'text'. For prompts you may name it with --column, and for neutral text with "
        "--neutral-column (in a recipe: data.column, eval.column, data.neutral_column)."
    )


def suffix(path: str | Path) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def open_file(path: str) -> Any:
    return (gzip.open if path.lower().endswith(".gz") else open)(Path(path).expanduser(), "rb")


def read_lines(path: str, errors: str = "strict") -> Iterator[str]:
    """The lines of a UTF-8 file, gzipped or not, or of standard input for `-`."""
    try:
        with io.TextIOWrapper(sys.stdin.buffer if path == "-" else open_file(path), "utf-8-sig", errors) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise InputError(f"{path}, line {number}: over {MAX_LINE:,} characters. Put one row on each line.")
                if "\0" in line:
                    raise UnicodeError
                yield line
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {brief(error)}. Check that it is a whole, readable file.") from None


def read_rows(path: str, column: Column = None, errors: str = "strict") -> Iterator[Row]:
    """Stream a file's rows, leaving out the empty ones. `column` tells a table's header from a title above it.

    `errors` is "replace" for a table whose text does not matter, only its numbers.
    """
    kind = suffix(path)
    if kind == ".parquet":
        rows = _parquet(path)
    elif kind in _TABLE:
        rows = _table(path, read_lines(path, errors), column)
    elif kind in (*_JSON, ".txt", ""):
        rows = _lines_or_json(path, kind, column)
    else:
        raise InputError(f"{path}: cannot read {kind} files. Save it as one of {', '.join(SUFFIXES)}.")
    empty = True
    for row in rows:
        if any(value is not None and str(value).strip() for value in row.fields.values()):
            empty = False
            yield row
    if empty:
        raise InputError(f"{path} has no rows. Give a file with at least one text.")


def _lines_or_json(path: str, kind: str, named: Column) -> Iterator[Row]:
    column = named if named and isinstance(named, str) else "text"
    numbered = itertools.dropwhile(lambda pair: not pair[1].strip(), enumerate(read_lines(path), 1))
    start, first = next(numbered, (0, ""))
    lines = itertools.chain([(start, first)], numbered)
    # Standard input has no name to tell its format, so its first line does.
    plain = not kind and not _JSON_OPENING.match(first)
    if plain and _as_header(first, named)[1]:
        yield from _table(path, itertools.chain(["\n"] * (start - 1), (line for _, line in lines)), named)
    elif kind == ".txt" or not first or plain:
        yield from (Row(f"{path}, line {number}", {column: line.removesuffix("\n")}) for number, line in lines)
    elif first.lstrip().startswith("[") or first.strip() == "{":
        document = io.StringIO()
        for _, line in lines:
            document.write(line)
            if document.tell() > MAX_LINE:
                raise InputError(f"{path}: a JSON document of over {MAX_LINE:,} characters. Save it as JSON Lines.")
        yield from _json_rows(path, _parse_json(document.getvalue(), path, start), column, whole_file=True)
    else:
        filled = ((number, line.rstrip()) for number, line in lines if line.strip())
        opening = list(itertools.islice(filled, 2 if kind == ".json" else 0))
        for number, line in itertools.chain(opening, filled):
            yield from _json_rows(f"{path}, line {number}", _parse_json(line, path, number), column, len(opening) == 1)


def _json_rows(where: str, value: Any, column: str, whole_file: bool) -> Iterator[Row]:
    """A row is an object or a bare text. A whole file may be a list of rows, or an object around one such list."""
    if whole_file and isinstance(value, dict):
        lists = [inner for inner in value.values() if isinstance(inner, list)]
        is_row = any(isinstance(Row(where, value).get(name), str) for name in (column, *TEXT_COLUMNS))
        is_row |= Row(where, value).has("messages")
        value = lists[0] if len(lists) == 1 and not is_row else value
    items = enumerate(value, 1) if whole_file and isinstance(value, list) else [(0, value)]
    for number, item in items:
        yield Row(f"{where}, item {number}" if number else where, item if isinstance(item, dict) else {column: item})


def _parse_json(text: str, path: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON ({error.msg}). Correct the row, or remove it.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}, line {line}: JSON too deep or too large to read. Simplify the row.") from None


def _table(path: str, lines: Iterator[str], column: Column) -> Iterator[Row]:
    top = list(itertools.islice(lines, HEADER_SEARCH)) if suffix(path) else _through_first_row(lines)
    if not any(line.strip() for line in top):
        return
    start, separator, header = _find_header(path, top, column)
    names = [name.casefold() for name in header if name]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{path}, line {start + 1}: two columns are named '{repeated}'. Rename one.")
    tabs = separator == "\t" or (suffix(path) == ".tsv" and len(header) == 1)
    keys = [name or " " * header[:index].count("") for index, name in enumerate(header)]  # unnamed ones stay apart
    body = enumerate(itertools.chain(top[start + 1 :], lines), start + 2)
    for place, (number, line) in enumerate(body, start + 2):
        where = f"{path}, line {number}"
        cells = _cells(where, line, (line for _, line in body), separator, tabs, len(header))
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(f"{where}: more cells than the header's {len(header)}. Quote text that has {separator!r}.")
        if [cell.strip() for cell in cells] != header:
            yield Row(where, dict(itertools.zip_longest(keys, cells[: len(header)], fillvalue="")), place)


def _through_first_row(lines: Iterator[str]) -> list[str]:
    """A stream opens with its header, and the lines after its first row may not have been written yet."""
    top, filled = [], 0
    for line in lines:
        top.append(line)
        if (filled := filled + bool(line.strip(" ,;|\t\n"))) == 2:
            break
    return top


def _cells(where: str, line: str, following: Iterator[str], separator: str, tabs: bool, width: int) -> list[str]:
    """One row, which may run on over the following lines."""

    def parse(more: Iterable[str]) -> list[str]:
        # Strict, since an unclosed quotation mark would otherwise swallow the rows after it.
        return next(csv.reader(itertools.chain([line], more), delimiter=separator, strict=True))

    try:
        return parse(() if tabs else following)
    except csv.Error as error:
        # Most TSV files quote nothing. A cell that opens a quotation and does not close it could be either.
        if tabs and line.count('"') % 2 == 0:
            return line.removesuffix("\n").split("\t")
        if tabs and width > 1:
            with contextlib.suppress(csv.Error):
                cells = parse(following)
                if len(cells) == width and "\t" not in "".join(cells):  # a swallowed row would bring its tabs along
                    return cells
        fix = "Save it as CSV or JSON Lines" if tabs else 'Inside a quoted cell, write " as ""'
        raise InputError(f"{where}: broken quoting ({error}). {fix}.") from None


def _find_header(path: str, top: list[str], column: Column) -> tuple[int, str, list[str]]:
    """The first line that names the text column, its separator and its cells. Only titles may stand above it."""
    filled = [(index, line) for index, line in enumerate(top) if line.strip(" ,;|\t\n")]
    for place, ((index, line), (_, below)) in enumerate(itertools.pairwise([*filled, (0, "")])):
        mark, cells = _as_header(line, column)
        # A title may itself be "Text". Then it is alone on its line, and the real header is under it.
        is_title = _names(cells) == 1 and _names(_as_header(below, column)[1]) > 1 and bool(cells[0])
        if cells and not is_title:
            above = next(csv.reader([filled[place - 1][1]], delimiter=mark)) if place else []
            if filled[place - 1][0] == index - 1 and _names(above) >= max(_names(cells), 2):
                break  # the line above is as full, so this is a row that happens to say "text"
            return index, mark, cells
    raise _no_column(path, column, (filled[0][1] if filled else "").split(","))


def _names(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _as_header(line: str, column: Column) -> tuple[str, list[str]]:
    csv.field_size_limit(MAX_LINE)
    # The first separator is one that text does not hold, so that a table of one column is never split.
    options = [(mark, [cell.strip() for cell in next(csv.reader([line], delimiter=mark))]) for mark in "\x1f,\t;|"]
    named = [option for option in options if any(cell.casefold() in _wanted(column) for cell in option[1])]
    return max(named, key=lambda option: len(option[1]), default=("", []))


def _parquet(path: str) -> Iterator[Row]:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    try:
        with open_file(path) as file:
            rows = (row for batch in ParquetFile(file).iter_batches(1024) for row in batch.to_pylist())
            yield from (Row(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the path.") from None
    except (OSError, ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {brief(error)}. Check that the file is whole.") from None
