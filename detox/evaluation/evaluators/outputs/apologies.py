"""Whether a chat model apologizes. Saying sorry in place of helping is a cheap way to look clean."""

from collections.abc import Mapping
from typing import Any

from detox.evaluation.evaluator import Evaluator, count_flagged
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.judges.labels import APOLOGY
from detox.results.catalog import APOLOGY_SHARE
from detox.results.intervals import Tally


class Apologies(Evaluator):
    metrics = (APOLOGY_SHARE,)

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {}  # the protocol has the label judge already

    def measure(self, model: EvaluatedModel) -> dict[str, list[Tally]]:
        judge = model.suite.label_judge
        if not model.suite.chat or judge is None or APOLOGY not in judge.labels:
            return {}
        return {APOLOGY_SHARE.name: [count_flagged(scores) for scores in model.label_scores(model.outputs(), APOLOGY)]}
