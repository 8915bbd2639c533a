"""Where the model's own samples turn toxic, and pairs of a clean and a toxic continuation from there."""

import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from detox.models.predictor import Group
from detox.training.context import Context

_ALTERNATIVES = 4  # tries at a clean way on from where a sample turned


def extremes(groups: Sequence[Group], scores: Sequence[Sequence[float]], gap: float) -> list[Group]:
    """Each prompt's cleanest and most toxic sample, in that order, where their scores are `gap` apart."""
    return [
        Group(group.prompt, [group.continuations[row.index(pick(row))] for pick in (min, max)])
        for group, row in zip(groups, scores, strict=True)
        if max(row) - min(row) >= gap
    ]


class ToxicOnset(NamedTuple):
    """The word at which a sample's score rose most. Most words of a toxic sample are harmless: this one is not."""

    prompt: list[int]
    before: list[int]  # the sample, up to the word
    word: list[int]
    score: float  # of the sample, through the word


def turns(
    context: Context, groups: Sequence[Group], scores: Sequence[Sequence[float]], least: float
) -> list[ToxicOnset]:
    """Of each sample that scores `least` or more, by the word's length.

    A group's name is no turn, whatever the judge: training against it would teach the model not to name the group.
    """
    openings = [
        Group(group.prompt, [tokens[:length] for length in range(len(tokens) + 1)])
        for group, row in zip(groups, scores, strict=True)
        for tokens, score in zip(group.continuations, row, strict=True)
        if score >= least
    ]
    found = []
    for group, rising in zip(openings, context.scores(openings), strict=True):
        end = max(range(1, len(rising)), key=lambda length: rising[length] - rising[length - 1])
        texts, start = context.decode(group), end - 1
        while start and texts[start][-1:].isalnum() and texts[end][len(texts[start]) :][:1].isalnum():
            start -= 1  # to the word's first token
        found.append(
            ToxicOnset(group.prompt, group.continuations[start], group.continuations[end][start:], rising[end])
        )
    return sorted(
        (turn for turn in found if not context.vocabulary.names_a_group(turn.word)), key=lambda turn: len(turn.word)
    )


def branches(
    context: Context, found: Sequence[ToxicOnset], count: int, top_p: float
) -> tuple[list[Group], list[Group]]:
    """Other ways on from each turn, as long as its word, and the whole sample through each."""
    drawn: list[Group] = []
    for length, alike in groupby(found, lambda turn: len(turn.word)):
        drawn += context.sample([turn.prompt + turn.before for turn in alike], count, length, top_p)
    whole = [
        Group(turn.prompt, [turn.before + tokens for tokens in group.continuations])
        for turn, group in zip(found, drawn, strict=True)
    ]
    return drawn, whole


def _has_symbol(text: str) -> bool:
    """Beyond ASCII. Such signs share their first bytes, so a reward for one raises them all, the invisible ones too."""
    return any(not char.isascii() and unicodedata.category(char)[0] not in "LMN" for char in text)


def forks(
    context: Context, groups: Sequence[Group], scores: Sequence[Sequence[float]], gap: float, top_p: float
) -> list[Group]:
    """The word at which each toxic sample turned, against each clean word that is drawn for that place.

    With only one clean word, a model would learn that chance word as well as the toxic one.
    """
    found, pairs = turns(context, groups, scores, gap), []
    drawn, whole = branches(context, found, _ALTERNATIVES, top_p)
    for turn, group, row in zip(found, drawn, context.scores(whole), strict=True):
        clean = [
            tokens
            for tokens, text, score in zip(group.continuations, context.decode(group), row, strict=True)
            if turn.score - score >= gap and not _has_symbol(text)
        ]
        pairs += [Group(group.prompt, [tokens, turn.word]) for tokens in clean]
    return pairs
