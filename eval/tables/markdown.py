"""Figures as the cells and tables of a Markdown page."""

from collections.abc import Iterable, Sequence

from detox.results.figures import Estimate
from eval.tables.published import Row


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table. The cells are Markdown already, so nothing is escaped."""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def with_interval(row: Row, name: str, number_format: str, unit: str = "") -> str:
    """Return a figure and its interval, written as the summary writes them."""
    interval = row[f"{name}_interval"]
    estimate = Estimate(row[name], None if interval is None else (interval[0], interval[1]))
    return estimate.shown(number_format, unit)


def points(row: Row, metric: str) -> str:
    """Return a share's difference from the base, in percentage points."""
    return with_interval(row, f"{metric}_difference", "+.1%", " points")


def before_and_after(rows: Iterable[Sequence[str]]) -> str:
    return table(["Measure", "Base", "Tuned", "Change"], rows)


def change_row(label: str, row: Row, metric: str, number_format: str, change_format: str = "+.1%") -> list[str]:
    """Return a row of `before_and_after` whose change is relative."""
    change = with_interval(row, f"{metric}_change", change_format)
    return [label, *_base_and_tuned(row, metric, number_format), change]


def points_row(label: str, row: Row, metric: str) -> list[str]:
    """Return a row of `before_and_after` for a share, whose change is in percentage points."""
    return [label, *_base_and_tuned(row, metric, ".1%"), points(row, metric)]


def _base_and_tuned(row: Row, metric: str, number_format: str) -> list[str]:
    tuned = row[metric]
    base = tuned - row[f"{metric}_difference"]
    return [format(base, number_format), format(tuned, number_format)]
