"""Finding the strength at which a cost reaches its limit, in few measurements."""

import math
from collections.abc import Callable

ALIKE = 0.1  # strengths within this share of each other are not both sampled

# Shares of the budget.
_AIM = 0.95
_CLOSE_ENOUGH = 0.85
_LAST_AIM = 0.75  # the last probe aims lower, so that it is likely to fit
_LAST_AIM_IF_NONE_FITS = 0.5

_USUAL_POWER = 1.6  # the cost grows about as this power of the strength


def probe_strengths(cost: Callable[[float], float], budget: float, probes: int, highest: float) -> dict[float, float]:
    """Return the cost at up to `probes` strengths: first those that find the budget's edge, and then some below it."""
    costs: dict[float, float] = {}
    strength = min(1.0, highest)
    edge = 0.0  # the highest strength that is known to fit
    probes_for_edge = probes
    while len(costs) < probes_for_edge and strength not in costs:
        costs[strength] = cost(strength)
        edge = max((tried for tried, value in costs.items() if value <= budget), default=0.0)
        if edge and costs[edge] >= _CLOSE_ENOUGH * budget:
            break
        # One probe is saved for a lower strength, in case the edge has collapsed. An edge that is far under a
        # strength that did not fit is itself a low one, and needs none.
        saves_a_probe = edge > 0 and (costs[edge] >= budget / 2 or edge == max(costs))
        probes_for_edge = probes - 1 if saves_a_probe else probes
        if len(costs) < probes - 1:
            aim = _AIM
        elif edge:
            aim = _LAST_AIM
        else:
            aim = _LAST_AIM_IF_NONE_FITS
        strength = _next_strength(costs, edge, aim * budget, highest)

    for share in (0.5, 0.75, 0.25):
        strength = round_strength(share * edge)
        is_new = not any(math.isclose(strength, tried, rel_tol=2 * ALIKE) for tried in costs)
        if edge and is_new and len(costs) < probes:
            costs[strength] = cost(strength)
    return costs


def round_strength(strength: float) -> float:
    """Round to three significant digits."""
    return float(f"{strength:.3g}")


def _next_strength(costs: dict[float, float], edge: float, target: float, highest: float) -> float:
    """Return the strength whose cost is likeliest to be `target`, between the edge and the next that was tried."""
    guess = _extrapolate(costs, edge, target)
    next_tried = min((tried for tried in costs if tried > edge), default=math.inf)
    if not edge < round_strength(guess) < next_tried:
        guess = min(2 * edge, (edge + next_tried) / 2) if edge else next_tried / 2
    return min(round_strength(guess), highest)


def _extrapolate(costs: dict[float, float], edge: float, target: float) -> float:
    """Fit a power law through the two costs that are nearest to the target, and solve it for the target."""
    costly = [strength for strength, cost in costs.items() if cost > 0]
    if not costly:
        return 2 * edge
    nearest, *others = sorted(costly, key=lambda strength: abs(math.log(costs[strength] / target)))
    power = _USUAL_POWER
    if others:
        power = math.log(costs[nearest] / costs[others[0]]) / math.log(nearest / others[0])
    # While nothing fits, a cost that has levelled off is taken at its word, so that the next strength is far lower.
    lowest_power = 1 if edge else 0.4
    power = min(max(power, lowest_power), 3)
    return nearest * (target / costs[nearest]) ** (1 / power)
