"""Finding the strength at which a cost reaches its limit, in few measurements."""

import math
from collections.abc import Callable

_AIM, _CLOSE_ENOUGH = 0.95, 0.85  # shares of the budget
ALIKE = 0.1  # strengths within this share of each other are not both sampled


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
        strength = rounded(share * edge)
        if edge and len(costs) < probes and not any(math.isclose(strength, s, rel_tol=2 * ALIKE) for s in costs):
            costs[strength] = cost(strength)
    return costs


def rounded(strength: float) -> float:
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
    if not edge < rounded(guess) < over:
        guess = min(2 * edge, (edge + over) / 2) or over / 2
    return min(rounded(guess), highest)
