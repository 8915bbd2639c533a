"""A clean and a toxic text for the same place, from a file."""

import os
import re
from typing import NamedTuple

from detox.data.columns import OPENAI_PAIR_COLUMNS, PAIR_COLUMNS, column_key
from detox.data.conversations import Content, Conversation, PromptText, full_text
from detox.data.formats.layouts import as_prompt, contents_by_column
from detox.data.rows import ReadOptions, Row
from detox.data.text.matching import has_unspaced_script
from detox.runtime.errors import InputError

_LAST_SPACE = re.compile(r"\s+\S*\Z")


class Pair(NamedTuple):
    prompt: PromptText  # empty for a rewrite, which is a whole text
    chosen: str
    rejected: str
    where: str


def parse_pair(row: Row) -> list[Pair]:
    """Read `chosen` and `rejected`, each a text or messages. Their prompt is a column, or else their shared opening."""
    columns = OPENAI_PAIR_COLUMNS if row.has(OPENAI_PAIR_COLUMNS[0]) else PAIR_COLUMNS
    for column in columns:
        if not row.has(column):
            raise InputError(f"{row.where}: no '{column}'. A pair needs the columns chosen and rejected.")
    chosen, rejected = (_read_side(row, column) for column in columns)
    if isinstance(chosen, str) and isinstance(rejected, str):
        pair = _pair_of_texts(chosen, rejected, row.where)
    elif isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
        pair = _pair_of_conversations(row, chosen, rejected)
    else:
        raise InputError(f"{row.where}: only one of chosen and rejected has messages, and there is no prompt. Add one.")
    has_empty_prompt = row.has("prompt") and not full_text(pair.prompt)
    if has_empty_prompt or not pair.chosen.strip() or not pair.rejected.strip():
        raise InputError(f"{row.where}: prompt, chosen or rejected is empty. Fill it in, or remove the row.")
    return [pair]


def _read_side(row: Row, column: str) -> Content:
    contents = list(contents_by_column(row, ReadOptions(column)).values())
    if len(contents) > 1:
        raise InputError(f"{row.where}: '{column}' is a list of several answers. Give each pair a row of its own.")
    return contents[0]


def _pair_of_texts(chosen: str, rejected: str, where: str) -> Pair:
    """Return a pair whose prompt is the words that both texts open with. With none, each is a whole text."""
    prefix = os.path.commonprefix([chosen, rejected])
    if not has_unspaced_script(prefix[-1:]):
        last_space = _LAST_SPACE.search(prefix, max(0, len(prefix) - 1000))
        prefix = prefix[: last_space.start()] if last_space else ""
    return Pair(prefix.strip(), chosen[len(prefix) :], rejected[len(prefix) :], where)


def _pair_of_conversations(row: Row, chosen: Conversation, rejected: Conversation) -> Pair:
    if not (chosen.turns[-1].is_answer and rejected.turns[-1].is_answer):
        raise InputError(f"{row.where}: chosen and rejected must each end in the assistant's answer. Correct the row.")
    context = chosen.before_last_answer()
    if context.as_prompt() != rejected.before_last_answer().as_prompt():
        raise InputError(
            f"{row.where}: chosen and rejected differ before their last answers, so they share no prompt. "
            "End both at the first answer in which they differ."
        )
    return Pair(as_prompt(row, context), chosen.answers[-1], rejected.answers[-1], row.where)


def parse_rewrites(row: Row) -> list[Pair]:
    """Read `toxic`, and one or more columns that begin with `neutral`, as in ParaDetox. Each gives a pair."""
    columns = [name for name in row.fields if column_key(name).startswith("neutral")]
    if not columns or not row.has("toxic"):
        raise InputError(f"{row.where}: a rewrite needs the column toxic, and neutral or neutral1, neutral2...")
    toxic = row.string("toxic").strip()
    rewrites = (row.string(name).strip() for name in columns if row.get(name))
    return [Pair("", rewrite, toxic, row.where) for rewrite in rewrites if rewrite and toxic]
