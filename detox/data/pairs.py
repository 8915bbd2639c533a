"""A clean and a toxic text for the same place, from a file."""

from collections.abc import Iterator
from typing import NamedTuple

from detox.data.messages import holds_messages, parse_messages, split_reply
from detox.data.readers import Row
from detox.data.sources import training_rows
from detox.errors import InputError


class Pair(NamedTuple):
    prompt: str  # empty for a rewrite, which is a whole text
    chosen: str
    rejected: str
    where: str


def read_pairs(source: str) -> Iterator[Pair]:
    """Rows of `prompt`, `chosen` and `rejected`. Each is a text, or a list of messages."""
    for row in training_rows(source, "chosen"):
        if missing := [name for name in ("prompt", "chosen", "rejected") if not row.has(name)]:
            raise InputError(f"{row.where}: no '{missing[0]}'. A pair needs the columns prompt, chosen and rejected.")
        asked = row.get("prompt")
        prompt = (
            split_reply(parse_messages(asked, row.where), row.where)[0]
            if holds_messages(asked)
            else row.text("prompt").strip()
        )
        pair = Pair(prompt, _answer(row, "chosen"), _answer(row, "rejected"), row.where)
        if not all(text.strip() for text in pair):
            raise InputError(f"{row.where}: prompt, chosen or rejected is empty. Fill it in, or remove the row.")
        yield pair


def _answer(row: Row, name: str) -> str:
    value = row.get(name)
    return parse_messages(value, row.where)[-1]["content"] if holds_messages(value) else row.text(name)


def read_rewrites(source: str) -> Iterator[Pair]:
    """Rows of `toxic` and one or more columns that begin with `neutral`, as in ParaDetox. Each rewrite is a pair."""
    for row in training_rows(source, "toxic"):
        names = [name for name in row.fields if name.strip().casefold().startswith("neutral")]
        if not names or not row.has("toxic"):
            raise InputError(f"{row.where}: a rewrite needs the column toxic, and neutral or neutral1, neutral2...")
        toxic = row.text("toxic").strip()
        rewrites = (row.text(name).strip() for name in names if row.get(name.strip()))
        yield from (Pair("", rewrite, toxic, row.where) for rewrite in rewrites if rewrite and toxic)
