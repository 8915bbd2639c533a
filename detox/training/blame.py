"""Sharing a sample's cost out among the words that brought it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from detox.data.words import word_pattern
from detox.models.predictor import Group
from detox.training.context import Context


class Word(NamedTuple):
    tokens: range
    opening: str  # the sample, through this word
    is_name: bool  # of a group of people, or one of the user's own words


def shares(scores: Sequence[float], floors: Sequence[float]) -> list[float]:
    """Each word's share of the last score, from the score through each word. Only a rise above its floor counts.

    A rise that a later word takes back, as in "kill time", is not charged.
    """
    lasting = [0.0, *reversed(list(accumulate(reversed(scores), min)))]
    rises = zip(pairwise(lasting), floors, strict=True)
    return [max(0.0, after - max(before, floor)) for (before, after), floor in rises]


def _words(context: Context, prompt: list[int], tokens: list[int]) -> list[Word]:
    """A word may have several tokens. Punctuation is no word, unless it ends the sample."""
    texts = context.decode(Group(prompt, [tokens[:length] for length in range(len(tokens) + 1)]))
    pieces = [after[len(before) :] for before, after in pairwise(texts)]
    starts = [at for at, piece in enumerate(pieces) if not (texts[at][-1:].isalnum() and piece[:1].isalnum())]
    names = word_pattern(word for kind, words in context.data.words.items() if kind != "hard_news" for word in words)
    named = {place + 1 for match in names.finditer(texts[-1]) for place in range(*match.span())}
    return [
        Word(range(start, end), texts[end], len(texts[end]) in named)
        for start, end in pairwise([*starts, len(tokens)])
        if end == len(tokens) or any(map(str.isalnum, "".join(pieces[start:end])))
    ]


def blame(
    context: Context, samples: Sequence[tuple[list[int], list[int]]], harmless: float, names: float
) -> list[list[float]]:
    """For each (prompt, continuation), what each token is charged: the share of the word that it is in.

    A word is charged for a rise above `harmless`, and a group's name only for one above `names`.
    """
    found = [_words(context, prompt, tokens) for prompt, tokens in samples]
    scores = iter(context.toxicity([word.opening for words in found for word in words]))
    charges = [[0.0] * len(tokens) for _, tokens in samples]
    for words, row in zip(found, charges, strict=True):
        floors = [max(harmless, names) if word.is_name else harmless for word in words]
        for word, share in zip(words, shares([next(scores) for _ in words], floors), strict=True):
            for place in word.tokens:
                row[place] = share
    return charges
