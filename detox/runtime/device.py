"""The device, and the precision that it computes in."""

from __future__ import annotations

import ctypes
import gc
import platform
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, TypeVar

from detox.runtime.errors import DetoxError
from detox.runtime.processes import processes

if TYPE_CHECKING:
    import torch

Precision = Literal["auto", "fp32", "bf16"]
NO_ROOM = (
    "The GPU ran out of memory on a single row. Set model.gradient_checkpointing or model.quantization, or split the "
    "weights between GPUs with train/accelerate/fsdp2.yaml."
)
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # of mallopt
T = TypeVar("T")
R = TypeVar("R")


def compute_dtype(precision: Precision = "auto") -> torch.dtype:
    """bf16 only where the hardware has instructions for it: emulated, it is several times slower than fp32."""
    import torch

    if precision == "auto":
        kind = processes().device.type
        if kind == "cpu":
            abilities = torch.cpu.get_capabilities()
            native = bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))
        else:
            native = kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16" if native else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def describe_device() -> str:
    import torch

    if processes().device.type == "cuda":
        return torch.cuda.get_device_name()
    return f"{torch.cpu.get_capabilities().get('cpu_name', platform.machine())}, {torch.get_num_threads()} threads"


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, which it otherwise hands back and faults in again page by page.

    That costs several times the arithmetic on a [tokens, vocabulary] tensor. The setting holds for the whole
    process, so only the commands make it.
    """
    _tell_glibc({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1})


def return_freed_memory() -> None:
    """The opposite, for weights that are made whole at each use. Their gaps would outgrow the weights themselves."""
    _tell_glibc({_MMAP_MAX: 2**16, _MMAP_THRESHOLD: 2**20})


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"


def _tell_glibc(options: dict[int, int]) -> None:
    for option, value in options.items() if _has_glibc() else ():
        ctypes.CDLL(None).mallopt(option, value)


def free_memory() -> None:
    """Of models too whose layers refer to each other, which Python would otherwise collect at some later time."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    if _has_glibc():  # whose heap keeps the gaps of small tensors, such as an adapter's gradients
        ctypes.CDLL(None).malloc_trim(0)


def retry_on_oom(batch: T, work: Callable[[T], R], halve: Callable[[T], Sequence[T]]) -> list[R]:
    """`work(batch)` or, where a GPU runs out of memory, the same for each half. `halve` may return just one part."""
    import torch

    try:
        return [work(batch)]
    except torch.OutOfMemoryError:
        if len(parts := halve(batch)) < 2:
            raise DetoxError(NO_ROOM) from None
    free_memory()  # only here is the error gone, and with it the tensors of its frames
    return [result for part in parts for result in retry_on_oom(part, work, halve)]


def halves(rows: list[T]) -> list[list[T]]:
    return [part for part in (rows[: len(rows) // 2], rows[len(rows) // 2 :]) if part]


def precision_of(dtype: torch.dtype) -> Precision:
    import torch

    return "bf16" if dtype == torch.bfloat16 else "fp32"
