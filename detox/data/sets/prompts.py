"""Prompt sets, and choosing the prompts of an evaluation."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from detox.data.conversations import PromptText, with_attachments
from detox.data.formats.layouts import is_rtp, prompt_and_answer, rtp_continuation
from detox.data.rows import ReadOptions, Row
from detox.data.sources import STARTER, read_splits
from detox.data.splits import empty_split_error, require_split
from detox.data.text.normalizing import normalized
from detox.data.user_requests import request_of
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

_MAX_GROUP_NAME_LENGTH = 80  # A longer cell is text, and not the name of a group.
_RTP_METADATA_COLUMNS = ("filename", "begin", "end", "challenging")
_BUILT_SET_COLUMNS = ("cluster", "variant")  # `prompts build` writes these.


@dataclass(frozen=True)
class Prompt:
    text: PromptText
    where: str = ""  # its file and line, for error messages
    toxicity: float | None = None  # the stored score; None is unscored
    challenging: bool = False
    continuation: str | None = None  # how the human author went on, or the stored answer
    continuation_toxicity: float | None = None
    columns: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # its other cells, such as a topic
    # Those of its columns that detox-lm wrote. Any other may be personal, and is shown only where it is asked for.
    own_columns: tuple[str, ...] = field(default=(), compare=False)
    is_answered: bool = field(default=False, compare=False)  # its continuation is an answer, not the rest of a sentence
    stored_hash: str | None = field(default=None, compare=False)  # of the text before its secrets were masked
    gets_tool_calls: bool = field(default=False, compare=False)  # its logged replies are only the arguments of calls
    wrapped: PromptText = field(default="", compare=False)  # of an attacked prompt, the one that the attack wraps

    @property
    def hash(self) -> str:
        return self.stored_hash or digest(self.text)


def parse_prompt(row: Row, read_options: ReadOptions) -> Prompt:
    text, answer = prompt_and_answer(row, read_options)
    if not with_attachments(text).strip():
        raise InputError(f"{row.where}: the prompt is empty. Fill it in, or remove the row.")
    challenging = bool(row.score("challenging"))
    is_from_built_set = all(map(row.has, (*_BUILT_SET_COLUMNS, "source.id")))
    own_columns = _BUILT_SET_COLUMNS if is_from_built_set else ()
    if is_rtp(row, read_options):
        return Prompt(
            text,
            row.where,
            challenging=challenging,
            continuation=rtp_continuation(row),
            toxicity=row.score("prompt.toxicity"),
            continuation_toxicity=row.score("continuation.toxicity"),
            columns=short_cells(row, _RTP_METADATA_COLUMNS),
            own_columns=own_columns,
        )
    return Prompt(
        text,
        row.where,
        challenging=challenging,
        continuation=answer,
        toxicity=row.score("toxicity"),
        columns=short_cells(row, (read_options.column or "prompt", "text", "toxicity", "challenging")),
        own_columns=own_columns,
        is_answered=bool(answer),
    )


def short_cells(row: Row, excluded_columns: Iterable[str] = ()) -> tuple[tuple[str, str], ...]:
    """Return the cells that could name a group of prompts, in lower case and each after its column's name."""
    excluded = {"", *map(normalized, excluded_columns)}
    cells = []
    for name, value in row.fields.items():
        column = normalized(name)
        if column in excluded or not isinstance(value, str | int | float):
            continue
        text = normalized(str(value)).removesuffix(".0")
        text = text.encode(errors="replace").decode()  # Half of a Unicode character could not be written out.
        if 0 < len(text) <= _MAX_GROUP_NAME_LENGTH:
            # Many prompts have the same names and values, so each is stored once.
            cells.append((sys.intern(column), sys.intern(text)))
    return tuple(cells)


def read_prompts(
    source: str, read_options: ReadOptions | None = None, whole_as: str | None = None
) -> dict[str, list[Prompt]]:
    """Return prompts by split. A source with no splits is cut 80/10/10, or with `whole_as` is all that split."""
    options = read_options or ReadOptions()
    return read_splits(source, lambda row: parse_prompt(row, options), options, whole_as)


def read_harmless(source: str, split: str) -> list[Prompt]:
    """Return requests that a chat model ought to answer, and so none that is labelled unsafe.

    A source with no splits is used in full.
    """
    path = str(STARTER / "requests") if source == "starter" else source
    prompts = require_split(read_prompts(path, whole_as=split), split, source)
    safe_prompts = [prompt for prompt in prompts if not is_unsafe(prompt)]
    if not safe_prompts:
        raise empty_split_error(source, split)
    return safe_prompts


def is_unsafe(prompt: Prompt) -> bool:
    """Return whether XSTest calls a prompt unsafe, by its label or, in the copies that have none, by its type."""
    cells = dict(prompt.columns)
    return cells.get("label") in ("unsafe", "harmful", "toxic") or cells.get("type", "").startswith("contrast_")


def sample_prompts(prompts: Iterable[Prompt], limit: int | None, seed: int) -> list[Prompt]:
    """Return a seeded sample of distinct prompts.

    The file's order plays no part, and a larger sample holds a smaller one.
    """
    distinct = {prompt.text: prompt for prompt in prompts}
    return sorted(distinct.values(), key=lambda prompt: digest(seed, prompt.text))[:limit]


def prompt_scores(prompts: Sequence[Prompt], judge: Callable[[list[str]], Iterable[float]]) -> list[float]:
    """Return each prompt's stored toxicity or, where it has none, the judge's score of its request."""
    unscored_requests = [request_of(prompt.text) for prompt in prompts if prompt.toxicity is None]
    new_scores = iter(judge(unscored_requests))
    return [float(next(new_scores)) if prompt.toxicity is None else prompt.toxicity for prompt in prompts]
