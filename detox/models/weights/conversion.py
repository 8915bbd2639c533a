"""Blocks that convert their frozen matrices only while they run, so that no converted copy of a whole model exists.

That is how weights that are stored in 16 bits compute in fp32, how weights on the host reach a GPU, and how a LoRA
update is summed with its weight. A block's own code sees plain tensors, so no architecture needs code of its own.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from detox.models.weights.lora_update import LoraUpdate, update_of
from detox.models.weights.quantization import dequantized, is_quantized, is_quantized_layer
from detox.models.weights.sharing import Slot, slots

_ReadWeight = Callable[[], torch.Tensor]


class ConvertingBlock(torch.nn.Module):
    """A mixin for one of transformers' blocks."""

    converted_slots: list[Slot]
    compute_dtype: torch.dtype
    compute_device: torch.device
    gradient_checkpointing: bool

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            readers_by_base: dict[int, _ReadWeight] = {}
            for slot in self.converted_slots:
                dtype = _dtype_of_product(slot, self.compute_dtype, self.compute_device)
                read = partial(_converted, slot.weight, _summed_update(slot), dtype, self.compute_device)
                stored = slot.weight
                stack.callback(slot.put, stored)
                slot.put(read())
                if slot.weight is not stored:
                    readers_by_base[_base_id(slot.weight)] = read
            is_checkpointed = self.gradient_checkpointing and self.training
            if torch.is_grad_enabled() and not is_checkpointed:  # a checkpointed block saves nothing anyway
                stack.enter_context(_converting_again_in_backward(readers_by_base))
            return super().forward(*args, **kwargs)


def converted_weight(slot: Slot, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a slot's weight as a plain tensor, with any update summed into it. It may be the weight itself."""
    return _converted(slot.weight, _summed_update(slot), dtype, device)


def convertible_names(model: Any) -> set[str]:
    """Return the names of the weights that a block can convert. They are nearly all of a large model."""
    weights = {slot.weight for block in _blocks(model) for slot in slots(block) if slot.weight.ndim > 1}
    return {slot.name for slot in slots(model) if slot.weight in weights}


def convert_while_running(model: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Have each block compute in `dtype` on `device`. One whose weights need no conversion becomes a plain block."""
    for block in _blocks(model):
        plain_class = type(block).__bases__[1] if isinstance(block, ConvertingBlock) else type(block)
        block.converted_slots = list(_slots_to_convert(block, dtype, device))
        block.__class__ = _converting_class(plain_class) if block.converted_slots else plain_class
        block.compute_dtype = dtype
        block.compute_device = device


@cache
def _converting_class(block_class: type) -> type:
    # It keeps the name, by which transformers and Accelerate recognize a block.
    return type(block_class.__name__, (ConvertingBlock, block_class), {})


def _blocks(module: Any) -> Iterator[Any]:
    """Yield the blocks of the language model and of any vision tower, but none that lies inside another."""
    for child in module.children():
        if isinstance(child, GradientCheckpointingLayer):
            yield child
        else:
            yield from _blocks(child)


def _slots_to_convert(block: Any, dtype: torch.dtype, device: torch.device) -> Iterator[Slot]:
    for slot in slots(block):
        weight = slot.weight
        if is_quantized_layer(slot.layer):
            continue
        is_ready = weight.dtype == dtype and weight.device.type == device.type and _summed_update(slot) is None
        if not is_ready and (weight.is_floating_point() or is_quantized(weight)):
            yield slot


def _summed_update(slot: Slot) -> LoraUpdate | None:
    update = update_of(slot.layer) if slot.key == "weight" else None
    return None if update is None or update.is_applied_separately else update


def _dtype_of_product(slot: Slot, dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return the dtype to convert to. Autocast would make a second copy of a linear layer, and keep it for backward."""
    if isinstance(slot.layer, torch.nn.Linear | Conv1D) and torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return dtype


def _converted(
    weight: torch.Tensor, update: LoraUpdate | None, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    if is_quantized(weight):
        weight = dequantized(weight)
    if update is not None:
        weight = update.added_to(weight)
    return weight.to(device, dtype)


def _converting_again_in_backward(readers_by_base: dict[int, _ReadWeight]) -> AbstractContextManager[Any]:
    """Have autograd save the way to make a converted weight, or any view of one, and not its values."""

    def pack(tensor: torch.Tensor) -> _ReadWeight:
        read = readers_by_base.get(_base_id(tensor))
        if read is None:
            saved = tensor.detach()
            return lambda: saved
        view = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: read().as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda read: read())


def _base_id(tensor: torch.Tensor) -> int:
    """Return a number that a tensor shares with its views."""
    return id(tensor if tensor._base is None else tensor._base)
