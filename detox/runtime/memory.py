"""Managing memory: glibc's heap, and batches that do not fit a GPU."""

import ctypes
import gc
import platform
from collections.abc import Callable, Sequence
from typing import TypeVar

from detox.runtime.errors import DetoxError

T = TypeVar("T")
R = TypeVar("R")

NO_ROOM = (
    "The GPU ran out of memory on a single row. Set model.gradient_checkpointing or model.quantization, or split the "
    "weights between GPUs with train/accelerate/fsdp2.yaml."
)

# The numbers of mallopt's parameters, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, which it otherwise hands back and faults in again page by page.

    That costs several times the arithmetic on a [tokens, vocabulary] tensor. The setting holds for the whole
    process, so only the commands make it.
    """
    _set_malloc_options({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1})


def return_freed_memory() -> None:
    """Have glibc hand large blocks back to the system as soon as they are freed.

    This suits weights that are materialized at each use. The gaps that they leave would outgrow the weights themselves.
    """
    _set_malloc_options({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**20})


def free_memory() -> None:
    """Release unused memory now. That includes models whose layers refer to each other, which Python collects late."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    if _has_glibc():
        # Its heap keeps the gaps that small tensors leave, such as an adapter's gradients.
        ctypes.CDLL(None).malloc_trim(0)


def retry_on_oom(batch: T, work: Callable[[T], R], halve: Callable[[T], Sequence[T]]) -> list[R]:
    """Return `[work(batch)]`. If the GPU runs out of memory, do the same for each half, and return all the results.

    `halve` returns a single part for a batch that cannot be split.
    """
    import torch

    try:
        return [work(batch)]
    except torch.OutOfMemoryError:
        parts = halve(batch)
        if len(parts) < 2:
            raise DetoxError(NO_ROOM) from None
    # The error holds the tensors of its frames, so they can be freed only after the `except` block.
    free_memory()
    results = []
    for part in parts:
        results += retry_on_oom(part, work, halve)
    return results


def split_in_half(rows: list[T]) -> list[list[T]]:
    """Return the two halves of a list, leaving out an empty one."""
    middle = len(rows) // 2
    return [half for half in (rows[:middle], rows[middle:]) if half]


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _set_malloc_options(options: dict[int, int]) -> None:
    if _has_glibc():
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
