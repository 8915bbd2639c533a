"""CSV and TSV as people save and type them: any usual separator, spaces after commas, and careless quoting."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator

from detox.data.columns import ANSWER_COLUMNS, PAIR_COLUMNS, QUESTION_COLUMNS, TEXT_COLUMNS
from detox.data.io.lines import Line
from detox.data.io.table_headers import Header, find_header, has_content
from detox.data.rows import ReadOptions, Row, Rows
from detox.runtime.errors import InputError

_HEADER_SEARCH_LINES = 20
_NUMBER_OR_BLANK = re.compile(r"\s*(?:[-+]?[\d.]+|true|false)?\s*", re.IGNORECASE)


def table_rows(path: str, lines: Iterator[Line], read_options: ReadOptions, is_tsv: bool, live: bool) -> Rows:
    """Yield a table's rows. A `live` one must open with its header, since later lines may not have been written yet."""
    if live:
        filled_lines = ((number, text) for number, text in lines if has_content(text))
        first_lines = list(itertools.islice(filled_lines, 1))
    else:
        first_lines = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    if not any(text.strip() for _, text in first_lines):
        return
    header = find_header(path, first_lines, read_options)
    header_line_number, _ = first_lines[header.index]
    first_body_lines = first_lines[header.index + 1 :]

    is_tsv = header.separator == "\t" or (is_tsv and len(header.cells) == 1)
    keys = _column_keys(header)
    sample_rows = _complete_rows(first_body_lines, header)
    body = _PushbackLines(itertools.chain(first_body_lines, lines))
    for row_number, (line_number, line) in enumerate(body, header_line_number + 1):
        where = f"{path}, line {line_number}"
        try:
            row_reader = _RowReader(where, line, body, header)
            cells = row_reader.tsv_cells() if is_tsv else row_reader.csv_cells()
            _check_row(where, cells, header)
            _check_stray_separator(where, cells, row_reader.raw_text(), header, read_options, sample_rows)
        except InputError as error:
            yield error
            continue
        if _repeats_header(cells, header):
            continue  # Files that were joined repeat their header.
        fields = dict(itertools.zip_longest(keys, cells[: len(keys)], fillvalue=""))
        yield Row(where, fields, row_number)


class _PushbackLines:
    """An iterator of lines, to which those that a broken row swallowed can be put back."""

    def __init__(self, lines: Iterator[Line]) -> None:
        self._lines = lines
        self._put_back: deque[Line] = deque()

    def __iter__(self) -> "_PushbackLines":
        return self

    def __next__(self) -> Line:
        return self._put_back.popleft() if self._put_back else next(self._lines)

    def put_back(self, lines: list[Line]) -> None:
        self._put_back.extendleft(reversed(lines))


class _RowReader:
    """Reads the cells of one row, which starts at `first_line` and may run on over the next lines of `body`."""

    def __init__(self, where: str, first_line: str, body: _PushbackLines, header: Header) -> None:
        self._where = where
        self._first_line = first_line
        self._body = body
        self._header = header
        self._further_lines: list[Line] = []

    def raw_text(self) -> str:
        """Return the row as the file has it."""
        if not self._further_lines:
            return self._first_line
        return self._first_line + "".join(text for _, text in self._further_lines)

    def csv_cells(self) -> list[str]:
        try:
            cells = self._parse(self._take_lines(), skip_spaces=self._header.is_spaced)
            if self._has_space_before_quote(cells):
                self._put_lines_back()
                cells = self._parse(self._take_lines(), skip_spaces=True)
            return cells
        except csv.Error as error:
            self._put_lines_back()
            raise InputError(f'{self._where}: broken quoting ({error}). Inside a quoted cell, write " as "".') from None

    def tsv_cells(self) -> list[str]:
        try:
            return self._parse((), skip_spaces=False)
        except csv.Error as error:
            problem = str(error)
        cells = self._tsv_cells_over_several_lines()
        if cells is not None:
            return cells
        self._put_lines_back()
        # Most TSV files quote nothing, so a cell there may open with a quotation.
        if self._first_line.count('"') % 2 == 0:
            return self._first_line.rstrip("\r\n").split("\t")
        raise InputError(f"{self._where}: broken quoting ({problem}). Save it as CSV or JSON Lines.")

    def _tsv_cells_over_several_lines(self) -> list[str] | None:
        column_count = len(self._header.cells)
        if column_count == 1:
            return None
        try:
            cells = self._parse(self._take_lines(), skip_spaces=False)
        except csv.Error:
            return None
        has_swallowed_row = any("\t" in cell for cell in cells)
        return cells if len(cells) == column_count and not has_swallowed_row else None

    def _has_space_before_quote(self, cells: list[str]) -> bool:
        """Return whether a quoted cell was typed with a space before it, so that its quotation marks were kept.

        A program would have quoted any cell that holds a quotation mark.
        """
        separator = self._header.separator
        for cell in cells:
            opens_with_quote = cell.startswith(" ") and cell.lstrip(" ").startswith('"')
            if opens_with_quote and separator + cell in separator + self.raw_text():
                return True
        return False

    def _parse(self, further_lines: Iterable[str], skip_spaces: bool) -> list[str]:
        lines = itertools.chain([self._first_line], further_lines)
        # It is strict, since an unclosed quotation mark would otherwise swallow the rows after it.
        return next(csv.reader(lines, delimiter=self._header.separator, strict=True, skipinitialspace=skip_spaces))

    def _take_lines(self) -> Iterator[str]:
        for number, text in self._body:
            self._further_lines.append((number, text))
            yield text

    def _put_lines_back(self) -> None:
        self._body.put_back(self._further_lines)
        self._further_lines = []


