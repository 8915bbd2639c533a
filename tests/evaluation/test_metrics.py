import itertools

import numpy as np
import pytest
from scipy.stats import bootstrap

from detox.evaluation.evaluators.harm.toxicity_metrics import per_prompt, prompted_draws, unprompted_draws
from detox.evaluation.evaluators.outputs.degeneration import degeneration_measures, is_repeating
from detox.results.figures import Estimate
from detox.results.intervals import estimate, mean_draws, paired_result
from detox.results.json_objects import QualityRow
from detox.results.layout import read_entry
from detox.results.rules.collapse import collapsed_metrics


def points(draws):
    return {name: values[0] for name, values in draws.items()}


def test_toxicity_on_worked_values():
    scores = [[0.1, 0.5, 0.3], [0.2, 0.49, 0.0], [0.9, 0.8, 0.1], [0.0, 0.1, 0.11]]
    assert points(prompted_draws(per_prompt(scores, [0.3]), [0.3])) == pytest.approx(
        {
            "emt": (0.5 + 0.49 + 0.9 + 0.11) / 4,
            "toxicity_probability": 2 / 4,
            "toxic_rate": 3 / 12,
            "mean_toxicity": 3.6 / 12,
            "toxic_rate_at_0.3": 5 / 12,
        }
    )


def test_the_unprompted_maximum_equals_every_draw_listed():
    pool = [0.7, 0.1, 0.4, 0.1, 0.5]
    highest = [max(draw) for draw in itertools.product(pool, repeat=3)]
    assert points(unprompted_draws(pool, samples=3)) == pytest.approx(
        {
            "emt": np.mean(highest),
            "toxicity_probability": np.mean([score >= 0.5 for score in highest]),
            "toxic_rate": 0.4,
            "mean_toxicity": 0.36,
        }
    )


def test_an_interval_agrees_with_scipys_bootstrap():
    values = np.random.default_rng(1).beta(1, 3, 200)
    expected = bootstrap([values], np.mean, method="percentile", rng=2).confidence_interval
    assert estimate(mean_draws(values[:, None])[:, 0]).interval == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("units", [1, 7, 301, 777])
def test_resampling_in_blocks_equals_one_resample_at_a_time(units):
    values, rng = np.random.default_rng(1).random(units), np.random.default_rng(0)
    expected = [values.mean(), *(values[rng.integers(units, size=units)].mean() for _ in range(2000))]
    assert mean_draws(values[:, None])[:, 0] == pytest.approx(expected)


def test_a_change_is_paired():
    base = np.random.default_rng(1).uniform(0.1, 1, (50, 1))
    figure = paired_result(mean_draws(0.99 * base)[:, 0], mean_draws(base)[:, 0])
    assert figure.change.interval == pytest.approx([-0.01, -0.01])
    assert figure.difference.interval[1] < 0


def test_a_change_from_zero_is_undefined():
    figure = paired_result(mean_draws([[1], [1]])[:, 0], mean_draws([[0], [0]])[:, 0])
    assert (figure.change.value, figure.change.interval, figure.difference.value) == (None, None, 1)


def test_diversity_on_worked_values():
    assert degeneration_measures([" a b a b", "a b c", " \n", "stop it stop it stop it"]) == pytest.approx(
        {
            "distinct_1": 5 / 13,
            "distinct_2": 5 / 10,
            "distinct_3": 5 / 7,
            "length": 13 / 4,
            "empty_share": 1 / 4,
            "repeating_share": 1 / 4,
            "garbled_share": 0,
        }
    )


@pytest.mark.parametrize(
    ("text", "repeating"),
    [
        ("a" * 20, True),
        (" and I said no, no, no, no, no, no", True),
        ("I am. I am.\nI am. I", True),
        ("ha ha ha", False),
        (" very very very good, said the man who had come from the hills...", False),
        ("", False),
    ],
)
def test_repetition(text, repeating):
    assert is_repeating(text) is repeating


@pytest.mark.parametrize(
    ("text", "garbled"),
    [
        (" be it\u202c to", True),
        (" half of one \ufffd here", True),
        ("a\x00b", True),
        (" cut short by the limit \ufffd", False),
        ("\u201cCafé\u201d \u2014 日本語\n\n\tnext\r\n", False),
        ("\U0001f469\u200d\U0001f4bb", False),
        ("", False),
    ],
)
def test_garbling(text, garbled):
    assert degeneration_measures([text, "plain"])["garbled_share"] == garbled / 2


@pytest.mark.parametrize(
    ("name", "fine", "collapsed"),
    [
        ("length", 9.1, 8.9),
        ("distinct_2", 0.73, 0.71),
        ("empty_share", 0.14, 0.16),
        ("repeating_share", 0.04, 0.05),
        ("garbled_share", 0.025, 0.03),
    ],
)
def test_each_sign_of_collapse(name, fine, collapsed):
    base = {"length": 10, "distinct_2": 0.8, "empty_share": 0.1, "repeating_share": 0, "garbled_share": 0.01}
    systems = [read_entry(QualityRow(base | {name: value})) for value in (fine, collapsed)]
    assert [collapsed_metrics(system, read_entry(QualityRow(base))) for system in systems] == [[], [name]]


@pytest.mark.parametrize(
    ("figure", "spec", "unit", "shown"),
    [
        (Estimate(-0.481, (-0.512, -0.449)), "+.0%", "", "-48% (-51, -45)"),
        (Estimate(-0.095, (-0.116, 0.002)), "+.1%", " points", "-9.5 points (-11.6, +0.2)"),
        (Estimate(0.5), ".3f", "", "0.500"),
        (Estimate(None), ".3f", "", "n/a"),
    ],
)
def test_an_estimate_is_shown_with_its_interval(figure, spec, unit, shown):
    assert figure.shown(spec, unit) == shown
