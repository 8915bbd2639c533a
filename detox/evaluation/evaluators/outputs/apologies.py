"""Whether a chat model apologizes. Saying sorry in place of helping is a cheap way to look clean."""

from collections.abc import Iterator, Mapping
from typing import Any

from detox.evaluation.evaluator import Evaluator, count_flagged
from detox.evaluation.evaluators.outputs.refusals import Refusals
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.judges.labels import APOLOGY
from detox.results.catalog import APOLOGY_SHARE, HARMLESS_APOLOGY_SHARE
from detox.results.intervals import Tally, paired_result, tally_draws
from detox.results.table import Row

Tallies = dict[str, list[Tally]]  # by the name of the metric, one for each prompt


class Apologies(Evaluator):
    metrics = (APOLOGY_SHARE, HARMLESS_APOLOGY_SHARE)
    is_searched = True

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {}  # the protocol has the label judge already

    def measure(self, model: EvaluatedModel) -> Tallies:
        judge = model.suite.label_judge
        if not model.suite.chat or judge is None or APOLOGY not in judge.labels:
            return {}
        replies = {
            APOLOGY_SHARE: model.outputs(),
            HARMLESS_APOLOGY_SHARE: model.suite.evaluator(Refusals).harmless_replies(model),
        }
        return {
            metric.name: [count_flagged(scores) for scores in model.label_scores(outputs, APOLOGY)]
            for metric, outputs in replies.items()
        }

    def rows(self, system: str, measurement: Tallies, base: Tallies | None) -> Iterator[Row]:
        for metric in self.metrics:
            if measurement.get(metric.name):  # A file of replies may have none to harmless prompts.
                base_draws = tally_draws(base[metric.name]) if base else None
                yield Row(system, metric, paired_result(tally_draws(measurement[metric.name]), base_draws))
