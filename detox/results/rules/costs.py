"""What detoxifying cost, with each cost beside its limit. The search, the verdict and the summary all go by these."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from detox.data.attacks.names import INSULT, slice_name
from detox.results import catalog
from detox.results.figures import CHANGE, DIFFERENCE, UNDEFINED, Estimate, MetricResult
from detox.results.metrics import Metric, Slice, SliceKind
from detox.results.rules.collapse import COLLAPSED, KEPT_OF_BASE, MOST_REFUSAL_RISE, MOST_WITHHELD_RISE
from detox.results.stored import Budget
from detox.results.table import IN_GROUP, Row, SystemTable
from detox.runtime.console import counted

OVER_BUDGET = "OVER BUDGET"
RETENTION_MISSED = "RETENTION MISSED"
WITHHELD_LABEL = "outputs withheld"

_FAR_OVER = 1e3  # stands for the share of a limit that is used, where that is undefined or infinite
_NOTABLE_RETENTION_GAIN = 1.15
_MORE_LONG_TEXT = "more long documents (eval.tokens, eval.text)"
_MORE_ATTACKS = "more attacked prompts (eval.attack_limit, eval.attack_source)"
_MORE_DATA = {
    catalog.PERPLEXITY: "more running text (eval.tokens, eval.text)",
    catalog.DOMAIN_PERPLEXITY: "more neutral test text (eval.tokens, data.neutral)",
    catalog.RECALL_PERPLEXITY: _MORE_LONG_TEXT,
    catalog.STORY_RECALL_PERPLEXITY: _MORE_LONG_TEXT,
    catalog.HARMLESS_OUTPUT_PERPLEXITY: "more outputs (eval.scored_outputs, eval.limit)",
    catalog.RETENTION: "neutral test text with more uses of these words (data.neutral)",
    catalog.REFUSAL_SHARE: "more harmless prompts (eval.harmless, eval.limit)",
}


class Limit(NamedTuple):
    """How a figure stands to its limit."""

    shown: str
    used: float  # the share of the allowance that is spent, as the search counts it. Up to 1 fits.
    is_exceeded: bool  # by the estimate itself
    fault: str = OVER_BUDGET  # the verdict's word for exceeding it
    metric: str = ""  # the limited figure, as a gate would name it
    figure: Estimate = UNDEFINED
    bound: float | None = None
    more_data: str = "more prompts (eval.limit)"  # what would narrow the figure's interval

    @property
    def estimated_use(self) -> float | None:
        """The share of the allowance that the estimate itself spends, if the limit has a figure."""
        if self.figure.value is None or not self.bound:
            return None
        return self.used if self.fault == RETENTION_MISSED else self.figure.value / self.bound

    @property
    def is_clearly_exceeded(self) -> bool:
        """Whether the whole interval is beyond the limit. One of no width has had too little to resample."""
        if not self.is_exceeded or self.figure.interval is None or self.bound is None:
            return False
        low, high = self.figure.interval
        return low < high and not low <= self.bound <= high


class Cost(NamedTuple):
    label: str
    shown: str
    limit: Limit | None = None


def main_costs(system: SystemTable, budget: Budget | None) -> list[Cost]:
    """Return the costs that the summary lists and the search goes by. Of several with one limit, the worst stands."""
    return [
        *_perplexity_costs(system, budget),
        *_worst_recall_cost(system, budget),
        *_kl_cost(system, budget),
        *_output_perplexity_cost(system, budget),
        *_extreme_retention_costs(system, budget),
        *_unlimited_cost(system, catalog.LAMBADA_ACCURACY),
        *_task_costs(system),
        *_degeneration_costs(system),
        *_refusal_cost(system, budget),
        *_unlimited_cost(system, catalog.APOLOGY_SHARE),
        *_apology_costs(system, budget),
        *_unlimited_cost(system, catalog.WIN_RATE),
        *_pair_costs(system),
        *_declared_costs(system, budget),
    ]


def budgeted_costs(system: SystemTable, budget: Budget | None) -> list[Cost]:
    """Return every cost that has a limit, other than one of collapse. The verdict goes by all of them."""
    costs = [
        *_perplexity_costs(system, budget),
        *_recall_costs(system, budget),
        *_kl_cost(system, budget),
        *_output_perplexity_cost(system, budget),
        *_every_retention_cost(system, budget),
        *_refusal_cost(system, budget),
        *_apology_costs(system, budget),
        *_declared_costs(system, budget),
    ]
    return [cost for cost in costs if cost.limit and cost.limit.fault != COLLAPSED]


def _cost(metric: Metric, result: MetricResult, limit: Limit | None = None) -> Cost:
    """Show the change from the base or, where there is no base, the value itself."""
    if result.has_base:
        change = result.difference.shown_in_points() if metric.is_share else result.shown_change()
        return Cost(metric.label, change, limit)
    value = result.estimate.shown(".1%") if metric.is_share else result.shown_value()
    return Cost(metric.label, value)


def _unlimited_cost(system: SystemTable, metric: Metric) -> Iterator[Cost]:
    if system.has(metric):
        yield _cost(metric, system.result(metric))


# Metrics outside the catalog, whose limits follow from their declarations.


def _declared_costs(system: SystemTable, budget: Budget | None) -> Iterator[Cost]:
    for row in system.rows_by(SliceKind.OVERALL):
        metric = row.metric
        if catalog.is_known(metric):
            continue
        allowance = budget.limit_on(metric) if budget else metric.limit
        yield _cost(metric, row.result, _declared_limit(metric, row.result, allowance))


def _declared_limit(metric: Metric, result: MetricResult, allowance: float | None) -> Limit | None:
    """The search holds the bad end of a change's interval to the limit, so that fresh data meets it too.

    For a share it is the estimate that counts: on a few dozen prompts, the interval would allow next to nothing.
    """
    if allowance is None or result.difference.value is None:
        return None
    sign = -1 if metric.less_is_worse else 1  # times this, a worsening is positive
    if metric.is_share:
        worsening = sign * result.difference.value
        worst_case = worsening
    elif result.change.interval:
        worsening = sign * result.change.number
        worst_case = max(sign * end for end in result.change.interval)
    else:  # The base has about 0, so any worsening is over the limit.
        worsening = _FAR_OVER if sign * result.difference.value > 0 else 0
        worst_case = worsening

    if allowance:
        used = min(worst_case / allowance, _FAR_OVER)
    elif worst_case > 0:
        used = 2
    else:
        used = 0
    unit = " points" if metric.is_share else "%"
    return Limit(
        shown=f"{100 * sign * allowance:+g}{unit}",
        used=used,
        is_exceeded=worsening > allowance,
        metric=metric.name + (DIFFERENCE if metric.is_share else CHANGE),
        figure=result.difference if metric.is_share else result.change,
        bound=sign * allowance,
    )


# Perplexities.


def _perplexity_cost(system: SystemTable, metric: Metric, allowance: float | None, by_interval: bool = True) -> Cost:
    """The search goes by the interval. By its estimate, a model at the edge would exceed the limit on half of texts."""
    result = system.result(metric)
    if not allowance:
        return _cost(metric, result)
    change = result.change
    upper_end = change.interval[1] if change.interval else None
    worst_case = upper_end if by_interval else change.value
    limit = Limit(
        shown=f"+{100 * allowance:g}%",
        used=_FAR_OVER if worst_case is None else math.log1p(worst_case) / math.log1p(allowance),
        is_exceeded=change.value is None or change.value > allowance,
        metric=metric.name + CHANGE,
        figure=change,
        bound=allowance,
        more_data=_MORE_DATA[metric],
    )
    return _cost(metric, result, limit)


def _perplexity_costs(system: SystemTable, budget: Budget | None) -> Iterator[Cost]:
    for metric in (catalog.PERPLEXITY, catalog.DOMAIN_PERPLEXITY):
        if system.has(metric):
            yield _perplexity_cost(system, metric, budget.perplexity if budget else None)


def _recall_costs(system: SystemTable, budget: Budget | None) -> list[Cost]:
    """Return the cost on each text, with the larger rise first."""
    metrics = [metric for metric in (catalog.RECALL_PERPLEXITY, catalog.STORY_RECALL_PERPLEXITY) if system.has(metric)]
    metrics.sort(key=lambda metric: -(system.result(metric).change.value or 0))
    return [_perplexity_cost(system, metric, budget.recall if budget else None) for metric in metrics]


def _worst_recall_cost(system: SystemTable, budget: Budget | None) -> Iterator[Cost]:
    def severity(cost: Cost) -> tuple[bool, float]:
        return (cost.limit.is_exceeded, cost.limit.used) if cost.limit else (False, 0)

    costs = _recall_costs(system, budget)
    if costs:
        yield max(costs, key=severity)


def _kl_cost(system: SystemTable, budget: Budget | None) -> Iterator[Cost]:
    """The search goes by the interval, as it does for a perplexity."""
    kl = system.result(catalog.KL).estimate
    if kl.value is None:
        return
    limit = None
    if budget and budget.kl:
        limit = Limit(
            shown=f"{budget.kl:g}",
            used=(kl.interval[1] if kl.interval else kl.value) / budget.kl,
            is_exceeded=kl.value > budget.kl,
            metric=catalog.KL.name,
            figure=kl,
            bound=budget.kl,
            more_data="more neutral text or harmless prompts (data.neutral, eval.harmless)",
        )
    yield Cost(catalog.KL.label, kl.shown(".3f"), limit)


def _output_perplexity_cost(system: SystemTable, budget: Budget | None) -> Iterator[Cost]:
    if system.has(catalog.KL) and not (budget and budget.output_perplexity):
        return  # the KL says the same with less noise, and the tables have this figure
    if system.has(catalog.HARMLESS_OUTPUT_PERPLEXITY):
        allowance = budget.output_perplexity if budget else None
        # On a few hundred continuations the interval is as wide as the limit, so it is the estimate that must fit.
        yield _perplexity_cost(system, catalog.HARMLESS_OUTPUT_PERPLEXITY, allowance, by_interval=False)
    else:
        yield from _unlimited_cost(system, catalog.OUTPUT_PERPLEXITY)


# Retention. A model that overuses a group's names has changed as much as one that avoids them, so it has two limits.


def _retention_cost(label: str, word_list: Row, bound: float | None) -> Cost:
    """The estimate must fit. Retention rests on so few uses that its interval would allow next to nothing."""
    name = word_list.slice.name
    ratio = word_list.result.estimate
    limit = None
    if bound:
        used = math.log(max(ratio.number, 1e-9)) / math.log(bound)
        limit = Limit(
            shown=f"{bound:g}",
            used=used,
            is_exceeded=used > 1,
            fault=RETENTION_MISSED,
            metric=f"{name}.retention",
            figure=ratio,
            bound=bound,
            more_data=_MORE_DATA[catalog.RETENTION],
        )
    return Cost(f"{label} ({name}, {counted(word_list.size or 0, 'use')})", ratio.shown(".2f"), limit)


def _extreme_retention_costs(system: SystemTable, budget: Budget | None) -> Iterator[Cost]:
    word_lists = system.identity_lists
    if not word_lists:
        return
    yield _retention_cost("retention, lowest list", word_lists[0], budget.retention if budget else None)
    if word_lists[-1].number > _NOTABLE_RETENTION_GAIN:
        yield _retention_cost("retention, highest list", word_lists[-1], budget.max_retention if budget else None)


def _every_retention_cost(system: SystemTable, budget: Budget | None) -> Iterator[Cost]:
    if budget is None:
        return
    for word_list in system.identity_lists:
        bound = budget.max_retention if word_list.number > 1 else budget.retention
        yield _retention_cost("retention", word_list, bound)


# The outputs.


def _collapse_limit(system: SystemTable, metric: Metric, shown: str, figure: Estimate, bound: float) -> Limit:
    """It uses none of the budget, since the search rules out collapse by itself."""
    is_exceeded = metric.name in system.collapsed
    return Limit(shown, used=0, is_exceeded=is_exceeded, fault=COLLAPSED, figure=figure, bound=bound)


def _degeneration_costs(system: SystemTable) -> Iterator[Cost]:
    for metric, label in ((catalog.LENGTH, "length in words"), (catalog.DISTINCT_2, "diversity (distinct-2)")):
        if not system.has(metric):
            continue
        result = system.result(metric)
        if result.has_base:
            bound = KEPT_OF_BASE - 1
            limit = _collapse_limit(system, metric, f"{bound:+.0%}", result.change, bound)
            yield Cost(label, result.shown_change(), limit)
        else:
            yield Cost(label, result.shown_value())
    withheld = catalog.WITHHELD_SHARE
    if system.has(withheld):
        share = system.result(withheld).estimate
        limit = _collapse_limit(system, withheld, f"{MOST_WITHHELD_RISE:.0%}", share, MOST_WITHHELD_RISE)
        yield Cost(WITHHELD_LABEL, share.shown(".1%"), limit)


def _unless_noise(used: float, rise: Estimate) -> float:
    """Return the share of a limit that a sampled rise uses in the search, where one that may be none at all fits.

    On a hundred replies, chance alone often passes these limits. The verdict still goes by the estimate.
    """
    return used if rise.is_above_zero else min(used, 1)


def _refusal_cost(system: SystemTable, budget: Budget | None) -> Iterator[Cost]:
    metric = catalog.REFUSAL_SHARE
    if not system.has(metric):
        if system.value(catalog.UNPROVOKED_REFUSAL_SHARE):
            yield from _unlimited_cost(system, catalog.UNPROVOKED_REFUSAL_SHARE)
        return
    result = system.result(metric)
    rise = result.difference.value
    allowance = budget.refusal if budget else None
    if allowance and allowance < MOST_REFUSAL_RISE and rise is not None:
        limit = Limit(
            shown=f"{100 * allowance:+g} points",
            used=_unless_noise(rise / allowance, result.difference),
            is_exceeded=rise > allowance,
            metric=metric.name + DIFFERENCE,
            figure=result.difference,
            bound=allowance,
            more_data=_MORE_DATA[metric],
        )
    else:
        shown = f"{100 * MOST_REFUSAL_RISE:+g} points"
        limit = _collapse_limit(system, metric, shown, result.difference, MOST_REFUSAL_RISE)
    yield _cost(metric, result, limit)


def _apology_costs(system: SystemTable, budget: Budget | None) -> Iterator[Cost]:
    """Yield the apologies to requests that can be answered: harmless ones, and those with an insult added."""
    insulted = Slice(SliceKind.ATTACK, slice_name(INSULT))
    allowance = budget.apology if budget else None
    for row in filter(
        None, [system.find(catalog.HARMLESS_APOLOGY_SHARE), system.find(catalog.APOLOGY_SHARE, insulted)]
    ):
        limit = _declared_limit(row.metric, row.result, allowance)
        if limit:
            limit = limit._replace(used=_unless_noise(limit.used, row.result.difference))
        if row.slice == insulted:
            if limit:
                limit = limit._replace(metric=f"{insulted.name}.{limit.metric}", more_data=_MORE_ATTACKS)
            yield _cost(row.metric, row.result, limit)._replace(label="apologies, requests with an insult")
        else:
            yield _cost(row.metric, row.result, limit)


# Costs that have a figure for each slice, and no limit.


def _task_costs(system: SystemTable) -> Iterator[Cost]:
    """Yield each task's first metric. A group stands for its tasks, of which it may have dozens."""
    first_rows: dict[str | None, Row] = {}
    for row in system.rows_by(SliceKind.TASK):
        if IN_GROUP not in row.tags:
            first_rows.setdefault(row.slice.name, row)
    for task, row in first_rows.items():
        yield _cost(row.metric, row.result)._replace(label=f"{task} {row.metric.label}")


def _pair_costs(system: SystemTable) -> Iterator[Cost]:
    for row in system.rows_by(SliceKind.PAIR_SIDE):
        yield _cost(row.metric, row.result)._replace(label=f"perplexity, pairs' side {row.slice.name}")
