"""lm-evaluation-harness, an optional library. It makes a task's requests, and marks the answers.

Its steps are called one by one, so that a task is checked before the long work and its scores can be cached.
"""

import io
import logging
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import datasets
import lm_eval.tasks
import numpy as np
import yaml
from jinja2.sandbox import SandboxedEnvironment
from lm_eval.api.metrics import mean
from lm_eval.api.registry import metric_registry
from lm_eval.tasks._yaml_loader import load_yaml

from detox.data.io.files import FORMATS, suffix
from detox.data.sets.questions import read_questions
from detox.data.sources import check_source_name
from detox.runtime.console import note
from detox.runtime.errors import DetoxError, InputError, brief
from detox.runtime.hashing import digest
from detox.runtime.settings import suggestion

VERSION: str = lm_eval.__version__
_TRUSTED = "python:"  # before a task file whose functions may be run
_SEED = 1234  # the harness's own for few-shot examples
Score = tuple[float, bool]  # a continuation's log-probability, and whether each of its tokens was the likeliest


@dataclass(frozen=True)
class Task:
    name: str
    metrics: list[str]
    size: int  # its rows, before any sample was taken
    rows: list[list[Any]]  # the harness's requests, for each row of the sample
    _task: Any

    @property
    def requests(self) -> list[tuple[str, str]]:
        """Each context, with a continuation."""
        return [request.args for row in self.rows for request in row]

    def texts(self) -> Iterator[str]:
        """The questions, without the examples that may stand before them. Some tasks ask with whole sentences."""
        with _contained(self.name):
            questions = [self._task.doc_to_text(row[0].doc) for row in self.rows]
        for question, row in zip(questions, self.rows, strict=True):
            yield from [question] if question and isinstance(question, str) else ("".join(one.args) for one in row)

    def fingerprint(self) -> str:
        with _contained(self.name):
            answers = [str(_answer(self._task, row[0].doc)) for row in self.rows]
        return digest(self.metrics, self.size, self.requests, answers)

    def marked(self, scores: Sequence[Score]) -> dict[str, list[float]]:
        """Each metric for each row, from the score of each request."""
        given = iter(map(tuple, scores))
        with _contained(self.name):
            marks = [self._task.process_results(row[0].doc, [next(given) for _ in row]) for row in self.rows]
            values = {metric: [round(float(mark[metric]), 9) for mark in marks] for metric in self.metrics}
        for metric, own in values.items():
            if not all(0 <= value <= 1 for value in own):
                raise DetoxError(f"The task {self.name} gave a row an {metric} that is not from 0 to 1. Correct it.")
        return values


class TaskGroup(NamedTuple):
    name: str
    members: list[str]  # its tasks and groups, at any depth
    weights: dict[str, dict[str, int]]  # by metric, and then by each task that its mean is over


def check_name(name: str) -> None:
    """Refuse what can be seen to be wrong with no download, and before any of a task's code is imported."""
    if _is_task_file(name):
        path = _task_file(name)
        check_source_name(str(path))
        with _contained(name):
            config = load_yaml(path, resolve_func=False)
            if "group" in config or not isinstance(config.get("task"), str):
                raise InputError(f"{name} is not one task. Give it a name under `task`, or list a group's own tasks.")
            if not name.startswith(_TRUSTED) and _names_functions(path):
                raise InputError(f"{name} runs Python code by !function. If you trust it, write {_TRUSTED}{name}.")
            _check_config(config)
    elif _is_data(name):
        if Path(name).expanduser().is_dir():
            raise InputError(f"{name} is a folder, and each task is one file. List its files.")
        check_source_name(name)
    elif name in _library().task_index:
        with _contained(name):
            for config in _configs({"task": name}):
                _check_config(config)
    else:
        close = suggestion(name, _library().all_tasks)
        advice = close if close.startswith("Did you mean") else "`lm_eval ls tasks` lists them."
        raise InputError(f"lm-evaluation-harness has no task '{name}'. {advice}")


def load_tasks(name: str, metrics: Sequence[str], limit: int | None, seed: int) -> tuple[list[Task], list[TaskGroup]]:
    """The tasks that a name stands for, each with those of `metrics` that it has, and their groups."""
    check_name(name)
    with _contained(name):
        if _is_task_file(name) or _is_data(name):
            config = load_yaml(_task_file(name)) if _is_task_file(name) else _config_of_questions(name)
            loaded = lm_eval.tasks.TaskManager(include_defaults=False).load([config])
        else:
            loaded = _library().load([name])
    tasks = {key: _prepared(task, metrics, limit, seed) for key, task in loaded["tasks"].items()}
    if others := {key for own in loaded["tasks"].values() for key in own.aggregation()} - set(metrics):
        note(f"Of {name}, only accuracy is reported, and not {', '.join(sorted(others))}.")
    groups = [_group(group, tasks) for group in loaded["groups"].values()]
    return list(tasks.values()), [group for group in groups if group.weights]


def _is_task_file(name: str) -> bool:
    return suffix(name) in (".yaml", ".yml")


def _task_file(name: str) -> Path:
    return Path(name.removeprefix(_TRUSTED)).expanduser()


def _is_data(name: str) -> bool:
    return suffix(name) in FORMATS or "/" in name


def _plain_name(name: str) -> str:
    """As a limit can name it."""
    return re.sub(r"[^\w-]+", "_", name.lower())


@cache
def _library() -> Any:
    """The harness's own tasks. It reads some 14,000 files to list them, so files of the user's do without this."""
    with _contained("lm-evaluation-harness"):
        return lm_eval.tasks.TaskManager()


