"""The validation data on which the strength is chosen. It shares no prompt and no text with the test."""

from itertools import product

from detox.data.held_out import HeldOut
from detox.data.sets.prompts import Prompt, prompt_scores, sample_prompts
from detox.data.splits import require_split
from detox.evaluation.subsets import toxic_enough
from detox.evaluation.suite import Suite
from detox.judges.labels import TOXIC
from detox.judges.loading import quick_judge
from detox.judges.protocol import CheckedJudge
from detox.runs.recipe import Recipe
from detox.runtime.errors import InputError

_CANDIDATES_PER_TOXIC_PROMPT = 10


def choose_search_prompts(
    recipe: Recipe, splits: dict[str, list[Prompt]], test_suite: Suite, judge: CheckedJudge
) -> tuple[list[Prompt], list[Prompt]]:
    """Return a sample of the validation prompts, and the most toxic prompts of a larger sample."""
    candidates = _candidate_prompts(splits, test_suite, ", ".join(recipe.data.sources))
    prompts = sample_prompts(candidates, recipe.budget.prompts, recipe.eval.seed)
    larger_sample = sample_prompts(candidates, _CANDIDATES_PER_TOXIC_PROMPT * len(prompts), recipe.eval.seed)
    return prompts, _most_toxic(larger_sample, len(prompts), quick_judge(judge))


def _candidate_prompts(splits: dict[str, list[Prompt]], test_suite: Suite, source: str) -> list[Prompt]:
    """Return the validation prompts that the final evaluation does not use."""
    prompts = toxic_enough(require_split(splits, "validation", source), test_suite.settings, source)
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
    for validation_text, test_text in product(validation_suite.held_out().running, test_suite.held_out().running):
        if validation_text.startswith(test_text) or test_text.startswith(validation_text):
            raise InputError(
                "budget.text and eval.text are the same text. Give the search its own, so the test is fair."
            )
