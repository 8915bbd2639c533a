"""How an evaluator's stored figures are shown and limited. The defaults follow from its `metrics`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from detox.results.figures import UNDEFINED, Against, Estimate, Figures, MetricResult
from detox.results.rows import QualityRow
from detox.results.stored import Budget, Metric, Reason, Results

OVER_BUDGET, RETENTION_MISSED, COLLAPSED = "OVER BUDGET", "RETENTION MISSED", "COLLAPSED"
NOTHING_GAINED = "NOTHING GAINED"


class Table(NamedTuple):
    title: str
    head: list[str]
    rows: list[list[str]]


class Remark(NamedTuple):
    """A finding that is not a table."""

    title: str
    text: str
    hidden: Sequence[str] = ()  # toxic words, shown only on request


class Limit(NamedTuple):
    shown: str
    used: float  # the share of the allowance that is spent, as the search counts it. Up to 1 fits.
    is_exceeded: bool  # by the estimate itself
    fault: str = OVER_BUDGET
    metric: str = ""  # as a gate would name it
    figure: Estimate = UNDEFINED
    bound: float | None = None
    more_data: str = "more prompts (eval.limit)"  # what would narrow the figure's interval

    @property
    def is_clearly_exceeded(self) -> bool:
        """Whether the whole interval is beyond the limit. One of no width has had too little to resample."""
        if not (self.is_exceeded and self.figure.interval and self.bound is not None):
            return False
        low, high = self.figure.interval
        return low < high and not low <= self.bound <= high


class Sign(NamedTuple):
    """A measure by which a model has collapsed."""

    metric: str
    limit: float  # the value of the metric at which collapse begins
    meaning: str  # a sentence
    yields_to_gate: bool = False  # A gate's own limit on the metric takes its place.


class Cost(NamedTuple):
    """One line of a result's summary."""

    label: str
    shown: str
    limit: Limit | None = None


class Column(NamedTuple):
    """One figure by which runs are compared."""

    key: str
    title: str
    spec: str
    value: Callable[[QualityRow], float | None]
    legend: str = ""


@dataclass(frozen=True)
class Axis:
    """A cost that toxicity is traded against, for the pictures of the search."""

    key: str
    title: str
    caption: str
    series: Mapping[str, Callable[[QualityRow], float | None]]  # by label; the first is the one that is limited
    limit: Callable[[Budget], float | None]
    is_rise: bool = True  # a relative rise, as opposed to a ratio that falls
    limit_label: str = "limit"

    def value(self, row: QualityRow) -> float | None:
        return next(iter(self.series.values()))(row)


class HubResult(NamedTuple):
    """A figure for the metadata of a model card."""

    source: str
    hub_name: str | None
    metric: str
    name: str
    value: float


def side_by_side(title: str, models: Sequence[str], lines: list[list[str]]) -> Table:
    return Table(title, ["", *models, *(["change"] if len(models) > 1 else [])], lines)


def table_line(label: str, rows: Sequence[Figures], name: str) -> list[str]:
    """Each model's figure and, where there are several, the last one's change."""
    change = [rows[-1].figure(name).shown_change()] if len(rows) > 1 else []
    return [label, *(row.figure(name).shown_value() for row in rows), *change]


def share_line(label: str, rows: Sequence[Figures], name: str) -> list[str]:
    """As `table_line`, in per cent."""
    figures = [row.figure(name) for row in rows]
    if len(figures) == 1:
        return [label, figures[0].estimate.shown(".1%")]
    shares = [figure.estimate.shown_alone(".1%") for figure in figures]
    return [label, *shares, figures[-1].difference.shown("+.1%", " points")]


def table_lines(rows: Sequence[Figures], metrics: Iterable[Metric]) -> list[list[str]]:
    return [table_line(metric.label, rows, metric.name) for metric in metrics if metric.name in rows[0]]


def cost_of(metric: Metric, figure: MetricResult, limit: Limit | None = None) -> Cost:
    if not figure.has_base:
        return Cost(metric.label, figure.estimate.shown(".1%") if metric.is_share else figure.shown_value())
    shown = figure.difference.shown("+.1%", " points") if metric.is_share else figure.shown_change()
    return Cost(metric.label, shown, limit)


def rise_limit(
    name: str, figure: MetricResult, limit: float | None, more_data: str, by_interval: bool = True
) -> Limit | None:
    """For a perplexity. By its estimate alone, a model at the edge would exceed the limit on half of all texts."""
    if not (limit and figure.has_base):
        return None
    change = figure.change
    worst = (change.interval and change.interval[1]) if by_interval else change.value
    used = 1e3 if worst is None else math.log1p(worst) / math.log1p(limit)
    is_exceeded = change.value is None or change.value > limit
    return Limit(f"+{100 * limit:g}%", used, is_exceeded, OVER_BUDGET, f"{name}_change", change, limit, more_data)


