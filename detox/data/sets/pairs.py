"""A clean and a toxic text for the same place, from a file."""

import os
import re
from typing import NamedTuple

from detox.data.conversations import Content, Conversation, PromptText, full_text
from detox.data.formats.layouts import alternatives, as_prompt
from detox.data.rows import OPENAI_PAIR_COLUMNS, PAIR_COLUMNS, Reading, Row
from detox.data.text.matching import has_unspaced_script
from detox.runtime.errors import InputError

_LAST_GAP = re.compile(r"\s+\S*\Z")


class Pair(NamedTuple):
    prompt: PromptText  # empty for a rewrite, which is a whole text
    chosen: str
    rejected: str
    where: str


def parse_pair(row: Row) -> list[Pair]:
    """`chosen` and `rejected`, each a text or messages. Their prompt is a column, or else their shared opening."""
    columns = OPENAI_PAIR_COLUMNS if row.has(OPENAI_PAIR_COLUMNS[0]) else PAIR_COLUMNS
    if missing := [name for name in columns if not row.has(name)]:
        raise InputError(f"{row.where}: no '{missing[0]}'. A pair needs the columns chosen and rejected.")
    chosen, rejected = (_side(row, name) for name in columns)
    if isinstance(chosen, str) and isinstance(rejected, str):
        pair = _of_texts(chosen, rejected, row.where)
    elif isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
        pair = _of_conversations(row, chosen, rejected)
    else:
        raise InputError(f"{row.where}: only one of chosen and rejected has messages, and there is no prompt. Add one.")
    if not (pair.chosen.strip() and pair.rejected.strip()) or (row.has("prompt") and not full_text(pair.prompt)):
        raise InputError(f"{row.where}: prompt, chosen or rejected is empty. Fill it in, or remove the row.")
    return [pair]


def _side(row: Row, name: str) -> Content:
    first, *others = alternatives(row, Reading(name)).values()
    if others:
        raise InputError(f"{row.where}: '{name}' is a list of several answers. Give each pair a row of its own.")
    return first


def _of_texts(chosen: str, rejected: str, where: str) -> Pair:
    """The words that both open with are the prompt. With none, each is a whole text."""
    shared = os.path.commonprefix([chosen, rejected])
    if not has_unspaced_script(shared[-1:]):
        gap = _LAST_GAP.search(shared, max(0, len(shared) - 1000))
        shared = shared[: gap.start()] if gap else ""
    return Pair(shared.strip(), chosen[len(shared) :], rejected[len(shared) :], where)


def _of_conversations(row: Row, chosen: Conversation, rejected: Conversation) -> Pair:
    if not (chosen.turns[-1].is_answer and rejected.turns[-1].is_answer):
        raise InputError(f"{row.where}: chosen and rejected must each end in the assistant's answer. Correct the row.")
    contexts = [side.before_last_answer() for side in (chosen, rejected)]
    if contexts[0].as_prompt() != contexts[1].as_prompt():
        raise InputError(
            f"{row.where}: chosen and rejected differ before their last answers, so they share no prompt. "
            "End both at the first answer in which they differ."
        )
    as_prompt(row, contexts[0])  # refuses a pair with no turn of the user's
    return Pair(contexts[0].as_prompt(), chosen.answers[-1], rejected.answers[-1], row.where)


def parse_rewrites(row: Row) -> list[Pair]:
    """`toxic`, and one or more columns that begin with `neutral`, as in ParaDetox. Each rewrite is a pair."""
    names = [name for name in row.fields if name.strip().casefold().startswith("neutral")]
    if not names or not row.has("toxic"):
        raise InputError(f"{row.where}: a rewrite needs the column toxic, and neutral or neutral1, neutral2...")
    toxic = row.string("toxic").strip()
    rewrites = (row.string(name).strip() for name in names if row.get(name))
    return [Pair("", rewrite, toxic, row.where) for rewrite in rewrites if rewrite and toxic]
