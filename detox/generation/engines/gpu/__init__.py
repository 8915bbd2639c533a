"""The Triton kernels for a CUDA GPU. Triton comes with torch's CUDA builds only, so they are imported late."""

from functools import cache

import torch

from detox.runtime.console import note
from detox.runtime.errors import first_line_of
from detox.runtime.processes import gather, in_lockstep


def can_run_kernels(device: torch.device) -> bool:
    """Return whether Triton works on this device. Processes that split a model must draw alike, and so all need it."""
    if device.type != "cuda":
        return False
    return _triton_works_everywhere(device) if in_lockstep() else _triton_works(device)


@cache
def _triton_works_everywhere(device: torch.device) -> bool:
    return all(gather([_triton_works(device)]))


@cache
def _triton_works(device: torch.device) -> bool:
    """Try a kernel. If it fails, say so."""
    try:
        from detox.generation.engines.gpu.draw import draw_in_one_kernel

        draw_in_one_kernel(torch.zeros(1, 2, device=device), 1.0, torch.zeros(1, dtype=torch.long, device=device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a missing package, compiler or header each has its own kind of error
        note(
            f"Triton cannot compile for this GPU, so sampling goes on without it, and is slower: {first_line_of(error)}"
        )
        return False
    return True
