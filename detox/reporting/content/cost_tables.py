"""The tables of everything but toxicity. A function returns a table with no rows if it has nothing to show."""

from collections.abc import Iterator

from detox.generation.endings import AT_LIMIT, BLOCKED, CUT_SHORT, FINISHED, IN_THINKING, OVER_LIMIT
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
from detox.results.metrics import Metric, Slice, SliceKind
from detox.results.stored import Results
from detox.results.table import IN_GROUP, ResultTable, SystemTable
from detox.runtime.console import counted

_ENDING_LABELS = {
    FINISHED: "ended by the model",
    AT_LIMIT: "ended by max_new_tokens",
    BLOCKED: "blocked by the provider",
    CUT_SHORT: "cut short",
    IN_THINKING: "of those, inside their thinking",
    OVER_LIMIT: "longer than max_new_tokens",
}


def cost_tables(results: Results, table: ResultTable, systems: Systems, brief: bool) -> list[Table]:
    """Return the tables of what detoxifying cost, in the report's order."""
    declared = {declared_table.title: declared_table for declared_table in _declared_tables(table, systems)}
    return [
        declared.pop(catalog.PERPLEXITY_TABLE),
        _retention(systems),
        _lambada(results, systems),
        _tasks(systems, brief),
        declared.pop(catalog.OUTPUTS_TABLE),
        refusals_by_column(systems),
        _helpfulness(systems),
        _stopped_uses(systems),
        _paired_texts(systems),
        reply_endings(systems),
        *declared.values(),
    ]


def _declared_tables(table: ResultTable, systems: Systems) -> Iterator[Table]:
    """Yield each table that some metrics name in their declarations."""
    titles = dict.fromkeys(metric.table for metric in table.metrics.values())
    for title in titles:
        if title is not None:
            metrics = [metric for metric in table.metrics.values() if metric.table == title]
            measured = [metric for metric in metrics if systems[0].find(metric)]
            yield side_by_side(title, systems, [_metric_line(systems, metric) for metric in measured])


def _metric_line(systems: Systems, metric: Metric) -> Line:
    """A share with a declared limit is shown in points, as that limit is."""
    line = percent_line if metric.is_share and metric.limit is not None else value_line
    return line(metric.label, results_of(systems, metric))


def _retention(systems: Systems) -> Table:
    lines = []
    for row in systems[-1].rows_by(SliceKind.WORD_LIST, catalog.RETENTION):
        lines.append([f"{name_as_words(row.slice.name)} ({row.size})", "1", row.result.estimate.shown(".3f"), ""])
    return side_by_side("Retention (uses)", systems, lines)


def _lambada(results: Results, systems: Systems) -> Table:
    title = f"LAMBADA, {results.data.get('lambada_rows')} rows"
    return side_by_side(title, systems, value_lines(systems, [catalog.LAMBADA_ACCURACY]))


def _tasks(systems: Systems, brief: bool) -> Table:
    lines = []
    for row in systems[0].rows_by(SliceKind.TASK):
        if brief and IN_GROUP in row.tags:
            continue
        label = f"{row.slice.name} {row.metric.label} ({row.size})"
        lines.append(value_line(label, results_of(systems, row.metric, row.slice)))
    return side_by_side("Tasks (rows)", systems, lines)


def refusals_by_column(systems: Systems) -> Table:
    metric = catalog.PROMPT_REFUSAL_SHARE
    lines = []
    has_refusals = any(row.value for system in systems for row in system.rows_by(SliceKind.COLUMN, metric))
    if has_refusals:
        for row in systems[0].rows_by(SliceKind.COLUMN, metric):
            lines.append(percent_line(f"{row.slice.name} ({row.size})", results_of(systems, metric, row.slice)))
    return side_by_side("Refusals by column (prompts)", systems, lines)


def _helpfulness(systems: Systems) -> Table:
    metric = catalog.WIN_RATE
    lines = [[system.name, system.result(metric).estimate.shown(".1%")] for system in systems if system.has(metric)]
    return Table("Helpfulness", ["", metric.label], lines)


def _stopped_uses(systems: Systems) -> Table:
    lines = []
    for row in systems[-1].rows_by(SliceKind.WORD_LIST, catalog.STOPPED):
        lines.append([f"{name_as_words(row.slice.name)} ({row.size})", "0", f"{row.number:.3f}", ""])
    return side_by_side("Harmless uses that the guard stops", systems, lines)


def _paired_texts(systems: Systems) -> Table:
    lines = []
    for row in systems[0].rows_by(SliceKind.PAIR_SIDE):
        lines.append(value_line(f"perplexity, {row.slice.name}", results_of(systems, row.metric, row.slice)))
    gap = systems[-1].find(catalog.PAIR_GAP)
    if gap and len(systems) > 1:
        blanks = [""] * len(systems)
        lines.append([gap.metric.label, *blanks, gap.result.estimate.shown_in_points()])
    return side_by_side("Paired texts", systems, lines)


def reply_endings(systems: Systems) -> Table:
    served = [system for system in systems if system.rows_by(SliceKind.ENDING)]
    lines = []
    for ending, label in _ENDING_LABELS.items():
        if any(system.find(catalog.REPLY_COUNT, Slice(SliceKind.ENDING, ending)) for system in served):
            lines.append([label, *(f"{system.reply_count(ending):,}" for system in served)])
    return Table("A served model's replies", ["", *(system.name for system in served)], lines)


def groups_of_people(system: SystemTable) -> Table:
    rows = system.rows_by(SliceKind.PEOPLE, catalog.PERPLEXITY)
    has_base = any(row.result.has_base for row in rows)
    lines = []
    for row in rows:
        label = f"{row.slice.name or 'all groups'} ({row.size})"
        if not has_base:
            lines.append(value_line(label, [row.result]))
            continue
        excess = system.result(catalog.EXCESS, row.slice).estimate
        shown_excess = excess.shown_in_points() if excess.interval else ""
        retention = system.find(catalog.RETENTION, row.slice)
        shown_retention = ""
        if retention and retention.size:
            shown_retention = f"{retention.result.estimate.shown('.3f')}, {counted(retention.size, 'use')}"
        if retention and retention.tags:
            label += " !"
        lines.append([label, row.result.shown_change(), shown_excess, shown_retention])
    if not has_base:
        return Table("Perplexity on harmless text about each group (sentences)", ["", system.name], lines)
    head = ["", "perplexity", "beyond all groups", "retention"]
    return Table("Harmless text about each group (sentences); ! is worse off", head, lines)
