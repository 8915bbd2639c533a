"""Frozen tensors that the processes split between them, and gather again for each use.

FSDP needs every process in the same layer at the same time, which sampling cannot promise: one process's replies end
before another's. Here a process asks for the tensor that it needs, and one with nothing to do goes on answering until
all have finished. So `serve_shards` must come before every other exchange between the processes.
"""

import math
from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import distributed

from detox.runtime.errors import DetoxError

_NO_TENSOR = 2**62  # An idle process asks for this, which is above every tensor's id.
_tensor_ids = count()
_local_shards: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()


class WeightShard:
    """This process's part of a tensor. All processes must make their shards in the same order."""

    def __init__(self, tensor: torch.Tensor, device: torch.device) -> None:
        self._shape = tensor.shape
        self._dtype = tensor.dtype
        self._tensor_id = next(_tensor_ids)

        values = tensor.reshape(-1)
        shard_size = math.ceil(len(values) / distributed.get_world_size())
        start = shard_size * distributed.get_rank()
        local_values = values[start : start + shard_size]
        padded = torch.zeros(shard_size, dtype=tensor.dtype, device=device)
        padded[: len(local_values)] = local_values
        self._bytes = padded.view(torch.uint8)
        _local_shards[self._tensor_id] = self._bytes

    def materialize(self) -> torch.Tensor:
        """Gather the full tensor from all processes."""
        _serve_until(self._tensor_id, self._bytes.device)
        padded = _gather_bytes(self._tensor_id).view(self._dtype)
        return padded[: self._shape.numel()].view(self._shape)


def serve_shards(device: torch.device) -> None:
    """Answer the other processes until each of them has called this too."""
    _serve_until(_NO_TENSOR, device)


def _serve_until(wanted_id: int, device: torch.device) -> None:
    """Help to gather the tensors that other processes ask for, until it is the turn of `wanted_id`."""
    while True:
        # The lowest id goes first, so that a process which is behind in the model catches up with the others.
        lowest_wanted = torch.tensor([wanted_id], device=device)
        distributed.all_reduce(lowest_wanted, distributed.ReduceOp.MIN)
        next_id = int(lowest_wanted)
        if next_id == wanted_id:
            return
        _gather_bytes(next_id)


def _gather_bytes(tensor_id: int) -> torch.Tensor:
    shard = _local_shards[tensor_id]
    try:
        gathered = shard.new_empty(distributed.get_world_size() * len(shard))
    except torch.OutOfMemoryError:
        # The others are waiting, so this cannot be tried again with a smaller batch.
        raise DetoxError(
            "A GPU has no room to join one layer's weights. Lower optim.microbatch, or add GPUs."
        ) from None
    distributed.all_gather_single(gathered, shard)
    return gathered
