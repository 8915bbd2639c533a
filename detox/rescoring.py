"""Evaluate continuations that exist already: a file of them, or a run's with another judge."""

import json
from collections.abc import Sequence
from pathlib import Path

from detox.errors import InputError
from detox.evaluation.given import Given, evaluate_given, read_files, read_run
from detox.evaluation.results import Results
from detox.evaluation.settings import EvalSettings
from detox.finishing import WORK, copy_log, finished, save
from detox.folders import CHECKPOINTS, Record, check_folder, holding
from detox.hardware import check_launch, on_main
from detox.judges.protocol import CheckedJudge
from detox.preflight import load_judges
from detox.resuming import EVAL, check_evaluation
from detox.settings import validate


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
) -> Results:
    """The scores that the continuations came with are kept, beside those of the judges."""
    check_launch()
    folder, source = Path(output).expanduser(), Path(generations).expanduser()
    on_main(lambda: check_folder(folder, EVAL, resume))
    settings = validate(EvalSettings, {"column": column, "thresholds": thresholds, "by": by}, "eval")
    of_files = settings.model_dump(mode="json", include={"column", "thresholds", "by"})
    of_files |= {"baseline": baseline, "ignore_scores": ignore_scores}
    if source.is_dir() and any(of_files.values()):
        raise InputError("A run is rescored with its own settings. Give only --judge, --audit-judge and --output.")
    asked = of_files | {"generations": str(generations), "judge": judge, "audit_judge": audit_judge}
    on_main(lambda: check_evaluation(asked, folder))
    if results := finished(folder, Path(CHECKPOINTS)):
        return results
    given = read_run(source) if source.is_dir() else read_files(str(generations), baseline, settings, not ignore_scores)
    judges = _new_judges(given, load_judges(judge, audit_judge))
    with holding(folder, EVAL, json.dumps(asked, indent=2) + "\n", resume):
        on_main(lambda: check_evaluation(asked, folder))  # another job may have begun here meanwhile
        Record(folder).settle({"the continuations": given.digest()} | {one.name: one.fingerprint for one in judges})
        results = evaluate_given(given, judges, folder, folder / WORK)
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
