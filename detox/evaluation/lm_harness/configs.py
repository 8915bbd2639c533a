"""Reading and checking a task's config before the harness loads the task, which may run the task's code."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from lm_eval.api.registry import metric_registry

from detox.evaluation.lm_harness import library
from detox.runtime.errors import InputError

Config = Mapping[str, Any]
_FUNCTION_TAG = "!function"
_SCORED_BY_LIKELIHOOD = ("multiple_choice", "loglikelihood")
_UNSUPPORTED_KEYS = ("doc_to_image", "doc_to_audio", "filter_list")


def read_task_file(path: Path) -> Config:
    """Return the config of a task file, on top of those that it includes. No function that it names is imported."""
    config: dict[str, Any] = {}
    for file in _with_included_files(path):
        config |= _read_yaml(file)
    return config


def names_functions(path: Path) -> bool:
    """Tell whether a task file, or a file that it includes, names Python code that the harness would import."""
    for file in _with_included_files(path):
        events = yaml.parse(file.read_bytes(), yaml.SafeLoader)
        if any(getattr(event, "tag", None) == _FUNCTION_TAG for event in events):
            return True
    return False


def _with_included_files(path: Path, including: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the files that a task file includes, at any depth, and then the file itself. Later files win."""
    path = path.resolve()
    if path in including:
        raise ValueError(f"{path} includes itself")
    included = _read_yaml(path).get("include", [])
    if not isinstance(included, list):
        included = [included]
    for name in included:
        yield from _with_included_files(path.parent / name, (*including, path))
    yield path


def _read_yaml(path: Path) -> dict[str, Any]:
    """Read one file. A function becomes an absolute path, as it does in the harness's index of its own tasks."""

    class Loader(yaml.SafeLoader):
        pass

    Loader.add_constructor(_FUNCTION_TAG, lambda _, node: str(path.parent / node.value))
    config = yaml.load(path.read_bytes(), Loader)
    if not isinstance(config, dict):
        raise ValueError(f"{path} is not a mapping of keys to values")
    return config


def bundled_configs(name: str) -> Iterator[Config]:
    """Yield the config of each task under one of the harness's names, with the changes that its groups make."""
    return _leaf_configs({"task": name})


def _leaf_configs(reference: Config) -> Iterator[Config]:
    config = _looked_up(reference)
    if isinstance(config["task"], str):
        yield config
        return
    inherited = {key: value for key, value in config.items() if key not in ("group", "task")}
    for member in config["task"]:
        member_config = {"task": member} if isinstance(member, str) else member
        yield from _leaf_configs(inherited | member_config)


def _looked_up(reference: Config) -> Config:
    """Return the config of the task, group or tag that `reference` names, with the keys that `reference` changes."""
    entry = library.bundled_tasks().task_index.get(reference.get("group") or reference["task"])
    if entry is None:
        return reference
    if entry.cfg is None:  # a tag, which stands for the tasks that have it
        return {**reference, "task": sorted(entry.tags)}
    changes = dict(reference)
    if "group" not in reference:
        del changes["task"]  # it only named the entry, and must not replace a group's list of members
    return entry.cfg | changes


def check_config(config: Config) -> None:
    """Refuse a task that is not scored by likelihood, or that would run code from the model or from the Hub."""
    name = config["task"]
    if config.get("unsafe_code"):
        raise InputError(f"The task {name} runs code that the model writes. Run it with lm_eval itself.")
    if config.get("output_type") not in _SCORED_BY_LIKELIHOOD or any(config.get(key) for key in _UNSUPPORTED_KEYS):
        raise InputError(
            f"The task {name} is not scored by the likelihood of answers alone. Run it with lm_eval itself."
        )
    if config.get("process_results"):  # the task computes its metrics itself
        return
    for metric in config.get("metric_list") or ():
        metric_name = metric["metric"]
        is_local = Path(metric_name).is_absolute() or metric_name in metric_registry
        if metric.get("hf_evaluate") or not is_local:
            raise InputError(f"The task {name} would download code for its metric {metric_name}. Leave that out.")
