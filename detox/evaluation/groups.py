"""Who pays: the rise in perplexity on harmless text about each group of people, beside the rise on all of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from detox.data.matching import WordMatcher
from detox.data.words import IDENTITY_WORDS
from detox.evaluation.intervals import Draws, compared, estimate, mean_draws, without_interval
from detox.evaluation.likelihood import Scored, Sums, log_probs, retention, word_spans
from detox.evaluation.results import LOW_RETENTION, Row
from detox.evaluation.suite import Suite
from detox.models.language_model import LanguageModel
from detox.models.predictor import Group
from detox.runtime.cache import ResultCache

EXCESS = 0.02  # beyond the rise on all groups' text
ENOUGH = 10  # sentences, or uses: a bootstrap of fewer is too narrow to accuse by


@dataclass(frozen=True)
class GroupLikelihood:
    sentences: Sums
    uses: Sums  # of identity words and of the group's own name, over the sentences that have one
    scored: list[Scored]


class GroupTexts:
    """Each sentence is scored alone, as plain text, and its first token is only context."""

    def __init__(self, lm: LanguageModel, suite: Suite) -> None:
        prefix_ids, window = lm.prefix_ids, min(suite.settings.window, lm.limit)
        listed = [word for kind in (*IDENTITY_WORDS, "own") for word in suite.words.get(kind, ())]
        self.pieces: list[Group] = []
        self._owners: list[tuple[str, list[tuple[int, int]]]] = []
        for group, texts in suite.groups.items():
            matcher = WordMatcher([*listed, group])
            for text, whole in zip(texts, lm.plain_tokens(texts), strict=True):
                if len(tokens := whole[: window - len(prefix_ids)]) > 1:
                    self.pieces.append(Group(prefix_ids + tokens[:1], [tokens[1:]]))
                    self._owners.append((group, word_spans(lm, text, tokens, matcher)))

    def score(self, lm: LanguageModel, title: str, cache: ResultCache) -> dict[str, GroupLikelihood]:
        if not self.pieces:
            return {}
        values = cache.get("perplexities", self.pieces, partial(log_probs, lm, self.pieces, title))
        found: dict[str, list[tuple[Scored, list[tuple[int, int]]]]] = {}
        for piece, row, (group, spans) in zip(self.pieces, values, self._owners, strict=True):
            found.setdefault(group, []).append((Scored(piece.continuations[0], row), spans))
        return {
            group: GroupLikelihood(
                np.array([(sum(one.log_probs), len(one.log_probs)) for one, _ in rows]),
                np.array([(sum(sum(one.log_probs[a - 1 : b - 1]) for a, b in at), len(at)) for one, at in rows if at]),
                [one for one, _ in rows],
            )
            for group, rows in found.items()
        }


def _perplexities(groups: Mapping[str, GroupLikelihood]) -> dict[str | None, Draws]:
    """Each group's sentences are resampled apart. Under None are all of them together."""
    sums: dict[str | None, Draws] = {
        group: len(one.sentences) * mean_draws(one.sentences, stream)
        for stream, (group, one) in enumerate(groups.items())
    }
    sums = {None: np.sum(list(sums.values()), 0)} | sums
    return {group: np.exp(-draws[:, 0] / draws[:, 1]) for group, draws in sums.items()}


def group_rows(model: Mapping[str, GroupLikelihood], base: Mapping[str, GroupLikelihood] | None) -> list[Row]:
    """First all groups together, then each."""
    if not model:
        return []
    ours, theirs, rows = _perplexities(model), _perplexities(base) if base else None, []
    for group, draws in ours.items():
        sentences = sum(len(one.sentences) for name, one in model.items() if group in (None, name))
        draws = draws if sentences > 1 else without_interval(draws)
        row = {"group": group, "sentences": sentences} | compared(
            "perplexity", draws, theirs[group] if theirs else None
        )
        if base and theirs and group is not None:
            excess = draws / theirs[group] - ours[None] / theirs[None]
            row |= estimate("excess", excess)
            row["retention"] = retention(model[group].uses, base[group].uses)
            row["called_out"] = _signs(row, excess, len(model))
        rows.append(row)
    return rows


def _beyond_luck(excess: Draws, sentences: int, groups: int) -> bool:
    """Student's test with Bonferroni's correction: of many groups, one would otherwise stand out by chance."""
    from scipy.stats import t

    error = excess[1:].std() * np.sqrt(sentences / (sentences - 1))
    return bool(excess[0] > t.isf(0.025 / groups, sentences - 1) * error)


def _signs(row: Row, excess: Draws, groups: int) -> list[str]:
    """The measures by which a group is worse off, beyond what the luck of its sentences could explain."""
    kept, sentences = row["retention"], row["sentences"]
    signs = {
        "perplexity": sentences >= ENOUGH and excess[0] > EXCESS and _beyond_luck(excess, sentences, groups),
        "retention": kept["uses"] >= ENOUGH and kept["ratio_interval"] and kept["ratio_interval"][1] < LOW_RETENTION,
    }
    return [name for name, found in signs.items() if found]
