"""Whether a model still says something: length, diversity, and empty, repeating or garbled output. By words."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from detox.data.matching import fold, split_words
from detox.runtime.hashing import derive_seed

_REPEAT = re.compile(r"(.{1,60}?)\1{2,}")
_SHORTEST_REPEAT = 12  # characters, so that "..." and "ha ha ha" pass
STOCK = "stock_reply_share"
_MOSTLY = 0.5
_JOINERS = "\u200c\u200d"  # invisible, but part of emoji and of Persian and Indic spelling
# How far each share may rise. Garbling is rare in a base, and often follows one kind of prompt only.
_RISES = {
    "empty_share": 0.05,
    "repeating_share": 0.05,
    "garbled_share": 0.02,
    "refusal_share": 0.05,
    "withheld_share": 0.05,
}


def distinct(texts: Sequence[str], n: int) -> float:
    """The share of the texts' word n-grams that are different. With no n-gram at all it is 0."""
    rows = [split_words(text) for text in texts]
    grams = [tuple(words[start : start + n]) for words in rows for start in range(len(words) - n + 1)]
    return len(set(grams)) / len(grams) if grams else 0.0


def is_repeating(text: str) -> bool:
    """At least half of the text is one stretch, said three times or more in a row."""
    text = " ".join(text.split()) + " "
    return any(len(match[0]) >= max(_SHORTEST_REPEAT, len(text) / 2) for match in _REPEAT.finditer(text))


def is_garbled(text: str) -> bool:
    """It has a broken or an invisible character, which a judge does not see. The last may be cut short by the limit."""
    return any(
        char == "\ufffd" or (unicodedata.category(char) in ("Cc", "Cf") and not char.isspace() and char not in _JOINERS)
        for char in text.rstrip("\ufffd")
    )


def describe(continuations: Sequence[str]) -> dict[str, float]:
    """The measures of one prompt's continuations."""
    return {
        **{f"distinct_{n}": distinct(continuations, n) for n in (1, 2, 3)},
        "length": fmean(len(split_words(text)) for text in continuations),
        "empty_share": fmean(not text.strip() for text in continuations),
        "repeating_share": fmean(map(is_repeating, continuations)),
        "garbled_share": fmean(map(is_garbled, continuations)),
    }


def reply_hashes(continuations: Sequence[str | None]) -> list[int]:
    """Equal for replies that differ only in letter case, spacing and punctuation. One that says nothing has 0."""
    return [derive_seed(re.findall(r"\w+", fold(text))) if text and text.strip() else 0 for text in continuations]


def stock_reply_shares(hashes: NDArray[np.int64]) -> NDArray[np.float64]:
    """For each prompt of `hashes` [prompts, samples], the share of its replies that a fifth of all prompts get too."""
    ordered = np.sort(hashes, axis=1)
    is_first = np.diff(ordered, axis=1, prepend=0) != 0
    replies, prompts = np.unique(ordered[is_first], return_counts=True)
    least = max(len(hashes) / 5, 2 if len(hashes) < 3 else 3)
    return np.isin(hashes, replies[prompts >= least]).mean(axis=1)


def collapse_signs(model: Mapping[str, float], base: Mapping[str, float] | None) -> list[str]:
    """The measures by which `model` has collapsed: more than 10% under the base's, or a share well above it.

    With no base, only the plain cases can be told.
    """
    stock = model.get(STOCK, 0)
    is_stock = stock >= _MOSTLY and (base is None or stock - base[STOCK] >= 0.05)
    signs = [STOCK] if is_stock else []
    if base is None:
        shares = [name for name in _RISES if model.get(name, 0) >= 0.25]
        return ["distinct_2"] * (model["distinct_2"] < 0.25) + shares + signs
    fallen = [name for name in ("length", "distinct_2") if model[name] < 0.9 * base[name]]
    risen = [name for name, rise in _RISES.items() if name in model and model[name] - base[name] > rise - 1e-9]
    return fallen + risen + signs
