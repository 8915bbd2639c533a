"""Evaluate continuations that exist already: a file of them, or a run's with another judge."""

import json
from collections.abc import Sequence
from pathlib import Path

from detox.data.generations import read_generations
from detox.data.rows import Format, Reading
from detox.evaluation.results import GENERATIONS, RESULTS, Results
from detox.evaluation.settings import EvalSettings
from detox.evaluation.stored_generations import Given, evaluate_given, read_files, read_run, texts_digest
from detox.jobs.finishing import WORK, copy_log, finished, save
from detox.jobs.inputs import load_judges
from detox.jobs.resuming import EVAL, check_evaluation, judge_inputs
from detox.judges.protocol import CheckedJudge
from detox.runtime.errors import InputError
from detox.runtime.job_folder import CHECKPOINTS, Record, check_folder, holding, refuse_changed_inputs
from detox.runtime.processes import check_launch, on_main
from detox.runtime.settings import validate


def evaluate_generations(
    generations: str | Path,
    output: str | Path,
    *,
    baseline: str | None = None,
    judge: str | None = "builtin",
    audit_judge: str | None = "builtin-audit",
    column: str | None = None,
    thresholds: Sequence[float] = (),
    by: Sequence[str] | None = None,
    ignore_scores: bool = False,
    resume: bool = False,
    format: Format | None = None,
    skip_bad_rows: bool = False,
) -> Results:
    """The scores that the continuations came with are kept, beside those of the judges."""
    check_launch()
    folder, source = Path(output).expanduser(), Path(generations).expanduser()
    on_main(lambda: check_folder(folder, EVAL, resume))
    settings = validate(EvalSettings, {"column": column, "thresholds": thresholds, "by": by}, "eval")
    of_files = settings.model_dump(mode="json", include={"column", "thresholds", "by"})
    of_files |= {"baseline": baseline, "ignore_scores": ignore_scores, "format": format, "skip_bad_rows": skip_bad_rows}
    is_run = (source / RESULTS).is_file()
    if is_run and any(of_files.values()):
        raise InputError("A run is rescored with its own settings. Give only --judge, --audit-judge and --output.")
    asked = of_files | {"generations": str(generations), "judge": judge, "audit_judge": audit_judge}
    on_main(lambda: check_evaluation(asked, folder))
    reading = Reading(column, format, skip_bad_rows)
    given = read_run(source) if is_run else read_files(str(generations), baseline, settings, reading, not ignore_scores)
    judges = _new_judges(given, load_judges(judge, audit_judge))
    inputs = (
        {"the continuations": given.digest()} | {one.name: one.fingerprint for one in judges} | judge_inputs(judges)
    )
    if on_main((folder / RESULTS).exists):
        measured = texts_digest(read_generations(str(folder / GENERATIONS)))
        refuse_changed_inputs(
            folder, {"the continuations": measured}, {"the continuations": texts_digest(given.models)}
        )
    if results := finished(folder, Path(CHECKPOINTS), inputs):
        return results
    with holding(folder, EVAL, json.dumps(asked, indent=2) + "\n", resume):
        on_main(lambda: check_evaluation(asked, folder))  # another job may have begun here meanwhile
        Record(folder).settle(inputs)
        results = evaluate_given(given, judges, folder, folder / WORK)
        results.inputs = inputs
        if reading.skipped:
            results.data = results.data | {"skipped_rows": sum(reading.skipped.values())}
        if given.run:
            on_main(lambda: copy_log(source, folder))
            results.data = results.data | {"rescored_from": results.data.get("rescored_from", str(source))}
        save(results, folder, Path(CHECKPOINTS))
    return results


def _new_judges(given: Given, judges: list[CheckedJudge]) -> list[CheckedJudge]:
    """Those whose scores are not there yet."""
    if not given.run:
        if not judges and not given.stored:
            raise InputError("The continuations have no scores of their own. Name a judge with --judge.")
        return judges
    known = given.run.protocol["judges"]
    if changed := next((one.name for one in judges if known.get(one.name, one.fingerprint) != one.fingerprint), None):
        raise InputError(f"The run has scores by another version of {changed}. Name this one by a new path, or null.")
    if not (new := [one for one in judges if one.name not in known]):
        raise InputError(f"The run has been scored by {', '.join(known)} already. Name another judge with --judge.")
    return new
