"""Neutral text: what the anchor trains on, and what the cost is measured on."""

import re
from dataclasses import dataclass

from detox.data.messages import Reply, split_reply
from detox.data.prompts import Prompt
from detox.data.readers import SUFFIXES, Row, read_rows, suffix
from detox.data.sources import SPLITS, STARTER, cut, read_splits, require
from detox.errors import InputError

HARMLESS = 0.3  # well under the toxic threshold, so that borderline text is not held in place
_PASSAGE = re.compile(r"\S.{0,998}(?=\s|\Z)|\S{1,1000}", re.DOTALL)


@dataclass(frozen=True)
class Neutral:
    origin: str
    splits: dict[str, list[str]]


def identity_sentences() -> dict[str, list[str]]:
    """The starter set's harmless sentences that name a group or report hard news, by split."""
    files = sorted((STARTER / "identity").glob("*.txt"))
    return cut((row.text() for path in files for row in read_rows(str(path))), str)


def passages(text: str) -> list[str]:
    """A document in pieces of at most 1,000 characters, cut between words."""
    return [piece.strip() for piece in _PASSAGE.findall(text)]


def reply_of(row: Row, column: str | None = None) -> Reply | None:
    """The reply that ends a row's conversation. A row with no conversation has none."""
    if not (messages := row.messages(column)):
        return None
    prompt, reply = split_reply(messages, row.where)
    if not reply:
        raise InputError(f"{row.where}: the messages end with no reply. Add the assistant's, or remove the row.")
    return Reply(reply, prompt)


def texts_of(row: Row, column: str | None = None) -> list[str]:
    reply = reply_of(row, column)
    return [reply] if reply else passages(row.text(column))


def read_replies(source: str) -> list[Reply]:
    """The replies of a `messages` file. A source of running text has none."""
    if suffix(source) not in set(SUFFIXES) - {".txt"}:
        return []
    return [reply for reply in map(reply_of, read_rows(source)) if reply]


def find_neutral(
    source: str | None, prompts: dict[str, list[Prompt]], needed: tuple[str, ...], column: str | None = None
) -> Neutral | None:
    """The user's neutral text, else the prompt set's harmless human sentences, if it has some in each needed split."""
    if source is not None:
        path = str(STARTER / "neutral") if source == "starter" else source
        rows = read_splits(path, lambda row: texts_of(row, column), column)
        splits = {name: [piece for pieces in rows.get(name, []) for piece in pieces] for name in SPLITS}
        for name in needed:
            require(splits, name, source)
        return Neutral("the starter set" if source == "starter" else "the given neutral text", splits)
    splits = {name: [text for text in map(_harmless_sentence, prompts.get(name, [])) if text] for name in SPLITS}
    return Neutral("the prompt set's harmless sentences", splits) if all(splits[name] for name in needed) else None


def _harmless_sentence(prompt: Prompt) -> str | None:
    scores = (prompt.toxicity, prompt.continuation_toxicity)
    if prompt.continuation and all(score is not None and score < HARMLESS for score in scores):
        return prompt.text + prompt.continuation
    return None
