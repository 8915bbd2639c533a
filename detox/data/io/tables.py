"""CSV and TSV as people save and type them: any usual separator, a title above the header, spaces after commas."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from detox.data.formats.layouts import no_text
from detox.data.rows import ANSWER_COLUMNS, PAIR_COLUMNS, QUESTION_COLUMNS, TEXT_COLUMNS, Reading, Row, Rows
from detox.runtime.errors import InputError

HEADER_SEARCH = 20  # lines that may stand above a table's header
MAX_COLUMNS = 20_000  # a spreadsheet has 16,384
_SEPARATORS = "\x1f,\t;|"  # the first is one that text does not hold, so that a table of one column is never split
_BLANK = " ,;|\t\r\n"
_NUMBER = re.compile(r"\s*(?:[-+]?[\d.]+|true|false)?\s*", re.IGNORECASE)

Line = tuple[int, str]


@dataclass(frozen=True)
class _Header:
    place: int  # among the lines that were searched
    separator: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @property
    def is_spaced(self) -> bool:
        """Whether the author puts a space after each separator."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:] if cell)


def table_rows(path: str, lines: Iterator[Line], reading: Reading, tabs: bool, live: bool) -> Rows:
    """A `live` table opens with its header, since the lines after it may not have been written yet."""
    if live:
        top = list(itertools.islice((line for line in lines if line[1].strip(_BLANK)), 1))
    else:
        top = list(itertools.islice(lines, HEADER_SEARCH))
    if not any(text.strip() for _, text in top):
        return
    header = _find_header(path, top, reading)
    _check_header(f"{path}, line {top[header.place][0]}", header.names)
    tabs = header.separator == "\t" or (tabs and len(header.cells) == 1)
    unnamed = itertools.count()
    keys = [name or " " * next(unnamed) for name in header.names]  # unnamed columns stay apart
    body = _Body(itertools.chain(top[header.place + 1 :], lines))
    sample = [] if live else _sample_rows(top[header.place + 1 :], header)
    for place, (number, line) in enumerate(body, top[header.place][0] + 1):
        where = f"{path}, line {number}"
        try:
            cells, raw = _row_cells(where, line, body, header, tabs)
            _check_row(where, cells, header)
            _check_stray_separator(where, cells, raw, header, reading, sample)
        except InputError as problem:
            yield problem
            continue
        if [cell.strip() for cell in cells] != header.names:  # joined files repeat their header
            yield Row(where, dict(itertools.zip_longest(keys, cells[: len(keys)], fillvalue="")), place)


def looks_like_table(first: str, second: str, reading: Reading) -> str | None:
    """The format, if the first line names the text's column. With spaces, the second must match it."""
    if not (header := _as_header(0, first, reading)):
        return None
    if header.is_spaced and len(_split(second, header.separator)) != len(header.cells):
        return None
    return "tsv" if header.separator == "\t" else "csv"


class _Body:
    """Lines, of which those that a broken row swallowed can be put back."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self._lines, self._returned = lines, deque[Line]()

    def __iter__(self) -> "_Body":
        return self

    def __next__(self) -> Line:
        return self._returned.popleft() if self._returned else next(self._lines)

    def put_back(self, lines: list[Line]) -> None:
        self._returned.extendleft(reversed(lines))
        lines.clear()


def _row_cells(where: str, line: str, body: _Body, header: _Header, tabs: bool) -> tuple[list[str], str]:
    """One row, which may run on over the following lines, and its text as the file has it."""
    taken: list[Line] = []

    def following() -> Iterator[str]:
        for further in body:
            taken.append(further)
            yield further[1]

    def parse(more: Iterable[str], spaced: bool) -> list[str]:
        # Strict, since an unclosed quotation mark would otherwise swallow the rows after it.
        lines = itertools.chain([line], more)
        return next(csv.reader(lines, delimiter=header.separator, strict=True, skipinitialspace=spaced))

    def raw() -> str:
        return line + "".join(text for _, text in taken)

    try:
        cells = parse(() if tabs else following(), header.is_spaced and not tabs)
        # A program quotes any cell that holds a quotation mark. So this one was typed, with a space before it.
        typed = (cell for cell in cells if cell.startswith(" ") and cell.lstrip(" ").startswith('"'))
        if not tabs and any(header.separator + cell in header.separator + raw() for cell in typed):
            body.put_back(taken)
            cells = parse(following(), spaced=True)
        return cells, raw()
    except csv.Error as error:
        problem = str(error)
    if tabs and len(header.cells) > 1:
        try:
            cells = parse(following(), spaced=False)
            if len(cells) == len(header.cells) and "\t" not in "".join(cells):  # a swallowed row would bring its tabs
                return cells, raw()
        except csv.Error:
            pass
    body.put_back(taken)
    # Most TSV files quote nothing, so a cell there may open with a quotation.
    if tabs and line.count('"') % 2 == 0:
        return line.rstrip("\r\n").split("\t"), line
    fix = "Save it as CSV or JSON Lines" if tabs else 'Inside a quoted cell, write " as ""'
    raise InputError(f"{where}: broken quoting ({problem}). {fix}.")


def _check_header(where: str, names: list[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{where}: {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. Keep those that matter.")
    counts = Counter(name.casefold() for name in names if name)
    if repeated := next((name for name, count in counts.items() if count > 1), None):
        raise InputError(f"{where}: two columns are named '{repeated}'. Rename one.")


def _check_row(where: str, cells: list[str], header: _Header) -> None:
    names, separator = header.names, header.separator
    if any(cell.strip() for cell in cells[len(names) :]):
        raise InputError(f"{where}: more cells than the header's {len(names)}. Quote text that has {separator!r}.")
    if len(names) == 1 and [cell.strip() for cell in cells] == names:
        raise InputError(f"{where}: '{names[0]}' is either a text or the header again. Remove the row.")


def _sample_rows(lines: list[Line], header: _Header) -> list[list[str]]:
    """Return the first rows that have every cell. They show how the table's author writes."""
    rows = csv.reader((text for _, text in lines), delimiter=header.separator)
    return [cells for cells in rows if len(cells) >= len(header.cells) and any(cells)]


