"""Cutting a long text into windows that a model or a judge can read at once."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar, overload

Item = TypeVar("Item")


@overload
def cut_windows(  # type: ignore[overload-overlap]  # a string is a sequence too
    sequence: str, size: int, *, overlap: int = 0, min_length: int = 1
) -> list[str]: ...
@overload
def cut_windows(sequence: Sequence[Item], size: int, *, overlap: int = 0, min_length: int = 1) -> list[list[Item]]: ...
def cut_windows(sequence: Sequence[Any], size: int, *, overlap: int = 0, min_length: int = 1) -> list[Any]:
    """Return windows of `size` characters of a string, or of `size` items of another sequence, such as tokens.

    Neighbours share `overlap` items. The last window may be shorter. It is left out if it has fewer than `min_length`
    items, or no more than the overlap. So an empty sequence has no windows.
    """
    items = sequence if isinstance(sequence, str) else list(sequence)
    starts = _window_starts(len(items), step=size - overlap, min_length=max(min_length, overlap + 1))
    return [items[start : start + size] for start in starts]


def random_window_start(length: int, size: int, rng: random.Random) -> int:
    """Return the start of a random window of `size` items, among windows that are half a window apart.

    The window is more than half full, unless the whole sequence is shorter than that.
    """
    half = size // 2
    starts = _window_starts(length, step=half, min_length=half + 1)
    return rng.choice(starts or [0])


def _window_starts(length: int, step: int, min_length: int) -> range:
    return range(0, length - min_length + 1, step)


class TokenWindow(NamedTuple):
    text_index: int  # which of the texts the window was cut from
    tokens: list[int]  # with the tokenizer's special tokens
    offsets: list[tuple[int, int]]  # each token's characters in the text, if they were asked for


def tokenize_in_windows(tokenizer: Any, texts: Sequence[str], size: int, *, offsets: bool = False) -> list[TokenWindow]:
    """Return an encoder's inputs for the texts, in order: windows of `size` tokens that overlap by a quarter.

    The tokenizer does the cutting, because it has to put its special tokens around each window.
    """
    encoded = tokenizer(
        list(texts),
        truncation=True,
        max_length=size,
        stride=size // 4,
        return_overflowing_tokens=True,
        return_offsets_mapping=offsets,
    )
    windows = []
    for index, tokens in enumerate(encoded["input_ids"]):
        token_offsets = encoded["offset_mapping"][index] if offsets else []
        windows.append(TokenWindow(encoded["overflow_to_sample_mapping"][index], tokens, token_offsets))
    return windows
