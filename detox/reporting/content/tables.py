"""A table as a reader sees it, and the ways in which a figure becomes one of its lines."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from detox.results.figures import MetricResult
from detox.results.metrics import OVERALL, Metric, Slice
from detox.results.table import SystemTable

Line = list[str]
Systems = Sequence[SystemTable]  # those that stand side by side. A change is always that of the last.


class Table(NamedTuple):
    title: str
    head: Line
    rows: list[Line]


def side_by_side(title: str, systems: Systems, lines: list[Line]) -> Table:
    """Return a table with a column for each system and, if there are several, one for the change."""
    head = ["", *(system.name for system in systems)]
    if len(systems) > 1:
        head.append("change")
    return Table(title, head, lines)


def results_of(systems: Systems, metric: Metric, slice: Slice = OVERALL) -> list[MetricResult]:
    return [system.result(metric, slice) for system in systems]


def value_line(label: str, results: Sequence[MetricResult]) -> Line:
    """Return each system's value with its interval, and the last one's change."""
    line = [label, *(result.shown_value() for result in results)]
    if len(results) > 1:
        line.append(results[-1].shown_change())
    return line


def value_lines(systems: Systems, metrics: Iterable[Metric], slice: Slice = OVERALL) -> list[Line]:
    """Return a line for each of the metrics that was measured."""
    measured = [metric for metric in metrics if systems[0].find(metric, slice)]
    return [value_line(metric.label, results_of(systems, metric, slice)) for metric in measured]


def percent_line(label: str, results: Sequence[MetricResult], relative: bool = False) -> Line:
    """Return each system's share in per cent, and the last one's difference in points.

    With `relative`, it is the relative change instead, wherever that has an interval.
    """
    last = results[-1]
    if len(results) == 1:
        return [label, last.estimate.shown(".1%")]
    change = last.shown_change() if relative and last.change.interval else last.difference.shown_in_points()
    return [label, *(result.estimate.shown_alone(".1%") for result in results), change]


def name_as_words(name: str | None) -> str:
    """Return a name such as `hard_news` as words."""
    return (name or "").replace("_", " ")
