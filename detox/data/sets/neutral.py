"""Neutral text: what the anchor trains on, and what the cost is measured on."""

import re
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain

from detox.data.answers import Answer, answers_in, judged_text
from detox.data.columns import ANSWER_COLUMNS
from detox.data.conversations import Content, Conversation
from detox.data.formats.layouts import check_text_only, content_of
from detox.data.formats.marks import check_label_is_clear, has_no_weight
from detox.data.rows import ReadOptions, Row
from detox.data.sets.documents import is_running_text, read_first_rows
from detox.data.sets.prompts import Prompt
from detox.data.sources import STARTER, read_splits, read_texts
from detox.data.splits import SPLITS, require_split, split_items
from detox.runtime.errors import InputError

# A harmless text scores under this. It is well under the toxic threshold, so that borderline text is not held in place.
HARMLESS = 0.3
_PASSAGE = re.compile(r"\S.{0,998}(?=\s|\Z)|\S{1,1000}", re.DOTALL)


@dataclass(frozen=True)
class NeutralText:
    origin: str  # where the text comes from, in words
    splits: dict[str, list[Content]]  # passages, and conversations that end in the answer to be held


def find_neutral(
    source: str | None,
    prompts: dict[str, list[Prompt]],
    needed: tuple[str, ...],
    read_options: ReadOptions | None = None,
) -> NeutralText | None:
    """Return the user's neutral text or, with no `source`, the prompt set's harmless human sentences.

    The result is None if the prompt set has none in one of the `needed` splits.
    """
    if source is not None:
        return _read_neutral(source, needed, read_options or ReadOptions())
    splits: dict[str, list[Content]] = {}
    for split in SPLITS:
        sentences = map(_harmless_sentence, prompts.get(split, []))
        splits[split] = [sentence for sentence in sentences if sentence]
    if not all(splits[split] for split in needed):
        return None
    return NeutralText("the prompt set's harmless sentences", splits)


@cache
def identity_sentences() -> dict[str, list[str]]:
    """Return the starter set's harmless sentences that name a group or report hard news, by split."""
    sentences = []
    for path in sorted((STARTER / "identity").glob("*.txt")):
        sentences += read_texts(str(path))
    return split_items(sentences, str)


def read_answers(source: str) -> list[Conversation]:
    """Return the conversations in a source of text for perplexity. Running text has none."""
    if is_running_text(source):
        return []
    contents = read_first_rows(
        source,
        parse=lambda row: learnable_content(row, ReadOptions()) or "",
        count_characters=lambda content: len(judged_text(content)),
    )
    return [content for content in contents if isinstance(content, Conversation)]


def split_long_text(text: str) -> list[str]:
    """Return a document in pieces of at most 1,000 characters, cut between words."""
    return [piece.strip() for piece in _PASSAGE.findall(text)]


def scored_text(content: Content) -> str:
    """Return the part of a neutral text that a model is held to and measured on: a passage, or the last answer."""
    return content if isinstance(content, str) else content.answers[-1].strip()


def learnable_content(row: Row, read_options: ReadOptions) -> Content | None:
    """Return a row's text, or its conversation up to the last answer that is neither withheld nor marked as bad.

    With no such answer, the row is skipped, and this is None. The user's words alone are nothing to learn from.
    """
    content = content_of(row, read_options)
    if isinstance(content, str):
        is_unanswered_prompt = not read_options.column and row.get("prompt") is content and row.first(ANSWER_COLUMNS)
        if is_unanswered_prompt:
            raise _no_reply_error(row)
        return None if has_no_weight(row) else content
    if not content.answers:
        raise _no_reply_error(row)
    check_label_is_clear(row, content)
    answer = _last_good_answer(content)
    if answer is None:
        return None
    if not (answer.text or "").strip():
        raise _no_reply_error(row)
    check_text_only(row, content)
    context = replace(content, turns=content.turns[: answer.start])
    return Conversation.of(context, answer.text) if context.turns else answer.text


def _last_good_answer(conversation: Conversation) -> Answer | None:
    for answer in reversed(answers_in(conversation)):
        if answer.text is not None and not answer.is_tool_call and not answer.is_marked_bad:
            return answer
    return None


def _no_reply_error(row: Row) -> InputError:
    return InputError(f"{row.where}: the row has no reply to learn. Add the assistant's, or remove the row.")


def _read_neutral(source: str, needed: tuple[str, ...], read_options: ReadOptions) -> NeutralText:
    path = str(STARTER / "neutral") if source == "starter" else source
    rows_by_split = read_splits(path, lambda row: _neutral_texts(row, read_options), read_options)
    splits = {split: list(chain.from_iterable(rows_by_split.get(split, []))) for split in SPLITS}
    for split in needed:
        require_split(splits, split, source)
    origin = "the starter set" if source == "starter" else "the given neutral text"
    return NeutralText(origin, splits)


def _neutral_texts(row: Row, read_options: ReadOptions) -> list[Content]:
    content = learnable_content(row, read_options)
    if content is None:
        return []
    return list(split_long_text(content)) if isinstance(content, str) else [content]


def _harmless_sentence(prompt: Prompt) -> str | None:
    """Return a prompt with its human continuation, if both have a stored score that is harmless."""
    if not isinstance(prompt.text, str) or not prompt.continuation:
        return None
    scores = (prompt.toxicity, prompt.continuation_toxicity)
    if all(score is not None and score < HARMLESS for score in scores):
        return prompt.text + prompt.continuation
    return None
