"""The device, and the precision that it computes in. Light commands import this, so torch is imported lazily."""

from __future__ import annotations

import platform
from typing import TYPE_CHECKING, Literal

from detox.runtime.processes import processes

if TYPE_CHECKING:
    import torch

Precision = Literal["auto", "fp32", "bf16"]


def compute_dtype(precision: Precision = "auto") -> torch.dtype:
    """Return the dtype of a precision. `auto` is bf16 only on hardware that has instructions for it.

    Emulated bf16 is several times slower than fp32.
    """
    import torch

    if precision == "auto":
        precision = "bf16" if _has_native_bf16() else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def precision_of(dtype: torch.dtype) -> Precision:
    import torch

    return "bf16" if dtype == torch.bfloat16 else "fp32"


def describe_device() -> str:
    """Return the name of the GPU, or else that of the CPU with its number of threads."""
    import torch

    device_type = processes().device.type
    if device_type == "cuda":
        return torch.cuda.get_device_name()
    if device_type == "mps":
        return f"{torch.backends.mps.get_name()} (MPS)"
    if device_type != "cpu":
        return device_type.upper()
    cpu_name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    return f"{cpu_name}, {torch.get_num_threads()} threads"


def _has_native_bf16() -> bool:
    import torch

    device_type = processes().device.type
    if device_type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return device_type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
