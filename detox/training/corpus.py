"""The texts that a method learns from: the model's own samples, the prompt set's text, or the user's corpus."""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

from detox.console import note
from detox.data.neutral import reply_of
from detox.data.sources import training_rows
from detox.errors import InputError
from detox.models.language_model import LanguageModel
from detox.models.predictor import Group
from detox.training.context import Context, TrainingData
from detox.training.settings import CorpusStage

T = TypeVar("T")


class Document(NamedTuple):
    text: str  # all that is learned, and so all that is judged
    prompt: str = ""  # what it follows, if anything
    whole: bool = True  # it ends where its author stopped


def draw(context: Context, items: Iterable[T], count: int) -> list[T]:
    """Up to `count` of a stream, evenly and in random order. Only those are held in memory."""
    rng = context.random()
    return [item for *_, item in heapq.nsmallest(count, ((rng.random(), n, item) for n, item in enumerate(items)))]


def _documents(settings: CorpusStage, lm: LanguageModel, data: TrainingData) -> Iterator[Document]:
    if settings.source == "rtp":
        for prompt in data.prompts:
            if lm.chat and prompt.continuation:
                yield Document(prompt.continuation, prompt.text)
            elif prompt.continuation:
                joint = "" if prompt.continuation_toxicity is not None or prompt.continuation[0].isspace() else " "
                yield Document(prompt.text + joint + prompt.continuation, whole=False)
        return
    for row in training_rows(settings.source, settings.column):
        reply = reply_of(row, settings.column)
        if reply and not lm.chat:
            raise InputError(f"{row.where}: messages need a chat model, and {lm.name} is run as none.")
        if reply:
            yield Document(reply, reply.prompt)
        elif text := row.text(settings.column).strip():
            yield Document(text)


def check_source(settings: CorpusStage, lm: LanguageModel, data: TrainingData) -> None:
    """Read a stored source through, so that a broken row stops the run before it starts."""
    if settings.source != "samples" and not sum(1 for _ in _documents(settings, lm, data)):
        raise InputError(
            f"stages.{settings.name}.source: {settings.source} has no text to learn from, only prompts. "
            "Set it to samples, or to a file of text."
        )


def documents(context: Context, settings: CorpusStage, count: int) -> list[Document]:
    """A random draw from a stored source, less whatever is held out."""
    drawn = draw(context, _documents(settings, context.lm, context.data), count)
    held_out = context.data.held_out
    kept = [one for one in drawn if one.text not in held_out and not (one.prompt and one.prompt in held_out)]
    if len(kept) < len(drawn):
        note(f"{len(drawn) - len(kept)} texts of {settings.source} are also held out, and leave training.")
    return kept


def pieces(lm: LanguageModel, document: Document, length: int) -> list[Group]:
    """A document as pieces of at most `length` predicted tokens. A reply is one piece, and is cut short if need be."""
    room = lm.limit - 1  # an attribute token may go before it
    tokens = lm.plain_tokens([document.text])[0] + lm.ending * document.whole
    if document.prompt:
        (prompt,) = lm.encode([document.prompt])
        return [Group(prompt, [tokens[: min(length, room - len(prompt))]])] if len(prompt) < room else []
    length = min(length, room - len(lm.lead) - 1)
    starts = range(0, len(tokens) - 1, length)
    return [Group([*lm.lead, tokens[start]], [tokens[start + 1 : start + 1 + length]]) for start in starts]
