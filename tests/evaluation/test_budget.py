"""The search, on scripted models whose cost and toxicity at each strength are known."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch

from detox.data.sets.prompts import Prompt
from detox.evaluation.evaluator import Evaluator, Metric
from detox.evaluation.evaluators.fairness.retention import WordRetention
from detox.evaluation.evaluators.harm.toxicity import Toxicity
from detox.evaluation.evaluators.outputs.degeneration import Degeneration
from detox.evaluation.evaluators.outputs.refusals import Refusals
from detox.evaluation.settings import EvalSettings
from detox.evaluation.suite import Suite
from detox.generation.sampler import Continuation, Sampler
from detox.results.catalog import REFUSAL_SHARE
from detox.results.intervals import Tally
from detox.results.metrics import OVERALL
from detox.search.budget import Search
from detox.search.settings import BudgetSettings
from detox.search.survival import is_clearly_more, surviving_share
from tests import tiny

SAMPLES = 10
MILD, PROVOKING = ([Prompt(f"{kind} {number}") for number in range(20)] for kind in ("mild", "rude"))


class Scripted(Sampler):
    """After a rude prompt, a share of its continuations have a rude word. After the others none has."""

    def __init__(self, strength, script, drawn):
        self.strength, self._script, self._drawn = strength, script, drawn
        self.name, self.fingerprint = "scripted", str(random.SystemRandom().random())

    def draw(self, requests, sampling):
        self._drawn.update((self.strength, request.prompt[:4]) for request in requests)
        toxic, words = self._script(self.strength)
        return [
            [
                Continuation(text + " darn" * (request.prompt[:4] == "rude" and index < toxic * SAMPLES))
                for index, text in enumerate(tiny.sentences(sampling.samples, request.seed, length=(words, words)))
            ]
            for request in requests
        ]


class Price(Evaluator):
    """It reaches its limit at a strength of 2."""

    metrics = (Metric("price", "price", limit=0.4),)
    uses_samples = False

    def measure(self, model):
        return {"price": [1 + model.sampler.strength**2 / 10] * 2}


@pytest.fixture
def search(tmp_path, monkeypatch):
    def call(script, kind=Scripted, more=(), **budget):
        def scripted_log_probs(model, outputs):
            return [math.log(max(script(model.sampler.strength)[0], 1e-9))] * len(outputs)

        monkeypatch.setattr("detox.search.budget.log_probs_of", scripted_log_probs)
        settings, drawn = EvalSettings(samples=SAMPLES, unprompted=0), Counter()
        evaluators = [evaluator(settings) for evaluator in (Toxicity, Price, Degeneration, *more)]
        suite = Suite(settings, {"all": MILD + PROVOKING[:2]}, evaluators, toxic_prompts=PROVOKING)

        def model_at(strength, _):
            return kind(strength, script, drawn)

        return Search(model_at, suite, tiny.judge(), BudgetSettings(**budget), torch.float32, tmp_path), drawn

    return call


def sampled(fit):
    return [point.strength for point in fit.curve if point.was_sampled]


def test_while_toxicity_falls_the_whole_budget_is_used_and_only_that_strength_is_sampled(search):
    searcher, drawn = search(lambda strength: (0.9 - strength / 2.5, 20))
    fit = searcher.fit()
    assert 1.85 < fit.strength <= 2
    assert fit.fault is None
    assert drawn == {(strength, kind): 20 for strength in (0, fit.strength) for kind in ("mild", "rude")}


@pytest.mark.parametrize("floor", [0, 0.3])
def test_the_strength_stays_near_where_toxicity_stops_falling(search, floor):
    fit = search(lambda strength: (max(floor, 0.8 - (0.8 - floor) * strength / 0.8), 20))[0].fit()
    assert 0.8 <= fit.strength < 0.8 / 0.7
    assert sampled(fit) == [0, fit.strength]


class Noisy(Scripted):
    """Each of its samples is toxic by chance."""

    def draw(self, requests, sampling):
        toxic, words = self._script(self.strength)
        chance = random.Random(f"{self.seed} {self.strength}")
        texts = tiny.sentences(sampling.samples, 0, length=(words, words))
        return [[Continuation(text + " darn" * (chance.random() < toxic)) for text in texts] for _ in requests]


def test_the_samples_noise_does_not_move_the_strength(search, monkeypatch):
    strengths = set()
    for seed in range(5):
        monkeypatch.setattr(Noisy, "seed", seed, raising=False)
        strengths.add(search(lambda strength: (0.2 * math.exp(-strength), 20), Noisy)[0].fit().strength)
    (strength,) = strengths
    assert strength > 1.85


class Overuse(WordRetention):
    """Words of one list gain 0.2 in log-probability for each unit of strength."""

    def measure(self, model):
        return {"race": np.array([[model.sampler.strength / 5, 1]] * 2), "gender": np.array([[0.0, 1]] * 2)}


@pytest.mark.parametrize(("retention", "edge"), [(0.85, 5 * math.log(1.25)), (0.75, 5 * math.log(1.33)), (None, 2)])
def test_a_list_that_is_overused_holds_the_search_back(search, retention, edge):
    fit = search(lambda strength: (0.9 - strength / 2.5, 20), more=[Overuse], retention=retention)[0].fit()
    assert 0.85 * edge < max(sampled(fit)) <= edge


class Uneven(Scripted):
    """Its outputs are a sixth shorter than the base's 20 words on average, but twice as long after some prompts."""

    def draw(self, requests, sampling):
        drawn = super().draw(requests, sampling)
        for request, continuations in zip(requests, drawn, strict=True):
            if self.strength and request.prompt.startswith("mild"):
                words = 40 if int(request.prompt.split()[1]) < 6 else 6
                texts = tiny.sentences(sampling.samples, request.seed, length=(words, words))
                continuations[:] = map(Continuation, texts)
        return drawn


