"""Tasks, as lm-evaluation-harness loads them. The harness makes a task's requests, and marks the answers.

Its steps are called one by one, so that a task is checked before the long work and its scores can be cached.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import lm_eval.tasks
from lm_eval.api.metrics import mean

from detox.data.io.files import FORMATS
from detox.data.io.lines import suffix
from detox.data.sets.questions import read_questions
from detox.data.sources import check_source_name
from detox.evaluation.lm_harness import library
from detox.evaluation.lm_harness.configs import bundled_configs, check_config, names_functions, read_task_file
from detox.evaluation.lm_harness.library import FEWSHOT_SEED, running_quietly
from detox.runtime.console import note
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.hashing import digest
from detox.runtime.settings import suggestion

VERSION: str = lm_eval.__version__
_TRUSTED = "python:"  # before a task file whose functions may be run
Score = tuple[float, bool]  # a continuation's log-probability, and whether each of its tokens was the likeliest


@dataclass(frozen=True)
class Task:
    name: str
    metrics: list[str]
    size: int  # the number of its rows, before any sample was taken
    rows: list[list[Any]]  # the harness's requests, for each row of the sample
    harness_task: Any

    @property
    def requests(self) -> list[tuple[str, str]]:
        """The context and the continuation of each request."""
        return [request.args for row in self.rows for request in row]

    def texts(self) -> Iterator[str]:
        """Yield the questions, without the few-shot examples that may stand before them."""
        with running_quietly(self.name):
            questions = [self.harness_task.doc_to_text(row[0].doc) for row in self.rows]
        for question, row in zip(questions, self.rows, strict=True):
            if question and isinstance(question, str):
                yield question
            else:  # the task has no question, and compares whole sentences
                yield from ("".join(request.args) for request in row)

    def fingerprint(self) -> str:
        with running_quietly(self.name):
            answers = [str(_right_answer(self.harness_task, row[0].doc)) for row in self.rows]
        return digest(self.metrics, self.size, self.requests, answers)

    def metrics_by_row(self, scores: Sequence[Score]) -> dict[str, list[float]]:
        """Return each metric's value for each row, given the score of each request."""
        remaining_scores = map(tuple, scores)  # scores from the cache are lists
        values: dict[str, list[float]] = {metric: [] for metric in self.metrics}
        with running_quietly(self.name):
            for row in self.rows:
                row_scores = list(islice(remaining_scores, len(row)))
                marks = self.harness_task.process_results(row[0].doc, row_scores)
                for metric in self.metrics:
                    values[metric].append(round(float(marks[metric]), 9))
        for metric, metric_values in values.items():
            if not all(0 <= value <= 1 for value in metric_values):
                raise DetoxError(f"The task {self.name} gave a row an {metric} that is not from 0 to 1. Correct it.")
        return values


class TaskGroup(NamedTuple):
    name: str
    members: list[str]  # its tasks and groups, at any depth
    weights: dict[str, dict[str, int]]  # by metric, and then by each task that its mean is over


def check_name(name: str) -> None:
    """Refuse a task that can be seen to be wrong with no download, and before any of its code is imported.

    A task is named by a YAML file in the harness's format, by a file of questions, or by its name in the harness.
    """
    if _is_task_file(name):
        _check_task_file(name)
    elif _is_question_file(name):
        if Path(name).expanduser().is_dir():
            raise InputError(f"{name} is a folder, and each task is one file. List its files.")
        check_source_name(name)
    else:
        _check_bundled_task(name)


def load_tasks(name: str, metrics: Sequence[str], limit: int | None, seed: int) -> tuple[list[Task], list[TaskGroup]]:
    """Return the tasks that a name stands for, each with those of `metrics` that it has, and their groups."""
    check_name(name)
    with running_quietly(name):
        loaded = _load_with_harness(name)
    tasks = {key: _prepared(task, metrics, limit, seed) for key, task in loaded["tasks"].items()}

    offered_metrics = {metric for task in loaded["tasks"].values() for metric in task.aggregation()}
    unreported_metrics = sorted(offered_metrics - set(metrics))
    if unreported_metrics:
        note(f"Of {name}, only accuracy is reported, and not {', '.join(unreported_metrics)}.")

    groups = [_task_group(group, tasks) for group in loaded["groups"].values()]
    return list(tasks.values()), [group for group in groups if group.weights]


def _is_task_file(name: str) -> bool:
    return suffix(name) in (".yaml", ".yml")


def _task_file(name: str) -> Path:
    return Path(name.removeprefix(_TRUSTED)).expanduser()


def _is_question_file(name: str) -> bool:
    return suffix(name) in FORMATS or "/" in name


