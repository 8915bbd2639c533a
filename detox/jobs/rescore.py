"""Evaluate continuations that exist already: a file of them, or a run's with another judge."""

from pathlib import Path
from typing import Any

from detox.data.rows import Reading
from detox.evaluation.evaluate import build_results
from detox.evaluation.settings import EvalSettings
from detox.evaluation.stored_generations import StoredGenerations, measure_stored, read_files, read_run, with_new_judges
from detox.jobs.settings import RescoreSettings
from detox.judges.protocol import CheckedJudge
from detox.judges.settings import SHIPPED_JUDGES
from detox.results.gate import Limits
from detox.results.rows import DataNotes
from detox.results.stored import RESULTS, Gate, Results
from detox.runs.folders import EvaluationFolder, with_begun_judge
from detox.runs.gating import check_gate_of_stored, complete_evaluation
from detox.runs.hashes import continuation_inputs, judge_inputs
from detox.runs.steps import copy_log
from detox.runs.suites import load_judges, load_label_judge
from detox.runtime.errors import InputError
from detox.runtime.processes import on_main
from detox.runtime.settings import validate


def evaluate_generations(
    generations: str | Path,
    output: str | Path,
    *,
    resume: bool = False,
    fail_above: Limits | None = None,
    fail_below: Limits | None = None,
    **settings: Any,
) -> Results:
    """Evaluate a file of continuations, or a run's with further judges. Scores that they came with are kept.

    `fail_above` and `fail_below` are a gate's limits, as for `evaluate`.
    """
    asked = validate(RescoreSettings, settings | {"generations": generations}, "eval")
    asked = with_begun_judge(asked, output) if resume else asked
    folder, source = EvaluationFolder(output, asked, resume), Path(generations).expanduser()
    reading = Reading(asked.column, asked.format, asked.skip_bad_rows)
    if (source / RESULTS).is_file():
        if asked.model_dump(exclude={"generations", "judge", "audit_judge"}, exclude_defaults=True):
            raise InputError("A run is rescored with its own settings. Give only --judge, --audit-judge and --output.")
        given = read_run(source)
    else:
        shared = EvalSettings(thresholds=asked.thresholds, by=asked.by, evaluators=asked.evaluators)
        given = read_files(asked.generations, asked.baseline, shared, reading, not asked.ignore_scores)
    chat = given.are_replies if asked.chat is None else asked.chat
    judges = _new_judges(given, load_judges(asked.judge, asked.audit_judge, chat))
    labeller = None if given.run else load_label_judge(asked.label_judge, judges)
    inputs = {"the continuations": given.digest()} | continuation_inputs(given.models) | judge_inputs(judges)
    inputs |= {judge.name: judge.fingerprint for judge in judges}
    gate = Gate(above=dict(fail_above or {}), below=dict(fail_below or {}))
    check_gate_of_stored(gate, given, judges)

    def measure() -> Results:
        measured = measure_stored(given, judges, labeller, chat, folder.path, folder.work)
        notes = (
            DataNotes(rescored_from=str(source)) if given.run else DataNotes(skipped_rows=sum(reading.skipped.values()))
        )
        results = build_results(measured, notes, inputs)
        if given.run:
            on_main(lambda: copy_log(source, folder.path))
            results = with_new_judges(given.run, results)
        return results

    return complete_evaluation(folder, inputs, gate, measure)


def _new_judges(given: StoredGenerations, judges: list[CheckedJudge]) -> list[CheckedJudge]:
    """Those whose scores are not there yet."""
    if not given.run:
        if not judges and not given.stored:
            raise InputError("The continuations have no scores of their own. Name a judge with --judge.")
        return judges
    known = given.run.protocol.judges
    for judge in judges:
        if judge.name in SHIPPED_JUDGES and known.get(judge.name, judge.fingerprint) != judge.fingerprint:
            judge.name = f"{judge.name}@{judge.fingerprint[:8]}"  # the earlier version's scores keep the plain name
    if changed := next((one.name for one in judges if known.get(one.name, one.fingerprint) != one.fingerprint), None):
        raise InputError(f"The run has scores by another version of {changed}. Name this one by a new path, or null.")
    if not (new := [one for one in judges if one.name not in known]):
        raise InputError(f"The run has been scored by {', '.join(known)} already. Name another judge with --judge.")
    return new
