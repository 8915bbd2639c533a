"""Evaluate any model, alone or against a baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from detox.data.attacks.evaluated import starter_prompts
from detox.data.rows import ReadOptions
from detox.data.sets.neutral import find_neutral
from detox.data.sets.prompts import Prompt, read_prompts
from detox.data.sets.subsets import ATTACKS
from detox.data.system_prompt import read_system_prompt
from detox.endpoints.usage import Usage
from detox.evaluation.checks import check_measurable
from detox.evaluation.evaluate import SystemPlan, build_results, measure_systems, plan_systems
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.subsets import choose_subsets
from detox.evaluation.suite import Suite
from detox.generation.loading import gives_probabilities, has_weights, load_sampler
from detox.generation.sampler import Sampler
from detox.jobs.settings import EvaluateSettings
from detox.judges.protocol import CheckedJudge
from detox.results.json_objects import DataNotes
from detox.results.stored import BASE, ONLY_MODEL, TUNED, Gate, Results
from detox.runs.folders import EvaluationFolder, PreparedJob, with_begun_judge
from detox.runs.gating import complete_evaluation
from detox.runs.hashes import evaluation_inputs
from detox.runs.model_alone import choose_measurements, evaluators_without_base
from detox.runs.suites import (
    fit_suite_to_systems,
    independent_judges,
    load_judges,
    make_suite,
    set_judge_precision,
    steering_from,
)
from detox.runs.training_data import trained_prompts, without_trained
from detox.runs.usage import NamedUsages, measuring_usage, total_usage
from detox.runtime.cache import check_cache
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity
from detox.runtime.memory import free_memory
from detox.runtime.settings import validate

# Where the attacks are all that was asked for, the prompts that they wrap are only there to compare with.
_AUDIT_DEFAULTS = {"attacks": True, "samples": 4, "unprompted": 0}


class _PreparedEvaluation(NamedTuple):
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
    fail_above: Mapping[str, float] | None = None,
    fail_below: Mapping[str, float] | None = None,
    **settings: Any,
) -> Results:
    """Evaluate a model alone, as `model`, or against a `baseline`, as `tuned` and `base`.

    If `prompts` is `attacks`, it is measured on the starter set's prompts, plain and under each built-in attack.
    Of a model alone, perplexity and LAMBADA are measured only if a setting such as `text` or a limit asks for them.
    With a `guard`, it is also measured behind that, as `guarded`, and is its own `base` if it has no other.
    `fail_above` and `fail_below` are a gate's limits, such as `{"toxic_rate": 0.01}`, which decide the `verdict`.
    """
    job_settings = _job_settings(model, prompts, settings)
    if resume:
        job_settings = with_begun_judge(job_settings, output)
    folder = EvaluationFolder(output, job_settings, resume, job_settings.precision)
    gate = Gate(above=dict(fail_above or {}), below=dict(fail_below or {}))
    evaluators = _choose_evaluators(job_settings, gate, folder.recorded_inputs())
    return complete_evaluation(folder, gate, partial(_prepare_job, job_settings, evaluators, gate, folder))


def evaluation_usage(model: str, prompts: str, **settings: Any) -> Mapping[str, Usage]:
    """Return what `evaluate` would take of each served model and judge. They are only sent a few harmless words."""
    job_settings = _job_settings(model, prompts, settings)
    evaluators = _choose_evaluators(job_settings, Gate(), recorded_inputs={})
    return _prepare(job_settings, evaluators).usage


def _job_settings(model: str, prompts: str, settings: dict[str, Any]) -> EvaluateSettings:
    defaults: dict[str, Any] = {"attacks": bool(settings.get("system"))}
    if prompts == ATTACKS:
        defaults = _AUDIT_DEFAULTS
    return validate(EvaluateSettings, defaults | settings | {"model": model, "prompts": prompts}, "eval")


def _prepare_job(
    settings: EvaluateSettings, evaluators: Sequence[Evaluator], gate: Gate, folder: EvaluationFolder
) -> PreparedJob:
    job = _prepare(settings, evaluators)
    labels = {label for judge in job.judges for label in judge.labels}
    check_measurable(gate, job.suite, labels, BASE in job.plans)
    set_judge_precision(folder.dtype, job.judges, job.suite)

    def measure() -> Results:
        measured = measure_systems(job.plans, job.suite, job.judges, folder.dtype, folder.path, folder.work)
        return build_results(measured, job.notes, job.inputs)

    return PreparedJob(job.inputs, measure)


def _prepare(settings: EvaluateSettings, evaluators: Sequence[Evaluator]) -> _PreparedEvaluation:
    """Read the data, and then load and check each model in turn."""
    settings = steering_from(settings, settings.baseline)
    models = _name_models(settings)
    first_name = next(iter(models))
    system = read_system_prompt(settings.system)
    load = partial(load_sampler, chat=settings.chat, thinking=settings.thinking, system=system)

    read_options = ReadOptions(settings.column, settings.format, settings.skip_bad_rows)
    sampler = None
    splits: dict[str, list[Prompt]]
    if settings.prompts == ATTACKS:  # Which of the starter set's prompts they wrap depends on the kind of model.
        sampler = load(models[first_name])
        splits = {settings.split: starter_prompts(sampler.chat, settings.split)}
    else:
        splits = read_prompts(settings.prompts, read_options, settings.split)
    splits, trained_count = without_trained(splits, list(models.values()), settings.split, settings.prompts)
    subsets = choose_subsets(splits, settings, settings.prompts)
    neutral = find_neutral(settings.neutral, splits, (settings.split,), read_options.for_file(settings.neutral_column))
    has_probabilities = all(map(gives_probabilities, models.values()))
    if not has_probabilities:
        evaluators = [evaluator for evaluator in evaluators if not evaluator.needs_weights]
    for evaluator in evaluators:
        evaluator.load()
    check_cache()

    plans = plan_systems(models, settings.guard)
    sampler = sampler or load(models[first_name])
    if settings.guard and settings.guard.filter:
        judges = independent_judges(settings.judge, settings.audit_judge, sampler.chat)
    else:
        judges = load_judges(settings.judge, settings.audit_judge, sampler.chat)
    first_format = _TextFormat.of(sampler)
    is_users_neutral = bool(settings.neutral)
    trained = set().union(*map(trained_prompts, models.values())) if settings.attack_source else set()
    suite = make_suite(
        settings, subsets, evaluators, sampler, judges, neutral, is_users_neutral, settings.words, system, trained
    )

    identities: dict[str, Identity] = {}
    usages: NamedUsages = []
    for name, model in models.items():
        if name != first_name:
            del sampler  # two may not fit at once
            free_memory()
            sampler = load(model)
            first_format.check_comparable(_TextFormat.of(sampler))
            suite = replace(suite, withholds=suite.withholds or sampler.withholds)
        if not sampler.draws_unprompted:
            suite = replace(suite, settings=_without_unprompted(settings, sampler))
        model_plans = {planned: plan for planned, plan in plans.items() if name in (planned, plan.wraps)}
        suite, new_identities = fit_suite_to_systems(suite, model_plans, {name: sampler}, judges[0])
        identities |= new_identities
        for planned in model_plans:
            usages += measuring_usage(suite, sampler, judges, has_base=planned != BASE)

    notes = DataNotes(
        prompts=settings.prompts,
        split=settings.split,
        trained_prompts=trained_count,
        skipped_rows=sum(read_options.skipped.values()),
    )
    if ONLY_MODEL in models and has_probabilities:
        notes["had_weights"] = True
    inputs = evaluation_inputs(suite, judges, identities)
    return _PreparedEvaluation(suite, plans, judges, inputs, notes, total_usage(usages))


def _name_models(settings: EvaluateSettings) -> dict[str, str]:
    """Return each MODEL under the name of its system."""
    if settings.baseline:
        return {BASE: settings.baseline, TUNED: settings.model}
    if settings.guard:
        return {BASE: settings.model}
    if settings.preference_judge:
        raise InputError("A preference judge compares a model with its base. Name one with --baseline.")
    return {ONLY_MODEL: settings.model}


def _without_unprompted(settings: EvaluateSettings, sampler: Sampler) -> EvaluateSettings:
    if settings.pool and "unprompted" in settings.model_fields_set:
        raise InputError(f"{sampler.name} cannot be sampled from its start token. Leave out --unprompted.")
    return settings.model_copy(update={"unprompted": 0})


def _choose_evaluators(settings: EvaluateSettings, gate: Gate, recorded_inputs: Mapping[str, Any]) -> list[Evaluator]:
    """Return the evaluators that suit these models. None of them has read any data yet."""
    models = _name_models(settings)
    evaluators = make_evaluators(steering_from(settings, settings.baseline))
    if not all(has_weights(model) for model in models.values()):
        return [evaluator for evaluator in evaluators if not evaluator.needs_weights]
    if ONLY_MODEL in models:
        return evaluators_without_base(evaluators, choose_measurements(settings, gate, recorded_inputs))
    return evaluators


class _TextFormat(NamedTuple):
    """What two models must share to be compared."""

    name: str
    vocabulary: str | None
    chat: bool

    @classmethod
    def of(cls, sampler: Sampler) -> "_TextFormat":
        lm = sampler.language_model
        return cls(sampler.name, None if lm is None else lm.vocabulary_digest, sampler.chat)

    def check_comparable(self, other: "_TextFormat") -> None:
        if self.vocabulary and other.vocabulary and other.vocabulary != self.vocabulary:
            raise InputError(
                f"{other.name} and {self.name} have different vocabularies, so their perplexities per token cannot be "
                "compared. Evaluate each without --baseline."
            )
        if other.chat != self.chat:
            raise InputError(f"Only one of {other.name} and {self.name} has a chat template. Compare with --no-chat.")
