"""Sharing work between Accelerate's processes. Light commands import this, so Accelerate is imported lazily."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, TypeVar

from detox.runtime.errors import DetoxError, InputError
from detox.runtime.settings import whole_number_from

T = TypeVar("T")
R = TypeVar("R")

_is_working_alone = ContextVar("is_working_alone", default=False)
_is_in_lockstep = ContextVar("is_in_lockstep", default=False)


class Replica(NamedTuple):
    """One copy of a model, which takes its own share of a batch."""

    number: int
    total: int


def processes() -> Any:
    """Return Accelerate's view of this process: its device, its index and the number of processes."""
    from accelerate import PartialState

    # Only `Accelerator` reads this flag by itself. Without it, CPU processes would each run the whole job alone.
    use_cpu = _launcher_flag("ACCELERATE_USE_CPU")
    # A process may wait long for the first one, which may be writing a large checkpoint.
    timeout = timedelta(minutes=whole_number_from("DETOX_TIMEOUT_MINUTES", default=60, maximum=999_999))
    state = PartialState(cpu=use_cpu, timeout=timeout)
    if state.backend == "gloo":
        _destroy_group_at_exit()
    return state


def process_count() -> int:
    """Return the number of processes. Where the launcher has started only one, torch is not imported."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return 1
    return processes().num_processes


def check_launch() -> None:
    """Refuse a launcher's setting that Accelerate would ignore, or that would give wrong weights."""
    if _launcher_flag("ACCELERATE_USE_DEEPSPEED") or _launcher_flag("ACCELERATE_USE_MEGATRON_LM"):
        raise InputError("DeepSpeed and Megatron are not supported. Launch with a config from train/accelerate/.")
    if not _launcher_flag("ACCELERATE_USE_FSDP"):
        return
    if os.environ.get("FSDP_VERSION") != "2" or _launcher_flag("FSDP_CPU_RAM_EFFICIENT_LOADING"):
        raise InputError(
            "Each process reads its own part of the weights. Set fsdp_version to 2 and "
            "fsdp_cpu_ram_efficient_loading to false, as train/accelerate/fsdp2.yaml does."
        )


def under_fsdp() -> bool:
    return _launcher_flag("ACCELERATE_USE_FSDP") and processes().num_processes > 1


def is_working_alone() -> bool:
    """Return whether this is work in which the other processes take no part."""
    return _is_working_alone.get()


def splits_models() -> bool:
    """Return whether a model that is loaded now is split between the processes, which must then all be loading it."""
    return under_fsdp() and not is_working_alone()


def replica(is_split: bool) -> Replica:
    """Return this process's copy of a model. The processes that split a model are one copy together."""
    state = processes()
    return Replica(0, 1) if is_split else Replica(state.process_index, state.num_processes)


@contextmanager
def lockstep(enabled: bool = True) -> Iterator[None]:
    """In this block all processes run a split model on the same input, so they must decide everything alike."""
    token = _is_in_lockstep.set(enabled)
    try:
        yield
    finally:
        _is_in_lockstep.reset(token)


def in_lockstep() -> bool:
    return _is_in_lockstep.get()


def gather(values: list[T]) -> list[T]:
    """Return the values of all processes as one list, in the order of the processes."""
    from accelerate.utils import gather_object

    return gather_object(values)


def distributed_map(items: Sequence[T], work: Callable[[Sequence[T]], Sequence[R]]) -> list[R]:
    """Return `work(items)`, with the items dealt out to the processes. Every process gets all the results, in order."""
    state = processes()
    count = state.num_processes
    local_items = items[state.process_index :: count]
    local_results = list(_run_alone(lambda: work(local_items))) if local_items else []
    results_by_process = gather([local_results])
    return [results_by_process[index % count][index // count] for index in range(len(items))]


def model_map(items: Sequence[T], work: Callable[[Sequence[T]], Sequence[R]], is_split: bool) -> list[R]:
    """Do as `distributed_map` for work that runs a model. If that is split, every process works on all the items."""
    if not is_split:
        return distributed_map(items, work)
    with lockstep():
        return list(work(items)) if items else []


def agreed_map(items: Sequence[T], work: Callable[[Sequence[T]], Sequence[R]]) -> list[R]:
    """Return `work(items)` for this process's own items.

    Processes in lockstep hold the same items, and deal them out. So a judge is asked once, and all hear one answer.
    """
    return distributed_map(items, work) if in_lockstep() else list(work(items))


def on_main(work: Callable[[], T]) -> T:
    """Run `work` in the first process alone. All of them get its result, or its DetoxError."""
    from accelerate.utils import broadcast_object_list

    outcome: Any = None
    if processes().is_main_process:
        try:
            outcome = _run_alone(work)
        except DetoxError as error:
            outcome = error
    (outcome,) = broadcast_object_list([outcome])
    if isinstance(outcome, DetoxError):
        raise outcome
    return outcome


def _launcher_flag(name: str) -> bool:
    from accelerate.utils import parse_flag_from_env

    return parse_flag_from_env(name)


@cache
def _destroy_group_at_exit() -> None:
    """Stop gloo's threads while Python still runs. One that frees its last tensor later aborts a finished job."""
    from torch import distributed

    def destroy_group() -> None:
        if distributed.is_initialized():
            distributed.destroy_process_group()

    atexit.register(destroy_group)


def _run_alone(work: Callable[[], T]) -> T:
    """Run work in which the other processes take no part, so that a model that it loads is not split."""
    token = _is_working_alone.set(True)
    try:
        with lockstep(False):
            return work()
    finally:
        _is_working_alone.reset(token)
