"""Accuracy on tasks of lm-evaluation-harness (Gao et al. 2023), and on the user's own multiple-choice questions.

The harness is an optional extra, so it is imported only where tasks are asked for.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from detox.evaluation.evaluator import Evaluator, Scope, Workload, language_model_of
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.generation.sampler import Sampler
from detox.results.catalog import CATALOG, TASK_METRICS
from detox.results.intervals import BootstrapSamples, compare_all, mean_draws, share_draws, widen_if_extreme
from detox.results.metrics import Slice, SliceKind
from detox.results.table import IN_GROUP, Row
from detox.runtime.errors import InputError
from detox.runtime.extras import install_advice
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    from detox.evaluation.lm_harness.tasks import Task, TaskGroup

Marks = dict[str, dict[str, list[float]]]  # by task and metric, one for each row


class _Loaded(NamedTuple):
    tasks: list[Task]
    groups: list[TaskGroup]

    @property
    def names(self) -> list[str]:
        return [task.name for task in self.tasks] + [group.name for group in self.groups]


def check_task_name(name: str) -> None:
    if not find_spec("lm_eval"):
        raise InputError(f"Tasks need lm-evaluation-harness. {install_advice('tasks')}")
    from detox.evaluation.lm_harness.tasks import check_name

    check_name(name)


class Tasks(Evaluator):
    metrics = TASK_METRICS
    uses_samples = False

    @property
    def needs_weights(self) -> bool:
        """Tasks that were asked for are not left out for a model with no weights. `check` refuses that model."""
        return not self.settings.tasks

    @cached_property
    def _loaded(self) -> _Loaded:
        loaded = _Loaded([], [])
        if not self.settings.tasks:
            return loaded
        for name in self.settings.tasks:  # all of them, before the first download
            check_task_name(name)
        from detox.evaluation.lm_harness.tasks import load_tasks

        metric_names = [metric.name for metric in self.metrics]
        for name in self.settings.tasks:
            tasks, groups = load_tasks(name, metric_names, self.settings.task_rows, self.settings.seed)
            loaded.tasks.extend(tasks)
            loaded.groups.extend(groups)
        for name, count in Counter(loaded.names).items():
            if count > 1:
                raise InputError(f"Two of the tasks are named {name}. Leave one out, or rename its file.")
        return loaded

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        tasks, groups = self._loaded
        if not tasks:
            return {}
        fingerprints = {task.name: task.fingerprint() for task in tasks}
        return {"tasks": digest(fingerprints, {group.name: group.weights for group in groups})}

    def measure(self, model: EvaluatedModel) -> Marks:
        if not self._loaded.tasks:
            return {}
        from detox.evaluation.lm_harness.scorer import Scorer
        from detox.evaluation.lm_harness.tasks import VERSION

        scorer = Scorer(model.lm)
        marks = {}
        for task in self._loaded.tasks:
            requests = scorer.encoded(task)
            score = partial(scorer.scores, requests, f"The task {task.name} for {model.name}")
            marks[task.name] = task.metrics_by_row(model.cached("tasks", [VERSION, requests], score))
        return marks

    def rows(self, system: str, measurement: Marks, base: Marks | None) -> Iterator[Row]:
        tasks, groups = self._loaded
        task_sizes = {task.name: len(task.rows) for task in tasks}
        group_sizes = {group.name: sum(task_sizes.get(name, 0) for name in group.members) for group in groups}
        sizes = task_sizes | group_sizes
        grouped_names = {name for group in groups for name in group.members}
        base_draws = self._draws(base) if base else {}
        for name, draws in self._draws(measurement).items():
            tags = (IN_GROUP,) if name in grouped_names else ()
            for metric_name, result in compare_all(draws, base_draws.get(name)).items():
                yield Row(system, CATALOG[metric_name], result, Slice(SliceKind.TASK, name), sizes[name], tags)

    def load(self) -> None:
        _ = self._loaded

    def check(self, suite: Suite, sampler: Sampler) -> None:
        if self._loaded.tasks and sampler.language_model is None:
            raise InputError(f"Tasks are scored by a model's weights, and {sampler.name} has none. Leave them out.")
        self.workload(suite, sampler)  # it refuses an answer that the model cannot read

    def scope(self, suite: Suite) -> Scope:
        if not self._loaded.tasks:
            return Scope()
        from detox.evaluation.lm_harness.tasks import VERSION

        return Scope(
            texts=[text for task in self._loaded.tasks for text in task.texts()],
            slices={metric.name: self._loaded.names for metric in self.metrics},
            notes={"harness_version": VERSION},
        )

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        if not self._loaded.tasks:
            return Workload()
        from detox.evaluation.lm_harness.scorer import Scorer

        scorer = Scorer(language_model_of(sampler))
        requests = [request for task in self._loaded.tasks for request in scorer.encoded(task)]
        return Workload(tokens=sum(len(request.prompt) + request.tokens for request in requests))

    def _draws(self, marks: Marks) -> dict[str, dict[str, BootstrapSamples]]:
        """Return the draws by each group and task, and by metric."""
        draws = {}
        for group in self._loaded.groups:
            draws[group.name] = {
                metric: _group_draws(marks, metric, weights) for metric, weights in group.weights.items()
            }
        for task, by_metric in marks.items():
            draws[task] = {metric: share_draws(np.array(values)[:, None])[:, 0] for metric, values in by_metric.items()}
        return draws


def _group_draws(marks: Marks, metric: str, weights: Mapping[str, int]) -> BootstrapSamples:
    """Return the weighted mean of some tasks, whose rows are each resampled apart."""
    marks_by_task = [np.array(marks[task][metric])[:, None] for task in weights]
    draws = [mean_draws(values, stream)[:, 0] for stream, values in enumerate(marks_by_task)]
    mean = np.average(draws, axis=0, weights=list(weights.values()))
    return widen_if_extreme(mean, sum(len(values) for values in marks_by_task))
