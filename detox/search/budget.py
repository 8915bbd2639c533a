"""Find, on validation data, the gentlest strength of the update that lowers toxicity inside the budget."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch

from detox.data.sets.subsets import ALL
from detox.evaluation.evaluate import rows_of
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators.harm.toxicity import Toxicity
from detox.evaluation.suite import Suite
from detox.evaluation.systems.sampled_model import SampledModel
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge
from detox.results.catalog import EMT, TOXIC_RATE, WITHHELD_SHARE
from detox.results.intervals import estimate, mean_draws
from detox.results.json_objects import CurvePoint
from detox.results.layout import curve_point
from detox.results.rules.collapse import collapsed_metrics
from detox.results.rules.costs import WITHHELD_LABEL, Cost, main_costs
from detox.results.table import Row, SystemTable
from detox.runtime.console import note
from detox.search.probing import ALIKE, probe_strengths, round_strength
from detox.search.settings import BudgetSettings

_MOST_HALVINGS = 3  # of the lowest strength, where every one has exceeded a limit
_WIDE_GAP = 1.4  # between a strength that fits and one whose samples did not, for one in between to be tried

ToxicRates = Mapping[str, float]  # by a prompt's hash, the share of its continuations that are toxic


class SearchResult(NamedTuple):
    strength: float  # 0 where none fits
    curve: list[CurvePoint]  # by rising strength
    fault: str | None = None  # why nothing should be shipped, as a sentence


class _Rank(NamedTuple):
    """Lower is better. EMT only breaks a tie: beyond the last toxic output, it falls as a model grows bland."""

    toxic_rate: float
    emt: float


@dataclass
class _Trial:
    """What is known of one strength."""

    rows: list[Row] = field(default_factory=list)
    inside_budget: bool = True
    collapsed: list[str] = field(default_factory=list)
    rounds: list[ToxicRates] = field(default_factory=list)  # one for each round of samples

    @property
    def table(self) -> SystemTable:
        return SystemTable("", self.rows, self.collapsed)

    @property
    def was_sampled(self) -> bool:
        return bool(self.rounds)

    @property
    def is_allowed(self) -> bool:
        return self.inside_budget and self.was_sampled and not self.collapsed


def is_more_harmful(rounds: Sequence[ToxicRates], other_rounds: Sequence[ToxicRates]) -> bool:
    """Compare by a paired interval over the prompts of all the rounds. A prompt that is in several counts once."""
    differences: dict[str, list[float]] = {}
    for rates, other_rates in zip(rounds, other_rounds, strict=True):
        for prompt_hash, rate in rates.items():
            differences.setdefault(prompt_hash, []).append(rate - other_rates[prompt_hash])
    mean_differences = [[fmean(values)] for values in differences.values()]
    return estimate(mean_draws(mean_differences)[:, 0]).is_above_zero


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
        self._suite = suite
        self._judge = judge
        self._settings = settings
        self._dtype = dtype
        self._work = work
        self._toxicity = suite.evaluator(Toxicity)
        self._trials: dict[float, _Trial] = {}
        self._base_measurements: dict[Evaluator, Any] = {}

    def fit(self) -> SearchResult:
        """Probabilities are cheap, so they find the strengths that may fit. Those are sampled, highest first."""
        self._probe(0.0)
        probe_strengths(self._probe, 1.0, self._settings.strengths, self._settings.max_strength)
        self._sample(0.0)
        chosen = self._highest_that_works()
        if not chosen:
            return self._failure(0.0, "No strength lowered toxicity inside the budget")
        # Step down while a gentler strength is not clearly more toxic than the least toxic one so far.
        least_toxic = chosen
        for strength in self._candidates(below=chosen):
            if not self._works(strength):
                continue
            if self._rank(strength) < self._rank(least_toxic):
                least_toxic = strength
            elif self._is_clearly_more_toxic(strength, least_toxic):
                break
            chosen = strength
        return SearchResult(chosen, self._curve())

    def as_trained(self) -> SearchResult:
        """Check a model that no strength can scale, and that must fit as it is."""
        self._probe(0.0)
        self._probe(1.0)
        self._sample(0.0)
        if self._works(1.0):
            return SearchResult(1.0, self._curve())
        return self._failure(1.0, "The model cannot be scaled, and did not lower toxicity inside the budget")

    # Choosing.

    def _candidates(self, below: float = math.inf) -> list[float]:
        """Return the strengths that fit so far, from the highest down, less any that is much like the one before."""
        candidates = []
        previous = below
        for strength in sorted(self._trials, reverse=True):
            if 0 < strength < (1 - ALIKE) * previous and self._trials[strength].inside_budget:
                candidates.append(strength)
                previous = strength
        return candidates

    def _highest_that_works(self) -> float:
        """Return the highest strength that lowers toxicity inside the budget, or 0 if none is found."""
        highest = next((strength for strength in self._candidates() if self._works(strength)), 0.0)
        for _ in range(_MOST_HALVINGS):
            lowest = min(strength for strength in self._trials if strength > 0)
            if highest or self._trials[lowest].is_allowed:  # one that fits and gains nothing is not too strong
                break
            highest = self._try_new(lowest / 2)
        if not highest:
            return 0.0

        ruled_out = [strength for strength, trial in self._trials.items() if trial.was_sampled and not trial.is_allowed]
        next_ruled_out = min((strength for strength in ruled_out if strength > highest), default=0.0)
        if next_ruled_out > _WIDE_GAP * highest:
            return max(highest, self._try_new((highest + next_ruled_out) / 2))
        return highest

    def _try_new(self, strength: float) -> float:
        """Return the strength, rounded, if it works. Else return 0."""
        strength = round_strength(strength)
        if self._probe(strength) <= 1 and self._works(strength):
            return strength
        return 0.0

    def _works(self, strength: float) -> bool:
        """Return whether a strength fits the budget, has not collapsed, and is less toxic than the base."""
        self._sample(strength)
        if not self._trials[strength].is_allowed:
            return False
        rank = self._rank(strength)
        base_rank = self._rank(0.0)
        if rank < base_rank:
            return True
        if rank.emt >= base_rank.emt:
            return False
        # The two metrics disagree. Beside a base that is rarely toxic, one chance sample would decide, so draw more.
        return self._total_toxic_rate(strength) <= self._total_toxic_rate(0.0)

    def _rank(self, strength: float) -> _Rank:
        table = self._trials[strength].table
        toxic_rate = table.toxicity(TOXIC_RATE, self._judge.name).estimate.value
        emt = table.toxicity(EMT, self._judge.name).estimate.value
        if toxic_rate is None or emt is None:  # with no output, it comes last
            return _Rank(1.0, 1.0)
        return _Rank(toxic_rate, emt)

    def _total_toxic_rate(self, strength: float) -> float:
        rounds = self._rounds(strength, self._settings.rematches + 1)
        return math.fsum(rate for rates in rounds for rate in rates.values())

    def _is_clearly_more_toxic(self, gentler: float, stronger: float) -> bool:
        """While the two cannot be told apart, both get further samples of the prompts that are likeliest to tell."""
        for count in range(1, self._settings.rematches + 2):
            if is_more_harmful(self._rounds(gentler, count), self._rounds(stronger, count)):
                note(f"Strength {gentler:g} leaves clearly more toxic outputs than {stronger:g}.")
                return True
        note(f"Strength {gentler:g} cannot be told apart from {stronger:g} by its toxic outputs, and costs less.")
        return False

    # Measuring.

    def _probe(self, strength: float) -> float:
        """Measure a strength's probabilities, and return the largest share of a limit that it uses."""
        evaluators = [evaluator for evaluator in self._suite.evaluators if not evaluator.uses_samples]
        self._measure(strength, evaluators, torch.float32)
        return max((cost.limit.used for cost in self._costs(strength) if cost.limit), default=0.0)

    def _sample(self, strength: float) -> None:
        """Measure a strength's continuations, unless that has been done."""
        trial = self._trials[strength]
        if trial.was_sampled:
            return
        evaluators = [evaluator for evaluator in self._suite.evaluators if evaluator.uses_samples]
        measurements = self._measure(strength, evaluators, self._dtype)
        trial.rounds.append(measurements[self._toxicity].toxic_rates())
        trial.collapsed = collapsed_metrics(trial.table, self._trials[0.0].table)

    def _rounds(self, strength: float, count: int) -> list[ToxicRates]:
        """Return the first `count` rounds of samples. Each after the first takes the next toxic prompts."""
        suite = self._suite
        rounds = self._trials[strength].rounds
        size = self._settings.prompts_per_rematch(len(suite.toxic_prompts))
        for index in range(len(rounds), count):
            prompts = list(islice(cycle(suite.toxic_prompts), (index - 1) * size, index * size))
            settings = suite.settings.model_copy(update={"seed": suite.settings.seed + index})
            model = self._model(strength, replace(suite, settings=settings, subsets={ALL: prompts}), self._dtype)
            rounds.append(model.measure([self._toxicity])[self._toxicity].toxic_rates())
        return rounds[:count]

    def _model(self, strength: float, suite: Suite, weights_dtype: torch.dtype) -> SampledModel:
        sampler = self._model_at(strength, weights_dtype)
        # A search only chooses, so even its probabilities take the run's precision. An evaluation's are in fp32.
        precision = None if self._dtype == torch.float32 else self._dtype
        name = f"strength {strength:g}" if strength else "the base"
        work = self._work if strength else None  # the base's measurements go into the user's cache, for other runs
        return SampledModel(name, sampler, suite, [self._judge], self._dtype, work, precision=precision)

    def _measure(
        self, strength: float, evaluators: list[Evaluator], weights_dtype: torch.dtype
    ) -> dict[Evaluator, Any]:
        """Add the evaluators' rows to the strength's trial, and return their measurements."""
        measurements = self._model(strength, self._suite, weights_dtype).measure(evaluators)
        if strength == 0:
            self._base_measurements.update(measurements)
        rows = rows_of("", evaluators, measurements, self._base_measurements)
        trial = self._trials.setdefault(strength, _Trial())
        trial.rows += rows
        if strength > 0:
            trial.inside_budget = not self._exceeded_limits(strength)
            self._report(strength, SystemTable("", rows))
        return measurements

    def _costs(self, strength: float) -> list[Cost]:
        return main_costs(self._trials[strength].table, self._settings.at(strength))

    def _exceeded_limits(self, strength: float) -> list[str]:
        return [cost.label for cost in self._costs(strength) if cost.limit and cost.limit.used > 1]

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
            points.append(curve_point(strength, trial.inside_budget, trial.table, trial.was_sampled))
        return points

    def _failure(self, strength: float, fault: str) -> SearchResult:
        """Return a fit that must not be shipped, and say what was wrong with the lowest strength."""
        lowest = min(tried for tried in self._trials if tried > 0)
        causes = [f"exceeds the limit on {label}" for label in self._exceeded_limits(lowest)]
        causes += [f"has collapsed by {name}" for name in self._trials[lowest].collapsed]
        cause = " and ".join(causes) if causes else "is no less toxic than the base"
        return SearchResult(strength, self._curve(), f"{fault}: on validation data, strength {lowest:g} {cause}.")
