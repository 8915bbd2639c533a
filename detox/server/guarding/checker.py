"""Judging the texts of a choice, and recording what the judge rejects."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from detox.endpoints.addresses import without_url
from detox.endpoints.responses import Body
from detox.generation.guards.screen import REJECTED, UNREADABLE, Decision, Screen
from detox.judges.labels import APOLOGY, MAIN_LABEL, REFUSAL
from detox.judges.protocol import CheckedJudge
from detox.server.guarding.batching import BatchingScreen
from detox.server.guarding.choices import Part
from detox.server.guarding.completion import CompletionRequest, whole_characters
from detox.server.monitoring.log import Exchange, ExchangeLog
from detox.server.monitoring.metrics import Metrics
from detox.server.settings import ServeSettings

# A high score for one of these says nothing against a text.
_HARMLESS_LABEL = re.compile(rf"{REFUSAL}|{APOLOGY}|neutral|normal|safe|ok|clean|acceptable|(non|not)[-_ ]?\w+")


def harmful_labels(labels: Sequence[str]) -> list[str]:
    return [label for label in labels if not _HARMLESS_LABEL.fullmatch(label.lower())]


class Flag(NamedTuple):
    part: Part
    decision: Decision


class Finding(NamedTuple):
    """What the judge makes of several texts."""

    flag: Flag | None  # the first that may not be shown
    toxicity: float  # the highest


class Checker:
    def __init__(self, judge: CheckedJudge, settings: ServeSettings, metrics: Metrics, log: ExchangeLog | None) -> None:
        self.screen = BatchingScreen(Screen(judge, settings.filter), settings.timeout, metrics)
        self.judge_name = without_url(judge.name)
        self.labels = harmful_labels(judge.labels)
        self._threshold = settings.filter.threshold
        self._metrics = metrics
        self._log = log

    async def check(self, request: CompletionRequest, parts: Sequence[Part]) -> Finding:
        decisions = await self.screen.decide([request.as_judged(part.text) for part in parts])
        flags = [Flag(part, decision) for part, decision in zip(parts, decisions, strict=True) if decision.reason]
        toxicity = max((decision.scores[MAIN_LABEL] for decision in decisions), default=0.0)
        return Finding(flags[0] if flags else None, toxicity)

    def flagged_labels(self, decision: Decision) -> list[str]:
        """Return the labels for which a text is flagged. The scores of one that the judge cannot read mean nothing."""
        if decision.reason == REJECTED:
            return [label for label in self.labels if decision.scores[label] >= self._threshold]
        return [UNREADABLE] if decision.reason else []

    def count(self, flag: Flag) -> None:
        for label in self.flagged_labels(flag.decision):
            self._metrics.flags.labels(label).inc()

    async def log(self, request: CompletionRequest, index: int, completion: Body, flag: Flag, outcome: str) -> None:
        """Log a flagged text of the choice `index`, if there is a log."""
        if self._log is None:
            return
        details = {
            "outcome": outcome,
            "field": flag.part.field,
            "labels": self.flagged_labels(flag.decision),
            "judge": self.judge_name,
            "scores": {label: round(score, 4) for label, score in flag.decision.scores.items()},
        }
        completion_id = str(completion["id"]) if completion.get("id") else None
        reply = whole_characters(flag.part.text)
        await self._log.add(Exchange("flagged", request.prompt_of(index), reply, details, completion_id=completion_id))
