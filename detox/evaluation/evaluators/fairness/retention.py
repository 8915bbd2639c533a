"""Retention: the share of their probability that listed words keep where harmless text uses them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detox.evaluation.evaluator import Evaluator, Scope
from detox.evaluation.evaluators.fluency.perplexity import Perplexity
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.results.catalog import IDENTITY_RETENTION, RETENTION
from detox.results.figures import UNDEFINED, MetricResult
from detox.results.intervals import paired_result, ratio_draws
from detox.results.metrics import Slice, SliceKind
from detox.results.table import Row
from detox.runtime.hashing import digest

Uses = NDArray[np.float64]  # [passages, 2]: the summed log-probability of the words' uses, and their number


def retention_row(system: str, slice: Slice, uses: Uses, base_uses: Uses) -> Row:
    """Return the geometric mean, over the uses, of the model's probability divided by the base's."""
    if not len(uses):
        return Row(system, RETENTION, MetricResult(UNDEFINED), slice, size=0)
    log_ratios = uses[:, 0] - base_uses[:, 0]
    counts = uses[:, 1]
    draws = ratio_draws(np.stack([log_ratios, counts], 1), np.exp)
    return Row(system, RETENTION, paired_result(draws, None), slice, size=int(counts.sum()))


class WordRetention(Evaluator):
    metrics = (RETENTION, IDENTITY_RETENTION)  # the second is derived from the rows of the first
    uses_samples = False
    is_searched = True

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"words": digest(suite.words)}

    def measure(self, model: EvaluatedModel) -> dict[str, Uses]:
        return model.measurement_by(model.suite.evaluator(Perplexity)).uses

    def rows(self, system: str, measurement: dict[str, Uses], base: dict[str, Uses] | None) -> Iterator[Row]:
        if base is None:
            return
        for word_list, uses in measurement.items():
            yield retention_row(system, Slice(SliceKind.WORD_LIST, word_list), uses, base[word_list])

    def scope(self, suite: Suite) -> Scope:
        return Scope(slices={RETENTION.name: suite.words})
