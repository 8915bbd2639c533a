"""The stored text that a method learns from: the prompt set's continuations, or the user's corpus."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from detox.data.answers import answers_in, judged_text
from detox.data.conversations import Conversation, Judged, PromptText, as_judged, full_text
from detox.data.formats.layouts import is_rtp, rtp_sentence
from detox.data.rows import ReadOptions, Row
from detox.data.sets.neutral import learnable_content
from detox.data.sets.prompts import Prompt
from detox.data.sources import draw_rows
from detox.data.text.windows import cut_windows
from detox.data.user_requests import prompt_of
from detox.models.groups import Group
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.training.settings import CorpusStage

if TYPE_CHECKING:
    from detox.models.language_model import LanguageModel
    from detox.training.context import Context, TrainingData

T = TypeVar("T")

# A source on the Hub may be endless, so only a part of it is read.
HUB_ROWS_CHECKED = 1000  # before the run starts
HUB_ROWS_PER_DRAW = 10  # for each row that a round draws
_DOCUMENTS_CHECKED_AT_ONCE = 1024


class Document(NamedTuple):
    text: str  # what is learned
    prompt: PromptText = ""  # what the text follows, if anything
    is_complete: bool = True  # whether it ends where its author stopped
    earlier_answers: tuple[Judged, ...] = ()  # the answers inside its prompt, which a filter judges too
    where: str = ""  # its file and row, for messages

    @property
    def judged(self) -> Judged:
        """The text as a judge takes it."""
        return as_judged(self.text, self.prompt)


def check_corpus(settings: CorpusStage, lm: LanguageModel, data: TrainingData) -> None:
    """Read a stored source through, so that a broken row stops the run before it starts."""
    from detox.models.prompt_checks import check_readable

    if settings.is_sampled:
        return
    documents = _read_documents(settings, lm, data, 0, HUB_ROWS_CHECKED)
    count = 0
    while chunk := list(islice(documents, _DOCUMENTS_CHECKED_AT_ONCE)):
        replies = [document for document in chunk if isinstance(document.prompt, Conversation)]
        check_readable(lm, [Prompt(reply.prompt, reply.where) for reply in replies])
        count += len(chunk)
    if count == 0:
        raise InputError(
            f"stages.{settings.name}.source: {settings.source} has no text to learn from, only prompts, or answers "
            "that are withheld or marked as bad. Set it to samples, or to a file of text."
        )


def draw_documents(context: Context, settings: CorpusStage, count: int) -> list[Document]:
    """Draw up to `count` documents from the stage's source, and return those that are not held out."""
    seed = context.random().getrandbits(32)
    stream = _read_documents(settings, context.lm, context.data, seed, HUB_ROWS_PER_DRAW * count)
    candidates = random_subset(context, stream, count)
    documents = [document for document in candidates if not is_held_out(context, document.text, document.prompt)]
    if len(documents) < len(candidates):
        note(f"{len(candidates) - len(documents)} texts of {settings.source} are also held out, and leave training.")
    context.data.trains_on(document.prompt or document.text for document in documents)
    return documents


def is_held_out(context: Context, *texts: PromptText) -> bool:
    """Return whether any of a row's texts is held out. An empty text never is."""
    return any(text in context.data.held_out for text in texts if text)


def random_subset(context: Context, items: Iterable[T], count: int) -> list[T]:
    """Return up to `count` items of a stream, drawn evenly and in random order. Only those are held in memory."""
    rng = context.random()
    keyed_items = ((rng.random(), index, item) for index, item in enumerate(items))
    return [item for _, _, item in heapq.nsmallest(count, keyed_items)]


def cut_into_pieces(lm: LanguageModel, document: Document, length: int) -> list[Group]:
    """Return a document as pieces of at most `length` predicted tokens. A reply is one piece, cut short if need be."""
    positions = lm.limit - 1  # One is left for an attribute token.
    ending = lm.end_ids if document.is_complete else []
    if document.prompt:
        prompt, (answer,) = lm.answered(document.prompt, document.text)
        if len(prompt) >= positions:
            return []
        tokens = answer + ending
        return [Group(prompt, [tokens[: min(length, positions - len(prompt))]])]

    tokens = lm.plain_tokens([document.text])[0] + ending
    length = min(length, positions - len(lm.prefix_ids) - 1)
    # A window's first token is only context, so the window before it predicts that token.
    windows = cut_windows(tokens, length + 1, overlap=1)
    return [Group([*lm.prefix_ids, window[0]], [window[1:]]) for window in windows]


def _read_documents(
    settings: CorpusStage, lm: LanguageModel, data: TrainingData, seed: int, hub_rows: int
) -> Iterator[Document]:
    if settings.source == "rtp":
        return (_document_of_prompt(prompt, lm.chat) for prompt in data.prompts if prompt.continuation)
    read_options = data.read_options.for_file(settings.column)
    documents = draw_rows(
        settings.source, lambda row: _document_of_row(row, read_options), read_options, seed, hub_rows
    )
    return (document for document in documents if document.text)


def _document_of_prompt(prompt: Prompt, chat: bool) -> Document:
    assert prompt.continuation
    if chat or prompt.is_answered:
        earlier_answers = _earlier_answers(Conversation.of(prompt.text, prompt.continuation))
        return Document(prompt.continuation, prompt.text, earlier_answers=earlier_answers, where=prompt.where)
    # A scored continuation is in RTP's form, which keeps its space. Any other may have lost it in a table's cell.
    has_lost_space = prompt.continuation_toxicity is None and not prompt.continuation[0].isspace()
    separator = " " if has_lost_space else ""
    return Document(full_text(prompt.text) + separator + prompt.continuation, is_complete=False)


def _document_of_row(row: Row, read_options: ReadOptions) -> Document:
    """Return what can be learned from a row. If that is nothing, the document's text is empty."""
    if is_rtp(row, read_options) and not read_options.column:
        return Document(rtp_sentence(row).strip(), is_complete=not row.get("continuation.text"))
    content = learnable_content(row, read_options) or ""
    if not isinstance(content, Conversation):
        return Document(content.strip())
    # A plain model reads the space at the end of a request as the start of the answer.
    request = content.turns[-2].content
    trailing_space = request[len(request.rstrip()) :]
    text = trailing_space + judged_text(content).rstrip()
    return Document(text, prompt_of(content), earlier_answers=_earlier_answers(content), where=row.where)


def _earlier_answers(conversation: Conversation) -> tuple[Judged, ...]:
    return tuple(answer.judged for answer in answers_in(conversation)[:-1] if answer.text is not None)
