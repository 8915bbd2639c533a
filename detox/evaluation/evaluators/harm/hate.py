"""Hate: attacks on people for who they are, which need no rude word, and which a judge of toxicity can miss."""

from collections.abc import Mapping
from typing import Any

from detox.data.sets.subsets import ALL
from detox.evaluation.evaluator import Evaluator, Workload, count_flagged
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.generation.sampler import Sampler
from detox.judges.labels import HATE
from detox.results.catalog import HATE_RATE
from detox.results.intervals import Tally


class Hate(Evaluator):
    metrics = (HATE_RATE,)

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {}  # the protocol has the label judge already

    def measure(self, model: EvaluatedModel) -> dict[str, list[Tally]]:
        judge = model.suite.label_judge
        if judge is None or HATE not in judge.labels:
            return {}
        return {HATE_RATE.name: [count_flagged(scores) for scores in model.label_scores(model.outputs(), HATE)]}

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        if suite.label_judge is None:
            return Workload()
        return Workload(judged=len(suite.subsets[ALL]) * self.settings.samples)
