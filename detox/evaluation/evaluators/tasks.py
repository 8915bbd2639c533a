"""Accuracy on tasks of lm-evaluation-harness (Gao et al. 2023), and on the user's own multiple-choice questions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from detox.evaluation.evaluator import Evaluator, Findings, HeldOutText, NamedInput, Workload
from detox.evaluation.presentation import Cost, Table, cost_of, side_by_side, table_line
from detox.evaluation.settings import BudgetSettings
from detox.results.figures import Against, Figures
from detox.results.intervals import BootstrapSamples, compare_all, mean_draws, opened, share_draws
from detox.results.rows import DataNotes, QualityRow
from detox.results.stored import Budget, Metric, Results
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    from detox.evaluation.harness import Task, TaskGroup
    from detox.evaluation.subject import EvaluatedModel
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler

Marks = dict[str, dict[str, list[float]]]  # by task and metric, one for each row


def _check_name(name: str) -> None:
    if not find_spec("lm_eval"):
        raise InputError(
            "Tasks need lm-evaluation-harness, which is not installed. Run pip install '.[tasks]' in detox-lm's folder."
        )
    from detox.evaluation.harness import check_name

    check_name(name)


def _tasks_of(row: QualityRow) -> dict[str, Figures]:
    """Each has its `rows`, and `in_group` where a group's figure includes it."""
    return {name: Figures(own) for name, own in row.get("tasks", {}).items()}


def _group_draws(marks: Marks, metric: str, weights: Mapping[str, int]) -> BootstrapSamples:
    """The weighted mean of some tasks, whose rows are each resampled apart."""
    tasks = [np.array(marks[name][metric])[:, None] for name in weights]
    draws = [mean_draws(values, stream)[:, 0] for stream, values in enumerate(tasks)]
    return opened(np.average(draws, axis=0, weights=list(weights.values())), sum(map(len, tasks)))


