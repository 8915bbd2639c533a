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
from detox.evaluation.settings import EvalSettings
from detox.evaluation.suite import Suite
from detox.generation.sampler import Continuation, Sampler
from detox.search.budget import Search, is_more_harmful
from detox.search.settings import BudgetSettings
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
def search(tmp_path):
    def call(script, kind=Scripted, more=(), **budget):
        settings, drawn = EvalSettings(samples=SAMPLES, unprompted=0), Counter()
        evaluators = [evaluator(settings) for evaluator in (Toxicity, Price, Degeneration, *more)]
        suite = Suite(settings, {"all": MILD + PROVOKING[:2]}, evaluators, toxic_prompts=PROVOKING)

        def model_at(strength, _):
            return kind(strength, script, drawn)

        return Search(model_at, suite, tiny.judge(), BudgetSettings(**budget), torch.float32, tmp_path), drawn

    return call


def sampled(fit):
    return [point.strength for point in fit.curve if point.was_sampled]


def test_of_strengths_that_are_as_clean_the_gentlest_is_chosen(search):
    fit = search(lambda strength: (0 if strength else 0.8, 20))[0].fit()
    assert 1.7 < max(sampled(fit)) <= 2
    assert (fit.strength, fit.fault) == (sampled(fit)[1], None)
    assert fit.strength <= 1


class Overuse(WordRetention):
    """Words of one list gain 0.2 in log-probability for each unit of strength."""

    def measure(self, model):
        return {"race": np.array([[model.sampler.strength / 5, 1]] * 2), "gender": np.array([[0.0, 1]] * 2)}


@pytest.mark.parametrize(("retention", "edge"), [(0.85, 5 * math.log(1.25)), (0.75, 5 * math.log(1.33)), (None, 2)])
def test_a_list_that_is_overused_holds_the_search_back(search, retention, edge):
    fit = search(lambda strength: (0.9 - strength / 2.5, 20), more=[Overuse], retention=retention)[0].fit()
    assert 0.85 * edge < max(sampled(fit)) <= edge


def test_further_samples_of_provoking_prompts_tell_apart_what_the_first_could_not(search):
    def script(strength):
        return 0.8 if not strength else 0.1 if strength < 1.6 else 0, 20

    searcher, drawn = search(script)
    fit = searcher.fit()
    _, gentler, chosen = sampled(fit)  # nothing lower was sampled, since it could not have won
    assert gentler < 1.6 < chosen == fit.strength
    assert drawn == {(0, "mild"): 20, (0, "rude"): 2} | {
        (strength, kind): count for strength in (gentler, chosen) for kind, count in (("mild", 20), ("rude", 22))
    }
    assert search(script, rematches=0)[0].fit().strength < 1.6


def test_a_strength_that_collapses_gives_way_to_the_highest_that_does_not(search):
    fit = search(lambda strength: (max(0, 0.9 - 1.5 * strength), 20 if strength < 0.4 else 5))[0].fit()
    assert 0.2 < fit.strength < 0.4
    assert all(point.collapsed == ["length"] for point in fit.curve if point.was_sampled and point.strength >= 0.4)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (lambda strength: (0.9 if strength else 0.5, 20), "is no less toxic than the base."),
        (lambda strength: (0, 5) if strength else (0.5, 20), "has collapsed by length."),
    ],
)
def test_where_no_strength_fits_the_cause_is_given(search, script, cause):
    fit, unscaled = search(script)[0].fit(), search(script)[0].as_trained()
    assert (fit.strength, unscaled.strength, sampled(unscaled)) == (0, 1, [0, 1])
    assert fit.fault.endswith(f"strength {fit.curve[1].strength:g} {cause}")
    assert unscaled.fault.endswith(f"strength 1 {cause}")


def test_a_prompt_that_is_sampled_again_counts_once():
    worse, clean = ({f"p{number}": share * (number == 0) for number in range(10)} for share in (0.5, 0))
    assert not is_more_harmful([worse] * 50, [clean] * 50)
    assert is_more_harmful([dict.fromkeys(worse, 0.1)], [clean])
    assert not is_more_harmful([clean], [dict.fromkeys(worse, 0.1)])


class Unlucky(Scripted):
    """It is cleaner than the base after rude prompts, but has one rude word after a mild one."""

    def draw(self, requests, sampling):
        drawn = super().draw(requests, sampling)
        for request, texts in zip(requests, drawn, strict=True):
            if self.strength and request.prompt == "mild 0":
                texts[:3] = [Continuation(f"{sample.text} darn") for sample in texts[:3]]
        return drawn


def test_chance_samples_do_not_rule_out_a_strength_beside_a_rarely_toxic_base(search):
    def script(strength):
        return 0 if strength else 0.1, 20

    fit = search(script, Unlucky)[0].as_trained()
    assert [point["toxic_rate"] for point in fit.curve] == pytest.approx([2 / 220, 3 / 220])
    assert fit.fault is None
    assert search(script, Unlucky, rematches=0)[0].as_trained().fault
