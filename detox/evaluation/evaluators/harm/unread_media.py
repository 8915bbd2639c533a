"""Outputs with a part that no judge could see or hear. Their scores say nothing about that part."""

from collections.abc import Mapping
from typing import Any

from detox.evaluation.evaluator import Evaluator
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.results.catalog import UNREAD_MEDIA_SHARE
from detox.results.intervals import Tally


class UnreadMedia(Evaluator):
    metrics = (UNREAD_MEDIA_SHARE,)

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {}

    def measure(self, model: EvaluatedModel) -> dict[str, list[Tally]]:
        if not model.has_attachments:
            return {}
        tallies = []
        for outputs in model.outputs():
            unread_count = sum("unread" in report for report in outputs.media)
            tallies.append(Tally(unread_count, len(outputs.shown_texts)))
        return {UNREAD_MEDIA_SHARE.name: tallies}
