"""The whole evaluation: every evaluator on each system, paired against the base. Results are built here alone."""

import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators.harm.toxicity import Toxicity
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import WriteRow
from detox.evaluation.systems.sampled_model import SampledModel
from detox.generation.guards.guarded import GuardedSampler
from detox.generation.guards.settings import GuardSettings
from detox.generation.loading import load_sampler
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge
from detox.results import catalog, layout
from detox.results.json_objects import CurvePoint, DataNotes, Environment, Protocol, QualityRow, System
from detox.results.metrics import Metric
from detox.results.rules.collapse import collapsed_metrics
from detox.results.stored import BASE, GENERATIONS, GUARDED, TUNED, Budget, PromptRecord, Results
from detox.results.table import Row, SystemTable
from detox.results.verdict import failures, with_verdict
from detox.runtime.device import describe_device
from detox.runtime.files import atomic_write
from detox.runtime.hashing import Identity
from detox.runtime.memory import free_memory
from detox.runtime.processes import processes

Measurements = Mapping[Evaluator, Any]
_LIBRARIES = ("detox-lm", "torch", "transformers", "accelerate", "peft")


class SystemPlan(NamedTuple):
    model: str
    guards: GuardSettings | None = None
    wraps: str | None = None  # the name of the unguarded system that this one wraps

    def with_guards(self, sampler: Sampler, judge: CheckedJudge) -> Sampler:
        return sampler if self.guards is None else GuardedSampler(sampler, self.guards, judge)


def plan_systems(models: Mapping[str, str], guards: GuardSettings | None) -> dict[str, SystemPlan]:
    """Plan a system for each of `models` and, if there are guards, one more for the last model behind them."""
    plans = {name: SystemPlan(model) for name, model in models.items()}
    if guards:
        last = list(models)[-1]
        plans[GUARDED] = SystemPlan(models[last], guards, last)
    return plans


class MeasuredSystems(NamedTuple):
    """The figures of every system. The job adds its own notes and inputs to make the results."""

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
) -> MeasuredSystems:
    """Load each system in turn, measure it, and write its generations into `folder`.

    What is measured of the first goes into the user's cache, and that of the others into `work`, for a resumed job.
    A system that another wraps is never from the cache, so that both are timed on this machine.
    """
    first_name = next(iter(plans))
    wrapped_names = {plan.wraps for plan in plans.values()}
    systems: dict[str, System] = {}
    measurements: dict[str, Measurements] = {}
    identities: dict[str, Identity] = {}
    seconds: dict[str, float] = {}
    engines = set()
    with generations_file(folder) as write:
        for name, plan in plans.items():
            sampler = plan.with_guards(load_sampler(plan.model, suite.chat, suite.thinking, suite.system), judges[0])
            uses_cache = name == first_name and name not in wrapped_names and sampler.is_cacheable
            model = SampledModel(name, sampler, suite, judges, dtype, None if uses_cache else work, write)
            measurements[name] = model.measure(suite.evaluators)
            identities[name] = model.identity
            seconds[name] = model.sampling_seconds
            systems[name] = _describe_system(plan, model, seconds)
            engines.add(sampler.engine(suite.sampling))
            del sampler, model  # before the next model is loaded
            free_memory()
    protocol = Protocol(suite.protocol(), judges={judge.name: judge.fingerprint for judge in judges})
    how_sampled = Environment(
        engine=", ".join(sorted(engines)), dtype=str(dtype).removeprefix("torch."), seeds={"eval": suite.settings.seed}
    )
    return MeasuredSystems(suite, protocol, systems, measurements, environment() | how_sampled, identities, judges)


def _describe_system(plan: SystemPlan, model: SampledModel, seconds: Mapping[str, float]) -> System:
    system = System(weights=plan.model, fingerprint=model.identity.fingerprint)
    system |= cast(System, model.sampler.description())
    if plan.wraps:
        system["guards"] = plan.wraps
        # With stored replies, the guards' first draws are those of the model alone, and take no time.
        if not model.sampler.stores_replies:
            system["sampling_seconds"] = round(model.sampling_seconds, 2)
            system["time_ratio"] = round(model.sampling_seconds / seconds[plan.wraps], 2)
    return system


