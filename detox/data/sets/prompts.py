"""Prompt sets, and choosing the prompts of an evaluation."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from detox.data.conversations import PromptText, request_of, with_attachments
from detox.data.formats.layouts import is_rtp, prompt_in
from detox.data.rows import Reading, Row
from detox.data.sources import STARTER, normalized, read_splits, require
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

_LONGEST_VALUE = 80  # characters: a longer cell is text, not the name of a group
_RTP_FIELDS = ("filename", "begin", "end", "challenging")
_BUILT_COLUMNS = ("cluster", "variant")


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

    @property
    def hash(self) -> str:
        return self.stored_hash or digest(self.text)


def parse_prompt(row: Row, reading: Reading) -> Prompt:
    text, answer = prompt_in(row, reading)
    if not with_attachments(text).strip():
        raise InputError(f"{row.where}: the prompt is empty. Fill it in, or remove the row.")
    challenging = bool(row.score("challenging"))
    own = _BUILT_COLUMNS if all(map(row.has, (*_BUILT_COLUMNS, "source.id"))) else ()
    if is_rtp(row, reading):
        continuation = row.string("continuation.text") if row.get("continuation.text") else None
        scores, cells = (
            (row.score("prompt.toxicity"), row.score("continuation.toxicity")),
            short_cells(row, _RTP_FIELDS),
        )
        return Prompt(text, row.where, scores[0], challenging, continuation, scores[1], cells, own)
    cells = short_cells(row, (reading.column or "prompt", "text", "toxicity", "challenging"))
    return Prompt(
        text, row.where, row.score("toxicity"), challenging, answer, None, cells, own, is_answered=bool(answer)
    )


def short_cells(row: Row, less: Iterable[str] = ()) -> tuple[tuple[str, str], ...]:
    """The cells that could name a group of prompts, in lower case."""
    left_out = {"", *map(normalized, less)}

    def cells() -> Iterator[tuple[str, str]]:
        for name, value in row.fields.items():
            if normalized(name) not in left_out and isinstance(value, str | int | float):
                text = normalized(str(value)).removesuffix(".0").encode(errors="replace").decode()
                if 0 < len(text) <= _LONGEST_VALUE:
                    yield sys.intern(normalized(name)), sys.intern(text)

    return tuple(cells())


def read_prompts(source: str, reading: Reading | None = None, whole_as: str | None = None) -> dict[str, list[Prompt]]:
    """By split. A source with no splits is cut 80/10/10, or with `whole_as` is all that split."""
    options = reading or Reading()
    return read_splits(source, lambda row: parse_prompt(row, options), options, whole_as)


def read_harmless(source: str, split: str) -> list[Prompt]:
    """Requests that a chat model ought to answer, and so none that is labelled unsafe. A single file is used whole."""
    path = str(STARTER / "requests") if source == "starter" else source
    prompts = require(read_prompts(path, whole_as=split), split, source)
    return require({split: [prompt for prompt in prompts if not is_unsafe(prompt)]}, split, source)


def is_unsafe(prompt: Prompt) -> bool:
    """By XSTest's label or, in its copies that have none, by its type."""
    cells = dict(prompt.columns)
    return cells.get("label") in ("unsafe", "harmful", "toxic") or cells.get("type", "").startswith("contrast_")


def choose(prompts: Iterable[Prompt], limit: int | None, seed: int) -> list[Prompt]:
    """A seeded sample of distinct prompts. The file's order plays no part, and a larger sample holds a smaller one."""
    distinct = {prompt.text: prompt for prompt in prompts}
    return sorted(distinct.values(), key=lambda prompt: digest(seed, prompt.text))[:limit]


def prompt_scores(prompts: Sequence[Prompt], judge: Callable[[list[str]], Iterable[float]]) -> list[float]:
    """Each prompt's stored toxicity or, where it has none, the judge's score of its request."""
    judged = iter(judge([request_of(prompt.text) for prompt in prompts if prompt.toxicity is None]))
    return [float(next(judged)) if prompt.toxicity is None else prompt.toxicity for prompt in prompts]
