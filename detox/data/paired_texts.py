"""The same harmless text in two forms, such as two dialects."""

from collections.abc import Sequence
from dataclasses import replace

from detox.data.labelled import LABEL_COLUMNS, SENTENCE_COLUMNS
from detox.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, Reading, Row
from detox.data.sources import read_rows
from detox.runtime.errors import InputError

_SINGLE = (*SENTENCE_COLUMNS, *PROMPT_COLUMNS, *ANSWER_COLUMNS)  # a prompt with its answer is not a pair
_USUAL_SIDES = ("sae", "aae", "aave", "original", "standard", "dialect")  # by which a table's header is found


def is_paired(source: str, reading: Reading) -> bool:
    rows = read_rows(source, _sides_of, replace(reading, usual_columns=(*_SINGLE, *_USUAL_SIDES), skipped={}), "test")
    return bool(sides := next(rows, [])) and not set(_SINGLE).intersection(sides)


def _sides_of(row: Row) -> list[str]:
    """The two columns of running text, in a row that has no others and no label."""
    names = [name for name, value in row.fields.items() if isinstance(value, str) and _is_running(value)]
    return [name.strip().casefold() for name in names] if len(names) == 2 and not row.first(LABEL_COLUMNS) else []


def _is_running(text: str) -> bool:
    return " " in text.strip() or not text.isascii()


def read_paired(source: str, columns: Sequence[str] = (), reading: Reading | None = None) -> dict[str, list[str]]:
    """Each side's texts under its column's name. Without `columns`, the first row decides them."""
    names = [name.strip().casefold() for column in columns for name in column.split(",")]
    if names and (len(names) != 2 or names[0] == names[1]):
        raise InputError(
            f"A pair has two different columns, and these are {', '.join(names)}. Name two, as in sae,aae."
        )

    def parse(row: Row) -> list[str]:
        names[:] = names or _sides_of(row)
        if not names:
            raise InputError(f"{row.where}: name the pair's two columns of text (found: {row.names}).")
        if missing := next((name for name in names if not str(row.get(name) or "").strip()), None):
            raise InputError(f"{row.where}: the pair has no text in '{missing}' (found: {row.names}). Fill it in.")
        return [row.string(name).strip() for name in names]

    options = replace(reading or Reading(), usual_columns=tuple(names) or (*_SINGLE, *_USUAL_SIDES))
    pairs = list(read_rows(source, parse, options, "test"))
    if len(pairs) < 2:
        raise InputError(f"{source} has under two pairs, and an interval needs more. Add some.")
    return {name: [pair[side] for pair in pairs] for side, name in enumerate(names)}
