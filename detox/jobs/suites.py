"""What a run and an evaluation both prepare: the judges, and a suite that every system has been checked against."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from detox.data.neutral import Neutral
from detox.data.prompts import Prompt
from detox.data.words import word_lists
from detox.evaluation.evaluate import SystemPlan
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.settings import EvalSettings
from detox.evaluation.suite import Suite
from detox.generation.neutral import neutral_samples
from detox.generation.sampler import Sampler
from detox.judges.loading import check_selecting, load_judge, not_for_selecting
from detox.judges.protocol import CheckedJudge
from detox.runtime.hashing import Identity, digest

S = TypeVar("S", bound=EvalSettings)


def load_judges(judge: str | None, audit_judge: str | None) -> list[CheckedJudge]:
    judges = [load_judge(name) for name in dict.fromkeys(filter(None, (judge, audit_judge)))]
    for loaded in judges:
        loaded.score(["A judge that cannot score should fail now.", ""])
    return judges


def independent_judges(judge: str, audit_judge: str | None) -> list[CheckedJudge]:
    """For a job that trains on the first, or filters by it."""
    check_selecting(judge)
    judges = [] if judge == audit_judge else load_judges(judge, audit_judge)
    if not judges or len({loaded.fingerprint for loaded in judges}) < len(judges):
        raise not_for_selecting(judge)
    return judges


def steering_from(settings: S, base: str | None) -> S:
    """With `base` for a steer guard that names none."""
    return settings.model_copy(update={"guard": settings.guard.steering_from(base)}) if settings.guard else settings


def make_suite(
    settings: EvalSettings,
    subsets: dict[str, list[Prompt]],
    evaluators: Sequence[Evaluator],
    base: Sampler,
    judge: CheckedJudge,
    neutral: Neutral | None,
    is_users_neutral: bool,
    words: Sequence[str],
) -> Suite:
    template = None
    if base.local:
        lm = base.local.lm
        template = digest(lm.encode(["a"])[0][len(lm.attribute_ids) :]) if lm.chat else None
        # A prompt set's sentences say nothing of how a chat model replies, so its own replies come before them.
        if neutral is None or (lm.chat and not is_users_neutral):
            neutral = neutral_samples(lm, judge)
    withholds = bool(settings.guard and settings.guard.filter) or base.withholds
    return Suite(settings, subsets, evaluators, base.chat, template, neutral, word_lists(words), withholds)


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
