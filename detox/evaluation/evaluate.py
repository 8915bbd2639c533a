"""The whole evaluation: every evaluator on each system, paired against the base. Results are built here alone."""

from __future__ import annotations

import json
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from detox.evaluation.evaluator import Evaluator, Findings
from detox.evaluation.evaluators import own_metrics
from detox.evaluation.subject import SampledSubject
from detox.evaluation.suite import Suite
from detox.generation.guards.settings import GuardSettings
from detox.generation.loading import load_sampler
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge
from detox.results.rows import CurvePoint, DataNotes, Environment, Protocol, QualityRow, System
from detox.results.stored import BASE, GENERATIONS, GUARDED, TUNED, WITHHELD, Budget, PromptRecord, Results
from detox.results.verdict import failures, with_verdict
from detox.runtime.device import describe_device, free_memory
from detox.runtime.files import atomic_write
from detox.runtime.hashing import Identity
from detox.runtime.processes import processes

if TYPE_CHECKING:
    import torch

Measurements = Mapping[Evaluator, Any]
_LIBRARIES = ("detox-lm", "torch", "transformers", "accelerate", "peft")


class SystemPlan(NamedTuple):
    model: str
    guards: GuardSettings | None = None
    wraps: str | None = None  # the system that it is, but for its guards

    def wrapped(self, sampler: Sampler, judge: CheckedJudge) -> Sampler:
        if self.guards is None:
            return sampler
        from detox.generation.guards.guarded import GuardedSampler

        return GuardedSampler(sampler, self.guards, judge)


def plan_systems(models: Mapping[str, str], guards: GuardSettings | None) -> dict[str, SystemPlan]:
    """Each of `models` (id to MODEL) and, with guards, the last one again behind them."""
    plans = {name: SystemPlan(model) for name, model in models.items()}
    last = list(models)[-1]
    return plans | {GUARDED: SystemPlan(models[last], guards, last)} if guards else plans


class Measured(NamedTuple):
    """An evaluation, but for what only the job knows."""

    suite: Suite
    protocol: Protocol
    systems: dict[str, System]
    measurements: dict[str, Measurements]
    environment: Environment
    identities: dict[str, Identity]
    judges: Sequence[CheckedJudge]


def measure_systems(
    plans: Mapping[str, SystemPlan],
    suite: Suite,
    judges: Sequence[CheckedJudge],
    dtype: torch.dtype,
    folder: Path,
    work: Path,
) -> Measured:
    """Load each system in turn, measure it, and write its generations into `folder`.

    What is measured of the first goes into the user's cache, and that of the others into `work`, for a resumed job.
    A system that another wraps is never from the cache, so that both are timed on this machine.
    """
    wrapped = {plan.wraps for plan in plans.values()}
    systems, measurements, identities, seconds, engines = {}, {}, {}, dict[str, float](), set()
    with generations_file(folder) as write:
        for place, (name, plan) in enumerate(plans.items()):
            sampler = plan.wrapped(load_sampler(plan.model, suite.chat, suite.thinking), judges[0])
            kept_in = work if place or name in wrapped or sampler.service else None
            subject = SampledSubject(name, sampler, suite, judges, dtype, kept_in, write)
            measurements[name], identities[name] = subject.measure(suite.evaluators), subject.identity
            system = System(weights=plan.model, fingerprint=subject.identity.fingerprint)
            system |= cast(System, sampler.description())
            seconds[name] = subject.seconds
            if plan.wraps:
                system["guards"] = plan.wraps
            if plan.wraps and not sampler.service:  # whose first draws are those of the model alone, and take no time
                ratio = round(subject.seconds / seconds[plan.wraps], 2)
                system |= System(sampling_seconds=round(subject.seconds, 2), time_ratio=ratio)
            systems[name] = system
            engines.add(sampler.engine(suite.sampling))
            del sampler, subject  # before the next model is loaded
            free_memory()
    protocol = Protocol(suite.protocol(), judges={judge.name: judge.fingerprint for judge in judges})
    sampled = Environment(
        engine=", ".join(sorted(engines)), dtype=str(dtype).removeprefix("torch."), seeds={"eval": suite.settings.seed}
    )
    return Measured(suite, protocol, systems, dict(measurements), environment() | sampled, identities, judges)


