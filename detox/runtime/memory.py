"""Managing memory: glibc's heap, the size of a batch on a GPU, and batches that do not fit one."""

from __future__ import annotations

import ctypes
import gc
import platform
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from detox.runtime.errors import DetoxError
from detox.runtime.processes import gather, in_lockstep

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
R = TypeVar("R")

NO_ROOM = (
    "The GPU ran out of memory on a single row. Set model.gradient_checkpointing or model.quantization, or split the "
    "weights between GPUs with train/accelerate/fsdp2.yaml."
)

_MAX_GPU_TOKENS = 2**16  # a batch of this many keeps any GPU busy, and a larger one only has more padding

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


def batch_bytes(device: torch.device) -> int:
    """Return the memory that one batch may take on a GPU. It is half of what is free, since needs are estimates."""
    import torch

    if device.type == "mps":
        return (torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()) // 2
    backend = torch.get_device_module(device)
    reserved_but_unused = backend.memory_reserved(device) - backend.memory_allocated(device)
    unreserved, _ = backend.mem_get_info(device)  # this leaves out what other processes hold
    half_of_free = (unreserved + reserved_but_unused) // 2
    return min(gather([half_of_free])) if in_lockstep() else half_of_free


def batch_tokens(device: torch.device, cpu_tokens: int, token_bytes: int) -> int:
    """Return the tokens in a batch: `cpu_tokens` on a CPU, and on a GPU as many as fit at `token_bytes` each.

    A GPU's count is a power of two, so that a small change in the free memory seldom changes the batches.
    """
    if device.type == "cpu":
        return cpu_tokens
    fitting = max(1, batch_bytes(device) // token_bytes)
    return min(_MAX_GPU_TOKENS, 2 ** (fitting.bit_length() - 1))


def retry_on_oom(batch: T, work: Callable[[T], R], halve: Callable[[T], Sequence[T]]) -> list[R]:
    """Return `[work(batch)]`. If the GPU runs out of memory, do the same for each half, and return all the results.

    `halve` returns a single part for a batch that cannot be split.
    """
    import torch

    try:
        return [work(batch)]
    except torch.OutOfMemoryError:
        if in_lockstep():  # the other processes are waiting inside the model
            raise DetoxError("A GPU of the split model ran out of memory. Resume on more GPUs.") from None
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
