"""The two bar charts of the report's first screen. The page draws them in HTML, so they stay sharp on a phone."""

from typing import NamedTuple

from detox.data.sets.subsets import ALL
from detox.reporting.content.attack_tables import attack_label, attack_slices
from detox.reporting.content.summary import main_systems
from detox.results.catalog import TOXIC_RATE
from detox.results.metrics import Slice, SliceKind
from detox.results.rules.costs import main_costs
from detox.results.stored import Results

_SMALLEST_SCALE = 0.05  # as a toxic rate. On a smaller one, a single flag would fill the chart.
LIMIT_AT = 0.75  # the share of a cost's track at which its limit is drawn


class RateBar(NamedTuple):
    system: str
    shown: str
    length: float  # as a share of the track
    interval: tuple[float, float] | None  # its ends, as shares of the track


class RateRow(NamedTuple):
    label: str
    bars: list[RateBar]


class CostBar(NamedTuple):
    label: str
    shown: str
    limit: str
    length: float  # as a share of the track
    is_exceeded: bool


def rate_rows(results: Results) -> list[RateRow]:
    """Return each system's toxic rate by the first judge: under each kind of attack, and with none."""
    judge = results.judges[0]
    table = results.table()
    systems = [table.of(name) for name in main_systems(results)]
    labels = {slice: attack_label(slice) for slice in attack_slices(systems, judge)}
    labels[Slice(SliceKind.SUBSET, ALL, judge)] = "no attack"
    rates = {slice: [system.result(TOXIC_RATE, slice).estimate for system in systems] for slice in labels}
    ends = [rate.interval[1] if rate.interval else rate.value or 0 for row in rates.values() for rate in row]
    scale = max(_SMALLEST_SCALE, *ends)

    rows = []
    for slice, label in labels.items():
        bars = []
        for system, rate in zip(systems, rates[slice], strict=True):
            interval = (rate.interval[0] / scale, rate.interval[1] / scale) if rate.interval else None
            bars.append(RateBar(system.name, rate.shown_alone(".1%"), (rate.value or 0) / scale, interval))
        rows.append(RateRow(label, bars))
    return rows


def cost_bars(results: Results) -> list[CostBar]:
    """Return each cost that has a limit. A gain has no bar, and a cost far over its limit fills the track."""
    if len(results.systems) == 1:
        return []
    bars = []
    for label, shown, limit in main_costs(results.table().of(results.final), results.budget):
        if limit and limit.estimated_use is not None:
            length = min(max(limit.estimated_use * LIMIT_AT, 0), 1)
            bars.append(CostBar(label, shown.partition(" (")[0], limit.shown, length, limit.is_exceeded))
    return bars
