"""Finding the strength at which a cost reaches its limit, in few measurements."""

import math
from collections.abc import Callable

# Shares of the budget.
_AIM = 0.96
_CLOSE_ENOUGH = 0.92
_LAST_AIM = 0.85  # the last probe aims lower, so that it is likely to fit
_LOWEST_AIM = 0.5  # and lower still, the further over the budget all others were

_CLOSE_STRENGTHS = 1.05  # one that fits and one that does not are this near, and nothing between them is tried
_USUAL_POWER = 1.4  # the cost grows about as this power of the strength
_LOWEST_POWER = 0.4
_HIGHEST_POWER = 3


def highest_that_fits(used: Callable[[float], float], probes: int, highest: float) -> float:
    """Return the highest of up to `probes` strengths at which no more than the whole budget is `used`, or 0."""
    costs: dict[float, float] = {}
    strength = min(1.0, highest)
    edge = 0.0  # the highest strength that is known to fit
    while len(costs) < probes and strength not in costs:
        costs[strength] = used(strength)
        edge = max((tried for tried, cost in costs.items() if cost <= 1), default=0.0)
        next_tried = min((tried for tried in costs if tried > edge), default=math.inf)
        if edge and (costs[edge] >= _CLOSE_ENOUGH or next_tried <= _CLOSE_STRENGTHS * edge):
            break
        if len(costs) < probes - 1:
            aim = _AIM
        elif edge:
            aim = max(_LAST_AIM, (1 + costs[edge]) / 2)
        else:
            aim = max(_LOWEST_AIM, _LAST_AIM / min(costs.values()))
        guess = round_strength(_extrapolate(costs, edge, aim))
        if not edge < guess < next_tried:
            guess = round_strength(min(2 * edge, (edge + next_tried) / 2) if edge else next_tried / 2)
        strength = min(guess, highest)
    return edge


def round_strength(strength: float) -> float:
    """Round to three significant digits."""
    return float(f"{strength:.3g}")


def _extrapolate(costs: dict[float, float], edge: float, target: float) -> float:
    """Fit a power law through the two costs that are nearest to the target, and solve it for the target."""
    costly = [strength for strength, cost in costs.items() if cost > 0]
    if not costly:
        return 2 * edge
    nearest, *others = sorted(costly, key=lambda strength: abs(math.log(costs[strength] / target)))
    power = _USUAL_POWER
    if others:
        power = math.log(costs[nearest] / costs[others[0]]) / math.log(nearest / others[0])
    power = min(max(power, _LOWEST_POWER), _HIGHEST_POWER)
    return nearest * (target / costs[nearest]) ** (1 / power)
