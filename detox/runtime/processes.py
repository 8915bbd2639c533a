"""Sharing work between Accelerate's processes."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from detox.runtime.errors import DetoxError, InputError
from detox.runtime.settings import whole_number_from

T = TypeVar("T")
R = TypeVar("R")
_apart = ContextVar("apart", default=False)  # whether this process is at work that the others do not share


def processes() -> Any:
    """Accelerate's view of this process: its device, its index and the number of processes."""
    from accelerate import PartialState
    from accelerate.utils import parse_flag_from_env

    # Only `Accelerator` reads this flag by itself. Without it, CPU processes would each run the whole job alone.
    state = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU"), timeout=_timeout())
    if state.backend == "gloo":
        _leave_at_exit()
    return state


def process_count() -> int:
    """Without importing torch where the launcher has started only one."""
    return processes().num_processes if os.environ.get("WORLD_SIZE", "1") != "1" else 1


@cache
def _leave_at_exit() -> None:
    """Stop gloo's threads while Python still runs. One that frees its last tensor later aborts a finished job."""
    from torch import distributed

    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def _timeout() -> timedelta:
    """How long a process waits for the others. The first may be writing a large checkpoint."""
    return timedelta(minutes=whole_number_from("DETOX_TIMEOUT_MINUTES", 60, 999_999))


def check_launch() -> None:
    """Refuse a launcher's setting that Accelerate would ignore, or that would give wrong weights."""
    from accelerate.utils import parse_flag_from_env as flag

    if flag("ACCELERATE_USE_DEEPSPEED") or flag("ACCELERATE_USE_MEGATRON_LM"):
        raise InputError("DeepSpeed and Megatron are not supported. Launch with a config from train/accelerate/.")
    if not flag("ACCELERATE_USE_FSDP"):
        return
    if os.environ.get("FSDP_VERSION") != "2" or flag("FSDP_CPU_RAM_EFFICIENT_LOADING"):
        raise InputError(
            "Each process reads its own part of the weights. Set fsdp_version to 2 and "
            "fsdp_cpu_ram_efficient_loading to false, as train/accelerate/fsdp2.yaml does."
        )


def under_fsdp() -> bool:
    from accelerate.utils import parse_flag_from_env

    return parse_flag_from_env("ACCELERATE_USE_FSDP") and processes().num_processes > 1


def shards_weights() -> bool:
    """Whether a model that is loaded now is split between the processes, which must then all be loading it."""
    return under_fsdp() and not _apart.get()


def _alone(work: Callable[[], T]) -> T:
    before = _apart.set(True)
    try:
        return work()
    finally:
        _apart.reset(before)


def _serve() -> None:
    if under_fsdp():
        from detox.runtime.pieces import serve

        serve(processes().device)


def gather(values: list[T]) -> list[T]:
    """The values of all processes, in their order."""
    from accelerate.utils import gather_object

    _serve()
    return gather_object(values)


def distributed_map(items: Sequence[T], work: Callable[[Sequence[T]], Sequence[R]]) -> list[R]:
    """`work(items)`, shared out. Each item is done once, and every process gets all the results, in order."""
    state = processes()
    count = state.num_processes
    mine = items[state.process_index :: count]
    shares = gather([list(_alone(lambda: work(mine))) if mine else []])
    return [shares[index % count][index // count] for index in range(len(items))]


def on_main(work: Callable[[], T]) -> T:
    """Run `work` in the first process alone. All of them get its result, or its DetoxError."""
    from accelerate.utils import broadcast_object_list

    outcome: list[Any] = [None]
    if processes().is_main_process:
        try:
            outcome = [_alone(work)]
        except DetoxError as error:
            outcome = [error]
    _serve()
    (result,) = broadcast_object_list(outcome)
    if isinstance(result, DetoxError):
        raise result
    return result