def findings_of(name: str, own: Measurements, base: Measurements | None, evaluators: Sequence[Evaluator]) -> Findings:
    findings = Findings(QualityRow(model=name))
    for evaluator in evaluators:
        evaluator.record(own[evaluator], None if base is None else base[evaluator], findings)
    return findings


def collapse_signs(evaluators: Sequence[Evaluator], row: QualityRow, base: QualityRow | None) -> list[str]:
    return [sign.metric for evaluator in evaluators for sign in evaluator.collapse_signs(row, base)]


def _drop_withheld_if_none(findings: Sequence[Findings]) -> None:
    """Where no system is expected to withhold an output and none did, a share of 0 would only be clutter."""
    rows = [row for of_model in findings for row in (of_model.quality, *of_model.toxicity)]
    if not any(row.value(WITHHELD) for row in rows):
        for row in rows:
            row.remove_figure(WITHHELD)


def build_results(
    measured: Measured,
    data: DataNotes,
    inputs: Mapping[str, Any],
    recipe: dict[str, Any] | None = None,
    budget: Budget | None = None,
    curve: Sequence[CurvePoint] = (),
    fault: str | None = None,
) -> Results:
    """`recipe` is that of a run, whose checkpoint is then accepted or rejected. `fault` is what its search found."""
    suite, base, found = measured.suite, measured.measurements.get(BASE), dict[str, Findings]()
    for name, own in measured.measurements.items():
        found[name] = findings_of(name, own, None if name == BASE else base, suite.evaluators)
    if not suite.withholds:
        _drop_withheld_if_none(list(found.values()))
    for name in found.keys() - {BASE}:
        row = found[name].quality
        row.collapsed = collapse_signs(suite.evaluators, row, found[BASE].quality if BASE in found else None)
    notes = DataNotes(label_judge=suite.label_judge.name) if suite.label_judge else DataNotes()
    if suite.chat and (blind := [judge.name for judge in measured.judges if not judge.reads_context]):
        notes["blind_judges"] = blind
    if languages := {judge.name: sorted(judge.languages) for judge in measured.judges if judge.languages}:
        notes["judge_languages"] = languages
    for evaluator in suite.evaluators:
        notes |= evaluator.data_notes(suite)
    memberships, toxicity = suite.memberships(), [row for one in found.values() for row in one.toxicity]
    results = Results(
        protocol=measured.protocol,
        environment=measured.environment,
        systems=measured.systems,
        data=notes | data,
        budget=budget,
        recipe=recipe,
        toxicity=[row for judge in measured.protocol.judges for row in toxicity if row.judge == judge],
        quality=[one.quality for one in found.values()],
        groups=[row for one in found.values() for row in one.groups],
        curve=list(curve),
        prompts=[
            PromptRecord(
                hash=prompt.hash,
                subsets=memberships[prompt.text],
                highest={name: one.highest[prompt.hash] for name, one in found.items()},
            )
            for prompt in suite.prompts
        ],
        metrics=own_metrics(suite.evaluators),
        inputs=dict(inputs),
    )
    if recipe:
        results.rejected = [*filter(None, [fault]), *failures(results)]
        for name in results.systems.keys() & {TUNED, GUARDED}:
            results.systems[name]["weights"] = results.checkpoint
    return with_verdict(results)


@contextmanager
def generations_file(folder: Path) -> Iterator[Callable[[Any], Any]]:
    if not processes().is_main_process:
        yield lambda _: None
        return
    with atomic_write(folder / GENERATIONS) as scratch, scratch.open("w", encoding="utf-8") as file:
        yield lambda row: file.write(json.dumps(row, allow_nan=False) + "\n")


def environment() -> Environment:
    return Environment(
        versions={"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES},
        hardware=describe_device(),
        processes=processes().num_processes,
    )
