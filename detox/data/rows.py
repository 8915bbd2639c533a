"""One row of a user's data, and the options by which rows are read."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeVar, get_args

from detox.data.columns import ANSWER_COLUMNS, MEDIA_COLUMNS, MESSAGE_COLUMNS, PAIR_COLUMNS, TEXT_COLUMNS, column_key
from detox.data.privacy.secrets import without_secrets
from detox.runtime.console import note
from detox.runtime.errors import InputError

T = TypeVar("T")
Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "lines"]

_TOXIC_WORDS = {"true", "yes", "toxic", "hateful", "harmful", "unsafe"}
_HARMLESS_WORDS = {"false", "no", "nontoxic", "non-toxic", "non_toxic", "not toxic", "non-hateful", "harmless", "safe"}
_UNSCORED_WORDS = {"", "none", "null", "nan", "na", "n/a"}
_ABSENT = object()
_AMBIGUOUS = object()  # the value of two differing columns whose names differ only in letter case
_MAX_NOTED_ROWS = 10  # Only so many broken rows of a file are named one by one.


@lru_cache(256)  # The rows of a file mostly have the same columns.
def _candidate_names(names: tuple[str, ...], columns: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names that are among the columns, or that reach into one with a dot."""
    candidates = []
    for name in names:
        key = column_key(name)
        if key in columns or key.partition(".")[0] in columns:
            candidates.append(name)
    return tuple(candidates)


