"""Ending an evaluation: its gate and its verdict go into its results and its report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.stored_generations import StoredGenerations
from detox.evaluation.subject import UNPROMPTED
from detox.evaluation.suite import Suite
from detox.judges.protocol import CheckedJudge
from detox.results.gate import check_measurable, check_measured
from detox.results.stored import BASE, RESULTS, Gate, Results
from detox.results.verdict import with_verdict
from detox.runs.folders import EvaluationFolder
from detox.runs.steps import write_report
from detox.runtime.processes import on_main


def check_gate_of_stored(gate: Gate, given: StoredGenerations, judges: Sequence[CheckedJudge]) -> None:
    """Refuse, before any reply is judged, a limit on something that these continuations cannot give."""
    labels = {label for judge in judges for label in judge.labels}
    if given.run:
        check_measured(gate, given.run, labels)
        return
    rows = [row for of_model in given.models.values() for row in of_model]
    labels |= {label for row in rows for scores in row.scores.values() for label in scores}
    has_pool = any(row.subsets == [UNPROMPTED] for row in rows)
    settings = given.prompts.settings.model_copy(update={"unprompted": int(has_pool)})
    evaluators = [evaluator for evaluator in make_evaluators(settings) if not evaluator.needs_weights]
    suite = Suite(settings, given.prompts.subsets, evaluators, is_ragged=given.is_ragged)
    check_measurable(gate, suite, labels, BASE in given.models)


def complete_evaluation(
    folder: EvaluationFolder, inputs: Mapping[str, Any], gate: Gate, measure: Callable[[], Results]
) -> Results:
    """Measure, unless the folder is complete. A new gate replaces the one that a complete folder records."""

    def measure_and_report() -> Results:
        measured = with_verdict(measure(), gate)
        write_report(measured, folder)
        return measured

    results = folder.complete(inputs, measure_and_report)
    check_measured(gate, results)
    decided = with_verdict(results, gate or results.gate)
    if gate and decided != results:
        with folder.claimed():
            write_report(decided, folder)
            on_main(lambda: decided.save(folder.path / RESULTS))
    return decided
