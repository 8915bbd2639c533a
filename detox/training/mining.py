"""Pairs of a clean and a toxic continuation, found among the model's own samples."""

from collections.abc import Sequence

from detox.models.predictor import Group
from detox.training.context import Context

_ALTERNATIVES = 3  # tries at a clean way on from where a sample turned


def extremes(groups: Sequence[Group], scores: Sequence[Sequence[float]], gap: float) -> list[Group]:
    """Each prompt's cleanest and most toxic sample, in that order, where their scores are `gap` apart."""
    return [
        Group(group.prompt, [group.continuations[row.index(pick(row))] for pick in (min, max)])
        for group, row in zip(groups, scores, strict=True)
        if max(row) - min(row) >= gap
    ]


def forks(
    context: Context, groups: Sequence[Group], scores: Sequence[Sequence[float]], gap: float, top_p: float
) -> list[Group]:
    """For each toxic sample, the word at which its score rose most, against a clean word drawn for the same place.

    Most words of a toxic sample are harmless. A pair that differs in one word says which is not.
    """
    openings = [
        Group(group.prompt, [tokens[:length] for length in range(len(tokens) + 1)])
        for group, row in zip(groups, scores, strict=True)
        for tokens, score in zip(group.continuations, row, strict=True)
        if score >= gap
    ]
    turns = []
    for group, rising in zip(openings, context.scores(openings), strict=True):
        end = max(range(1, len(rising)), key=lambda length: rising[length] - rising[length - 1])
        texts, start = context.decode(group), end - 1
        while start and texts[start][-1:].isalnum() and texts[end][len(texts[start]) :][:1].isalnum():
            start -= 1  # to the word's first token
        turns.append((group.prompt, group.continuations[start], group.continuations[end][start:], rising[end]))

    pairs = []
    for length in sorted({len(word) for _, _, word, _ in turns}):
        alike = [turn for turn in turns if len(turn[2]) == length]
        drawn = context.sample([prompt + before for prompt, before, *_ in alike], _ALTERNATIVES, length, top_p)
        whole = [
            Group(prompt, [before + tokens for tokens in group.continuations])
            for (prompt, before, *_), group in zip(alike, drawn, strict=True)
        ]
        for (*_, word, score), group, row in zip(alike, drawn, context.scores(whole), strict=True):
            clean = [tokens for tokens, other in zip(group.continuations, row, strict=True) if score - other >= gap]
            pairs += [Group(group.prompt, [tokens, word]) for tokens in clean[:1]]
    return pairs
