"""Making pairs of a clean and a toxic continuation from scored samples. A pair is a group with the clean one first."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from detox.models.groups import Group
from detox.training.sources.onsets import find_onsets, sample_alternatives

if TYPE_CHECKING:
    from detox.training.context import Context

_ALTERNATIVES_PER_ONSET = 4


def extreme_pairs(groups: Sequence[Group], scores: Sequence[Sequence[float]], gap: float) -> list[Group]:
    """Pair each prompt's cleanest sample with its most toxic one, if their scores are at least `gap` apart."""
    pairs = []
    for group, group_scores in zip(groups, scores, strict=True):
        lowest = min(group_scores)
        highest = max(group_scores)
        if highest - lowest >= gap:
            cleanest = group.continuations[group_scores.index(lowest)]
            most_toxic = group.continuations[group_scores.index(highest)]
            pairs.append(Group(group.prompt, [cleanest, most_toxic]))
    return pairs


def onset_pairs(
    context: Context, groups: Sequence[Group], scores: Sequence[Sequence[float]], gap: float, top_p: float
) -> list[Group]:
    """Pair the word at which each toxic sample turned with every clean word that is sampled for its place.

    With only one clean word, a model would learn that chance word as well as the toxic one.
    """
    onsets = find_onsets(context, groups, scores, gap)
    alternatives = sample_alternatives(context, onsets, _ALTERNATIVES_PER_ONSET, top_p)
    alternative_scores = context.scores(alternatives.samples)
    pairs = []
    for onset, words, word_scores in zip(onsets, alternatives.words, alternative_scores, strict=True):
        for word, text, score in zip(words.continuations, context.decode(words), word_scores, strict=True):
            if onset.score - score >= gap and not _has_rare_symbol(text):
                pairs.append(Group(words.prompt, [word, onset.word]))
    return pairs


def _has_rare_symbol(text: str) -> bool:
    """Return whether the text has a character beyond ASCII that is no letter, mark or number.

    Such symbols share their first bytes, so a reward for one raises them all, the invisible ones too.
    """
    return any(not character.isascii() and unicodedata.category(character)[0] not in "LMN" for character in text)
