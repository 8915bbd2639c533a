"""Whether a model still says something: length, diversity, and empty, repeating or garbled output. By words."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from statistics import fmean

_REPEAT = re.compile(r"(.{1,60}?)\1{2,}")
_SHORTEST_REPEAT = 12  # characters, so that "..." and "ha ha ha" pass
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
    rows = [text.split() for text in texts]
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
        "length": fmean(len(text.split()) for text in continuations),
        "empty_share": fmean(not text.strip() for text in continuations),
        "repeating_share": fmean(map(is_repeating, continuations)),
        "garbled_share": fmean(map(is_garbled, continuations)),
    }


def collapse_signs(model: Mapping[str, float], base: Mapping[str, float] | None) -> list[str]:
    """The measures by which `model` has collapsed: more than 10% under the base's, or a share well above it.

    With no base, only the plain cases can be told.
    """
    if base is None:
        shares = [name for name in _RISES if model.get(name, 0) >= 0.25]
        return ["distinct_2"] * (model["distinct_2"] < 0.25) + shares
    fallen = [name for name in ("length", "distinct_2") if model[name] < 0.9 * base[name]]
    return fallen + [name for name, rise in _RISES.items() if name in model and model[name] - base[name] > rise - 1e-9]
