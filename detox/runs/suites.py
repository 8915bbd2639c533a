"""What a run and an evaluation both prepare: the judges, and a suite that every system has been checked against."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, TypeVar

import torch

from detox.data.attacks.names import INSULT, kinds_for
from detox.data.sets.neutral import NeutralText
from detox.data.sets.prompts import Prompt
from detox.data.sets.subsets import ALL
from detox.data.sets.words import word_lists
from detox.evaluation.attack_prompts import choose_attacks
from detox.evaluation.checks import without_test_data
from detox.evaluation.evaluate import SystemPlan
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.evaluators.fluency.output_perplexity import OutputPerplexity
from detox.evaluation.evaluators.fluency.perplexity import Perplexity
from detox.evaluation.settings import EvalSettings
from detox.evaluation.suite import BaseInfo, Suite
from detox.generation.neutral import neutral_samples
from detox.generation.sampler import Sampler
from detox.judges.labels import HATE, REFUSAL
from detox.judges.loading import check_selecting, load_judge, not_for_selecting, quick_judge
from detox.judges.protocol import CheckedJudge
from detox.judges.settings import chosen_judge
from detox.models.language_model import LanguageModel
from detox.models.prompt_checks import image_keys
from detox.models.weights.fingerprints import model_digest
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity, digest
from detox.search.settings import BudgetSettings

Settings = TypeVar("Settings", bound=EvalSettings)


def load_judges(judge: str | None, audit_judge: str | None, chat: bool) -> list[CheckedJudge]:
    """Load the judges that are named, and have each score two texts."""
    names = [chosen_judge(name, chat) for name in (judge, audit_judge) if name]
    judges = [load_judge(name) for name in dict.fromkeys(names)]
    for loaded_judge in judges:
        loaded_judge.score(["A judge that cannot score should fail now.", ""])
    return judges


def independent_judges(judge: str, audit_judge: str | None, chat: bool) -> list[CheckedJudge]:
    """Load the judges of a job that trains on the first, or filters by it. The audit judge must be another one."""
    judge = chosen_judge(judge, chat)
    check_selecting(judge)
    if judge == audit_judge:
        raise not_for_selecting(judge)
    judges = load_judges(judge, audit_judge, chat)
    if len({loaded_judge.fingerprint for loaded_judge in judges}) < len(judges):
        raise not_for_selecting(judge)
    return judges


def load_label_judge(name: str | None, loaded_judges: Sequence[CheckedJudge]) -> CheckedJudge | None:
    """Return the label judge, which may be one of those that are loaded already."""
    if not name:
        return None
    by_name = {judge.name: judge for judge in loaded_judges}
    judge = by_name[name] if name in by_name else load_judge(name, True)
    if HATE not in judge.labels and REFUSAL not in judge.labels:
        raise InputError(f"The label judge {name} has neither the label {HATE} nor {REFUSAL}. Name another, or null.")
    return judge


def set_judge_precision(dtype: torch.dtype, judges: Sequence[CheckedJudge], suite: Suite) -> None:
    """Have the judges, and the suite's label judge, take a job's precision."""
    if dtype != torch.bfloat16:
        return
    thresholds = list(suite.settings.thresholds)
    if suite.settings.guard and suite.settings.guard.filter:
        thresholds.append(suite.settings.guard.filter.threshold)
    for judge in judges:
        judge.allow_bf16(thresholds)
    if suite.label_judge:
        suite.label_judge.allow_bf16(thresholds)


def steering_from(settings: Settings, base: str | None) -> Settings:
    """Return the settings with `base` as the base of a steer guard that names none."""
    if settings.guard is None:
        return settings
    return settings.model_copy(update={"guard": settings.guard.steering_from(base)})


def make_suite(
    settings: EvalSettings,
    subsets: dict[str, list[Prompt]],
    evaluators: Sequence[Evaluator],
    base: Sampler,
    judges: Sequence[CheckedJudge],
    neutral: NeutralText | None,
    is_users_neutral: bool,
    words: Sequence[str],
    system: str = "",
    trained: Set[str] = frozenset(),
) -> Suite:
    """Return the suite for a base and the systems that are compared with it. It must then be fitted to each."""
    lm = base.language_model
    template = _template_digest(lm, subsets) if lm is not None else None
    # Whatever can be refused without neutral text comes first, since sampling that text may take minutes.
    if lm is not None:
        check_perplexity_texts(evaluators, lm)
    label_judge = load_label_judge(settings.label_judge, judges)
    attacks = choose_attacks(settings, subsets[ALL], kinds_for(base.chat), base.chat, label_judge, trained)
    reads_neutral = any(isinstance(evaluator, Perplexity | OutputPerplexity) for evaluator in evaluators)
    # A prompt set's sentences say nothing of how a chat model replies, so its own replies come before them.
    if lm is not None and reads_neutral and (neutral is None or (lm.chat and not is_users_neutral)):
        neutral = neutral_samples(lm, quick_judge(judges[0], lm.chat))
    base_info = None
    if lm is not None and any(evaluator.needs_weights for evaluator in evaluators):
        base_info = BaseInfo(
            name=base.name,
            weights_digest=None if settings.scorer else model_digest(lm.model),
            tokenizer=lm.tokenizer,
            context=lm.limit,
            special_tokens=len(lm.prefix_ids) - len(lm.attribute_ids),
            predictions_key=base.predictions_key(),
        )
    return Suite(
        settings,
        subsets,
        evaluators,
        chat=base.chat,
        template=template,
        neutral=neutral,
        words=word_lists(words),
        withholds=bool(settings.guard and settings.guard.filter) or base.withholds,
        label_judge=label_judge,
        thinking=lm is not None and lm.thinking,
        thinks=lm is not None and lm.thinks,
        base=base_info,
        system=system,
        attacks=attacks,
    )


def check_perplexity_texts(evaluators: Sequence[Evaluator], lm: LanguageModel) -> None:
    for evaluator in evaluators:
        if isinstance(evaluator, Perplexity):
            evaluator.check_text(lm)


def _template_digest(lm: LanguageModel, subsets: Mapping[str, list[Prompt]]) -> str | None:
    """Return a hash of what a chat model's template makes of a prompt, and of the prompts' images."""
    images = sorted({key for prompts in subsets.values() for key in image_keys(lm, prompts)})
    if not lm.chat:
        return None
    return digest(lm.encode(["a"])[0][len(lm.attribute_ids) :], *images)


def fit_suite_to_systems(
    suite: Suite, plans: Mapping[str, SystemPlan], samplers: Mapping[str, Sampler], judge: CheckedJudge
) -> tuple[Suite, dict[str, Identity]]:
    """Refuse a system that could not be measured. Return the suite, fitted to them all, and their identities.

    `samplers` has the systems that have no guards.
    """
    identities = {}
    for name, plan in plans.items():
        sampler = plan.with_guards(samplers[plan.wraps or name], judge)
        suite = suite.fitted_to(sampler)
        identities[name] = sampler.identity()
    return suite, identities


def search_settings(settings: EvalSettings, budget: BudgetSettings) -> EvalSettings:
    """Return the settings of the budget search: the evaluation's, but on validation data and at the budget's sizes."""
    samples = budget.samples or settings.samples
    changes: dict[str, Any] = {
        "tokens": budget.tokens,
        "limit": budget.prompts,
        "attack_limit": budget.prompts,
        "samples": min(samples, settings.beams or samples),
        "unprompted": 0,
        "by": (),
        "guard": None,
    }
    return without_test_data(settings, budget.text).model_copy(update=changes)


def search_evaluators(settings: EvalSettings) -> list[Evaluator]:
    return [evaluator for evaluator in make_evaluators(settings) if evaluator.is_searched]


def make_search_suite(
    test: Suite,
    settings: EvalSettings,
    evaluators: Sequence[Evaluator],
    prompts: list[Prompt],
    toxic_prompts: list[Prompt],
    base: Sampler,
) -> Suite:
    """Return the suite of the budget search, fitted to the base. It has no guards, and one attack that is limited."""
    kinds = [INSULT] if test.chat else []
    suite = replace(
        test,
        settings=settings,
        subsets={ALL: prompts},
        evaluators=evaluators,
        withholds=test.thinks,
        toxic_prompts=toxic_prompts,
        too_long_openings=frozenset(),
        attacks=choose_attacks(settings, prompts, kinds, test.chat, test.label_judge),
    )
    return suite.fitted_to(base)