@dataclass(frozen=True)
class Row:
    where: str  # its file and line, for error messages
    fields: dict[str, Any]
    number: int = 0  # of a table's row, as a spreadsheet counts them: a cell may span lines

    @cached_property
    def _cells(self) -> dict[str, Any]:
        """The fields under their `column_key`, which is written out here and in `get` because every row calls them."""
        cells: dict[str, Any] = {}
        for name, value in self.fields.items():
            key = name.strip().casefold()
            if cells.get(key) is None:
                cells[key] = value
            elif value not in (None, cells[key]):
                cells[key] = _AMBIGUOUS
        return cells

    def get(self, name: str, default: Any = None) -> Any:
        """Return the cell of the column `name`, in any letter case. A dot reaches into a nested object."""
        key = name.strip().casefold()
        value = self._cells.get(key, _ABSENT)
        if value is _AMBIGUOUS:
            raise InputError(f"{self.where}: two columns are named '{key}', but for letter case. Rename one.")
        if value is not _ABSENT:
            return value
        if "." in key:
            outer_key, _, inner_key = key.partition(".")
            nested = self._cells.get(outer_key)
            if isinstance(nested, dict):
                return Row(self.where, nested).get(inner_key, default)
        return default

    def has(self, name: str) -> bool:
        return self.get(name, _ABSENT) is not _ABSENT

    def columns_among(self, names: Iterable[str]) -> list[str]:
        """Return those of these columns that the row has. It is much faster than asking for each in turn."""
        candidates = _candidate_names(tuple(names), tuple(self._cells))
        return list(filter(self.has, candidates)) if candidates else []

    def first(self, names: Iterable[str]) -> str | None:
        """Return the name of the first of these columns that the row has."""
        for name in _candidate_names(tuple(names), tuple(self._cells)):
            if self.has(name):
                return name
        return None

    def first_filled(self, names: Iterable[str]) -> str | None:
        """Return the name of the first of these columns whose cell is not empty."""
        for name in self.columns_among(names):
            if self.get(name):
                return name
        return None

    @property
    def is_empty(self) -> bool:
        for value in self.fields.values():
            is_blank = value is None or (isinstance(value, str) and not value.strip())
            if not is_blank:
                return False
        return True

    @property
    def column_keys(self) -> list[str]:
        """The `column_key` of each column, in order."""
        return list(map(column_key, self.fields))

    @property
    def names(self) -> str:
        """The names of the first columns, for a message."""
        return ", ".join(without_secrets(name).strip()[:40] for name in itertools.islice(self.fields, 12))

    def check_has(self, name: str) -> None:
        if not self.has(name):
            raise InputError(f"{self.where}: no column named '{name}' (found: {self.names}). Give it that name.")

    def string(self, name: str) -> str:
        """Return a cell that must be a text."""
        value = self.get(name)
        if not isinstance(value, str):
            self.check_has(name)
            type_name = "null" if value is None else type(value).__name__
            raise InputError(f"{self.where}: '{name}' is {type_name}, not text. Correct the row, or remove it.")
        self.check_unicode(name, value)
        return value

    def check_unicode(self, name: str, text: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{self.where}: '{name}' holds half of a Unicode character. Correct the row.") from None

    def score(self, name: str) -> float | None:
        """Return a cell that must be a number from 0 to 1, or a yes or no.

        A missing value gives None: it is unscored, which is not the same as harmless.
        """
        word = str(self.get(name)).strip().casefold()
        if word in _UNSCORED_WORDS:
            return None
        if word in _TOXIC_WORDS:
            return 1.0
        if word in _HARMLESS_WORDS:
            return 0.0
        try:
            number = float(word.replace(",", "."))
        except ValueError:
            number = math.nan
        if not 0 <= number <= 1:
            excerpt = without_secrets(str(self.get(name))).strip().casefold()[:40]
            raise InputError(f"{self.where}: '{name}' is {excerpt!r}. Give a number from 0 to 1, or true or false.")
        return number


def checked_text(where: str, name: str, value: Any) -> str:
    """Return a value from inside a cell that must be a text. An error calls it `name`."""
    return Row(where, {name: value}).string(name)


# A reader yields the error in place of a row that is broken, and raises one where it cannot go on.
Rows = Iterator[Row | InputError]


@dataclass(frozen=True)
class ReadOptions:
    """How to read a source. It also keeps the count of the broken rows that were skipped."""

    column: str | None = None  # the text's column, as the user named it
    format: Format | None = None
    skip_bad_rows: bool = False
    usual_columns: tuple[str, ...] = TEXT_COLUMNS  # where the text is looked for otherwise, in order
    decoding_errors: Literal["strict", "replace"] = "strict"  # "replace" is for a table whose numbers alone matter.
    skipped: dict[str, int] = field(default_factory=dict, compare=False)  # by source
    reads_media: bool = False  # whether the files in the columns `audio` and `video` are part of a row

    def __post_init__(self) -> None:
        if self.format not in (None, *get_args(Format)):
            raise InputError(f"Unknown format '{self.format}'. Choose from: {', '.join(get_args(Format))}.")

    @property
    def header_names(self) -> tuple[str, ...]:
        """The column names by which a line of a table is known as its header."""
        if self.column:
            return (column_key(self.column),)
        names = (*self.usual_columns, *MESSAGE_COLUMNS, "instruction", "question", *ANSWER_COLUMNS, *PAIR_COLUMNS)
        return (*names, *MEDIA_COLUMNS) if self.reads_media else names

    def for_file(self, column: str | None) -> "ReadOptions":
        """Return the options for another file of the same job.

        That file's format goes by its own ending, and its broken rows join the same count.
        """
        return replace(self, column=column, format=None)

    def parsed(self, source: str, rows: Rows, parse: Callable[[Row], T], live: bool = False) -> Iterator[T]:
        """Yield `parse(row)` for each row that is not empty. A `live` stream always goes on past a broken row."""
        good_count = 0
        broken_count = 0
        first_error = None
        is_reported = source in self.skipped  # An earlier pass has told the user of the broken rows.
        for row in rows:
            try:
                if isinstance(row, InputError):
                    raise row
                if row.is_empty:
                    continue
                value = _parse_row(parse, row)
            except InputError as error:
                if not (self.skip_bad_rows or live):
                    raise
                broken_count += 1
                first_error = first_error or error
                self.skipped[source] = max(broken_count, self.skipped.get(source, 0))
                if live or (broken_count <= _MAX_NOTED_ROWS and not is_reported):
                    note(f"Skipped {error}")
            else:
                good_count += 1
                yield value
        if first_error and not good_count:
            raise InputError(f"No row of {source} could be read. The first: {first_error}")
        if not good_count:
            raise InputError(f"{source} has no rows. Give a file with at least one text.")
        if broken_count and not is_reported:
            noun = "rows" if broken_count > 1 else "row"
            note(f"Skipped {broken_count:,} broken {noun} of {source}, and read {good_count:,}.")


def _parse_row(parse: Callable[[Row], T], row: Row) -> T:
    try:
        return parse(row)
    except RecursionError:
        raise InputError(f"{row.where}: the row nests too deeply to read. Simplify it.") from None