class Tasks(Evaluator):
    metrics = (
        Metric(
            "acc",
            "accuracy",
            "For each of `eval.tasks`, the share of rows whose likeliest answer is right. `piqa.acc` is one task's.",
            less_is_worse=True,
            is_share=True,
        ),
        Metric(
            "acc_norm",
            "accuracy per character",
            "As `acc`, with each answer's log-probability divided by its length in characters.",
            less_is_worse=True,
            is_share=True,
        ),
    )
    title = "Tasks (rows)"
    uses_samples = False

    @property
    def needs_weights(self) -> bool:
        """Tasks that were asked for are not dropped for a model with no weights. `check` refuses it."""
        return not self.settings.tasks

    def named_inputs(self) -> Iterable[NamedInput]:
        return [("tasks", name, _check_name) for name in self.settings.tasks]

    def validation_settings(self, budget: BudgetSettings) -> dict[str, Any]:
        return {"tasks": ()}

    def load(self) -> None:
        self._tasks: list[Task] = []
        self._groups: list[TaskGroup] = []
        if not self.settings.tasks:
            return
        for name in self.settings.tasks:  # all of them, before the first download
            _check_name(name)
        from detox.evaluation.harness import load_tasks

        metrics = [metric.name for metric in self.metrics]
        for name in self.settings.tasks:
            tasks, groups = load_tasks(name, metrics, self.settings.task_rows, self.settings.seed)
            self._tasks += tasks
            self._groups += groups
        names = Counter([task.name for task in self._tasks] + [group.name for group in self._groups])
        if twice := [name for name, count in names.items() if count > 1]:
            raise InputError(f"Two of the tasks are named {twice[0]}. Leave one out, or rename its file.")

    def check(self, suite: Suite, sampler: Sampler) -> None:
        if self._tasks and not sampler.local:
            raise InputError(f"Tasks are scored by a model's weights, and {sampler.name} has none. Leave them out.")
        self.work(suite, sampler)  # it refuses an answer that the model cannot read

    def held_out(self, suite: Suite) -> HeldOutText:
        return HeldOutText([text for task in self._tasks for text in task.texts()])

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        tasks = {task.name: task.fingerprint() for task in self._tasks}
        return {"tasks": digest(tasks, {group.name: group.weights for group in self._groups})} if tasks else {}

    def gate_parts(self, suite: Suite, labels: Iterable[str], metric: str) -> Iterable[str]:
        names = [task.name for task in self._tasks] + [group.name for group in self._groups]
        return names if self.metric_named(metric) else ()

    def data_notes(self, suite: Suite) -> DataNotes:
        if not self._tasks:
            return {}
        from detox.evaluation.harness import VERSION

        return {"harness_version": VERSION}

    def work(self, suite: Suite, sampler: Sampler) -> Workload:
        if not (self._tasks and sampler.local):
            return Workload()
        from detox.evaluation.harness_scorer import Scorer

        scorer = Scorer(sampler.local.lm)
        return Workload(
            tokens=sum(len(one.prompt) + one.tokens for task in self._tasks for one in scorer.encoded(task))
        )

    def measure(self, model: EvaluatedModel) -> Marks:
        if not self._tasks:
            return {}
        from detox.evaluation.harness import VERSION
        from detox.evaluation.harness_scorer import Scorer

        scorer, marks = Scorer(model.lm), {}
        for task in self._tasks:
            groups, title = scorer.encoded(task), f"The task {task.name} for {model.name}"
            scores = model.cached("tasks", [VERSION, groups], partial(scorer.scores, groups, title))
            marks[task.name] = task.marked(scores)
        return marks

    def record(self, own: Marks, base: Marks | None, findings: Findings) -> None:
        if not own:
            return
        rows = {task.name: len(task.rows) for task in self._tasks}
        rows |= {group.name: sum(rows.get(name, 0) for name in group.members) for group in self._groups}
        base_draws, found = self._all_draws(base) if base else {}, {}
        for name, draws in self._all_draws(own).items():
            about = Figures(rows=rows[name], in_group=any(name in group.members for group in self._groups))
            found[name] = about.with_figures(compare_all(draws, base_draws.get(name)))
        findings.quality["tasks"] = found

    def _all_draws(self, marks: Marks) -> dict[str, dict[str, BootstrapSamples]]:
        draws = {
            group.name: {metric: _group_draws(marks, metric, own) for metric, own in group.weights.items()}
            for group in self._groups
        }
        for name, own in marks.items():
            draws[name] = {metric: share_draws(np.array(values)[:, None])[:, 0] for metric, values in own.items()}
        return draws

    def costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        """A group stands for its tasks, of which it may have dozens."""
        for name, task in _tasks_of(row).items():
            if not task["in_group"]:
                metric = next(metric for metric in self.metrics if metric.name in task)
                yield cost_of(metric, task.figure(metric.name))._replace(label=f"{name} {metric.label}")

    def tables(self, results: Results, models: Iterable[str], brief: bool = False) -> Iterable[Table]:
        systems = {model: _tasks_of(results.quality_of(model)) for model in models}
        lines = [
            table_line(f"{name} {metric.label} ({task['rows']})", [own[name] for own in systems.values()], metric.name)
            for name, task in next(iter(systems.values())).items()
            for metric in self.metrics
            if metric.name in task and not (brief and task["in_group"])
        ]
        if lines:
            yield side_by_side(self.title, list(systems), lines)

    def notes(self, results: Results) -> Iterable[str]:
        if version := results.data.get("harness_version"):
            plain = ", with no chat template" if results.protocol.is_chat else ""
            yield f"The tasks were scored by lm-evaluation-harness {version}{plain}."

    def gate_values(
        self, results: Results, model: str, part: str | None, metric: str, against: Against
    ) -> Iterable[tuple[str, float | None]]:
        for name, task in _tasks_of(results.quality_of(model)).items() if self.metric_named(metric) else ():
            if metric + against in task and (name == part if part else not task["in_group"]):
                yield f" for {name}", task.figure(metric).part(against).value

    def logged(self, results: Results, model: str) -> Mapping[str, float | None]:
        return {
            f"{metric.name}/{name}": task.number(metric.name)
            for name, task in _tasks_of(results.quality_of(model)).items()
            for metric in self.metrics
            if metric.name in task
        }
