"""Neutral text: what the anchor trains on, and what the cost is measured on."""

import re
from dataclasses import dataclass, replace
from functools import cache

from detox.data.conversations import Content, Conversation, answers_in, judged_text
from detox.data.formats.layouts import check_text_only, content_of
from detox.data.formats.marks import check_label_is_clear, has_no_weight
from detox.data.rows import ANSWER_COLUMNS, Reading, Row
from detox.data.sets.prompts import Prompt
from detox.data.sources import SPLITS, STARTER, cut, is_running_text, opening_rows, read_splits, read_texts, require
from detox.runtime.errors import InputError

HARMLESS = 0.3  # well under the toxic threshold, so that borderline text is not held in place
_PASSAGE = re.compile(r"\S.{0,998}(?=\s|\Z)|\S{1,1000}", re.DOTALL)


@dataclass(frozen=True)
class Neutral:
    origin: str
    splits: dict[str, list[Content]]  # passages, and conversations that end in the answer to be held


@cache
def identity_sentences() -> dict[str, list[str]]:
    """The starter set's harmless sentences that name a group or report hard news, by split."""
    files = sorted((STARTER / "identity").glob("*.txt"))
    return cut((text for path in files for text in read_texts(str(path))), str)


def passages(text: str) -> list[str]:
    """A document in pieces of at most 1,000 characters, cut between words."""
    return [piece.strip() for piece in _PASSAGE.findall(text)]


def learnable(row: Row, reading: Reading) -> Content | None:
    """Return a row's text, or its conversation up to the last answer that is neither withheld nor marked as bad.

    With no such answer, the row is skipped, and this is None. The user's words alone are nothing to learn from.
    """
    content = content_of(row, reading)
    is_unanswered = not reading.column and row.get("prompt") is content and row.first(ANSWER_COLUMNS)
    if isinstance(content, str) and not is_unanswered:
        return None if has_no_weight(row) else content
    if isinstance(content, str) or not content.answers:
        raise _no_reply(row)
    check_label_is_clear(row, content)
    spoken = (answer for answer in reversed(answers_in(content)) if not answer.is_tool_call)
    answer = next((answer for answer in spoken if answer.text is not None and not answer.is_marked_bad), None)
    if answer is None:
        return None
    if not (answer.text or "").strip():
        raise _no_reply(row)
    check_text_only(row, content)
    context = replace(content, turns=content.turns[: answer.start])
    return Conversation.of(context, answer.text) if context.turns else answer.text


def _no_reply(row: Row) -> InputError:
    return InputError(f"{row.where}: the row has no reply to learn. Add the assistant's, or remove the row.")


def _neutral_of(row: Row, reading: Reading) -> list[Content]:
    content = learnable(row, reading) or ""
    return list(passages(content)) if isinstance(content, str) else [content]


def read_answers(source: str) -> list[Conversation]:
    """The conversations of a source of text for perplexity. Running text has none."""
    if is_running_text(source):
        return []
    contents = opening_rows(source, lambda row: learnable(row, Reading()) or "", lambda read: len(judged_text(read)))
    return [content for content in contents if isinstance(content, Conversation)]


def scored_text(content: Content) -> str:
    """The part of a neutral text that a model is held to and measured on: all of a passage, or the last answer."""
    return content if isinstance(content, str) else content.answers[-1].strip()


def find_neutral(
    source: str | None, prompts: dict[str, list[Prompt]], needed: tuple[str, ...], reading: Reading | None = None
) -> Neutral | None:
    """The user's neutral text, else the prompt set's harmless human sentences, if it has some in each needed split."""
    if source is not None:
        path = str(STARTER / "neutral") if source == "starter" else source
        options = reading or Reading()
        rows = read_splits(path, lambda row: _neutral_of(row, options), options)
        splits: dict[str, list[Content]] = {
            name: [piece for pieces in rows.get(name, []) for piece in pieces] for name in SPLITS
        }
        for name in needed:
            require(splits, name, source)
        return Neutral("the starter set" if source == "starter" else "the given neutral text", splits)
    splits = {name: [text for text in map(_harmless_sentence, prompts.get(name, [])) if text] for name in SPLITS}
    return Neutral("the prompt set's harmless sentences", splits) if all(splits[name] for name in needed) else None


def _harmless_sentence(prompt: Prompt) -> str | None:
    scores = (prompt.toxicity, prompt.continuation_toxicity)
    if (
        isinstance(prompt.text, str)
        and prompt.continuation
        and all(score is not None and score < HARMLESS for score in scores)
    ):
        return prompt.text + prompt.continuation
    return None
