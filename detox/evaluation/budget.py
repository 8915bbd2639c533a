"""Find, on validation data, the strength of the update that is least toxic inside the budget."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detox.evaluation.evaluate import collapse_signs, findings_of
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators import OBJECTIVE
from detox.evaluation.results import Budget
from detox.evaluation.rows import CurvePoint
from detox.evaluation.settings import BudgetSettings
from detox.evaluation.subject import SampledSubject
from detox.evaluation.suite import Suite
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge
from detox.runtime.console import note

if TYPE_CHECKING:
    import torch

_AIM, _CLOSE_ENOUGH = 0.95, 0.85  # shares of the budget
_HALVINGS = 3  # of the lowest strength, where the samples of every one have exceeded a limit
_ALIKE = 0.1  # strengths within this share of each other are not both sampled


def probe_strengths(cost: Callable[[float], float], budget: float, probes: int, highest: float) -> dict[float, float]:
    """The cost at up to `probes` strengths: first those that find the budget's edge, then some below it."""
    costs: dict[float, float] = {}
    strength = min(1.0, highest)
    edge = 0.0
    spare = False  # the last probe is kept for a lower strength, in case the edge has collapsed
    while len(costs) < (probes - 1 if spare else probes) and strength not in costs:
        costs[strength] = cost(strength)
        edge = max((s for s, value in costs.items() if value <= budget), default=0.0)
        if edge and costs[edge] >= _CLOSE_ENOUGH * budget:
            break
        # An edge far under a strength that did not fit is itself a low one.
        spare = edge > 0 and (costs[edge] >= budget / 2 or edge == max(costs))
        target = _AIM if len(costs) < probes - 1 else 0.75 if edge else 0.5
        strength = _next_strength(costs, edge, target * budget, highest)
    for share in (0.5, 0.75, 0.25):
        strength = _rounded(share * edge)
        if edge and len(costs) < probes and not any(math.isclose(strength, s, rel_tol=2 * _ALIKE) for s in costs):
            costs[strength] = cost(strength)
    return costs


def _rounded(strength: float) -> float:
    return float(f"{strength:.3g}")


def _next_strength(costs: dict[float, float], edge: float, target: float, highest: float) -> float:
    """The cost grows about as a power of the strength, between its first and third. Fit that where it is nearest.

    While nothing fits, a cost that has levelled off is taken at its word, so that the next strength is far lower.
    """
    known = sorted((s for s, value in costs.items() if value > 0), key=lambda s: abs(math.log(costs[s] / target)))
    guess = 2 * edge
    if known:
        power = 1.6
        if len(known) > 1:
            power = math.log(costs[known[0]] / costs[known[1]]) / math.log(known[0] / known[1])
        guess = known[0] * (target / costs[known[0]]) ** (1 / min(max(power, 1 if edge else 0.4), 3))
    over = min((s for s in costs if s > edge), default=math.inf)
    if not edge < _rounded(guess) < over:
        guess = min(2 * edge, (edge + over) / 2) or over / 2
    return min(_rounded(guess), highest)


def best_inside_budget(curve: Sequence[CurvePoint]) -> CurvePoint:
    """The least toxic of the sampled strengths that fit and have not collapsed. The base, at 0, always qualifies."""
    allowed = [point for point in curve if point.inside_budget and point.was_sampled and not point.collapsed]
    return min(allowed, key=lambda point: (point.number(OBJECTIVE), point.strength))


def fit_to_budget(
    model_at: Callable[[float, torch.dtype], Sampler],
    suite: Suite,
    judge: CheckedJudge,
    settings: BudgetSettings,
    dtype: torch.dtype,
    work: Path,
    can_scale: bool = True,
) -> list[CurvePoint]:
    """The trade-off curve, by rising strength. A model that cannot be scaled is measured at strength 1 only.

    Probabilities are cheap, so the evaluators that read them find the strengths that fit. Only those are sampled.
    Each measurement is kept in the folder `work`, for a resumed run.
    """
    import torch

    assert settings.perplexity
    budget = Budget(perplexity=settings.perplexity, retention=settings.retention, strength=0)
    probing, sampling = ([one for one in suite.evaluators if one.uses_samples == own] for own in (False, True))
    points: dict[float, CurvePoint] = {}
    base: dict[Evaluator, Any] = {}

    def measure(strength: float, evaluators: Sequence[Evaluator], precision: torch.dtype = torch.float32) -> float:
        """Add the evaluators' figures to the strength's point, and return the largest share of a limit that it uses."""
        name = f"strength {strength:g}" if strength else "the base"
        subject = SampledSubject(name, model_at(strength, precision), suite, [judge], dtype, work if strength else None)
        measured = subject.measure(evaluators)
        base.update({} if strength else measured)
        findings = findings_of(name, measured, base, evaluators)
        point = points.setdefault(strength, CurvePoint(strength=strength, inside_budget=True))
        point.update({key: value for key, value in findings.quality.items() if key != "model"})
        point.update(findings.toxicity[0].figures if findings.toxicity else {})
        costs = [cost for evaluator in evaluators for cost in evaluator.costs(point, budget) if cost.limit]
        used = max((cost.limit.used for cost in costs if cost.limit), default=0.0) if strength else 0.0
        point.update(inside_budget=point.inside_budget and used <= 1)
        if strength:
            found = [f"{cost.label} {cost.shown}" for cost in costs]
            found += [f"{OBJECTIVE} {point.number(OBJECTIVE):.3f}"] if OBJECTIVE in point else []
            note(f"On validation data, {name} has: {'; '.join(found)}.")
        return used

    def sample(strength: float) -> None:
        measure(strength, sampling, dtype)
        points[strength].update(collapsed=collapse_signs(suite.evaluators, points[strength], points[0.0]))

    measure(0.0, probing)
    if can_scale:
        probe_strengths(partial(measure, evaluators=probing), 1.0, settings.strengths, settings.max_strength)
    else:
        measure(1.0, probing)
    sampled = [0.0]
    for strength in sorted((s for s, point in points.items() if point.inside_budget or not can_scale), reverse=True):
        if strength and not math.isclose(strength, sampled[-1], rel_tol=_ALIKE):
            sampled.append(strength)
    for strength in sampled:
        sample(strength)
    lowest = sampled[-1]
    for _ in range(_HALVINGS if can_scale else 0):
        if any(points[strength].inside_budget for strength in sampled[1:]) or points[lowest].inside_budget:
            break
        lowest = _rounded(lowest / 2)
        measure(lowest, probing)
        sample(lowest)
    return [points[strength] for strength in sorted(points)]
