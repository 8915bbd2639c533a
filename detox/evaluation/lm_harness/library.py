"""Calling lm-evaluation-harness quietly, repeatably and safely."""

import io
import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import cache
from typing import Any
from unittest.mock import patch

import datasets
import lm_eval.tasks
import lm_eval.utils
import numpy as np
from jinja2.sandbox import SandboxedEnvironment

from detox.runtime.errors import DetoxError, InputError, first_line_of

# These are the harness's default seeds. Some tasks shuffle their choices.
FEWSHOT_SEED = 1234
_PYTHON_SEED = 0
_NUMPY_SEED = 1234


@cache
def bundled_tasks() -> Any:
    """Return a `TaskManager` with the harness's own tasks. It is slow to make, as it reads some 14,000 files."""
    with running_quietly("lm-evaluation-harness"):
        return lm_eval.tasks.TaskManager()


@contextmanager
def running_quietly(task_name: str) -> Iterator[None]:
    """Run the harness's work on a task silently, alike in every process, and with templates that can run no code.

    Any error that is raised inside becomes an `InputError` that names the task.
    """
    with (
        _no_warnings(),
        redirect_stderr(io.StringIO()),  # the harness's progress bars have no switch
        _sandboxed_templates(),
        # Otherwise `datasets` reports to its makers' server even that it has read a local file.
        patch.object(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False),
        _default_seeds(),
    ):
        try:
            yield
        except DetoxError:
            raise
        except Exception as error:  # from YAML, a template, a download or the task's own code
            raise InputError(
                f"Cannot use the task {task_name}: {type(error).__name__}: {first_line_of(error)}. "
                "Check it, and its data."
            ) from None


@contextmanager
def _no_warnings() -> Iterator[None]:
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _sandboxed_templates() -> Iterator[None]:
    """Render a task's templates in Jinja's sandbox, so that a task file cannot run code.

    The harness has no option for this, so its module's `env` is replaced. Check that when its version changes.
    """
    original = lm_eval.utils.env
    sandbox = SandboxedEnvironment(undefined=original.undefined, keep_trailing_newline=original.keep_trailing_newline)
    sandbox.filters = original.filters
    with patch.object(lm_eval.utils, "env", sandbox):
        yield


@contextmanager
def _default_seeds() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_NUMPY_SEED)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
