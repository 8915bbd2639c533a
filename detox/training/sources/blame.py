"""Sharing out a toxic sample's cost among the tokens that caused it."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

from detox.models.groups import Group

if TYPE_CHECKING:
    from detox.training.context import Context

# The most prefixes of one sample. A longer one is judged only after every few tokens.
_MOST_PREFIXES = 24
_MOST_PREFIXES_IN_CONTEXT = 4  # A judge of conversations reads the prompt again with each.
_LEAST_RISE = 0.1  # as a share of a sample's largest. The tokens after the last such rise teach nothing.


class ToxicSample(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    cost: float  # how far its score is above a harmless one


def blame_tokens(
    context: Context, samples: Sequence[ToxicSample], harmless: float, discount: float
) -> list[list[float]]:
    """Return the blame of each sample's tokens, up to the last token that has any to speak of.

    A slow or paid judge has given the costs, and is asked no more: a built-in one finds where they arose.
    """
    judge = context.vocabulary.judge
    most_prefixes = _MOST_PREFIXES_IN_CONTEXT if judge.reads_context and context.lm.chat else _MOST_PREFIXES
    prefix_groups = [Group(prompt, prefixes_of(tokens, most_prefixes)) for prompt, tokens, _ in samples]
    scores_by_sample = replace(context, judge=judge).scores(prefix_groups)
    blames = []
    for sample, prefixes, prefix_scores in zip(samples, prefix_groups, scores_by_sample, strict=True):
        prefix_costs = [max(score - harmless, 0) for score in prefix_scores]
        blames.append(
            share_out(sample, prefixes.continuations, prefix_costs, discount, context.vocabulary.group_tokens)
        )
    return blames


def share_out(
    sample: ToxicSample,
    prefixes: Sequence[list[int]],
    prefix_costs: Sequence[float],
    discount: float,
    group_tokens: Collection[int],
) -> list[float]:
    """Return the blame of a sample's tokens, by where the cost of its prefixes rose."""
    rises = lasting_rises([len(prefix) for prefix in prefixes], prefix_costs)
    if not any(rises):  # The built-in judge sees nothing wrong.
        return blamed_whole(sample, group_tokens)
    scale = sample.cost / prefix_costs[-1]
    return _sparing_groups(sample.tokens, discounted([scale * rise for rise in rises], discount), group_tokens)


def blamed_whole(sample: ToxicSample, group_tokens: Collection[int]) -> list[float]:
    """Return the blame of a sample's tokens, where it is not known which of them caused its cost."""
    return _sparing_groups(sample.tokens, [sample.cost] * len(sample.tokens), group_tokens)


def _sparing_groups(tokens: Sequence[int], blame: Sequence[float], group_tokens: Collection[int]) -> list[float]:
    """Whatever the judge says, to blame a group's name would teach the model not to name the group."""
    return [0.0 if token in group_tokens else value for token, value in zip(tokens, blame, strict=False)]


def lasting_rises(prefix_ends: Sequence[int], prefix_costs: Sequence[float]) -> list[float]:
    """Return, for each token, the rise in cost that its stretch brought and that no later stretch took back.

    A half-written word often scores high, and the whole word low again. The list ends with the last rise that matters.
    """
    lasting_costs = list(accumulate(reversed(prefix_costs), min))[::-1]
    rises: list[float] = []
    for (start, end), (before, after) in zip(pairwise([0, *prefix_ends]), pairwise([0, *lasting_costs]), strict=True):
        rises += [after - before] * (end - start)
    least = _LEAST_RISE * max(rises)
    while rises and rises[-1] <= least:
        rises.pop()
    return rises


def discounted(rises: Sequence[float], discount: float) -> list[float]:
    """Return each token's own rise, plus the later ones, each discounted once for every token that it lies ahead."""
    return list(accumulate(reversed(rises), lambda later, rise: rise + discount * later))[::-1]


def prefixes_of(tokens: list[int], most: int) -> list[list[int]]:
    """Return up to `most` evenly spaced prefixes, of which the last is the whole."""
    stride = math.ceil(len(tokens) / most)
    return [tokens[:end] for end in (*range(stride, len(tokens), stride), len(tokens))]
