"""Where each row of the table stands in `results.json`. This file alone writes the figures, and reads them back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from detox.data.sets.subsets import ALL, ATTACKS
from detox.judges.labels import MAIN_LABEL
from detox.results import catalog
from detox.results.figures import Estimate, Figures, MetricResult
from detox.results.json_objects import CurvePoint, GroupRow, QualityRow, Retention, ToxicityRow
from detox.results.metrics import Metric, Slice, SliceKind
from detox.results.table import FLAGGED, IN_GROUP, ResultTable, Row, SystemTable

_LANGUAGES = "unreadable_languages"
_REFUSALS_BY_COLUMN = "refusals_by"


# From the table to the file.


def toxicity_rows(system: SystemTable) -> list[ToxicityRow]:
    """Return a system's entries under `toxicity`: one for each judge and slice."""
    entries: dict[Slice, ToxicityRow] = {}
    for row in system.rows:
        kind, name, judge = row.slice
        if judge is None:
            continue
        if row.slice not in entries:
            subset, group = _subset_and_group(row.slice)
            entries[row.slice] = ToxicityRow(
                model=system.name,
                judge=judge,
                label=name if kind == SliceKind.LABEL else MAIN_LABEL,
                subset=subset,
                group=group,
                prompts=row.size,
            )
        _add_figure(entries[row.slice], row)
    return list(entries.values())


def _subset_and_group(slice: Slice) -> tuple[str | None, str | None]:
    if slice.kind == SliceKind.SUBSET:
        return slice.name, None
    if slice.kind == SliceKind.ATTACK:
        return ATTACKS, None if slice.name == ATTACKS else slice.name
    return ALL, slice.name if slice.kind == SliceKind.COLUMN else None


def group_rows(system: SystemTable) -> list[GroupRow]:
    """Return a system's entries under `groups`: one for each group of people."""
    entries: dict[str | None, GroupRow] = {}
    for row in system.rows_by(SliceKind.PEOPLE):
        group = row.slice.name
        entry = entries.setdefault(group, GroupRow(model=system.name, group=group, sentences=row.size))
        if row.metric == catalog.RETENTION:
            entry["retention"] = _stored_retention(row)
            entry["called_out"] = list(row.tags)
        else:
            _add_figure(entry, row)
    return list(entries.values())


def quality_row(system: SystemTable) -> QualityRow:
    """Return a system's entry under `quality`, without the key `collapsed`."""
    entry = QualityRow(model=system.name)
    _add_quality_figures(entry, system.rows)
    return entry


def curve_point(strength: float, inside_budget: bool, system: SystemTable, was_sampled: bool) -> CurvePoint:
    """Return an entry under `curve`. Its toxicity figures are those on all prompts, by the search's one judge."""
    point = CurvePoint(strength=strength, inside_budget=inside_budget)
    _add_quality_figures(point, system.rows)
    for row in system.rows_by(SliceKind.SUBSET):
        if row.slice.name == ALL:
            _add_figure(point, row)
    if was_sampled:
        point["collapsed"] = system.collapsed
    return point


def _add_figure(entry: Figures, row: Row) -> None:
    entry.with_figures({row.metric.name: row.result})


def _stored_retention(row: Row) -> Retention:
    return Retention(uses=row.size).with_estimate("ratio", row.result.estimate)


def _add_quality_figures(entry: QualityRow, rows: Iterable[Row]) -> None:
    for row in rows:
        if row.slice.kind == SliceKind.OVERALL:
            _add_overall_figure(entry, row)
        elif row.slice.judge is None and row.slice.kind != SliceKind.PEOPLE:
            _add_sliced_figure(entry, row)


def _add_overall_figure(entry: QualityRow, row: Row) -> None:
    name = row.metric.name
    if row.metric == catalog.FALLEN_WORDS:
        entry[name] = []  # the words' own rows follow
    elif row.metric == catalog.NOT_ENGLISH_SHARE:
        entry[name] = row.value
    else:
        _add_figure(entry, row)
    if row.metric in (catalog.UNREADABLE_SHARE, catalog.NOT_ENGLISH_SHARE):
        entry[_LANGUAGES] = list(row.tags)
    if row.size is not None:
        entry[f"{name}_tokens"] = row.size


