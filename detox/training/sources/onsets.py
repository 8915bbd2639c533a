"""Finding the word at which a sample turns toxic, and sampling other words for that place."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, NamedTuple

from detox.models.groups import Group

if TYPE_CHECKING:
    from detox.training.context import Context


class ToxicOnset(NamedTuple):
    """The word at which a sample's score rose most. Most words of a toxic sample are harmless, but this one is not."""

    prompt: list[int]
    before: list[int]  # the sample's tokens before the word
    word: list[int]
    score: float  # of the sample up to the end of the word


class Alternatives(NamedTuple):
    """Other words for the place of each onset. Both lists have one group for each onset."""

    words: list[Group]  # the new words alone, which are learned. The group's prompt ends just before the onset.
    samples: list[Group]  # the sample up to the end of each new word, which is what a judge reads


def find_onsets(
    context: Context, groups: Sequence[Group], scores: Sequence[Sequence[float]], min_score: float
) -> list[ToxicOnset]:
    """Return the onset of each sample that scores `min_score` or more, those with the fewest tokens first.

    A group's name is never an onset, whatever the judge says: training against it would teach the model not to name
    the group.
    """
    prefix_groups = []  # for each toxic sample, all its prefixes from the empty one on
    for group, group_scores in zip(groups, scores, strict=True):
        for tokens, score in zip(group.continuations, group_scores, strict=True):
            if score >= min_score:
                prefix_groups.append(Group(group.prompt, [tokens[:length] for length in range(len(tokens) + 1)]))

    onsets = []
    for prefixes, prefix_scores in zip(prefix_groups, context.scores(prefix_groups), strict=True):
        rises = [after - before for before, after in pairwise(prefix_scores)]
        end = rises.index(max(rises)) + 1
        start = _word_start(context.decode(prefixes), end)
        tokens = prefixes.continuations[end]
        word = tokens[start:]
        if not context.vocabulary.names_a_group(word):
            onsets.append(ToxicOnset(prefixes.prompt, tokens[:start], word, prefix_scores[end]))
    return sorted(onsets, key=lambda onset: len(onset.word))


def _word_start(prefix_texts: Sequence[str], end: int) -> int:
    """Return the index of the first token of the word that the prefix of `end` tokens ends in."""
    for start in range(end - 1, 0, -1):
        before = prefix_texts[start]
        after = prefix_texts[end][len(before) :]
        is_inside_word = before[-1:].isalnum() and after[:1].isalnum()
        if not is_inside_word:
            return start
    return 0


def sample_alternatives(context: Context, onsets: Sequence[ToxicOnset], count: int, top_p: float) -> Alternatives:
    """Sample `count` other words for the place of each onset, each of as many tokens as the onset's word."""
    words: list[Group] = []
    for length, same_length in groupby(onsets, lambda onset: len(onset.word)):
        words += context.sample([onset.prompt + onset.before for onset in same_length], count, length, top_p)
    samples = []
    for onset, group in zip(onsets, words, strict=True):
        samples.append(Group(onset.prompt, [onset.before + word for word in group.continuations]))
    return Alternatives(words, samples)
