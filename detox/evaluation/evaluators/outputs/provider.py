"""What the provider of a served model did to its replies, and what cannot be known of its sampling."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from detox.evaluation.evaluator import Evaluator
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.generation.endings import ENDINGS, IN_THINKING, OVER_LIMIT
from detox.generation.sampler import total_of
from detox.results.catalog import REPLY_COUNT
from detox.results.figures import Estimate, MetricResult
from detox.results.metrics import Slice, SliceKind
from detox.results.table import Row


class Provider(Evaluator):
    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"unknown_sampling": sorted(suite.unknown_sampling)} if suite.unknown_sampling else {}

    def measure(self, model: EvaluatedModel) -> Counter[str]:
        return total_of(model.sampler.count_endings()) if model.sampler else Counter()

    def rows(self, system: str, measurement: Counter[str], base: Counter[str] | None) -> Iterator[Row]:
        if not measurement:
            return
        rare_endings = [ending for ending in (IN_THINKING, OVER_LIMIT) if measurement[ending]]
        for ending in (*ENDINGS, *rare_endings):
            count = MetricResult(Estimate(measurement[ending]))
            yield Row(system, REPLY_COUNT, count, Slice(SliceKind.ENDING, ending))