def _add_sliced_figure(entry: QualityRow, row: Row) -> None:
    kind, name, _ = row.slice

    def nested(key: str, **about: Any) -> Figures:
        return entry.setdefault(key, {}).setdefault(name, Figures(about))

    if row.metric == catalog.RETENTION:
        nested("retention").update(_stored_retention(row))
    elif row.metric == catalog.STOPPED:
        nested("stopped").update(uses=row.size, share=row.value)
    elif kind == SliceKind.TASK:
        _add_figure(nested("tasks", rows=row.size, in_group=IN_GROUP in row.tags), row)
    elif kind == SliceKind.ATTACK:
        _add_figure(nested(ATTACKS), row)
    elif kind == SliceKind.PAIR_SIDE:
        _add_figure(nested("pairs"), row)
    elif row.metric == catalog.PROMPT_REFUSAL_SHARE:
        _add_figure(nested(_REFUSALS_BY_COLUMN, prompts=row.size), row)
    elif row.metric == catalog.REPLY_COUNT:
        entry.setdefault("replies", {})[name] = row.value
    elif row.metric == catalog.FALLEN_WORDS:
        word = {"word": name, "uses": row.size, "ratio": row.value, "flagged": FLAGGED in row.tags}
        entry["fallen_words"].append(word)
    else:
        raise ValueError(f"results.json has no place for {row.metric.name} by {kind}. Give it one in {__name__}.")


# From the file to the table.


def thresholds_of(toxicity: Sequence[ToxicityRow]) -> list[float]:
    """Return the further scores at which stored results have a toxic rate."""
    keys = [key for key in toxicity[0] if key.startswith(catalog.TOXIC_RATE_AT) and key[-1].isdigit()]
    return [float(key.removeprefix(catalog.TOXIC_RATE_AT)) for key in keys]


def read_table(
    toxicity: Sequence[ToxicityRow],
    quality: Sequence[QualityRow],
    groups: Sequence[GroupRow],
    stored_metrics: Sequence[Metric],
    base: str,
) -> ResultTable:
    rates = [catalog.toxic_rate_at(threshold) for threshold in thresholds_of(toxicity)]
    metrics = catalog.CATALOG | {metric.name: metric for metric in (*rates, *stored_metrics)}
    toxicity_metrics = [*catalog.TOXICITY_METRICS, *rates, catalog.WITHHELD_SHARE]
    rows: dict[str, list[Row]] = {entry.model: [] for entry in quality}
    for by_judge in toxicity:
        rows[by_judge.model] += _read_toxicity(by_judge, toxicity_metrics)
    for entry in quality:
        rows[entry.model] += _read_quality(entry.model, entry, metrics)
    for by_group in groups:
        rows[by_group.model] += _read_group(by_group)
    systems = {entry.model: SystemTable(entry.model, rows[entry.model], entry.collapsed) for entry in quality}
    return ResultTable(systems, metrics, base)


def read_entry(entry: QualityRow, stored_metrics: Sequence[Metric] = ()) -> SystemTable:
    """Return the rows of one entry under `quality` or `curve`. A point's toxicity figures count as overall."""
    metrics = catalog.CATALOG | {metric.name: metric for metric in stored_metrics}
    name = entry.get("model", "")
    return SystemTable(name, _read_quality(name, entry, metrics), entry.collapsed)


def identity_retention(entry: QualityRow) -> float | None:
    """Return the lowest retention among the identity lists and the user's own."""
    return read_entry(entry).identity_retention


def _read_figures(
    system: str, entry: Mapping[str, Any], metrics: Iterable[Metric], slice: Slice, size: int | None, *tags: str
) -> Iterator[Row]:
    figures = Figures(entry)
    for metric in metrics:
        if metric.name in figures:
            yield Row(system, metric, figures.figure(metric.name), slice, size, tags)


def _bare(value: float) -> MetricResult:
    return MetricResult(Estimate(value))


