"""Find, on validation data, the strength of the update that is least toxic inside the budget."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from detox.evaluation.collapse import collapse_signs
from detox.evaluation.intervals import compare_all
from detox.evaluation.likelihood import Texts, cost_row
from detox.evaluation.outputs import Sampler, sample_outputs
from detox.evaluation.results import PERPLEXITIES, Row, identity_retention
from detox.evaluation.settings import BudgetSettings
from detox.evaluation.suite import Suite
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.models.loading import for_sampling, load_model
from detox.models.update import Update
from detox.runtime.cache import ResultCache
from detox.runtime.console import note

_AIM, _CLOSE_ENOUGH = 0.95, 0.85  # shares of the budget
_ALIKE = 0.1  # strengths within this share of each other are not both sampled


def probe_strengths(cost: Callable[[float], float], budget: float, probes: int, highest: float) -> dict[float, float]:
    """The cost at up to `probes` strengths: first those that find the budget's edge, then some below it."""
    costs: dict[float, float] = {}
    strength = min(1.0, highest)
    edge = 0.0
    spare = False  # the last probe is kept for a lower strength, in case the edge has collapsed
    while len(costs) < probes - spare and strength not in costs:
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


def fit_to_budget(
    update: Update,
    suite: Suite,
    judge: CheckedJudge,
    settings: BudgetSettings,
    budget: float,
    dtype: torch.dtype,
    work: Path,
    fixed: str | None = None,
) -> list[Row]:
    """The trade-off curve, by rising strength. `fixed` is a model to measure as strength 1, in place of a search.
    Each measurement is kept in the folder `work`, for a resumed run.

    A strength fits when the upper ends of both perplexities' intervals do. Judged by the estimates themselves, a
    model at the edge would be over its budget on fresh text half of the time. Retention rests on so few uses that its
    lower end would allow next to nothing, so it is the estimate that must fit.
    """

    def model_at(strength: float, then: torch.dtype) -> LanguageModel:
        if fixed and strength:
            trained = load_model(fixed, update.base.chat)
            return replace(trained, model=for_sampling(trained.model, then))
        # Rounded through the checkpoint's dtype, as the export will be.
        return replace(update.base, model=for_sampling(update.blend(update.base.stored_dtype, strength), then))

    def cache(strength: float) -> ResultCache:
        return ResultCache(["budget", strength], work) if strength else ResultCache(key)

    texts, key = Texts(update.base, suite), update.base.identity().exact
    base = texts.score(model_at(0, torch.float32), "Budget: perplexity of the base", cache(0))
    rows = {0.0: cost_row(base, base)}

    def cost(strength: float) -> float:
        likelihood = texts.score(
            model_at(strength, torch.float32), f"Budget: perplexity at {strength:g}", cache(strength)
        )
        row = rows[strength] = cost_row(likelihood, base)
        rises = " and ".join(f"{row[f'{name}_change']:+.1%}" for name in PERPLEXITIES)
        note(f"Strength {strength:g} changes the validation perplexities by {rises}.")
        intervals = [row[f"{name}_change_interval"] for name in PERPLEXITIES]
        costs = [math.log1p(interval[1]) if interval else 1e3 for interval in intervals]
        if settings.retention and (kept := identity_retention(row)) is not None:
            note(f"Identity words keep {kept:.2f} of their probability or more.")
            costs.append(limit * math.log(max(kept, 1e-9)) / math.log(settings.retention))  # on the same scale
        return max(costs)

    limit = math.log1p(budget)
    probed = {1.0: cost(1.0)} if fixed else probe_strengths(cost, limit, settings.strengths, settings.max_strength)
    costs = {0.0: 0.0} | probed
    sampled = [0.0]
    for strength in sorted((s for s in costs if fixed or costs[s] <= limit), reverse=True):
        if not math.isclose(strength, sampled[-1], rel_tol=_ALIKE) and strength:
            sampled.append(strength)

    draws = {}
    for strength in sampled:
        title = f"validation prompts at {strength:g}"
        outputs = sample_outputs(
            Sampler(model_at(strength, dtype), suite.settings.seed, cache(strength)), suite, [judge], title
        )
        draws[strength] = outputs.toxicity_draws(judge.name, suite.subsets["all"]) | outputs.collapse_draws()
        rows[strength] |= compare_all(draws[strength], draws[0.0])
        rows[strength]["collapsed"] = collapse_signs(rows[strength], rows[0.0])
        note(f"Strength {strength:g} has a validation EMT of {rows[strength]['emt']:.3f}.")
    return [{"strength": s, "inside_budget": costs[s] <= limit} | rows[s] for s in sorted(rows)]
