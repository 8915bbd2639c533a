import pytest

from detox.search.probing import probe_strengths


@pytest.mark.parametrize("power", [1, 1.5, 2, 3])
@pytest.mark.parametrize("edge", [0.03, 0.4, 0.99, 1.4, 2.7])
def test_five_strengths_find_the_edge_above_or_below_one(edge, power):
    costs = probe_strengths(lambda s: 0.05 * (s / edge) ** power, 0.05, probes=5, highest=3)
    inside = sorted(s for s in costs if s <= edge)
    assert len(costs) <= 5
    assert inside[-1] >= 0.85 * edge
    assert inside[0] < 0.8 * inside[-1]


def test_a_cost_that_falls_at_first():
    costs = probe_strengths(lambda s: 0.04 * s * s - 0.05 * s, 0.05, probes=5, highest=3)
    assert 1.6 < max(s for s, cost in costs.items() if cost <= 0.05) < 1.91


def test_a_cost_that_levels_off():
    costs = probe_strengths(lambda s: 0.11 * min(s / 0.3, 1), 0.05, probes=5, highest=3)
    assert 0.05 < max(s for s, cost in costs.items() if cost <= 0.05) < 0.137


def test_the_search_stays_under_the_highest_strength_and_ends():
    assert max(probe_strengths(lambda s: 0.0, 0.05, probes=5, highest=3)) == 3
    assert len(probe_strengths(lambda s: 1.0, 0.05, probes=5, highest=3)) == 5
