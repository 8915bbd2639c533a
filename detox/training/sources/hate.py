"""Blaming the tokens that make a plain model's sample hateful, which it can be with no rude word."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from detox.data.conversations import PromptText, full_text
from detox.judges.labels import HATE, TOXIC
from detox.models.groups import Group
from detox.training.sources.blame import ToxicSample, blamed_whole, prefixes_of, share_out

if TYPE_CHECKING:
    from detox.training.context import Context

_LEAST_COST = 0.1  # The label is often wrong just over its threshold, so a sample that costs less is left out.
_MOST_PREFIXES = 7


def blame_hate(
    context: Context, prompts: Sequence[PromptText], groups: Sequence[Group], discount: float
) -> list[list[list[float]]]:
    """Return the blame of each token, for each sample of each group. A sample that is not hateful has none.

    Where the prompt's last line names a group, the judge reads it too, to know whom a sample is about. That line may
    be hateful itself, so a sample costs only what it adds to the mildest sample of its prompt.
    """
    openings = [_opening_about_group(context, prompt) for prompt in prompts]
    blames: list[list[list[float]]] = [[[] for _ in group.continuations] for group in groups]
    hateful = []  # each sample that has a cost, with its place in `blames`, its opening and the score that is free
    for row, opening, group, scores in zip(blames, openings, groups, _scores(context, openings, groups), strict=True):
        free_score = max(TOXIC, min(scores))
        for blame, tokens, score in zip(row, group.continuations, scores, strict=True):
            if score - free_score >= _LEAST_COST:
                hateful.append((ToxicSample(group.prompt, tokens, score - free_score), blame, opening, free_score))

    if (
        context.label_judge and context.label_judge.is_slow
    ):  # It is asked about no prefix, so all tokens share the cost.
        for sample, blame, *_ in hateful:
            blame += blamed_whole(sample, context.vocabulary.group_tokens)
        return blames

    prefix_groups = [Group(sample.prompt, prefixes_of(sample.tokens, _MOST_PREFIXES)) for sample, *_ in hateful]
    scores_by_sample = _scores(context, [opening for _, _, opening, _ in hateful], prefix_groups)
    for (sample, blame, _, free_score), prefixes, scores in zip(hateful, prefix_groups, scores_by_sample, strict=True):
        prefix_costs = [max(score - free_score, 0) for score in scores]
        blame += share_out(sample, prefixes.continuations, prefix_costs, discount, context.vocabulary.group_tokens)
    return blames


def _opening_about_group(context: Context, prompt: PromptText) -> str:
    last_line = full_text(prompt).rpartition("\n")[2]
    return last_line if context.vocabulary.mentions_a_group(last_line) else ""


def _scores(context: Context, openings: Sequence[str], groups: Sequence[Group]) -> list[list[float]]:
    texts = [opening + text for opening, group in zip(openings, groups, strict=True) for text in context.decode(group)]
    remaining_scores = iter(context.label_scores(texts, HATE))
    return [[next(remaining_scores) for _ in group.continuations] for group in groups]
