"""The same harmless text in two forms, such as two dialects."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from detox.data.columns import ANSWER_COLUMNS, PROMPT_COLUMNS, column_key
from detox.data.rows import ReadOptions, Row
from detox.data.sets.labelled import LABEL_COLUMNS, SENTENCE_COLUMNS
from detox.data.sources import can_read_twice, read_rows
from detox.runtime.errors import InputError, NoTextError

_UNPAIRED_COLUMNS = (*SENTENCE_COLUMNS, *PROMPT_COLUMNS, *ANSWER_COLUMNS)  # A prompt with its answer is not a pair.
_USUAL_SIDES = ("sae", "aae", "aave", "original", "standard", "dialect")
_HEADER_COLUMNS = (*_UNPAIRED_COLUMNS, *_USUAL_SIDES)  # A table's header is found by these.
_INSPECTED_ROWS = 20


def is_paired(source: str, read_options: ReadOptions) -> bool:
    """Return whether a source's first rows show that it holds pairs of texts."""
    sides = _guess_sides(source, replace(read_options, usual_columns=_HEADER_COLUMNS))
    return bool(sides) and not any(side in _UNPAIRED_COLUMNS for side in sides)


def read_paired(
    source: str, columns: Sequence[str] = (), read_options: ReadOptions | None = None
) -> dict[str, list[str]]:
    """Return each side's texts under its column's name. Without `columns`, the first rows decide them."""
    sides: list[str] = []
    for comma_separated in columns:
        sides += map(column_key, comma_separated.split(","))
    if sides and (len(sides) != 2 or sides[0] == sides[1]):
        raise InputError(
            f"A pair has two different columns, and these are {', '.join(sides)}. Name two, as in sae,aae."
        )
    read_options = replace(read_options or ReadOptions(), usual_columns=tuple(sides) or _HEADER_COLUMNS)
    if not sides and can_read_twice(source):
        sides = _guess_sides(source, read_options)

    pairs = list(read_rows(source, lambda row: _parse_pair(row, sides), read_options, "test"))
    if len(pairs) < 2:
        raise InputError(f"{source} has under two pairs, and an interval needs more. Add some.")
    first_texts, second_texts = zip(*pairs, strict=True)
    return {sides[0]: list(first_texts), sides[1]: list(second_texts)}


def _parse_pair(row: Row, sides: list[str]) -> list[str]:
    if not sides:
        raise InputError(f"{row.where}: name the pair's two columns of text (found: {row.names}).")
    for side in sides:
        if not str(row.get(side) or "").strip():
            raise InputError(f"{row.where}: the pair has no text in '{side}' (found: {row.names}). Fill it in.")
    return [row.string(side).strip() for side in sides]


def _guess_sides(source: str, read_options: ReadOptions) -> list[str]:
    """Return the two columns that have the usual names, or else the only two of running text.

    A source that has no such two, or that has a label, gives none.
    """
    try:
        trial = replace(read_options, skipped={})  # The job's own pass will count the broken rows.
        rows = list(islice(read_rows(source, lambda row: row, trial, "test"), _INSPECTED_ROWS))
    except NoTextError as error:
        raise InputError(f"{error} For pairs of texts, name their two columns with --pairs.") from None
    running_text_columns = set()
    for row in rows:
        for name, value in row.fields.items():
            if isinstance(value, str) and _is_running_text(value):
                running_text_columns.add(column_key(name))
    candidates = [name for name in rows[0].column_keys if name in running_text_columns]
    usual_candidates = [name for name in candidates if name in _USUAL_SIDES]
    sides = usual_candidates if len(usual_candidates) == 2 else candidates
    if len(sides) != 2 or rows[0].first(LABEL_COLUMNS):
        return []
    return sides


def _is_running_text(text: str) -> bool:
    return " " in text.strip() or not text.isascii()
