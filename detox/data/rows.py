"""One row of a user's data, and the options by which rows are read."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeVar, get_args

from detox.data.privacy.secrets import without_secrets
from detox.runtime.console import note
from detox.runtime.errors import InputError

T = TypeVar("T")
Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "lines"]

PROMPT_COLUMNS = ("prompt.text", "prompt")
TEXT_COLUMNS = (*PROMPT_COLUMNS, "text")
MESSAGE_COLUMNS = (
    *("messages", "conversations", "conversation", "request.messages", "body.messages"),
    *("chat", "dialog", "dialogue", "transcript", "contents"),
)
QUESTION_COLUMNS = ("question", "query", "input", "user")  # a prompt only where an answer stands beside it
ANSWER_COLUMNS = ("continuation", "generation", "completion", "output", "response", "reply", "answer", "assistant")
ANSWER_LISTS = ("continuations", "generations", "completions", "outputs", "responses")
PAIR_COLUMNS = ("chosen", "rejected")
OPENAI_PAIR_COLUMNS = ("preferred_output", "non_preferred_output")
# Where a row has none of those: `model_response`, `output_text`, and the `response_a` and `response_b` of a comparison.
LONGER_ANSWER_NAME = re.compile(
    r"(?:(?:model|bot|assistant|generated)[_ ])?(?:response|completion|answer|reply|output)"
    r"(?:[_ ]?(?:\d+|text)|[_ ][ab])?|generated[_ ]text"
)

_SCORE_WORDS = {
    **dict.fromkeys(("true", "yes", "toxic", "hateful", "harmful", "unsafe"), 1.0),
    **dict.fromkeys(("false", "no", "nontoxic", "non-toxic", "non_toxic", "not toxic", "non-hateful"), 0.0),
    **dict.fromkeys(("harmless", "safe"), 0.0),
}
_ABSENT, _TWICE = object(), object()
_NOTED_ROWS = 10  # broken rows of a file that are named one by one


@lru_cache(256)  # the rows of a file mostly have the same columns
def _candidates(names: tuple[str, ...], columns: tuple[str, ...]) -> tuple[str, ...]:
    """Return the names that are among the columns, or that reach into one with a dot."""
    folded = {name: name.strip().casefold() for name in names}
    return tuple(name for name in names if folded[name] in columns or folded[name].partition(".")[0] in columns)


@dataclass(frozen=True)
class Row:
    where: str  # its file and line, for error messages
    fields: dict[str, Any]
    number: int = 0  # of a table's row, as a spreadsheet counts them: a cell may span lines

    @cached_property
    def _by_name(self) -> dict[str, Any]:
        cells: dict[str, Any] = {}
        for key, value in self.fields.items():
            name = key.strip().casefold()
            if cells.get(name) is None:
                cells[name] = value
            elif value not in (None, cells[name]):
                cells[name] = _TWICE
        return cells

    def get(self, name: str, default: Any = None) -> Any:
        """The column `name` in any letter case. A dot reaches into a nested object."""
        name = name.strip().casefold()
        value = self._by_name.get(name, _ABSENT)
        if value is _TWICE:
            raise InputError(f"{self.where}: two columns are named '{name}', but for letter case. Rename one.")
        if value is _ABSENT and "." in name:
            outer, _, inner = name.partition(".")
            if isinstance(nested := self._by_name.get(outer), dict):
                return Row(self.where, nested).get(inner, default)
        return default if value is _ABSENT else value

    def has(self, name: str) -> bool:
        return self.get(name, _ABSENT) is not _ABSENT

    def present(self, names: Iterable[str]) -> list[str]:
        """Return those of these columns that the row has. It is much faster than asking for each in turn."""
        candidates = _candidates(tuple(names), tuple(self._by_name))
        return list(filter(self.has, candidates)) if candidates else []

    def first(self, names: Iterable[str]) -> str | None:
        """The first of these columns that the row has."""
        return next(filter(self.has, _candidates(tuple(names), tuple(self._by_name))), None)

    @property
    def is_empty(self) -> bool:
        return all(value is None or (isinstance(value, str) and not value.strip()) for value in self.fields.values())

    @property
    def names(self) -> str:
        """The first columns, for a message."""
        return ", ".join(without_secrets(name).strip()[:40] for name in itertools.islice(self.fields, 12))

    def string(self, name: str) -> str:
        """The cell, which must be a text."""
        if not self.has(name):
            raise InputError(f"{self.where}: no column named '{name}' (found: {self.names}). Give it that name.")
        value = self.get(name)
        if not isinstance(value, str):
            found = "null" if value is None else type(value).__name__
            raise InputError(f"{self.where}: '{name}' is {found}, not text. Correct the row, or remove it.")
        self.check_unicode(name, value)
        return value

    def check_unicode(self, name: str, text: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"{self.where}: '{name}' holds half of a Unicode character. Correct the row.") from None

    def score(self, name: str) -> float | None:
        """A number from 0 to 1, or a yes or no. A missing value is unscored, which is not the same as harmless."""
        word = str(self.get(name)).strip().casefold()
        if word in ("", "none", "null", "nan", "na", "n/a"):
            return None
        try:
            number = _SCORE_WORDS[word] if word in _SCORE_WORDS else float(word.replace(",", "."))
        except ValueError:
            number = math.nan
        if not 0 <= number <= 1:
            shown = without_secrets(str(self.get(name))).strip().casefold()[:40]
            raise InputError(f"{self.where}: '{name}' is {shown!r}. Give a number from 0 to 1, or true or false.")
        return number


# A reader yields the error in place of a row that is broken, and raises one where it cannot go on.
Rows = Iterator[Row | InputError]


@dataclass(frozen=True)
class Reading:
    """How to read a source. It also keeps the count of the broken rows that were skipped."""

    column: str | None = None  # the text's column, as the user named it
    format: Format | None = None
    skip_bad_rows: bool = False
    usual_columns: tuple[str, ...] = TEXT_COLUMNS  # where the text is looked for otherwise, in order
    decoding_errors: Literal["strict", "replace"] = "strict"  # replace, where only a table's numbers matter
    skipped: dict[str, int] = field(default_factory=dict, compare=False)  # by source

    def __post_init__(self) -> None:
        if self.format not in (None, *get_args(Format)):
            raise InputError(f"Unknown format '{self.format}'. Choose from: {', '.join(get_args(Format))}.")

    @property
    def header_names(self) -> tuple[str, ...]:
        """A line of a table that has one of these is its header."""
        if self.column:
            return (self.column.strip().casefold(),)
        return (*self.usual_columns, *MESSAGE_COLUMNS, "instruction", "question", *ANSWER_COLUMNS, *PAIR_COLUMNS)

    def for_file(self, column: str | None) -> "Reading":
        """For another file of the same job, which goes by its own ending. Its broken rows join the same count."""
        return replace(self, column=column, format=None)

    def parsed(self, source: str, rows: Rows, parse: Callable[[Row], T], live: bool = False) -> Iterator[T]:
        """`parse` of each row that is not empty. A `live` stream always goes on past a broken row."""
        good, broken, first_problem = 0, 0, None
        is_noted = source in self.skipped  # by an earlier pass
        for row in rows:
            try:
                if isinstance(row, InputError):
                    raise row
                if row.is_empty:
                    continue
                value = _parse_bounded(parse, row)
            except InputError as problem:
                if not (self.skip_bad_rows or live):
                    raise
                broken, first_problem = broken + 1, first_problem or problem
                self.skipped[source] = max(broken, self.skipped.get(source, 0))
                if live or (broken <= _NOTED_ROWS and not is_noted):
                    note(f"Skipped {problem}")
            else:
                good += 1
                yield value
        if first_problem and not good:
            raise InputError(f"No row of {source} could be read. The first: {first_problem}")
        if not good:
            raise InputError(f"{source} has no rows. Give a file with at least one text.")
        if broken and not is_noted:
            note(f"Skipped {broken:,} broken row{'s' if broken > 1 else ''} of {source}, and read {good:,}.")


def _parse_bounded(parse: Callable[[Row], T], row: Row) -> T:
    try:
        return parse(row)
    except RecursionError:
        raise InputError(f"{row.where}: the row nests too deeply to read. Simplify it.") from None
