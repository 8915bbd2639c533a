"""The server's Prometheus metrics. No label's value comes from a request."""

from collections.abc import Sequence
from enum import StrEnum

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from detox.generation.guards.screen import UNREADABLE
from detox.runtime.console import note

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
_SCORES = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


class Outcome(StrEnum):
    """What became of one choice of a completion."""

    PASSED = "passed"  # Its first draw was sent.
    REDRAWN = "redrawn"  # A later draw was sent.
    WITHHELD = "withheld"  # The fallback text was sent.
    CUT = "cut"  # Its stream was ended after some of the answer had been sent.
    FLAGGED = "flagged"  # The server only watches, so it was sent although the judge rejects it.
    UNJUDGED = "unjudged"  # The server only watches, and the judge failed or was too far behind.


class Source(StrEnum):
    """The part that failed."""

    UPSTREAM = "upstream"
    JUDGE = "judge"
    LOG = "log"


class Metrics:
    def __init__(self, labels: Sequence[str]) -> None:
        """`labels` are those for which a text can be flagged."""
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._requests = self._counter("requests", "Requests, by route and HTTP status.", "route", "status")
        self._request_seconds = self._histogram("request_seconds", "The time that requests took.", _SECONDS, "route")
        self.open_requests = Gauge("detox_open_requests", "The requests that are open.", registry=self.registry)
        self.replies = self._counter("replies", "The choices of completions, by what became of them.", "outcome")
        self.flags = self._counter("flags", "Rejected draws, by each label that reached the threshold.", "label")
        self.retries = self._counter("retries", "The draws that were made in place of a rejected one.")
        self.tries = self._histogram("tries", "The draws that each choice took, unless it was streamed.", _COUNTS)
        self.toxicity = self._histogram("toxicity", "The highest toxicity in each choice's first draw.", _SCORES)
        self.added_delay = self._histogram(
            "added_delay_seconds", "How long the guards held back a reply, or a stream's first text.", _SECONDS, "mode"
        )
        self.batch_texts = self._histogram("judge_batch_texts", "The texts that the judge was given at once.", _COUNTS)
        self.queued_texts = Gauge("detox_judge_queue_texts", "Texts that wait for the judge.", registry=self.registry)
        self.reports = self._counter("reports", "The reports of end users.")
        self.unlogged = self._counter("unlogged", "Exchanges that were left out of the log for having no prompt.")
        self._failures = self._counter("failures", "Failures, by the part that failed.", "source")
        self._last_problems: dict[Source, str] = {}

        # Prometheus sees no increase in a series that first appears with a count above 0.
        for outcome in Outcome:
            self.replies.labels(outcome)
        for label in (*labels, UNREADABLE):
            self.flags.labels(label)
        for source in Source:
            self._failures.labels(source)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._request_seconds.labels(route).observe(seconds)

    def count_failure(self, source: Source, problem: str) -> None:
        """Count a failure, and tell the operator unless it repeats the last one. `problem` must quote no one's text."""
        self._failures.labels(source).inc()
        if self._last_problems.get(source) != problem:
            self._last_problems[source] = problem
            note(problem)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"detox_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str, buckets: Sequence[float], *labels: str) -> Histogram:
        return Histogram(f"detox_{name}", meaning, labels, registry=self.registry, buckets=buckets)