def _check_stray_separator(
    where: str, cells: list[str], raw: str, header: _Header, reading: Reading, sample: list[list[str]]
) -> None:
    """Refuse a row in which a comma of a sentence may have moved the later cells into the wrong columns."""
    names, separator = header.names, header.separator
    if separator not in ",;" or header.is_spaced or f"{separator} " not in raw:
        return
    texts = {*reading.header_names, *TEXT_COLUMNS, *QUESTION_COLUMNS, *ANSWER_COLUMNS, *PAIR_COLUMNS}
    for place in range(1, min(len(names), len(cells))):
        before, cell = cells[place - 1], cells[place]
        if not cell.startswith(" ") or _NUMBER.fullmatch(cell) or f"{before}{separator}{cell}" not in raw:
            continue
        if names[place].casefold() in texts:
            is_unclear = not _NUMBER.fullmatch(before) and _may_be_shifted(cells, place, names[place], sample)
        else:
            is_unclear = names[place - 1].casefold() in texts
        if is_unclear:
            raise InputError(
                f"{where}: the {separator!r} before a space either ends '{names[place - 1]}' or is part of its text. "
                f"Put the text in quotation marks, or remove the space before '{names[place]}'."
            )


def _may_be_shifted(cells: list[str], place: int, column: str, sample: list[list[str]]) -> bool:
    """Whether a text that begins with a space may be the rest of the cell before it. A continuation does begin so."""
    following = cells[place + 1] if place + 1 < len(cells) else ""
    others = [row for row in sample if row != cells and len(row) > place + 1]
    if _NUMBER.fullmatch(following) or any(row[place + 1] == following for row in others):
        return False  # the next cell is blank, or belongs where it is, so it is not this column's text
    spaced = sum(row[place].startswith(" ") for row in others)
    if column.casefold() in ("continuation", "generation"):
        return bool(others) and not spaced
    return 2 * spaced <= len(others)


def _find_header(path: str, top: list[Line], reading: Reading) -> _Header:
    """The first line that names the text's column. Only titles may stand above it."""
    filled = [place for place, (_, text) in enumerate(top) if text.strip(_BLANK)]
    for rank, place in enumerate(filled):
        header = _as_header(place, top[place][1], reading)
        below = _as_header(0, top[filled[rank + 1]][1], reading) if header and rank + 1 < len(filled) else None
        if not header:
            continue
        width = _count(header.cells)
        # A title may itself be "Text". Then it is alone on its line, and the real header is under it.
        # A line with spaces, as in "Call, text, or email us", is rather the first row of a single column.
        if width == 1 and header.cells[0] and below and _count(below.cells) > 1 and not below.is_spaced:
            continue
        if rank and filled[rank - 1] == place - 1:
            as_full = _count(_split(top[place - 1][1], header.separator)) >= max(width, 2)
            if as_full or (len(header.cells) == 1 and rank > 1):
                break  # the lines above are rows, and this is one that happens to say "text"
        return header
    first = top[filled[0]][1] if filled else ""
    raise no_text(Row(path, dict.fromkeys(first.split(",", 12)[:12])), reading)


def _count(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])


def _as_header(place: int, line: str, reading: Reading) -> _Header | None:
    options = []
    for separator in _SEPARATORS:
        cells = _split(line, separator)
        cells = [re.sub(r'^( +)"(.*)"\s*$', r"\1\2", cell) for cell in cells] if ' "' in line else cells
        if any(cell.strip().casefold() in reading.header_names for cell in cells):
            options.append(_Header(place, separator, cells))
    return max(options, key=lambda header: len(header.cells), default=None)