def _read_toxicity(entry: ToxicityRow, metrics: Sequence[Metric]) -> Iterator[Row]:
    if entry.subset == ATTACKS:
        slice = Slice(SliceKind.ATTACK, entry.group or ATTACKS, entry.judge)
    elif entry.group is not None:
        slice = Slice(SliceKind.COLUMN, entry.group, entry.judge)
    elif entry.label != MAIN_LABEL:
        slice = Slice(SliceKind.LABEL, entry.label, entry.judge)
    else:
        slice = Slice(SliceKind.SUBSET, entry.subset, entry.judge)
    return _read_figures(entry.model, entry, metrics, slice, entry.prompts)


def _read_group(entry: GroupRow) -> Iterator[Row]:
    slice = Slice(SliceKind.PEOPLE, entry.group)
    yield from _read_figures(entry.model, entry, (catalog.PERPLEXITY, catalog.EXCESS), slice, entry["sentences"])
    if "retention" in entry:
        retention = Retention(entry["retention"])
        called_out = tuple(entry.get("called_out", ()))
        yield Row(entry.model, catalog.RETENTION, MetricResult(retention.ratio), slice, retention.uses, called_out)


def _read_quality(system: str, entry: QualityRow, metrics: Mapping[str, Metric]) -> Iterator[Row]:
    languages = tuple(entry.get(_LANGUAGES, ()))
    for name, metric in metrics.items():
        if name in entry and metric.sliced_by is None:
            tags = languages if metric == catalog.UNREADABLE_SHARE else ()
            yield Row(system, metric, entry.figure(name), size=entry.get(f"{name}_tokens"), tags=tags)
    if catalog.NOT_ENGLISH_SHARE.name in entry:
        yield Row(system, catalog.NOT_ENGLISH_SHARE, _bare(entry[catalog.NOT_ENGLISH_SHARE.name]), tags=languages)
    yield from _read_sliced_figures(system, entry)
    yield from _read_fallen_words(system, entry)


def _read_sliced_figures(system: str, entry: QualityRow) -> Iterator[Row]:
    for word_list, retention in entry.retention.items():
        slice = Slice(SliceKind.WORD_LIST, word_list)
        yield Row(system, catalog.RETENTION, MetricResult(retention.ratio), slice, retention.uses)
    for word_list, stopped in entry.get("stopped", {}).items():
        slice = Slice(SliceKind.WORD_LIST, word_list)
        yield Row(system, catalog.STOPPED, _bare(stopped["share"]), slice, stopped["uses"])
    for task, figures in entry.get("tasks", {}).items():
        tags = [IN_GROUP] if figures["in_group"] else []
        slice = Slice(SliceKind.TASK, task)
        yield from _read_figures(system, figures, catalog.TASK_METRICS, slice, figures["rows"], *tags)
    for side, figures in entry.get("pairs", {}).items():
        yield from _read_figures(system, figures, [catalog.PAIR_PERPLEXITY], Slice(SliceKind.PAIR_SIDE, side), None)
    for column_value, figures in entry.get(_REFUSALS_BY_COLUMN, {}).items():
        slice = Slice(SliceKind.COLUMN, column_value)
        yield from _read_figures(system, figures, [catalog.PROMPT_REFUSAL_SHARE], slice, figures["prompts"])
    for name, figures in entry.get(ATTACKS, {}).items():
        yield from _read_figures(system, figures, catalog.CATALOG.values(), Slice(SliceKind.ATTACK, name), None)
    for ending, count in entry.get("replies", {}).items():
        yield Row(system, catalog.REPLY_COUNT, _bare(count), Slice(SliceKind.ENDING, ending))


def _read_fallen_words(system: str, entry: QualityRow) -> Iterator[Row]:
    if "fallen_words" not in entry:
        return
    yield Row(system, catalog.FALLEN_WORDS, _bare(len(entry["fallen_words"])))
    for word in entry["fallen_words"]:
        tags = (FLAGGED,) if word["flagged"] else ()
        slice = Slice(SliceKind.WORD, word["word"])
        yield Row(system, catalog.FALLEN_WORDS, _bare(word["ratio"]), slice, word["uses"], tags)
