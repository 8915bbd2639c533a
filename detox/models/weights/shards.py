"""Trained weights that FSDP or tensor parallelism has split between the processes.

All processes must make these calls together.
"""

from collections.abc import Iterable

import torch
from torch.distributed.tensor import DTensor, distribute_tensor


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return the full tensor, whether or not it is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return this process's shard, or all of a tensor that is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def by_sharding(weights: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Return the whole weights and the sharded ones as two lists, less an empty one. No torch operation takes both."""
    whole: list[torch.Tensor] = []
    sharded: list[torch.Tensor] = []
    for weight in weights:
        (sharded if isinstance(weight, DTensor) else whole).append(weight)
    return [group for group in (whole, sharded) if group]


def placed_like(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return a full tensor on the device of `like`, sharded as that is."""
    if isinstance(like, DTensor):
        return distribute_tensor(tensor.to(like.device), like.device_mesh, like.placements)
    return tensor.to(like.device)
