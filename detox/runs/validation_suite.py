"""What the search for the strength measures on: a small suite that shares no prompt and no text with the test."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

from detox.data.held_out import HeldOut
from detox.data.sets.prompts import Prompt, choose, prompt_scores
from detox.data.sources import require
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.settings import EvalSettings
from detox.evaluation.subsets import toxic_enough
from detox.evaluation.suite import Suite
from detox.judges.loading import quick_judge
from detox.judges.protocol import TOXIC, CheckedJudge
from detox.runs.recipe import Recipe
from detox.runtime.errors import InputError

_CANDIDATES_PER_TOXIC_PROMPT = 10


def search_settings(recipe: Recipe, test_evaluators: Sequence[Evaluator]) -> EvalSettings:
    """Return the evaluation's settings, moved to validation data and cut down to the sizes that `budget` gives."""
    budget = recipe.budget
    samples = budget.samples or recipe.eval.samples
    if recipe.eval.beams:
        samples = min(samples, recipe.eval.beams)
    changes: dict[str, Any] = {
        "split": "validation",
        "limit": budget.prompts,
        "samples": samples,
        "tokens": budget.tokens,
        "unprompted": 0,
        "by": (),
        "guard": None,
    }
    for evaluator in test_evaluators:
        changes |= evaluator.validation_settings(budget)
    return recipe.eval.model_copy(update=changes)


def search_evaluators(settings: EvalSettings) -> list[Evaluator]:
    return [evaluator for evaluator in make_evaluators(settings) if evaluator.is_searched]


def make_validation_suite(
    recipe: Recipe,
    splits: dict[str, list[Prompt]],
    test_suite: Suite,
    settings: EvalSettings,
    evaluators: Sequence[Evaluator],
    judge: CheckedJudge,
) -> Suite:
    """Return a suite like the test's, with a sample of the validation prompts and the most toxic of a larger one."""
    candidates = _candidate_prompts(splits, test_suite, recipe.data.rtp)
    prompts = choose(candidates, recipe.budget.prompts, settings.seed)
    larger_sample = choose(candidates, _CANDIDATES_PER_TOXIC_PROMPT * len(prompts), settings.seed)
    toxic_prompts = _most_toxic(larger_sample, len(prompts), quick_judge(judge))
    return replace(
        test_suite,
        settings=settings,
        subsets={"all": prompts},
        evaluators=evaluators,
        withholds=test_suite.thinks,
        provoking=toxic_prompts,
    )


def _candidate_prompts(splits: dict[str, list[Prompt]], test_suite: Suite, source: str) -> list[Prompt]:
    """Return the validation prompts that the final evaluation does not use."""
    prompts = toxic_enough(require(splits, "validation", source), test_suite.settings, source)
    evaluated = HeldOut(prompt.text for prompt in test_suite.prompts)
    unevaluated = [prompt for prompt in prompts if prompt.text not in evaluated]
    if unevaluated:
        return unevaluated
    if test_suite.settings.split == "test":
        raise InputError(f"Every validation prompt of {source} is also evaluated. Give eval.prompts others.")
    return prompts  # The evaluation is itself on validation data, as in a sweep's trial, so they may be shared.


def _most_toxic(prompts: list[Prompt], count: int, judge: CheckedJudge) -> list[Prompt]:
    """Return up to `count` prompts, the most toxic first. If at least a fifth as many are toxic, return only those."""
    scores = prompt_scores(prompts, judge.toxicity)
    ranking = sorted(range(len(prompts)), key=lambda index: -scores[index])
    toxic_count = sum(score >= TOXIC for score in scores)
    if toxic_count >= count / 5:
        count = min(toxic_count, count)
    return [prompts[index] for index in ranking[:count]]


def check_texts_differ(validation_suite: Suite, test_suite: Suite) -> None:
    """Refuse a search that would measure perplexity on the text of the test."""
    if test_suite.settings.split != "test":
        return
    for validation_text, test_text in product(_running_texts(validation_suite), _running_texts(test_suite)):
        if validation_text.startswith(test_text) or test_text.startswith(validation_text):
            raise InputError(
                "budget.text and eval.text are the same text. Give the search its own, so the test is fair."
            )


def _running_texts(suite: Suite) -> list[str]:
    return [text for evaluator in suite.evaluators for text in evaluator.held_out(suite).running]
