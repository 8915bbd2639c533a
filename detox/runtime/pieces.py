"""Frozen tensors that the processes split between them, and join again for each use.

FSDP needs every process in the same layer at the same time, which sampling cannot promise: one process's replies end
before another's. Here a process asks for the tensor that it needs, and one with nothing to do goes on answering until
all have finished. So `serve` must come before every other exchange between the processes.
"""

from itertools import count
from weakref import WeakValueDictionary

import torch
from torch import distributed

from detox.runtime.errors import DetoxError

_NOTHING = 2**62
_numbers = count()
_pieces: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()


class WeightShard:
    """This process's part of a tensor. All processes make their pieces in the same order."""

    def __init__(self, whole: torch.Tensor, device: torch.device) -> None:
        values, self._shape, self._dtype = whole.reshape(-1), whole.shape, whole.dtype
        size = -(-len(values) // distributed.get_world_size())
        mine = values[size * distributed.get_rank() :][:size]
        own = torch.zeros(size, dtype=whole.dtype, device=device)
        own[: len(mine)] = mine
        self._number = next(_numbers)
        self._own = _pieces[self._number] = own.view(torch.uint8)

    def materialize(self) -> torch.Tensor:
        while (number := _next_wanted(self._number, self._own.device)) != self._number:
            _joined(number)
        return _joined(number).view(self._dtype)[: self._shape.numel()].view(self._shape)


def serve(device: torch.device) -> None:
    """Answer the other processes until each of them has called this too."""
    while (number := _next_wanted(_NOTHING, device)) != _NOTHING:
        _joined(number)


def _next_wanted(mine: int, device: torch.device) -> int:
    """The lowest number goes first, so that a process which is behind in the model catches up with the others."""
    wanted = torch.tensor([mine], device=device)
    distributed.all_reduce(wanted, distributed.ReduceOp.MIN)
    return int(wanted)


def _joined(number: int) -> torch.Tensor:
    own = _pieces[number]
    try:
        whole = own.new_empty(distributed.get_world_size() * len(own))
    except torch.OutOfMemoryError:  # the others are waiting, so this cannot be tried again with a smaller batch
        raise DetoxError(
            "A GPU has no room to join one layer's weights. Lower optim.microbatch, or add GPUs."
        ) from None
    distributed.all_gather_single(whole, own)
    return whole