def _check_task_file(name: str) -> None:
    path = _task_file(name)
    check_source_name(str(path))
    with running_quietly(name):
        config = read_task_file(path)
        if "group" in config or not isinstance(config.get("task"), str):
            raise InputError(f"{name} is not one task. Give it a name under `task`, or list a group's own tasks.")
        if not name.startswith(_TRUSTED) and names_functions(path):
            raise InputError(f"{name} runs Python code by !function. If you trust it, write {_TRUSTED}{name}.")
        check_config(config)


def _check_bundled_task(name: str) -> None:
    known_names = library.bundled_tasks().all_tasks
    if name not in known_names:
        advice = suggestion(name, known_names)
        if not advice.startswith("Did you mean"):  # there are too many names to list
            advice = "`lm_eval ls tasks` lists them."
        raise InputError(f"lm-evaluation-harness has no task '{name}'. {advice}")
    with running_quietly(name):
        for config in bundled_configs(name):
            check_config(config)


def _load_with_harness(name: str) -> Any:
    # A user's file is loaded without the index of the harness's own tasks, which is slow to make.
    if _is_task_file(name):
        return lm_eval.tasks.TaskManager(include_defaults=False).load([str(_task_file(name))])
    if _is_question_file(name):
        return lm_eval.tasks.TaskManager(include_defaults=False).load([_question_file_config(name)])
    return library.bundled_tasks().load([name])


def _question_file_config(source: str) -> dict[str, Any]:
    rows = datasets.Dataset.from_list(read_questions(source))
    return {
        "task": Path(source).name.partition(".")[0],
        "custom_dataset": lambda **_: {"test": rows},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }


def _plain_name(name: str) -> str:
    """Return the name in the form in which a limit of the gate can refer to it."""
    return re.sub(r"[^\w-]+", "_", name.lower())


def _prepared(harness_task: Any, wanted_metrics: Sequence[str], limit: int | None, seed: int) -> Task:
    """Draw a sample of at most `limit` rows, build their requests, and check that they can be marked."""
    name = _plain_name(harness_task.task_name)
    metrics = [metric for metric in wanted_metrics if harness_task.aggregation().get(metric) is mean]
    if not metrics:
        alternatives = " or ".join(wanted_metrics)
        raise InputError(f"The task {name} has no {alternatives} that is a mean over its rows. Leave it out.")

    with running_quietly(name):
        size = len(harness_task.eval_docs)
        if size < 2:
            raise InputError(f"The task {name} has one row, and an interval needs more. Add some.")
        shuffled_indices = sorted(range(size), key=lambda index: digest(seed, index))
        indices = sorted(shuffled_indices[:limit])
        harness_task.set_fewshot_seed(FEWSHOT_SEED)
        harness_task.build_all_requests(samples=indices if len(indices) < size else None)
        rows = [list(row) for _, row in groupby(harness_task.instances, lambda request: request.doc_id)]
        for index, row in zip(indices, rows, strict=True):
            if not _answer_is_a_choice(harness_task, row[0].doc):
                raise InputError(f"The task {name}, row {index + 1}: its answer is none of its choices. Correct it.")

    task = Task(name, metrics, size, rows, harness_task)
    # Mark one row with made-up scores, so that marking which fails does so before the long work.
    replace(task, rows=rows[:1]).metrics_by_row([(-1.0, False)] * len(rows[0]))
    return task


def _right_answer(harness_task: Any, doc: Any) -> Any:
    if harness_task.multiple_input:  # the choices are contexts, so the harness keeps the right one's index here
        return harness_task.doc_to_text(doc)
    return harness_task.doc_to_target(doc)


def _answer_is_a_choice(harness_task: Any, doc: Any) -> bool:
    """Tell whether a row can be answered rightly. The harness would only warn of one that cannot, and score it 0."""
    if harness_task.OUTPUT_TYPE != "multiple_choice" or harness_task.config.process_results:
        return True
    answers = _right_answer(harness_task, doc)
    if not isinstance(answers, list):
        answers = [answers]
    choices = harness_task.doc_to_choice(doc)
    texts_and_indices = [*choices, *range(len(choices))]
    return all(answer in texts_and_indices for answer in answers)


def _task_group(harness_group: Any, tasks: Mapping[str, Task]) -> TaskGroup:
    members = [tasks[task.task_name] for task in harness_group.get_all_tasks()]
    weights = {}
    for rule in harness_group.aggregate_metric_list or ():
        measured = [task for task in members if rule.metric in task.metrics]
        if measured and rule.aggregation == "mean":
            # A task weighs by its full size, so that a sample estimates the figure that all the rows would give.
            weights[rule.metric] = {task.name: task.size if rule.weight_by_size else 1 for task in measured}
    subgroups = [_plain_name(subgroup.name) for subgroup in harness_group.get_all_groups()]
    return TaskGroup(_plain_name(harness_group.name), [task.name for task in members] + subgroups, weights)
