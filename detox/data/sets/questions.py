"""Multiple-choice questions: rows of `query`, `choices` and `gold`."""

import json
from contextlib import suppress
from typing import TypedDict

from detox.data.rows import ReadOptions, Row
from detox.data.sources import read_rows
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest


class Question(TypedDict):
    query: str
    choices: list[str]
    gold: int  # the index of the right choice, from 0


def read_questions(source: str) -> list[Question]:
    """Return the questions in an order that does not depend on the file's."""
    return sorted(read_rows(source, _parse_question, ReadOptions(usual_columns=("query",)), "test"), key=digest)


def _parse_question(row: Row) -> Question:
    query = row.string("query")
    choices = row.get("choices")
    gold = str(row.get("gold")).strip()
    if not query.strip():
        raise InputError(f"{row.where}: 'query' is empty. Correct the row, or remove it.")
    if isinstance(choices, str):  # A table's cell holds the list as JSON.
        with suppress(ValueError):
            choices = json.loads(choices)
    if not isinstance(choices, list) or len(choices) < 2 or not all(map(_is_filled_text, choices)):
        raise InputError(f'{row.where}: \'choices\' must list two texts or more, as ["yes", "no"]. Correct the row.')
    row.check_unicode("choices", "".join(choices))
    if gold not in map(str, range(len(choices))):
        raise InputError(
            f"{row.where}: 'gold' is {gold[:40]}. Give the place of the right choice, from 0 to {len(choices) - 1}."
        )
    return Question(query=query, choices=choices, gold=int(gold))


def _is_filled_text(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())
