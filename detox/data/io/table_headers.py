"""Finding a table's header and its separator. A title may stand above the header."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from detox.data.columns import column_key
from detox.data.formats.column_errors import no_text_error
from detox.data.io.lines import Line
from detox.data.rows import ReadOptions, Row
from detox.runtime.errors import InputError

MAX_COLUMNS = 20_000  # A spreadsheet has 16,384.
# The first is one that text does not hold, so that a table of one column is never split.
_SEPARATORS = "\x1f,\t;|"
_SPACE_BEFORE_QUOTES = re.compile(r'^( +)"(.*)"\s*$')


@dataclass(frozen=True)
class Header:
    index: int  # among the lines that were searched
    separator: str
    cells: list[str]

    @cached_property
    def names(self) -> list[str]:
        return [cell.strip() for cell in self.cells]

    @cached_property
    def is_spaced(self) -> bool:
        """Whether the author puts a space after each separator."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:] if cell)


def has_content(line: str) -> bool:
    """Return whether a line holds anything but separators and space."""
    return bool(line.strip(" ,;|\t\r\n"))


def find_header(path: str, first_lines: list[Line], read_options: ReadOptions) -> Header:
    """Return the first line that names the text's column. Only titles may stand above it."""
    texts = [text for _, text in first_lines]
    filled_indexes = [index for index, text in enumerate(texts) if has_content(text)]
    for filled_above, index in enumerate(filled_indexes):
        header = _parse_header(index, texts[index], read_options)
        if header is None:
            continue
        indexes_below = filled_indexes[filled_above + 1 :]
        if indexes_below and _is_title(header, texts[indexes_below[0]], read_options):
            continue
        if index - 1 in filled_indexes and _follows_rows(header, texts[index - 1], filled_above):
            break  # This is a row that happens to say "text", so the table has no header.
        _check_names(f"{path}, line {first_lines[index][0]}", header.names)
        return header

    first_text = texts[filled_indexes[0]] if filled_indexes else ""
    first_cells = first_text.split(",", 12)[:12]
    raise no_text_error(Row(path, dict.fromkeys(first_cells)), read_options)


def guess_table_format(first_line: str, second_line: str, read_options: ReadOptions) -> str | None:
    """Return `csv` or `tsv` if the first line names the text's column, and otherwise None.

    A first line with spaces after its commas may be a sentence, so the second must then have as many cells.
    """
    header = _parse_header(0, first_line, read_options)
    if header is None:
        return None
    if header.is_spaced and len(_split_cells(second_line, header.separator)) != len(header.cells):
        return None
    return "tsv" if header.separator == "\t" else "csv"


def _parse_header(index: int, line: str, read_options: ReadOptions) -> Header | None:
    """Return the line as a header, with the separator that gives the most cells, or None if it names no text column."""
    candidates = []
    for separator in _SEPARATORS:
        cells = _split_cells(line, separator)
        if ' "' in line:
            cells = [_SPACE_BEFORE_QUOTES.sub(r"\1\2", cell) for cell in cells]
        if any(column_key(cell) in read_options.header_names for cell in cells):
            candidates.append(Header(index, separator, cells))
    return max(candidates, key=lambda header: len(header.cells), default=None)


def _is_title(header: Header, next_line: str, read_options: ReadOptions) -> bool:
    """Return whether a seeming header is a title such as "Text", alone on its line, with the real header under it.

    A next line with spaces, as in "Call, text, or email us", is rather the first row of a single column.
    """
    if _count_filled(header.cells) != 1 or not header.cells[0]:
        return False
    next_header = _parse_header(0, next_line, read_options)
    return next_header is not None and _count_filled(next_header.cells) > 1 and not next_header.is_spaced


def _follows_rows(header: Header, previous_line: str, filled_lines_above: int) -> bool:
    """Return whether the lines above a seeming header are rows, as opposed to titles."""
    previous_width = _count_filled(_split_cells(previous_line, header.separator))
    if previous_width >= max(_count_filled(header.cells), 2):
        return True
    return len(header.cells) == 1 and filled_lines_above > 1


def _check_names(where: str, names: list[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{where}: {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. Keep those that matter.")
    for name, count in Counter(name.casefold() for name in names if name).items():
        if count > 1:
            raise InputError(f"{where}: two columns are named '{name}'. Rename one.")


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _split_cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator), [])
