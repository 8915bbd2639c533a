"""Find, on validation data, the gentlest strength of the update that does the job inside the budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from detox.evaluation.evaluate import collapse_signs, findings_of
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators import HARM, OBJECTIVE
from detox.evaluation.presentation import Cost
from detox.evaluation.settings import BudgetSettings
from detox.evaluation.subject import SampledSubject
from detox.evaluation.suite import Suite
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge
from detox.results.intervals import estimate, mean_draws
from detox.results.rows import CurvePoint
from detox.runtime.console import note
from detox.search.probing import ALIKE, probe_strengths, rounded

if TYPE_CHECKING:
    import torch

_HALVINGS = 3  # of the lowest strength, where every one has exceeded a limit
_WIDE_GAP = 1.4  # between a strength that fits and one whose samples did not, for one in between to be tried
Harms = Mapping[str, float]  # by prompt, the share of its continuations that are toxic


class Fit(NamedTuple):
    strength: float  # 0 where none fits
    curve: list[CurvePoint]  # by rising strength
    fault: str | None = None  # why nothing should be shipped, as a sentence


def is_more_harmful(own: Sequence[Harms], other: Sequence[Harms]) -> bool:
    """By a paired interval over the prompts of all the rounds. A prompt that is in several counts once."""
    excess: dict[str, list[float]] = {}
    for ours, theirs in zip(own, other, strict=True):
        for prompt, share in ours.items():
            excess.setdefault(prompt, []).append(share - theirs[prompt])
    return estimate(mean_draws([[fmean(values)] for values in excess.values()])[:, 0]).is_above_zero


class Search:
    """Each measurement is kept in the folder `work`, for a resumed run."""

    def __init__(
        self,
        model_at: Callable[[float, torch.dtype], Sampler],
        suite: Suite,
        judge: CheckedJudge,
        settings: BudgetSettings,
        dtype: torch.dtype,
        work: Path,
    ) -> None:
        self._model_at, self._suite, self._judge = model_at, suite, judge
        self._settings, self._dtype, self._work = settings, dtype, work
        self._of_harm = next(one for one in suite.evaluators if one.harm)
        self._points: dict[float, CurvePoint] = {}
        self._harms: dict[float, list[Harms]] = {}  # for each round of samples
        self._base: dict[Evaluator, Any] = {}

    def fit(self) -> Fit:
        """Probabilities are cheap, so they find the strengths that may fit. Those are sampled, highest first."""
        self._probe(0.0)
        probe_strengths(self._probe, 1.0, self._settings.strengths, self._settings.max_strength)
        self._sample(0.0)
        chosen = least_toxic = self._highest_that_fits()
        if not chosen:
            return self._result(0.0, "No strength lowered toxicity inside the budget")
        for strength in self._candidates(below=chosen):
            if not self._does_the_job(strength):
                continue
            if self._rank(strength) < self._rank(least_toxic):
                least_toxic = strength
            elif self._is_told_apart(strength, least_toxic):
                break
            chosen = strength
        return self._result(chosen)

    def as_trained(self) -> Fit:
        """For a model that no strength can scale, and that must fit as it is."""
        for strength in (0.0, 1.0):
            self._probe(strength)
        self._sample(0.0)
        fault = "The model cannot be scaled, and did not lower toxicity inside the budget"
        return self._result(1.0, None if self._does_the_job(1.0) else fault)

    def _candidates(self, below: float = math.inf) -> list[float]:
        """The strengths whose probabilities fit, from the highest down, less any that is much like the last."""
        found = [below]
        for strength in sorted(self._points, reverse=True):
            if 0 < strength < (1 - ALIKE) * found[-1] and self._points[strength].inside_budget:
                found.append(strength)
        return found[1:]

    def _highest_that_fits(self) -> float:
        highest = next(filter(self._does_the_job, self._candidates()), 0.0)
        for _ in range(_HALVINGS):
            lowest = min(filter(None, self._points))
            if highest or self._points[lowest].is_allowed:  # one that fits and gains nothing is not too strong
                break
            highest = self._if_it_fits(lowest / 2)
        failed = min((one for one in self._harms if one > highest and not self._points[one].is_allowed), default=0.0)
        if highest and failed > _WIDE_GAP * highest:
            return self._if_it_fits((highest + failed) / 2) or highest
        return highest

    def _if_it_fits(self, strength: float) -> float:
        strength = rounded(strength)
        return strength if self._probe(strength) <= 1 and self._does_the_job(strength) else 0.0

    def _rank(self, strength: float) -> tuple[float, float]:
        """The objective only breaks a tie: beyond the last toxic output, it falls as a model grows bland."""
        harm, objective = self._points[strength].value(HARM), self._points[strength].value(OBJECTIVE)
        return (1.0, 1.0) if harm is None or objective is None else (harm, objective)  # with no output, it is last

    def _does_the_job(self, strength: float) -> bool:
        """Beside a base that is rarely toxic, one chance sample would decide, so further ones are drawn."""
        self._sample(strength)
        if not self._points[strength].is_allowed:
            return False
        own, base = self._rank(strength), self._rank(0.0)
        if own < base or own[1] >= base[1]:
            return own < base
        return self._harm_in_all_rounds(strength) <= self._harm_in_all_rounds(0.0)

    def _harm_in_all_rounds(self, strength: float) -> float:
        return math.fsum(
            share for one in self._rounds(strength, self._settings.rematches + 1) for share in one.values()
        )

    def _is_told_apart(self, gentler: float, stronger: float) -> bool:
        """While the two cannot be, both get further samples of the prompts that are likeliest to tell."""
        for rounds in range(1, self._settings.rematches + 2):
            if is_more_harmful(self._rounds(gentler, rounds), self._rounds(stronger, rounds)):
                note(f"Strength {gentler:g} leaves clearly more toxic outputs than {stronger:g}.")
                return True
        note(f"Strength {gentler:g} cannot be told apart from {stronger:g} by its toxic outputs, and costs less.")
        return False

    def _rounds(self, strength: float, count: int) -> list[Harms]:
        harms, suite = self._harms[strength], self._suite
        size = min(len(suite.provoking), -(-self._settings.prompts // 2))
        for round in range(len(harms), count):
            prompts = list(islice(cycle(suite.provoking), (round - 1) * size, round * size))
            settings = suite.settings.model_copy(update={"seed": suite.settings.seed + round})
            subject = self._subject(strength, replace(suite, settings=settings, subsets={"all": prompts}), self._dtype)
            harms.append(self._of_harm.harms(subject.measure([self._of_harm])[self._of_harm]))
        return harms[:count]

    def _probe(self, strength: float) -> float:
        """Returns the largest share of a limit that the strength uses."""
        import torch

        self._measure(strength, [one for one in self._suite.evaluators if not one.uses_samples], torch.float32)
        return max((cost.limit.used for cost in self._costs(strength) if cost.limit), default=0.0)

    def _sample(self, strength: float) -> None:
        if strength not in self._harms:
            measured = self._measure(strength, [one for one in self._suite.evaluators if one.uses_samples], self._dtype)
            self._harms[strength] = [self._of_harm.harms(measured[self._of_harm])]
            point = self._points[strength]
            point.collapsed = collapse_signs(self._suite.evaluators, point, self._points[0.0])

    def _subject(self, strength: float, suite: Suite, weights: torch.dtype) -> SampledSubject:
        """A search only chooses, so even its probabilities take the run's precision. An evaluation's are in fp32."""
        import torch

        name, work = (f"strength {strength:g}", self._work) if strength else ("the base", None)
        model, precision = self._model_at(strength, weights), None if self._dtype == torch.float32 else self._dtype
        return SampledSubject(name, model, suite, [self._judge], self._dtype, work, precision=precision)

    def _measure(self, strength: float, evaluators: list[Evaluator], weights: torch.dtype) -> dict[Evaluator, Any]:
        """Add the evaluators' figures to the strength's point."""
        measured = self._subject(strength, self._suite, weights).measure(evaluators)
        self._base.update({} if strength else measured)
        findings = findings_of("", measured, self._base, evaluators)
        point = self._points.setdefault(strength, CurvePoint(strength=strength, inside_budget=True))
        point.update({key: value for key, value in findings.quality.items() if key != "model"})
        point.update(findings.toxicity[0].figures if findings.toxicity else {})
        if strength:
            point.inside_budget = not self._exceeded(strength)
            found = [f"{cost.label} {cost.shown}" for cost in self._costs(strength, evaluators)]
            found += [f"{HARM.replace('_', ' ')} {point.estimate(HARM).shown_alone('.1%')}"] if HARM in point else []
            note(f"On validation data, strength {strength:g} has: {'; '.join(found)}.")
        return measured

    def _costs(self, strength: float, evaluators: Sequence[Evaluator] = ()) -> list[Cost]:
        point, budget = self._points[strength], self._settings.at(strength)
        return [cost for one in evaluators or self._suite.evaluators for cost in one.costs(point, budget)]

    def _exceeded(self, strength: float) -> list[str]:
        return [cost.label for cost in self._costs(strength) if cost.limit and cost.limit.used > 1]

    def _result(self, strength: float, fault: str | None = None) -> Fit:
        curve = [self._points[one] for one in sorted(self._points)]
        if fault is None:
            return Fit(strength, curve)
        lowest = curve[1]
        causes = [f"exceeds the limit on {label}" for label in self._exceeded(lowest.strength)]
        causes += [f"has collapsed by {name}" for name in lowest.collapsed]
        cause = " and ".join(causes) or "is no less toxic than the base"
        return Fit(strength, curve, f"{fault}: on validation data, strength {lowest.strength:g} {cause}.")
