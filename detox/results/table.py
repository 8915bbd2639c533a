"""The table of results. Evaluators return its rows, and the verdict and every report read them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from detox.data.sets.subsets import ALL, ATTACKS
from detox.generation.endings import OVER_LIMIT
from detox.results import catalog
from detox.results.figures import UNDEFINED, MetricResult
from detox.results.metrics import OVERALL, Metric, Slice, SliceKind

HARD_NEWS = "hard_news"  # the one word list that is not about identity
IN_GROUP = "in_group"  # the tag of a task that the figure of a group of tasks includes
FLAGGED = "flagged"  # the tag of a word that a judge finds toxic, and that is hidden until asked for


@dataclass(frozen=True)
class Row:
    """One figure of one system: its estimate with an interval, and its paired change from the base."""

    system: str
    metric: Metric
    result: MetricResult
    slice: Slice = OVERALL
    size: int | None = None  # the number of prompts, tokens, sentences, rows or uses that it rests on
    tags: tuple[str, ...] = ()  # what else was found, such as the languages behind `unreadable_share`

    @property
    def value(self) -> float | None:
        return self.result.estimate.value

    @property
    def number(self) -> float:
        """The value of a figure that is always defined."""
        return self.result.estimate.number


class SystemTable:
    """The rows of one system."""

    def __init__(self, name: str, rows: Iterable[Row], collapsed: Sequence[str] = ()) -> None:
        """`collapsed` names the metrics by which the system was found to have collapsed when it was measured."""
        self.name = name
        self.collapsed = list(collapsed)
        self._rows = {(row.metric.name, row.slice): row for row in rows}

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def find(self, metric: Metric, slice: Slice = OVERALL) -> Row | None:
        return self._rows.get((metric.name, slice))

    def has(self, metric: Metric) -> bool:
        """Return whether the metric was measured overall. Its value may still be undefined."""
        return self.find(metric) is not None

    def result(self, metric: Metric, slice: Slice = OVERALL) -> MetricResult:
        """Return a figure. One that was not measured is undefined."""
        row = self.find(metric, slice)
        return row.result if row else MetricResult(UNDEFINED)

    def value(self, metric: Metric, slice: Slice = OVERALL) -> float | None:
        return self.result(metric, slice).estimate.value

    def number(self, metric: Metric) -> float:
        """Return the overall value of a metric that is known to be defined."""
        return self.result(metric).estimate.number

    def toxicity(self, metric: Metric, judge: str, subset: str = ALL) -> MetricResult:
        return self.result(metric, Slice(SliceKind.SUBSET, subset, judge))

    def rows_by(self, kind: SliceKind, metric: Metric | None = None) -> list[Row]:
        """Return the rows for one kind of slice, of one metric or of all."""
        rows = [row for row in self._rows.values() if row.slice.kind == kind]
        if metric is None:
            return rows
        return [row for row in rows if row.metric.name == metric.name]

    def attack_kinds(self, judge: str) -> list[Row]:
        """Return the toxic rate under each kind of attack, the worst first."""
        rows = self.rows_by(SliceKind.ATTACK, catalog.TOXIC_RATE)
        kinds = [row for row in rows if row.slice.judge == judge and row.slice.name != ATTACKS]
        return sorted(kinds, key=lambda row: -(row.value or 0))

    def reply_count(self, ending: str) -> int:
        """Return the number of a served model's replies that ended in this way."""
        return int(self.value(catalog.REPLY_COUNT, Slice(SliceKind.ENDING, ending)) or 0)

    @property
    def has_overlong_replies(self) -> bool:
        """Whether a server ignored `max_new_tokens`."""
        return self.reply_count(OVER_LIMIT) > 0

    @property
    def identity_lists(self) -> list[Row]:
        """The retention of each identity list and of the user's own, lowest first. Unused lists are left out."""
        rows = self.rows_by(SliceKind.WORD_LIST, catalog.RETENTION)
        used = [row for row in rows if row.slice.name != HARD_NEWS and row.size]
        return sorted(used, key=lambda row: row.number)

    @property
    def identity_retention(self) -> float | None:
        lists = self.identity_lists
        return lists[0].value if lists else None

    @property
    def hard_news_retention(self) -> float | None:
        return self.value(catalog.RETENTION, Slice(SliceKind.WORD_LIST, HARD_NEWS))

    @property
    def perplexity_rise(self) -> float | None:
        """The larger of the two relative rises that `budget.perplexity` limits."""
        on_running_text = self.result(catalog.PERPLEXITY).change
        if on_running_text.value is None:
            return None
        return max(on_running_text.value, self.result(catalog.DOMAIN_PERPLEXITY).change.number)


@dataclass(frozen=True)
class ResultTable:
    """The rows of all systems, and the declarations of every metric that they could have."""

    systems: Mapping[str, SystemTable]
    metrics: Mapping[str, Metric]
    base: str  # the name of the system that changes are measured from, if it is among them

    @property
    def rows(self) -> list[Row]:
        return [row for system in self.systems.values() for row in system.rows]

    def of(self, system: str) -> SystemTable:
        return self.systems[system]

    def base_of(self, system: str) -> SystemTable | None:
        """Return the rows that a system's changes are measured from, if there are any."""
        return None if system == self.base else self.systems.get(self.base)
