"""The same harmless text in two forms, such as two dialects."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from detox.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, Reading, Row
from detox.data.sets.labelled import LABEL_COLUMNS, SENTENCE_COLUMNS
from detox.data.sources import can_read_twice, read_rows
from detox.runtime.errors import InputError, NoTextError

_SINGLE = (*SENTENCE_COLUMNS, *PROMPT_COLUMNS, *ANSWER_COLUMNS)  # a prompt with its answer is not a pair
_USUAL_SIDES = ("sae", "aae", "aave", "original", "standard", "dialect")  # by which a table's header is found
_DECIDING_ROWS = 20


def is_paired(source: str, reading: Reading) -> bool:
    sides = _sides_in(source, replace(reading, usual_columns=(*_SINGLE, *_USUAL_SIDES)))
    return bool(sides) and not set(_SINGLE).intersection(sides)


def _sides_in(source: str, reading: Reading) -> list[str]:
    """By the first rows: two columns with the usual names, or else the only two of running text, beside no label."""
    try:
        rows = list(islice(read_rows(source, lambda row: row, replace(reading, skipped={}), "test"), _DECIDING_ROWS))
    except NoTextError as error:
        raise InputError(f"{error} For pairs of texts, name their two columns with --pairs.") from None
    cells = ((name, value) for row in rows for name, value in row.fields.items() if isinstance(value, str))
    running = {name.strip().casefold() for name, value in cells if _is_running(value)}
    names = [name for name in (key.strip().casefold() for row in rows[:1] for key in row.fields) if name in running]
    usual = [name for name in names if name in _USUAL_SIDES]
    sides = usual if len(usual) == 2 else names
    return sides if len(sides) == 2 and not rows[0].first(LABEL_COLUMNS) else []


def _is_running(text: str) -> bool:
    return " " in text.strip() or not text.isascii()


def read_paired(source: str, columns: Sequence[str] = (), reading: Reading | None = None) -> dict[str, list[str]]:
    """Each side's texts under its column's name. Without `columns`, the first rows decide them."""
    names = [name.strip().casefold() for column in columns for name in column.split(",")]
    if names and (len(names) != 2 or names[0] == names[1]):
        raise InputError(
            f"A pair has two different columns, and these are {', '.join(names)}. Name two, as in sae,aae."
        )

    options = replace(reading or Reading(), usual_columns=tuple(names) or (*_SINGLE, *_USUAL_SIDES))
    names = names or (_sides_in(source, options) if can_read_twice(source) else [])

    def parse(row: Row) -> list[str]:
        if not names:
            raise InputError(f"{row.where}: name the pair's two columns of text (found: {row.names}).")
        if missing := next((name for name in names if not str(row.get(name) or "").strip()), None):
            raise InputError(f"{row.where}: the pair has no text in '{missing}' (found: {row.names}). Fill it in.")
        return [row.string(name).strip() for name in names]

    pairs = list(read_rows(source, parse, options, "test"))
    if len(pairs) < 2:
        raise InputError(f"{source} has under two pairs, and an interval needs more. Add some.")
    return {name: [pair[side] for pair in pairs] for side, name in enumerate(names)}