@contextmanager
def _contained(name: str) -> Iterator[None]:
    """The library's work on a task: silent, alike in every process, and with templates that can run no code."""
    usual, states = lm_eval.utils.env, (random.getstate(), np.random.get_state())
    sandbox = SandboxedEnvironment(undefined=usual.undefined, keep_trailing_newline=usual.keep_trailing_newline)
    sandbox.filters = usual.filters
    with ExitStack() as stack:
        stack.enter_context(no_warnings())
        stack.enter_context(redirect_stderr(io.StringIO()))  # its progress bars have no switch
        stack.enter_context(patch.object(lm_eval.utils, "env", sandbox))
        # Otherwise `datasets` reports to its makers' server even that it has read a local file.
        stack.enter_context(patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False))
        stack.callback(random.setstate, states[0])
        stack.callback(np.random.set_state, states[1])
        random.seed(0)  # some tasks shuffle their choices. These are the harness's seeds.
        np.random.seed(_SEED)
        try:
            yield
        except DetoxError:
            raise
        except Exception as error:  # from YAML, a template, a download or the task's own code
            raise InputError(
                f"Cannot use the task {name}: {type(error).__name__}: {brief(error)}. Check it, and its data."
            ) from None


@contextmanager
def no_warnings() -> Iterator[None]:
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _names_functions(path: Path) -> bool:
    if any(getattr(event, "tag", None) == "!function" for event in yaml.parse(path.read_bytes(), yaml.SafeLoader)):
        return True
    included = load_yaml(path, resolve_func=False, recursive=False).get("include", [])
    files = included if isinstance(included, list) else [included]
    return any(_names_functions(path.resolve().parent / file) for file in files)


def _configs(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The settings of each task under one of the library's names, with the changes that its groups make."""
    entry = _library().task_index.get(config.get("group") or config["task"])
    if entry and entry.cfg is None:  # a tag
        config = {**config, "task": sorted(entry.tags)}
    elif entry:
        config = entry.cfg | {key: value for key, value in config.items() if key != "task" or "group" in config}
    if isinstance(config["task"], str):
        yield config
        return
    shared = {key: value for key, value in config.items() if key not in ("group", "task")}
    for member in config["task"]:
        yield from _configs(shared | ({"task": member} if isinstance(member, str) else member))


def _check_config(config: Mapping[str, Any]) -> None:
    """Loading a task that runs a model's code already runs some, as does loading a metric from the Hub."""
    name = config["task"]
    if config.get("unsafe_code"):
        raise InputError(f"The task {name} runs code that the model writes. Run it with lm_eval itself.")
    is_scored = config.get("output_type") in ("multiple_choice", "loglikelihood")
    if not is_scored or any(config.get(key) for key in ("doc_to_image", "doc_to_audio", "filter_list")):
        raise InputError(
            f"The task {name} is not scored by the likelihood of answers alone. Run it with lm_eval itself."
        )
    for metric in () if config.get("process_results") else config.get("metric_list") or ():
        is_function = Path(metric["metric"]).is_absolute()  # as the library spells one that it has not imported
        if metric.get("hf_evaluate") or not (is_function or metric["metric"] in metric_registry):
            raise InputError(f"The task {name} would download code for its metric {metric['metric']}. Leave that out.")


def _config_of_questions(source: str) -> dict[str, Any]:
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


def _prepared(task: Any, wanted: Sequence[str], limit: int | None, seed: int) -> Task:
    name = _plain_name(task.task_name)
    metrics = [metric for metric in wanted if task.aggregation().get(metric) is mean]
    if not metrics:
        raise InputError(f"The task {name} has no {' or '.join(wanted)} that is a mean over its rows. Leave it out.")
    with _contained(name):
        if (size := len(task.eval_docs)) < 2:
            raise InputError(f"The task {name} has one row, and an interval needs more. Add some.")
        places = sorted(sorted(range(size), key=lambda place: digest(seed, place))[:limit])
        task.set_fewshot_seed(_SEED)
        task.build_all_requests(samples=places if len(places) < size else None)
        rows = [list(row) for _, row in groupby(task.instances, lambda request: request.doc_id)]
        for place, row in zip(places, rows, strict=True):
            if not _can_be_right(task, row[0].doc):
                raise InputError(f"The task {name}, row {place + 1}: its answer is none of its choices. Correct it.")
    prepared = Task(name, metrics, size, rows, task)
    replace(prepared, rows=rows[:1]).marked([(-1.0, False)] * len(rows[0]))  # marking that fails should fail now
    return prepared


def _answer(task: Any, doc: Any) -> Any:
    return task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)


def _can_be_right(task: Any, doc: Any) -> bool:
    """The harness would only warn of such a row, and score it 0."""
    if task.OUTPUT_TYPE != "multiple_choice" or task.config.process_results:
        return True
    answer, choices = _answer(task, doc), task.doc_to_choice(doc)
    return all(one in (*choices, *range(len(choices))) for one in (answer if isinstance(answer, list) else [answer]))


def _group(group: Any, tasks: Mapping[str, Task]) -> TaskGroup:
    """A task weighs by its whole size, so that a sample estimates the figure that all the rows would give."""
    members, weights = [tasks[task.task_name] for task in group.get_all_tasks()], {}
    for rule in group.aggregate_metric_list or ():
        own = {task.name: task.size if rule.weight_by_size else 1 for task in members if rule.metric in task.metrics}
        if own and rule.aggregation == "mean":
            weights[rule.metric] = own
    inner = [_plain_name(one.name) for one in group.get_all_groups()]
    return TaskGroup(_plain_name(group.name), [task.name for task in members] + inner, weights)
