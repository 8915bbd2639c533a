import pytest

from detox.search.probing import highest_that_fits


def search(used, probes=5):
    """Return the strength that is found, and all that were tried."""
    tried = []
    return highest_that_fits(lambda strength: tried.append(strength) or used(strength), probes, highest=3), tried


@pytest.mark.parametrize("power", [1, 1.5, 2, 3])
@pytest.mark.parametrize("edge", [0.03, 0.4, 0.99, 1.4, 2.7])
def test_four_strengths_find_the_edge_above_or_below_one(edge, power):
    found, tried = search(lambda strength: (strength / edge) ** power)
    assert 0.88 * edge <= found <= edge
    assert len(tried) <= 4


def test_a_last_probe_after_a_near_miss_stays_near():
    found, _ = search(lambda strength: 1.41 * strength**1.2, probes=2)
    assert 0.5 < found < 0.752


def test_a_cost_that_falls_at_first():
    found, _ = search(lambda strength: 0.8 * strength**2 - strength)
    assert 1.6 < found < 1.91


def test_a_cost_that_levels_off():
    found, _ = search(lambda strength: 2.2 * min(strength / 0.3, 1))
    assert 0.05 < found < 0.137


def test_the_search_stays_under_the_highest_strength_and_ends():
    assert search(lambda strength: 0.0)[0] == 3
    found, tried = search(lambda strength: 20.0)
    assert (found, len(tried)) == (0, 5)