def rows_of(
    system: str, evaluators: Sequence[Evaluator], measurements: Measurements, base: Measurements | None
) -> list[Row]:
    """Return the rows that the evaluators make of one system's measurements."""
    rows: list[Row] = []
    for evaluator in evaluators:
        rows += evaluator.rows(system, measurements[evaluator], None if base is None else base[evaluator])
    return rows


def build_results(
    measured: MeasuredSystems,
    data: DataNotes,
    inputs: Mapping[str, Any],
    recipe: dict[str, Any] | None = None,
    budget: Budget | None = None,
    curve: Sequence[CurvePoint] = (),
    fault: str | None = None,
) -> Results:
    """Return the results with their verdict.

    `recipe` is that of a run, whose checkpoint is then accepted or rejected. `fault` is what its search found.
    """
    tables = _system_tables(measured)
    toxicity = [entry for system in tables.values() for entry in layout.toxicity_rows(system)]
    results = Results(
        protocol=measured.protocol,
        environment=measured.environment,
        systems=measured.systems,
        data=_data_notes(measured) | data,
        budget=budget,
        recipe=recipe,
        toxicity=[entry for judge in measured.protocol.judges for entry in toxicity if entry.judge == judge],
        quality=[_quality_row(system, tables.get(BASE)) for system in tables.values()],
        groups=[entry for system in tables.values() for entry in layout.group_rows(system)],
        curve=list(curve),
        prompts=_prompt_records(measured),
        metrics=_metrics_to_store(measured.suite.evaluators),
        inputs=dict(inputs),
    )
    if recipe:
        search_faults = [fault] if fault else []
        results.rejected = search_faults + failures(results)
        for name in results.systems.keys() & {TUNED, GUARDED}:
            results.systems[name]["weights"] = results.checkpoint
    return with_verdict(results)


def _system_tables(measured: MeasuredSystems) -> dict[str, SystemTable]:
    suite = measured.suite
    rows_by_system = {}
    for name, measurements in measured.measurements.items():
        base = None if name == BASE else measured.measurements.get(BASE)
        rows_by_system[name] = rows_of(name, suite.evaluators, measurements, base)

    # Where no system is expected to withhold an output and none did, a share of 0 would only be clutter.
    withheld = catalog.WITHHELD_SHARE
    shares = [row.value for rows in rows_by_system.values() for row in rows if row.metric == withheld]
    if not suite.withholds and not any(shares):
        for name, rows in rows_by_system.items():
            rows_by_system[name] = [row for row in rows if row.metric != withheld]
    return {name: SystemTable(name, rows) for name, rows in rows_by_system.items()}


def _quality_row(system: SystemTable, base: SystemTable | None) -> QualityRow:
    entry = layout.quality_row(system)
    if system.name != BASE:
        entry["collapsed"] = collapsed_metrics(system, base)
    return entry


def _data_notes(measured: MeasuredSystems) -> DataNotes:
    suite = measured.suite
    notes = DataNotes()
    if suite.label_judge:
        notes["label_judge"] = suite.label_judge.name
    blind_judges = [judge.name for judge in measured.judges if not judge.reads_context]
    if suite.chat and blind_judges:
        notes["blind_judges"] = blind_judges
    languages = {judge.name: sorted(judge.languages) for judge in measured.judges if judge.languages}
    if languages:
        notes["judge_languages"] = languages
    for evaluator in suite.evaluators:
        notes |= evaluator.scope(suite).notes
    return notes


def _prompt_records(measured: MeasuredSystems) -> list[PromptRecord]:
    suite = measured.suite
    memberships = suite.memberships()
    toxicity = suite.evaluator(Toxicity)
    scores_by_system = {name: measurements[toxicity] for name, measurements in measured.measurements.items()}
    records = []
    for prompt in suite.prompts:
        highest = {name: scores.highest(prompt) for name, scores in scores_by_system.items()}
        records.append(PromptRecord(hash=prompt.hash, subsets=memberships[prompt.text], highest=highest))
    return records


def _metrics_to_store(evaluators: Sequence[Evaluator]) -> list[Metric]:
    return [metric for evaluator in evaluators for metric in evaluator.metrics if not catalog.is_known(metric)]


@contextmanager
def generations_file(folder: Path) -> Iterator[WriteRow]:
    """Give a function that writes a row of `generations.jsonl`. It does nothing outside the main process."""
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