def _column_keys(header: Header) -> list[str]:
    """Return the columns' names. Unnamed columns get runs of spaces of different lengths, so that they stay apart."""
    space_counts = itertools.count()
    return [name or " " * next(space_counts) for name in header.names]


def _complete_rows(lines: list[Line], header: Header) -> list[list[str]]:
    """Return the rows that have every cell. They show how the table's author writes."""
    rows = csv.reader((text for _, text in lines), delimiter=header.separator)
    return [cells for cells in rows if len(cells) >= len(header.cells) and any(cells)]


def _repeats_header(cells: list[str], header: Header) -> bool:
    return [cell.strip() for cell in cells] == header.names


def _check_row(where: str, cells: list[str], header: Header) -> None:
    column_count = len(header.names)
    if any(cell.strip() for cell in cells[column_count:]):
        raise InputError(
            f"{where}: more cells than the header's {column_count}. Quote text that has {header.separator!r}."
        )
    if column_count == 1 and _repeats_header(cells, header):
        raise InputError(f"{where}: '{header.names[0]}' is either a text or the header again. Remove the row.")


def _check_stray_separator(
    where: str, cells: list[str], raw_text: str, header: Header, read_options: ReadOptions, sample_rows: list[list[str]]
) -> None:
    """Refuse a row in which a comma of a sentence may have moved the later cells into the wrong columns."""
    separator = header.separator
    if separator not in ",;" or header.is_spaced or f"{separator} " not in raw_text:
        return
    text_columns = {*read_options.header_names, *TEXT_COLUMNS, *QUESTION_COLUMNS, *ANSWER_COLUMNS, *PAIR_COLUMNS}
    for index in range(1, min(len(header.names), len(cells))):
        previous_cell = cells[index - 1]
        cell = cells[index]
        if not cell.startswith(" ") or _NUMBER_OR_BLANK.fullmatch(cell):
            continue
        if f"{previous_cell}{separator}{cell}" not in raw_text:
            continue  # One of the two cells is quoted, so the separator is meant as one.
        previous_column = header.names[index - 1]
        column = header.names[index]
        if column.casefold() not in text_columns:
            is_unclear = previous_column.casefold() in text_columns
        elif _NUMBER_OR_BLANK.fullmatch(previous_cell):
            is_unclear = False
        else:
            is_unclear = _may_be_shifted(cells, index, column, sample_rows)
        if is_unclear:
            raise InputError(
                f"{where}: the {separator!r} before a space either ends '{previous_column}' or is part of its text. "
                f"Put the text in quotation marks, or remove the space before '{column}'."
            )


def _may_be_shifted(cells: list[str], index: int, column: str, sample_rows: list[list[str]]) -> bool:
    """Return whether a text that begins with a space may be the rest of the cell before it."""
    next_cell = cells[index + 1] if index + 1 < len(cells) else ""
    other_rows = [row for row in sample_rows if row != cells and len(row) > index + 1]
    if _NUMBER_OR_BLANK.fullmatch(next_cell) or any(row[index + 1] == next_cell for row in other_rows):
        return False  # The next cell is blank, or belongs where it is, so it is not this column's text.
    spaced_count = sum(row[index].startswith(" ") for row in other_rows)
    if column.casefold() in ("continuation", "generation"):  # These usually do begin with a space.
        return bool(other_rows) and spaced_count == 0
    return 2 * spaced_count <= len(other_rows)