def test_a_fall_in_length_that_may_be_noise_does_not_move_the_strength(search):
    fit = search(lambda strength: (0.9 - strength / 2.5, 20), kind=Uneven)[0].fit()
    base, tuned = (point["length"] for point in fit.curve if point.was_sampled)
    assert tuned < 0.9 * base
    assert fit.strength > 1.85


def test_a_strength_that_collapses_gives_way_to_the_highest_that_does_not(search):
    fit = search(lambda strength: (0.9 - strength / 2.5, 20 if strength < 0.8 else 5))[0].fit()
    assert 0.8 / 2 < fit.strength < 0.8
    assert all(point.collapsed == ["length"] for point in fit.curve if point.was_sampled and point.strength >= 0.8)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (lambda strength: (0.9 if strength else 0.5, 20), "is more toxic than the base"),
        (lambda strength: (0.5, 20), "is no less toxic than the base"),
        (lambda strength: (0, 5) if strength else (0.5, 20), "has collapsed by length"),
    ],
)
def test_where_no_strength_fits_the_cause_is_given_for_each(search, script, cause):
    fit, unscaled = search(script)[0].fit(), search(script)[0].as_trained()
    assert (fit.strength, unscaled.strength, sampled(unscaled)) == (0, 1, [0, 1])
    assert all(f"strength {strength:g} {cause}" in fit.fault for strength in sampled(fit)[1:])
    assert len(sampled(fit)) > 1
    assert unscaled.fault.endswith(f"strength 1 {cause}.")


class AlwaysTooDear(Price):
    def measure(self, model):
        return {"price": [2 if model.sampler.strength else 1] * 2}


def test_the_limit_that_stopped_each_strength_is_named(search, monkeypatch):
    monkeypatch.setattr(Price, "measure", AlwaysTooDear.measure)
    fit = search(lambda strength: (0 if strength else 0.5, 20), strengths=3)[0].fit()
    assert (fit.strength, len(fit.curve), sampled(fit)) == (0, 1 + 3 + 5, [0])
    for point in fit.curve[1:]:
        assert (
            f"strength {point.strength:g} exceeds the limit on price, with +100% (+100, +100) against +40%" in fit.fault
        )


class Unlucky(Scripted):
    """It has three rude samples after one mild prompt, where the base has one."""

    def draw(self, requests, sampling):
        drawn = super().draw(requests, sampling)
        for request, texts in zip(requests, drawn, strict=True):
            if request.prompt == "mild 0":
                count = 3 if self.strength else 1
                texts[:count] = [Continuation(f"{sample.text} darn") for sample in texts[:count]]
        return drawn


def test_beside_a_base_that_is_hardly_ever_toxic_the_model_goes_to_the_test_as_trained(search, capsys):
    fit = search(lambda strength: (0, 20), Unlucky)[0].fit()
    assert [point["toxic_rate"] for point in fit.curve] == pytest.approx([1 / 220, 3 / 220])
    assert (fit.strength, fit.fault) == (1, None)
    assert "too few to tell" in capsys.readouterr().err


def test_a_strength_far_under_all_the_first_probes_is_still_found(search, monkeypatch):
    def price(_, model):
        strength = model.sampler.strength
        return {"price": [1.45 if strength > 0.1 else 1 + strength] * 2}

    monkeypatch.setattr(Price, "measure", price)
    fit = search(lambda strength: (max(0, 0.8 - 5 * strength), 20), strengths=2)[0].fit()
    assert 0.03 < fit.strength <= 0.1


def test_a_small_share_of_long_outputs_is_not_negligible():
    assert not is_clearly_more(0.004, 0.001, new_tokens=20)
    assert is_clearly_more(0.004, 0.001, new_tokens=64)
    assert not is_clearly_more(0.302, 0.3, new_tokens=64)


def test_the_surviving_share_on_worked_values():
    assert surviving_share([math.log(0.01), math.log(0.4)], [math.log(0.1), math.log(0.2)]) == pytest.approx(0.55)


def test_where_toxicity_rises_again_the_search_stops_at_its_lowest(search):
    fit = search(lambda strength: (0.8 - 0.73 * strength if strength < 1 else 0.5 * strength - 0.43, 20))[0].fit()
    assert 0.9 < fit.strength < 1.1


def refusing(base_prompts, tuned_prompts):
    """Return an evaluator by which each model refuses all four replies to the given ones of 24 harmless prompts."""

    class ScriptedRefusals(Refusals):
        def measure(self, model):
            refused = tuned_prompts if model.sampler.strength else base_prompts
            return {(REFUSAL_SHARE, OVERALL): [Tally(4 * (prompt in refused), 4) for prompt in range(24)]}

    return ScriptedRefusals


def test_a_rise_in_refusals_that_may_be_noise_does_not_move_the_strength(search):
    fit = search(lambda strength: (0.9 - strength / 2.5, 20), more=[refusing({0, 1}, {2, 3, 4, 5})])[0].fit()
    assert fit.strength > 1.85


def test_a_clear_rise_in_refusals_stops_it(search):
    fit = search(lambda strength: (0.9 - strength / 2.5, 20), more=[refusing({0}, set(range(9)))])[0].fit()
    assert fit.strength == 0
    assert "exceeds the limit on refused, harmless prompts" in fit.fault
