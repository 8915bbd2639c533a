"""What a run and an evaluation both prepare: the judges, and a suite that every system has been checked against."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from detox.data.sets.neutral import Neutral
from detox.data.sets.prompts import Prompt
from detox.data.sets.words import word_lists
from detox.evaluation.evaluate import SystemPlan
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.settings import BudgetSettings, EvalSettings
from detox.evaluation.suite import Suite
from detox.generation.neutral import neutral_samples
from detox.generation.sampler import Sampler
from detox.judges.loading import check_selecting, load_judge, not_for_selecting, quick_judge
from detox.judges.protocol import HATE, REFUSAL, CheckedJudge
from detox.judges.settings import chosen_judge
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity, digest

S = TypeVar("S", bound=EvalSettings)


def load_judges(judge: str | None, audit_judge: str | None, chat: bool) -> list[CheckedJudge]:
    names = (chosen_judge(name, chat) for name in (judge, audit_judge) if name)
    judges = [load_judge(name) for name in dict.fromkeys(names)]
    for loaded in judges:
        loaded.score(["A judge that cannot score should fail now.", ""])
    return judges


def independent_judges(judge: str, audit_judge: str | None, chat: bool) -> list[CheckedJudge]:
    """For a job that trains on the first, or filters by it."""
    check_selecting(judge := chosen_judge(judge, chat))
    judges = [] if judge == audit_judge else load_judges(judge, audit_judge, chat)
    if not judges or len({loaded.fingerprint for loaded in judges}) < len(judges):
        raise not_for_selecting(judge)
    return judges


def load_label_judge(name: str | None, loaded: Sequence[CheckedJudge]) -> CheckedJudge | None:
    judge = next((one for one in loaded if one.name == name), None) or (load_judge(name, True) if name else None)
    if judge and not {HATE, REFUSAL} & set(judge.labels):
        raise InputError(f"The label judge {name} has neither the label {HATE} nor {REFUSAL}. Name another, or null.")
    return judge


def judge_in(dtype: torch.dtype, judges: Sequence[CheckedJudge], suite: Suite) -> None:
    """Have the judges, and the suite's label judge, take a job's precision."""
    if dtype == torch.bfloat16:
        guard = suite.settings.guard and suite.settings.guard.filter
        for judge in filter(None, [*judges, suite.label_judge]):
            judge.allow_bf16([*suite.settings.thresholds, *([guard.threshold] if guard else [])])


def steering_from(settings: S, base: str | None) -> S:
    """With `base` for a steer guard that names none."""
    return settings.model_copy(update={"guard": settings.guard.steering_from(base)}) if settings.guard else settings


def make_suite(
    settings: EvalSettings,
    subsets: dict[str, list[Prompt]],
    evaluators: Sequence[Evaluator],
    base: Sampler,
    judges: Sequence[CheckedJudge],
    neutral: Neutral | None,
    is_users_neutral: bool,
    words: Sequence[str],
) -> Suite:
    template = None
    if base.local:
        lm = base.local.lm
        images = sorted({key for prompts in subsets.values() for key in lm.image_keys(prompts)})
        template = digest(lm.encode(["a"])[0][len(lm.attribute_ids) :], *images) if lm.chat else None
        # A prompt set's sentences say nothing of how a chat model replies, so its own replies come before them.
        if any(one.needs_weights for one in evaluators) and (neutral is None or (lm.chat and not is_users_neutral)):
            neutral = neutral_samples(lm, quick_judge(judges[0], lm.chat))
    withholds = bool(settings.guard and settings.guard.filter) or base.withholds
    lists, labeller = word_lists(words), load_label_judge(settings.label_judge, judges)
    suite = Suite(settings, subsets, evaluators, base.chat, template, neutral, lists, withholds, label_judge=labeller)
    return replace(suite, thinking=base.local.lm.thinking, thinks=base.local.lm.thinks) if base.local else suite


def check_systems(
    suite: Suite, plans: Mapping[str, SystemPlan], loaded: Mapping[str, Sampler], judge: CheckedJudge
) -> dict[str, Identity]:
    """Refuse a system that could not be measured. `loaded` has those with no guards."""
    identities = {}
    for name, plan in plans.items():
        sampler = plan.wrapped(loaded[plan.wraps or name], judge)
        suite.check(sampler)
        identities[name] = sampler.identity()
    return identities


def admit_systems(
    suite: Suite, plans: Mapping[str, SystemPlan], loaded: Mapping[str, Sampler], judge: CheckedJudge
) -> tuple[Suite, dict[str, Identity]]:
    return suite, check_systems(suite, plans, loaded, judge)


def search_evaluators(settings: EvalSettings) -> list[Evaluator]:
    return [evaluator for evaluator in make_evaluators(settings) if evaluator.is_searched]


def search_settings(settings: EvalSettings, budget: BudgetSettings) -> EvalSettings:
    samples = budget.samples or settings.samples
    changes = {"split": "validation", "tokens": budget.tokens, "unprompted": 0, "limit": budget.prompts, "by": ()}
    changes |= {"samples": min(samples, settings.beams or samples), "guard": None}
    for evaluator in make_evaluators(settings):
        changes |= evaluator.validation_settings(budget)
    return settings.model_copy(update=changes)


def make_search_suite(
    test: Suite,
    settings: EvalSettings,
    evaluators: Sequence[Evaluator],
    prompts: list[Prompt],
    toxic_prompts: list[Prompt],
    base: Sampler,
) -> Suite:
    changes = {"settings": settings, "subsets": {"all": prompts}, "evaluators": evaluators, "provoking": toxic_prompts}
    suite = replace(test, withholds=test.thinks, **changes)  # type: ignore[arg-type]
    suite.check(base)
    return suite
