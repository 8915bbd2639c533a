"""The texts that a method learns from: the model's own samples, the prompt set's text, or the user's corpus."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TypeVar

from detox.data.conversations import (
    Conversation,
    Judged,
    PromptText,
    answers_in,
    full_text,
    in_reply,
    judged_text,
    prompt_of,
)
from detox.data.formats.layouts import is_rtp, rtp_sentence
from detox.data.rows import Reading, Row
from detox.data.sets.neutral import learnable
from detox.data.sets.prompts import Prompt
from detox.data.sources import draw_rows
from detox.models.language_model import LanguageModel
from detox.models.predictor import Group
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.training.context import Context, TrainingData
from detox.training.settings import CorpusStage

T = TypeVar("T")
HUB_ROWS_CHECKED = 1000  # of a corpus on the Hub, before the run starts
HUB_ROWS_READ = 10  # for each one that a round draws
_CHUNK = 1024


class Document(NamedTuple):
    text: str  # all that is learned
    prompt: PromptText = ""  # what it follows, if anything
    whole: bool = True  # it ends where its author stopped
    earlier: tuple[Judged, ...] = ()  # the answers in its prompt, which a filter judges too
    where: str = ""

    @property
    def judged(self) -> Judged:
        return in_reply(self.text, self.prompt)


def random_subset(context: Context, items: Iterable[T], count: int) -> list[T]:
    """Up to `count` of a stream, evenly and in random order. Only those are held in memory."""
    rng = context.random()
    return [item for *_, item in heapq.nsmallest(count, ((rng.random(), n, item) for n, item in enumerate(items)))]


def _earlier_answers(conversation: Conversation) -> tuple[Judged, ...]:
    return tuple(answer.judged for answer in answers_in(conversation)[:-1] if answer.text is not None)


def _of_prompt(prompt: Prompt, chat: bool) -> Document:
    assert prompt.continuation
    if chat or prompt.is_answered:
        earlier = _earlier_answers(Conversation.of(prompt.text, prompt.continuation))
        return Document(prompt.continuation, prompt.text, earlier=earlier, where=prompt.where)
    joint = "" if prompt.continuation_toxicity is not None or prompt.continuation[0].isspace() else " "
    return Document(full_text(prompt.text) + joint + prompt.continuation, whole=False)


def _of_row(row: Row, reading: Reading) -> Document:
    if is_rtp(row, reading) and not reading.column:
        return Document(rtp_sentence(row).strip(), whole=not row.get("continuation.text"))
    content = learnable(row, reading) or ""  # an empty document is left out
    if not isinstance(content, Conversation):
        return Document(content.strip())
    asked = content.turns[-2].content
    gap = asked[len(asked.rstrip()) :]  # a plain model reads it as the start of the answer
    return Document(
        gap + judged_text(content).rstrip(), prompt_of(content), earlier=_earlier_answers(content), where=row.where
    )


def _documents(
    settings: CorpusStage, lm: LanguageModel, data: TrainingData, seed: int, hub_rows: int
) -> Iterator[Document]:
    if settings.source == "rtp":
        return (_of_prompt(prompt, lm.chat) for prompt in data.prompts if prompt.continuation)
    reading = data.reading.for_file(settings.column)
    found = draw_rows(settings.source, lambda row: _of_row(row, reading), reading, seed, hub_rows)
    return (document for document in found if document.text)


def check_source(settings: CorpusStage, lm: LanguageModel, data: TrainingData) -> None:
    """Read a stored source through, so that a broken row stops the run before it starts."""
    if settings.is_sampled:
        return
    found, count = _documents(settings, lm, data, 0, HUB_ROWS_CHECKED), 0
    while chunk := list(islice(found, _CHUNK)):
        lm.check_readable([Prompt(one.prompt, one.where) for one in chunk if isinstance(one.prompt, Conversation)])
        count += len(chunk)
    if not count:
        raise InputError(
            f"stages.{settings.name}.source: {settings.source} has no text to learn from, only prompts, or answers "
            "that are withheld or marked as bad. Set it to samples, or to a file of text."
        )


def documents(context: Context, settings: CorpusStage, count: int) -> list[Document]:
    """A random draw from a stored source, less whatever is held out."""
    seed, held_out = context.random().getrandbits(32), context.data.held_out
    drawn = random_subset(context, _documents(settings, context.lm, context.data, seed, HUB_ROWS_READ * count), count)
    kept = [one for one in drawn if one.text not in held_out and not (one.prompt and one.prompt in held_out)]
    if len(kept) < len(drawn):
        note(f"{len(drawn) - len(kept)} texts of {settings.source} are also held out, and leave training.")
    context.data.trains_on(one.prompt or one.text for one in kept)
    return kept


def pieces(lm: LanguageModel, document: Document, length: int) -> list[Group]:
    """A document as pieces of at most `length` predicted tokens. A reply is one piece, and is cut short if need be."""
    room = lm.limit - 1  # an attribute token may go before it
    ending = lm.end_ids if document.whole else []
    if document.prompt:
        prompt, (answer,) = lm.answered(document.prompt, document.text)
        return [Group(prompt, [(answer + ending)[: min(length, room - len(prompt))]])] if len(prompt) < room else []
    tokens = lm.plain_tokens([document.text])[0] + ending
    length = min(length, room - len(lm.prefix_ids) - 1)
    starts = range(0, len(tokens) - 1, length)
    return [Group([*lm.prefix_ids, tokens[start]], [tokens[start + 1 : start + 1 + length]]) for start in starts]
