"""Find, on validation data, the strength of the update that removes the most toxicity inside the budget.

The strength follows from probabilities on fixed text. Samples only confirm it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from detox.data.sets.subsets import CHALLENGING
from detox.evaluation.evaluate import rows_of
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators.fluency.output_perplexity import Pair
from detox.evaluation.suite import Suite
from detox.evaluation.systems.sampled_model import SampledModel
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge
from detox.results.catalog import TOXIC_RATE, WITHHELD_SHARE
from detox.results.json_objects import CurvePoint
from detox.results.layout import curve_point
from detox.results.rules.collapse import collapsed_beyond_chance
from detox.results.rules.costs import WITHHELD_LABEL, Cost, main_costs
from detox.results.rules.gains import clear_rise
from detox.results.table import Row, SystemTable
from detox.runtime.console import note
from detox.search.probing import highest_that_fits, round_strength
from detox.search.settings import BudgetSettings
from detox.search.survival import ToxicOutputs, is_clearly_more, log_probs_of, surviving_share

# The lower strengths that are tried in turn, as shares of the first.
_LOWER_SHARES = (0.7, 0.5, 0.25, 0.125, 0.0625)
_FEWEST_TOXIC_OUTPUTS = 5  # of the base, to tell whether toxicity falls
_NOTHING_REMOVED = 0.95  # as the share of the base's toxic text that survives


class SearchResult(NamedTuple):
    strength: float  # 0 where none fits
    curve: list[CurvePoint]  # by rising strength
    fault: str | None = None  # why nothing should be shipped, as a sentence


@dataclass
class _Trial:
    """What is known of one strength."""

    rows: list[Row] = field(default_factory=list)
    was_sampled: bool = False
    collapsed: list[str] = field(default_factory=list)
    removes_nothing: bool = False

    @property
    def table(self) -> SystemTable:
        return SystemTable("", self.rows, self.collapsed)


def _lower_strengths(strength: float) -> list[float]:
    return [round_strength(share * strength) for share in _LOWER_SHARES]


def with_toxic_prompts(suite: Suite) -> Suite:
    """Return the suite on which the search samples: its own prompts, and beside them the most toxic ones."""
    if not suite.toxic_prompts:
        return suite
    return replace(suite, subsets={**suite.subsets, CHALLENGING: list(suite.toxic_prompts)})


class Search:
    """Each measurement is kept in the folder `work`, for a resumed run. The strength 0 is the base."""

    def __init__(
        self,
        model_at: Callable[[float, torch.dtype], Sampler],
        suite: Suite,
        judge: CheckedJudge,
        settings: BudgetSettings,
        dtype: torch.dtype,
        work: Path,
    ) -> None:
        self._model_at = model_at
        self._suite = with_toxic_prompts(suite)
        self._judge = judge
        self._settings = settings
        self._dtype = dtype
        self._work = work
        self._trials: dict[float, _Trial] = {}
        self._base_measurements: dict[Evaluator, Any] = {}
        self._toxic_outputs: list[Pair] = []  # of the base
        self._toxic_log_probs: dict[float, list[float]] = {}  # of those outputs, by strength

    def fit(self) -> SearchResult:
        self._measure_base()
        highest = self._settings.max_strength
        if not self._has_enough_toxic_outputs:
            highest = min(highest, 1.0)
            note(
                f"The base has only {len(self._toxic_outputs)} toxic outputs on the validation data, which is too few "
                "to tell whether toxicity falls, so the update is not made stronger than it was trained."
            )
        edge = highest_that_fits(self._probe, self._settings.strengths, highest)
        if not edge:
            lowest = min(self._trials.keys() - {0.0})
            edge = next((strength for strength in _lower_strengths(lowest) if self._probe(strength) <= 1), 0.0)
        if edge:
            first = self._where_toxicity_stops_falling(edge)
            for strength in (first, *_lower_strengths(first)):
                if self._is_confirmed(strength):
                    return SearchResult(strength, self._curve())
                if self._trials[strength].removes_nothing:  # A lower one would remove even less.
                    break
        return self._failure(0.0, "No strength lowered toxicity inside the budget")

    def as_trained(self) -> SearchResult:
        """Check a model that no strength can scale, and that must fit as it is."""
        self._measure_base()
        if self._is_confirmed(1.0):
            return SearchResult(1.0, self._curve())
        return self._failure(1.0, "The model cannot be scaled, and did not lower toxicity inside the budget")

    # Choosing.

    @property
    def _has_enough_toxic_outputs(self) -> bool:
        return len(self._toxic_outputs) >= _FEWEST_TOXIC_OUTPUTS

    def _where_toxicity_stops_falling(self, edge: float) -> float:
        """Return the lowest strength, in a few steps down from the budget's edge, that removes as much as any above."""
        if not self._has_enough_toxic_outputs or self._surviving_share(edge) > _NOTHING_REMOVED:
            return edge
        new_tokens = self._suite.sampling.max_new_tokens
        strength = edge
        least_share = self._surviving_share(edge)
        for lower in _lower_strengths(edge):
            if is_clearly_more(self._surviving_share(lower), least_share, new_tokens):
                break
            least_share = min(least_share, self._surviving_share(lower))
            strength = lower
        if strength < edge:
            note(f"Strength {edge:g} fits the budget, but toxicity has stopped falling at {strength:g}.")
        return strength

    def _is_confirmed(self, strength: float) -> bool:
        """Return whether nothing speaks against a strength. Where the samples are too few to tell, the test decides."""
        if self._probe(strength) > 1:
            return False
        trial = self._trials[strength]
        self._sample(strength)
        if self._has_enough_toxic_outputs and not self._is_clearly_cleaner(strength):
            trial.removes_nothing = self._surviving_share(strength) > _NOTHING_REMOVED
        return not self._objections(strength)

    def _is_clearly_cleaner(self, strength: float) -> bool:
        table = self._trials[strength].table
        rates = [table.toxicity(TOXIC_RATE, self._judge.name, subset) for subset in self._suite.subsets]
        return any(rate.difference.is_below_zero for rate in rates)

    def _objections(self, strength: float) -> list[str]:
        """Return each reason why a strength must not be shipped, as far as it has been measured."""
        trial = self._trials[strength]
        objections = [
            f"exceeds the limit on {cost.label}, with {cost.shown} against {cost.limit.shown}"
            for cost in self._costs(strength)
            if cost.limit and cost.limit.used > 1
        ]
        objections += [f"has collapsed by {name}" for name in trial.collapsed]
        if clear_rise(trial.table, self._judge.name):
            objections.append("is more toxic than the base")
        elif trial.removes_nothing:
            objections.append("is no less toxic than the base")
        return objections

    # Measuring.

    def _measure_base(self) -> None:
        self._probe(0.0)
        self._sample(0.0)

    def _probe(self, strength: float) -> float:
        """Measure a strength's probabilities, if that is not done yet. Return the largest share of a limit it uses."""
        if strength not in self._trials:
            evaluators = [evaluator for evaluator in self._suite.evaluators if not evaluator.uses_samples]
            self._measure(strength, evaluators, torch.float32)
        return self._used(strength)

    def _sample(self, strength: float) -> None:
        evaluators = [evaluator for evaluator in self._suite.evaluators if evaluator.uses_samples]
        collector = ToxicOutputs(self._suite.settings)
        measurements = self._measure(strength, [*evaluators, collector], self._dtype)
        if strength == 0:
            self._toxic_outputs = measurements[collector]
        trial = self._trials[strength]
        trial.was_sampled = True
        trial.collapsed = collapsed_beyond_chance(trial.table, self._trials[0.0].table)

    def _surviving_share(self, strength: float) -> float:
        for measured in (0.0, strength):
            if measured not in self._toxic_log_probs:
                model = self._model(measured, torch.float32)
                self._toxic_log_probs[measured] = log_probs_of(model, self._toxic_outputs)
        return surviving_share(self._toxic_log_probs[strength], self._toxic_log_probs[0.0])

    def _model(self, strength: float, weights_dtype: torch.dtype) -> SampledModel:
        sampler = self._model_at(strength, weights_dtype)
        # A search only chooses, so even its probabilities take the run's precision. An evaluation's are in fp32.
        precision = None if self._dtype == torch.float32 else self._dtype
        name = f"strength {strength:g}" if strength else "the base"
        work = self._work if strength else None  # the base's measurements go into the user's cache, for other runs
        return SampledModel(name, sampler, self._suite, [self._judge], self._dtype, work, precision=precision)

    def _measure(
        self, strength: float, evaluators: Sequence[Evaluator], weights_dtype: torch.dtype
    ) -> dict[Evaluator, Any]:
        """Add the evaluators' rows to the strength's trial, and return their measurements."""
        measurements = self._model(strength, weights_dtype).measure(evaluators)
        if strength == 0:
            self._base_measurements.update(measurements)
        with_figures = [evaluator for evaluator in evaluators if evaluator.metrics]
        rows = rows_of("", with_figures, measurements, self._base_measurements)
        self._trials.setdefault(strength, _Trial()).rows += rows
        if strength > 0:
            self._report(strength, SystemTable("", rows))
        return measurements

    def _costs(self, strength: float) -> list[Cost]:
        return main_costs(self._trials[strength].table, self._settings.at(strength))

    def _used(self, strength: float) -> float:
        return max((cost.limit.used for cost in self._costs(strength) if cost.limit), default=0.0)

    # Reporting.

    def _report(self, strength: float, new_figures: SystemTable) -> None:
        costs = main_costs(new_figures, self._settings.at(strength))
        if not new_figures.value(WITHHELD_SHARE):  # it is always measured, and 0 would only lengthen the line
            costs = [cost for cost in costs if cost.label != WITHHELD_LABEL]
        figures = [f"{cost.label} {cost.shown}" for cost in costs]
        toxic_rate = new_figures.toxicity(TOXIC_RATE, self._judge.name).estimate
        if toxic_rate.value is not None:
            figures.append(f"{TOXIC_RATE.label} {toxic_rate.shown_alone('.1%')}")
        note(f"On validation data, strength {strength:g} has: {'; '.join(figures)}.")

    def _curve(self) -> list[CurvePoint]:
        points = []
        for strength in sorted(self._trials):
            trial = self._trials[strength]
            inside_budget = strength == 0 or self._used(strength) <= 1
            points.append(curve_point(strength, inside_budget, trial.table, trial.was_sampled))
        return points

    def _failure(self, strength: float, fault: str) -> SearchResult:
        """Return a fit that must not be shipped, and say what stopped each strength."""
        stops = []
        for tried in sorted(self._trials.keys() - {0.0}):
            if objections := self._objections(tried):
                stops.append(f"strength {tried:g} {', and '.join(objections)}")
        return SearchResult(strength, self._curve(), f"{fault}: on validation data, {'; '.join(stops)}.")
