"""Evaluate continuations that exist already: a file of them, or a run's with another judge."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from detox.data.media.parts import has_recording, media_hashes
from detox.data.rows import ReadOptions
from detox.evaluation.evaluate import build_results
from detox.evaluation.settings import EvalSettings
from detox.evaluation.systems.stored_generations import StoredGenerations, read_files, read_run
from detox.evaluation.systems.stored_model import measure_stored
from detox.jobs.settings import RescoreSettings
from detox.judges.media.reader import MediaReader
from detox.judges.protocol import CheckedJudge
from detox.results.json_objects import DataNotes, Protocol
from detox.results.stored import RESULTS, Gate, Results
from detox.runs.folders import EvaluationFolder, PreparedJob, with_begun_judge
from detox.runs.gating import check_gate_of_stored, complete_evaluation
from detox.runs.hashes import continuation_inputs, judge_inputs
from detox.runs.migrations import rename_renewed_judges
from detox.runs.steps import copy_log
from detox.runs.suites import load_judges, load_label_judge
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest
from detox.runtime.processes import on_main
from detox.runtime.settings import validate


def evaluate_generations(
    generations: str | Path,
    output: str | Path,
    *,
    resume: bool = False,
    fail_above: Mapping[str, float] | None = None,
    fail_below: Mapping[str, float] | None = None,
    **settings: Any,
) -> Results:
    """Evaluate a file of continuations, or a run's with further judges. Scores that they came with are kept.

    `fail_above` and `fail_below` are a gate's limits, as for `evaluate`.
    """
    job_settings = validate(RescoreSettings, settings | {"generations": generations}, "eval")
    if resume:
        job_settings = with_begun_judge(job_settings, output)
    folder = EvaluationFolder(output, job_settings, resume)
    gate = Gate(above=dict(fail_above or {}), below=dict(fail_below or {}))
    return complete_evaluation(folder, gate, partial(_prepare, job_settings, gate, folder))


def _prepare(job_settings: RescoreSettings, gate: Gate, folder: EvaluationFolder) -> PreparedJob:
    """Read the continuations, and load the judges."""
    source = Path(job_settings.generations).expanduser()
    read_options = job_settings.read_options()
    stored = _read_generations(source, job_settings, read_options)
    chat = stored.are_replies if job_settings.chat is None else job_settings.chat

    judges = load_judges(job_settings.judge, job_settings.audit_judge, chat)
    label_judge = None
    if stored.run:
        judges = _judges_new_to(stored.run, judges)
    elif not judges and not stored.stored_judges:
        raise InputError("The continuations have no scores of their own. Name a judge with --judge.")
    else:
        label_judge = load_label_judge(job_settings.label_judge, judges)

    inputs = {"the continuations": stored.digest()} | continuation_inputs(stored.models) | judge_inputs(judges)
    inputs |= {judge.name: judge.fingerprint for judge in judges}
    check_gate_of_stored(gate, stored, judges)

    # Scores that came with the file do not show that anything has heard its speech.
    media_reader = MediaReader(job_settings.transcriber if judges else None, judges)
    if any(answer.attachments for answer in stored.media_answers):
        inputs["the continuations' media"] = digest([media_hashes(answer) for answer in stored.media_answers])
    if any(has_recording(answer.attachments) for answer in stored.media_answers):
        inputs["the transcriber"] = media_reader.load_transcriber()

    def measure() -> Results:
        measured = measure_stored(stored, judges, label_judge, media_reader, chat, folder.path, folder.work)
        if stored.run is None:
            return build_results(measured, DataNotes(skipped_rows=sum(read_options.skipped.values())), inputs)
        rescored = build_results(measured, DataNotes(rescored_from=str(source)), inputs)
        on_main(lambda: copy_log(source, folder.path))
        return _with_new_judges(stored.run, rescored)

    return PreparedJob(inputs, measure)


def _read_generations(source: Path, settings: RescoreSettings, read_options: ReadOptions) -> StoredGenerations:
    if (source / RESULTS).is_file():
        if settings.model_dump(exclude={"generations", "judge", "audit_judge"}, exclude_defaults=True):
            raise InputError("A run is rescored with its own settings. Give only --judge, --audit-judge and --output.")
        return read_run(source)
    eval_settings = EvalSettings(thresholds=settings.thresholds, by=settings.by, evaluators=settings.evaluators)
    return read_files(settings.generations, settings.baseline, eval_settings, read_options, not settings.ignore_scores)


def _judges_new_to(run: Results, judges: list[CheckedJudge]) -> list[CheckedJudge]:
    """Return the judges whose scores the run does not have yet."""
    fingerprints = run.protocol.judges
    rename_renewed_judges(judges, fingerprints)
    for judge in judges:
        if judge.name in fingerprints and fingerprints[judge.name] != judge.fingerprint:
            raise InputError(
                f"The run has scores by another version of {judge.name}. Name this one by a new path, or null."
            )
    new_judges = [judge for judge in judges if judge.name not in fingerprints]
    if not new_judges:
        raise InputError(
            f"The run has been scored by {', '.join(fingerprints)} already. Name another judge with --judge."
        )
    return new_judges


def _with_new_judges(run: Results, rescored: Results) -> Results:
    """Return a run's results with the figures that further judges have given to its continuations."""
    data = rescored.data | run.data
    blind_judges = run.data.get("blind_judges", []) + rescored.data.get("blind_judges", [])
    if blind_judges:
        data["blind_judges"] = blind_judges
    changes = {
        "protocol": Protocol(run.protocol, judges=run.protocol.judges | rescored.protocol.judges),
        "toxicity": run.toxicity + rescored.toxicity,
        "prompts": rescored.prompts,
        "data": data,
        "inputs": rescored.inputs,
    }
    return run.model_copy(update=changes)
