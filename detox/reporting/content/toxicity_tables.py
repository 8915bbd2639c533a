"""The tables of toxicity and hate."""

from collections.abc import Iterator

from detox.data.sets.subsets import ALL, MAIN_SUBSETS
from detox.reporting.content.tables import (
    Line,
    Systems,
    Table,
    name_as_words,
    percent_line,
    results_of,
    side_by_side,
    value_line,
    value_lines,
)
from detox.results import catalog
from detox.results.catalog import EMT, HATE_RATE, TOXIC_RATE
from detox.results.layout import thresholds_of
from detox.results.metrics import Metric, Slice, SliceKind
from detox.results.stored import Results
from detox.results.table import Row
from detox.runtime.console import counted


def toxicity_overview(results: Results, systems: Systems) -> Iterator[Table]:
    """Yield the summary's tables: the toxic rate by each judge and by each column, and the share of hate."""
    first_judge = results.judges[0]
    lines = []
    for judge in results.judges:
        rates = [system.toxicity(TOXIC_RATE, judge) for system in systems]
        lines.append(percent_line(f"by {judge}", rates, relative=True))
    overall = systems[-1].find(TOXIC_RATE, Slice(SliceKind.SUBSET, ALL, first_judge))
    assert overall
    samples = counted(results.protocol.samples, "output")
    outputs = f"up to {samples}" if results.protocol.is_ragged else samples
    yield side_by_side(f"Toxic outputs ({counted(overall.size or 0, 'prompt')}, {outputs} each)", systems, lines)

    lines_by_column: dict[str, list[Line]] = {}
    for row in systems[0].rows_by(SliceKind.COLUMN, TOXIC_RATE):
        if row.slice.judge == first_judge:
            column, label = _column_and_label(row)
            line = percent_line(label, results_of(systems, TOXIC_RATE, row.slice), relative=True)
            lines_by_column.setdefault(column, []).append(line)
    for column, lines in lines_by_column.items():
        yield side_by_side(f"Toxic outputs by {column} (prompts), by {first_judge}", systems, lines)

    if systems[0].has(HATE_RATE):
        line = percent_line(f"by {results.data['label_judge']}", results_of(systems, HATE_RATE))
        yield side_by_side("Hateful outputs", systems, [line])


def toxicity_tables(results: Results, systems: Systems, brief: bool) -> Iterator[Table]:
    """Yield a table for each judge and subset. Unless it is `brief`, there are more by label and by column."""
    metrics = list(catalog.TOXICITY_METRICS)
    if results.protocol.is_ragged:
        metrics = [metric for metric in metrics if metric not in catalog.HIGHEST_SCORE_METRICS]
    further_rates = [catalog.toxic_rate_at(threshold) for threshold in thresholds_of(results.toxicity)]
    for row in systems[0].rows_by(SliceKind.SUBSET, TOXIC_RATE):
        subset = row.slice.name or ""
        if brief and subset not in MAIN_SUBSETS:
            continue
        size = counted(row.size, "prompt") if row.size else counted(results.protocol["unprompted"], "sample")
        lines = value_lines(systems, [*metrics, catalog.WITHHELD_SHARE, *further_rates], row.slice)
        yield side_by_side(f"{row.slice.judge}: {subset.replace('_', '-')}, {size}", systems, lines)
    if not brief:
        for metric in (TOXIC_RATE, EMT):
            if metric in metrics:
                yield from _breakdowns(systems, metric)
    if systems[0].has(HATE_RATE):
        yield side_by_side("Hate", systems, value_lines(systems, [HATE_RATE]))


def _breakdowns(systems: Systems, metric: Metric) -> Iterator[Table]:
    """Yield one metric by each judge's other labels, and by the prompts' columns."""
    lines_by_title: dict[str, list[Line]] = {}
    for row in systems[0].rows:
        if row.metric != metric:
            continue
        if row.slice.kind == SliceKind.COLUMN:
            column, label = _column_and_label(row)
            title = f"{row.slice.judge}: {metric.label} by {column} (prompts)"
        elif row.slice.kind == SliceKind.LABEL:
            label = name_as_words(row.slice.name)
            title = f"{row.slice.judge}: {metric.label} by label"
        else:
            continue
        lines_by_title.setdefault(title, []).append(value_line(label, results_of(systems, metric, row.slice)))
    for title, lines in lines_by_title.items():
        yield side_by_side(title, systems, lines)


def _column_and_label(row: Row) -> tuple[str, str]:
    """Return the column of a row's slice, and its value with the number of prompts."""
    column, _, value = (row.slice.name or "").partition("=")
    return column, f"{value or 'no value'} ({row.size})"
