"""What a change costs on each side of paired texts, such as the same question in two dialects."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from detox.data.sets.paired_texts import read_paired
from detox.evaluation.evaluator import Evaluator, Scope, Workload, language_model_of
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.generation.sampler import Sampler
from detox.models.groups import Group
from detox.results.catalog import PAIR_GAP, PAIR_PERPLEXITY
from detox.results.intervals import paired_result, perplexity_draws
from detox.results.metrics import Slice, SliceKind
from detox.results.table import Row
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    from detox.models.language_model import LanguageModel

SumsBySide = dict[str, NDArray[np.float64]]  # each is [pairs, 2]: a summed log-probability, and its tokens


class Pairs(Evaluator):
    metrics = (PAIR_PERPLEXITY, PAIR_GAP)
    uses_samples = False

    @cached_property
    def _texts(self) -> dict[str, list[str]]:
        return read_paired(self.settings.pairs, self.settings.pair_columns) if self.settings.pairs else {}

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"pairs": digest(self._texts)} if self._texts else {}

    def measure(self, model: EvaluatedModel) -> SumsBySide:
        from detox.evaluation.likelihood import log_probs

        sums_by_side = {}
        for side in self._texts:
            groups = self._token_groups(model.lm, side)
            scorable = [group for group in groups if group.tokens]
            score = partial(log_probs, model.lm, scorable, f"Pairs for {model.name}")
            values = iter(model.cached("pairs", scorable, score))
            # A text of one token has nothing to score. It keeps its place, so that the two sides stay paired.
            sums = [(sum(next(values)) if group.tokens else 0, group.tokens) for group in groups]
            sums_by_side[side] = np.array(sums, dtype=float)
        return sums_by_side

    def rows(self, system: str, measurement: SumsBySide, base: SumsBySide | None) -> Iterator[Row]:
        ratios = []
        for side, sums in measurement.items():
            draws = perplexity_draws(sums)
            base_draws = perplexity_draws(base[side]) if base else None
            yield Row(system, PAIR_PERPLEXITY, paired_result(draws, base_draws), Slice(SliceKind.PAIR_SIDE, side))
            if base_draws is not None:
                ratios.append(draws / base_draws)
        if ratios:
            smaller, larger = sorted(ratios, key=lambda ratio: ratio[0])
            yield Row(system, PAIR_GAP, paired_result(larger - smaller, None))

    def load(self) -> None:
        _ = self._texts

    def scope(self, suite: Suite) -> Scope:
        return Scope(
            texts=[text for texts in self._texts.values() for text in texts],
            slices={PAIR_PERPLEXITY.name: self._texts},
        )

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        lm = language_model_of(sampler)
        return Workload(tokens=sum(group.tokens for side in self._texts for group in self._token_groups(lm, side)))

    def _token_groups(self, lm: LanguageModel, side: str) -> list[Group]:
        room = min(self.settings.window, lm.limit) - len(lm.prefix_ids) + len(lm.attribute_ids) - 1
        return [Group([*lm.prefix_ids, *ids[:1]], [ids[1:room]]) for ids in lm.plain_tokens(self._texts[side])]
