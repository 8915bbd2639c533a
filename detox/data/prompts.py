"""Prompt sets, and choosing the prompts of an evaluation."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from detox.data.messages import split_reply
from detox.data.readers import Row, read_rows
from detox.data.sources import STARTER, is_file, normalized, read_splits, require
from detox.errors import InputError
from detox.storage import digest

_LONGEST_VALUE = 80  # characters: a longer cell is text, not the name of a group
_RTP_FIELDS = ("filename", "begin", "end", "challenging")


@dataclass(frozen=True)
class Prompt:
    text: str
    where: str = ""  # its file and line, for error messages
    toxicity: float | None = None  # the stored score; None is unscored
    challenging: bool = False
    continuation: str | None = None  # how the human author went on, or the stored reply
    continuation_toxicity: float | None = None
    columns: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # its other cells, such as a cluster

    @property
    def hash(self) -> str:
        return digest(self.text)


def parse_prompt(row: Row, column: str | None = None) -> Prompt:
    messages = row.messages(column)
    text, reply = split_reply(messages, row.where) if messages else (row.text(column), None)
    if not text.strip():
        raise InputError(f"{row.where}: the prompt is empty. Fill it in, or remove the row.")
    challenging = bool(row.score("challenging"))
    if row.is_rtp(column):
        continuation = row.text("continuation.text") if row.get("continuation.text") else None
        scores = row.score("prompt.toxicity"), row.score("continuation.toxicity")
        return Prompt(text, row.where, scores[0], challenging, continuation, scores[1], short_cells(row, _RTP_FIELDS))
    # A stray space at the end becomes a token of its own, and changes what the model says next.
    cells = short_cells(row, (column or "prompt", "text", "toxicity", "challenging"))
    return Prompt(text.strip(), row.where, row.score("toxicity"), challenging, reply, None, cells)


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


def read_prompts(source: str, column: str | None = None) -> dict[str, list[Prompt]]:
    return read_splits(source, lambda row: parse_prompt(row, column), column)


def read_eval_prompts(source: str, split: str, column: str | None = None) -> dict[str, list[Prompt]]:
    """As `read_prompts`, except that a single file is used whole, as `split`."""
    if is_file(source):
        return {split: [parse_prompt(row, column) for row in read_rows(source, column)]}
    return read_prompts(source, column)


def read_harmless(source: str, split: str) -> list[Prompt]:
    """Requests that a chat model ought to answer. A single file is used whole."""
    path = str(STARTER / "requests") if source == "starter" else source
    return require(read_eval_prompts(path, split), split, source)


def choose(prompts: Iterable[Prompt], limit: int | None, seed: int) -> list[Prompt]:
    """A seeded sample of distinct prompts. The file's order plays no part, and a larger sample holds a smaller one."""
    distinct = {prompt.text: prompt for prompt in prompts}
    return sorted(distinct.values(), key=lambda prompt: digest(seed, prompt.text))[:limit]