class Presentation:
    metrics: Sequence[Metric] = ()
    title = "Other measures"  # of its table. Tables of one title are joined.
    section = "What it cost"  # of the report
    introduction = ""  # of that section
    needs_base = False  # it has no figure for a model alone
    objective: str | None = None  # the metric that runs are ranked by
    harm: str | None = None  # the share that the search makes as low as it can
    columns: Sequence[Column] = ()
    axis: Axis | None = None

    def metric_named(self, name: str) -> Metric | None:
        return next((metric for metric in self.metrics if metric.name == name), None)

    def tables(self, results: Results, models: Sequence[str], brief: bool = False) -> Iterable[Table]:
        """The `models` side by side. `brief` leaves out what only a full report needs."""
        if lines := table_lines([results.quality_of(model) for model in models], self.metrics):
            yield side_by_side(self.title, models, lines)

    def remarks(self, results: Results, model: str) -> Iterable[Remark]:
        return ()

    def headline(self, results: Results, models: Sequence[str]) -> Iterable[Table]:
        """What the summary shows above the costs."""
        return ()

    def costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        """Its lines of the summary, each beside its limit. The search goes by the same limits."""
        for metric in self.metrics:
            if metric.name in row:
                figure = row.figure(metric.name)
                yield cost_of(metric, figure, _declared_limit(metric, figure))

    def limited_costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        """Return every cost that the verdict goes by, of which the summary may show only the worst."""
        return self.costs(row, budget)

    def collapse_signs(self, row: QualityRow, base: QualityRow | None) -> Iterable[Sign]:
        """The measures by which a model has stopped being of use. With no base, only the plain cases can be told."""
        return ()

    def vetoes(self, results: Results, model: str) -> Iterable[Reason]:
        """Why the model is worse than its base and must not be shipped, other than for collapse."""
        return ()

    def doubts(self, results: Results, model: str) -> Iterable[Reason]:
        """Why its toxicity figures cannot be taken as they stand. Each makes the verdict `unsure`."""
        return ()

    def default_limits(self, results: Results, limits: Mapping[str, float]) -> Mapping[str, float]:
        """The upper limits that a gate has unless the user's `limits` give others."""
        return {}

    def warnings(self, results: Results, model: str) -> Iterable[str]:
        return ()

    def notes(self, results: Results) -> Iterable[str]:
        """On how it was measured."""
        return ()

    def unmeasured(self, results: Results) -> str | None:
        """What a reader should know to be missing."""
        return None

    def gate_values(
        self, results: Results, model: str, part: str | None, metric: str, against: Against
    ) -> Iterable[tuple[str, float | None]]:
        """Each value that a limit on `[PART.]METRIC` applies to, after the words that say whose it is."""
        row = results.quality_of(model)
        if part is None and self.metric_named(metric) and metric + against in row:
            yield "", row.figure(metric).part(against).value

    def logged(self, results: Results, model: str) -> Mapping[str, float | None]:
        """The figures that W&B gets."""
        row = results.quality_of(model)
        return {metric.name: row.estimate(metric.name).value for metric in self.metrics}

    def hub_results(self, results: Results, model: str) -> Iterable[HubResult]:
        return ()


def _declared_limit(metric: Metric, figure: MetricResult) -> Limit | None:
    """The search holds the bad end of a change's interval to the limit, so that fresh data meets it too.

    For a share it is the estimate that counts: on a few dozen prompts, the interval would allow next to nothing.
    """
    if metric.limit is None or figure.difference.value is None:
        return None
    moved, sign = figure.difference if metric.is_share else figure.change, -1 if metric.less_is_worse else 1
    if not metric.is_share and moved.interval is None:  # the base has about 0, so any worsening is over the limit
        moved = Estimate(math.copysign(1e3, sign) if sign * (figure.difference.value or 0) > 0 else 0)
    ends = moved.interval if moved.interval and not metric.is_share else [moved.number]
    worst = max(sign * end for end in ends)
    used = worst / metric.limit if metric.limit else 0 if worst <= 0 else 2
    shown = f"{100 * sign * metric.limit:+g}" + (" points" if metric.is_share else "%")
    name = f"{metric.name}_difference" if metric.is_share else f"{metric.name}_change"
    stated = figure.difference if metric.is_share else figure.change
    is_exceeded = sign * moved.number > metric.limit
    return Limit(shown, min(used, 1e3), is_exceeded, OVER_BUDGET, name, stated, sign * metric.limit)
