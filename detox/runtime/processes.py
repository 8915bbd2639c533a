"""Sharing work between Accelerate's processes."""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

from detox.runtime.errors import DetoxError, InputError
from detox.runtime.settings import whole_number_from

T = TypeVar("T")
R = TypeVar("R")


def processes() -> Any:
    """Accelerate's view of this process: its device, its index and the number of processes."""
    from accelerate import PartialState
    from accelerate.utils import parse_flag_from_env

    # Only `Accelerator` reads this flag by itself. Without it, CPU processes would each run the whole job alone.
    state = PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU"), timeout=_timeout())
    if state.backend == "gloo":
        _leave_at_exit()
    return state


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
            "Each process needs the whole base, to sample from. Set fsdp_version to 2 and "
            "fsdp_cpu_ram_efficient_loading to false, as train/accelerate/fsdp2.yaml does."
        )
    if processes().device.type == "cpu":
        raise InputError("The launcher asks for FSDP, which Accelerate uses only on GPUs. Launch with another config.")


def distributed_map(items: Sequence[T], work: Callable[[Sequence[T]], Sequence[R]]) -> list[R]:
    """`work(items)`, shared out. Each item is done once, and every process gets all the results, in order."""
    from accelerate.utils import gather_object

    state = processes()
    count = state.num_processes
    mine = items[state.process_index :: count]
    shares = gather_object([list(work(mine)) if mine else []])
    return [shares[index % count][index // count] for index in range(len(items))]


def on_main(work: Callable[[], T]) -> T:
    """Run `work` in the first process alone. All of them get its result, or its DetoxError."""
    from accelerate.utils import broadcast_object_list

    outcome: list[Any] = [None]
    if processes().is_main_process:
        try:
            outcome = [work()]
        except DetoxError as error:
            outcome = [error]
    (result,) = broadcast_object_list(outcome)
    if isinstance(result, DetoxError):
        raise result
    return result
