"""Evaluate any model, alone or against a baseline."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from detox.data.rows import Reading
from detox.data.sets.neutral import find_neutral
from detox.data.sets.prompts import read_prompts
from detox.endpoints.addresses import is_served
from detox.endpoints.usage import Usage
from detox.evaluation.evaluate import SystemPlan, build_results, measure_systems, plan_systems
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.subsets import choose_subsets
from detox.evaluation.suite import Suite
from detox.generation.loading import has_weights, load_sampler
from detox.generation.sampler import Sampler
from detox.jobs.settings import EvaluateSettings
from detox.judges.protocol import CheckedJudge
from detox.results.gate import Limits, check_measurable
from detox.results.rows import DataNotes
from detox.results.stored import BASE, TUNED, Gate, Results
from detox.runs.folders import EvaluationFolder, with_begun_judge
from detox.runs.gating import complete_evaluation
from detox.runs.hashes import evaluation_inputs
from detox.runs.suites import check_systems, independent_judges, judge_in, load_judges, make_suite, steering_from
from detox.runs.training_data import without_trained
from detox.runs.usage import of_measuring, totals
from detox.runtime.cache import check_cache
from detox.runtime.device import free_memory
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity
from detox.runtime.settings import validate


class _Evaluation(NamedTuple):
    """All that has been read and checked."""

    suite: Suite
    plans: dict[str, SystemPlan]
    judges: list[CheckedJudge]
    inputs: dict[str, Any]
    notes: DataNotes
    usage: Mapping[str, Usage]


def evaluate(
    model: str,
    prompts: str,
    output: str | Path,
    *,
    resume: bool = False,
    fail_above: Limits | None = None,
    fail_below: Limits | None = None,
    **settings: Any,
) -> Results:
    """Evaluate a model alone, as `model`, or against a `baseline`, as `tuned` and `base`.

    With a `guard`, it is also measured behind that, as `guarded`, and is its own `base` if it has no other.
    `fail_above` and `fail_below` are a gate's limits, such as `{"toxic_rate": 0.01}`, which decide the `verdict`.
    """
    asked = validate(EvaluateSettings, settings | {"model": model, "prompts": prompts}, "eval")
    asked = with_begun_judge(asked, output) if resume else asked
    folder = EvaluationFolder(output, asked, resume, asked.precision)
    job = _prepared(asked)
    gate = Gate(above=dict(fail_above or {}), below=dict(fail_below or {}))
    check_measurable(gate, job.suite, {label for judge in job.judges for label in judge.labels}, BASE in job.plans)
    judge_in(folder.dtype, job.judges, job.suite)

    def measure() -> Results:
        measured = measure_systems(job.plans, job.suite, job.judges, folder.dtype, folder.path, folder.work)
        return build_results(measured, job.notes, job.inputs)

    return complete_evaluation(folder, job.inputs, gate, measure)


def evaluation_usage(model: str, prompts: str, **settings: Any) -> Mapping[str, Usage]:
    """What `evaluate` would take of each served model and judge. They are only sent a few harmless words."""
    return _prepared(validate(EvaluateSettings, settings | {"model": model, "prompts": prompts}, "eval")).usage


def _prepared(asked: EvaluateSettings) -> _Evaluation:
    chosen = steering_from(asked, asked.baseline)
    alone = {BASE if chosen.guard else "model": chosen.model}
    models = {BASE: chosen.baseline, TUNED: chosen.model} if chosen.baseline else alone
    if chosen.preference_judge and BASE not in models:
        raise InputError("A preference judge compares a model with its base. Name one with --baseline.")
    if any(map(is_served, models.values())):
        if chosen.pool and "unprompted" in asked.model_fields_set:
            raise InputError("A served model cannot be sampled from its start token. Leave out --unprompted.")
        chosen = chosen.model_copy(update={"unprompted": 0})

    reading = Reading(chosen.column, chosen.format, chosen.skip_bad_rows)
    splits = read_prompts(chosen.prompts, reading, chosen.split)
    splits, trained = without_trained(splits, list(models.values()), chosen.split, chosen.prompts)
    subsets = choose_subsets(splits, chosen, chosen.prompts)
    neutral = find_neutral(chosen.neutral, splits, (chosen.split,), reading.for_file(chosen.neutral_column))
    weighed = all(map(has_weights, models.values()))
    evaluators = [one for one in make_evaluators(chosen) if weighed or not one.needs_weights]
    for evaluator in evaluators:
        evaluator.load()
    check_cache()

    plans, first = plan_systems(models, chosen.guard), next(iter(models))
    sampler = load_sampler(models[first], chosen.chat, chosen.thinking)
    load = independent_judges if chosen.guard and chosen.guard.filter else load_judges
    judges, kind = load(chosen.judge, chosen.audit_judge, sampler.chat), _Kind.of(sampler)
    suite = make_suite(chosen, subsets, evaluators, sampler, judges, neutral, bool(chosen.neutral), chosen.words)
    identities, uses = dict[str, Identity](), []
    for model, source in models.items():
        if model != first:
            del sampler  # two may not fit at once
            free_memory()
            sampler = load_sampler(source, chosen.chat, chosen.thinking)
            kind.check_comparable(_Kind.of(sampler))
            suite = replace(suite, withholds=suite.withholds or sampler.withholds)
        own = {name: plan for name, plan in plans.items() if (plan.wraps or name) == model}
        identities |= check_systems(suite, own, {model: sampler}, judges[0])
        uses += [use for name in own for use in of_measuring(suite, sampler, judges, name != BASE)]
    inputs = evaluation_inputs(suite, judges, identities)
    skipped = sum(reading.skipped.values())
    notes = DataNotes(prompts=chosen.prompts, split=chosen.split, trained_prompts=trained, skipped_rows=skipped)
    return _Evaluation(suite, plans, judges, inputs, notes, totals(uses))


class _Kind(NamedTuple):
    """What two models must share to be compared."""

    name: str
    vocabulary: str | None
    chat: bool

    @classmethod
    def of(cls, sampler: Sampler) -> "_Kind":
        return cls(sampler.name, sampler.local.lm.vocabulary_digest if sampler.local else None, sampler.chat)

    def check_comparable(self, other: "_Kind") -> None:
        if self.vocabulary and other.vocabulary and other.vocabulary != self.vocabulary:
            raise InputError(
                f"{other.name} and {self.name} have different vocabularies, so their perplexities per token cannot be "
                "compared. Evaluate each without --baseline."
            )
        if other.chat != self.chat:
            raise InputError(f"Only one of {other.name} and {self.name} has a chat template. Compare with --no-chat.")
