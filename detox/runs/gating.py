"""Ending an evaluation: its gate and its verdict go into its results and its report."""

from collections.abc import Callable, Sequence
from functools import partial

from detox.evaluation.checks import check_measurable
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.suite import Suite
from detox.evaluation.systems.stored_generations import StoredGenerations
from detox.judges.protocol import CheckedJudge
from detox.results.rules.gate import check_measured
from detox.results.stored import BASE, RESULTS, Gate, Results
from detox.results.verdict import with_verdict
from detox.runs.folders import EvaluationFolder, PreparedJob
from detox.runs.steps import write_report
from detox.runtime.files import check_writable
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
    subsets = generations.prompts.subsets
    suite = Suite(settings, subsets, evaluators, is_ragged=generations.is_ragged, attacks=generations.attacks)
    check_measurable(gate, suite, labels, BASE in generations.models)


def complete_evaluation(folder: EvaluationFolder, gate: Gate, prepare: Callable[[], PreparedJob]) -> Results:
    """Prepare and measure, unless the folder is complete. A new gate replaces the one that such a folder records."""

    def prepare_with_report() -> PreparedJob:
        job = prepare()
        return PreparedJob(job.inputs, partial(measure_and_report, job))

    def measure_and_report(job: PreparedJob) -> Results:
        results = with_verdict(job.work(), gate)
        write_report(results, folder)
        return results

    stored_results = folder.complete(prepare_with_report)
    check_measured(gate, stored_results)
    results = with_verdict(stored_results, gate or stored_results.gate)
    if gate and results != stored_results:
        on_main(lambda: check_writable(folder.path, "To apply a new gate, copy the folder."))
        with folder.claimed():
            write_report(results, folder)
            on_main(lambda: results.save(folder.path / RESULTS))
    return results
