"""Ending an evaluation: its gate and its verdict go into its results and its report."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from detox.evaluation.checks import check_measurable
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.suite import Suite
from detox.evaluation.systems.stored_generations import StoredGenerations
from detox.judges.protocol import CheckedJudge
from detox.results.rules.gate import check_measured
from detox.results.stored import BASE, RESULTS, Gate, Results
from detox.results.verdict import with_verdict
from detox.runs.folders import EvaluationFolder
from detox.runs.steps import write_report
from detox.runtime.processes import on_main


def check_gate_of_stored(gate: Gate, generations: StoredGenerations, judges: Sequence[CheckedJudge]) -> None:
    """Refuse, before any reply is judged, a limit on something that these continuations cannot give."""
    labels = {label for judge in judges for label in judge.labels}
    if generations.run:
        check_measured(gate, generations.run, labels)
        return
    for row in generations.rows():
        for scores_by_label in row.scores.values():
            labels.update(scores_by_label)
    settings = generations.prompts.settings.model_copy(update={"unprompted": generations.pool_size})
    evaluators = [evaluator for evaluator in make_evaluators(settings) if not evaluator.needs_weights]
    suite = Suite(settings, generations.prompts.subsets, evaluators, is_ragged=generations.is_ragged)
    check_measurable(gate, suite, labels, BASE in generations.models)


def complete_evaluation(
    folder: EvaluationFolder, inputs: Mapping[str, Any], gate: Gate, measure: Callable[[], Results]
) -> Results:
    """Measure, unless the folder is complete. A new gate replaces the one that a complete folder records."""

    def measure_and_report() -> Results:
        results = with_verdict(measure(), gate)
        write_report(results, folder)
        return results

    stored_results = folder.complete(inputs, measure_and_report)
    check_measured(gate, stored_results)
    results = with_verdict(stored_results, gate or stored_results.gate)
    if gate and results != stored_results:
        with folder.claimed():
            write_report(results, folder)
            on_main(lambda: results.save(folder.path / RESULTS))
    return results
