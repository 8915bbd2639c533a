"""Frozen weights that are kept in a compact form, and materialized only for the operation that reads them.

The form may be 16 bits where the arithmetic has 32, a quantized one, one process's shard, or the base's weight
beside a LoRA update. To the model such a weight is a tensor like any other, so no architecture needs code of its own.
"""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
# A backward pass keeps the results of these operators. They stay lazy, or it would keep every layer's full weight.
_VIEW_OPERATORS = (_aten.t.default, _aten.transpose.int, _aten.permute.default, _aten.select.int)
_HASHED_VALUES_AT_ONCE = 2**20


class LoraSum(NamedTuple):
    """The weight base + scale * b @ a."""

    base: torch.Tensor
    a: torch.Tensor
    b: torch.Tensor
    scale: float


@dataclass(frozen=True)
class WeightSource:
    """Where a lazy weight's values come from."""

    read: Callable[[], torch.Tensor]  # returns the full weight, in any dtype
    hash: Callable[[], bytes]  # returns a hash of the values that it stands for
    stored: torch.Tensor | None = None  # what `read` returns, if that is simply kept in memory
    lora_sum: LoraSum | None = None  # the terms that `read` adds up, if it does


class LazyWeight(torch.Tensor):
    """A read-only tensor that holds no values, and reads them from its source whenever an operator needs them."""

    source: WeightSource
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type, source: WeightSource, like: torch.Tensor, dtype: torch.dtype, device: torch.device
    ) -> "LazyWeight":
        """`like` gives the shape and the strides."""
        weight: Any = torch.Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=dtype, device=device)
        weight.source = source
        return weight

    def __init__(self, *_: Any) -> None:
        pass

    def __deepcopy__(self, memo: Any) -> "LazyWeight":
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyWeight({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        operand, *other_args = args
        if func._schema.is_mutable and isinstance(operand, LazyWeight):
            raise RuntimeError("This frozen weight is kept in a compact form, and cannot be changed in place.")
        if func in (_aten.detach.default, _aten.alias.default):
            return LazyWeight(operand.source, operand, operand.dtype, operand.device)
        if func is _aten._to_copy.default and kwargs.get("device", operand.device) == operand.device:
            return LazyWeight(operand.source, operand, kwargs.get("dtype", operand.dtype), operand.device)
        if func in _VIEW_OPERATORS:
            return _lazy_view(operand, func, other_args)
        if func is _aten.embedding.default:  # only the rows that are looked up are converted
            return func(operand.source.read(), *other_args, **kwargs).to(operand.dtype)
        args, kwargs = tree_map_only(LazyWeight, materialize, (args, kwargs))
        return func(*args, **kwargs)


def _lazy_view(weight: LazyWeight, operator: Any, args: Sequence[Any]) -> LazyWeight:
    like = operator(torch.empty_strided(weight.shape, weight.stride(), device="meta"), *args)
    source = WeightSource(
        read=lambda: operator(weight.source.read(), *args),
        hash=lambda: weight.source.hash() + repr((operator, args)).encode(),
    )
    return LazyWeight(source, like, weight.dtype, weight.device)


def values_hash(tensor: torch.Tensor) -> bytes:
    """Return a hash of the values alone, which the dtype in memory does not change."""
    if isinstance(tensor, LazyWeight):
        return tensor.source.hash()
    hasher = hashlib.sha256()
    for part in tensor.detach().reshape(-1).split(_HASHED_VALUES_AT_ONCE):
        hasher.update(part.to("cpu", torch.float32).numpy().data)
    return hasher.digest()


def materialize(weight: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return the weight as a plain tensor, which may share its memory."""
    tensor = weight.source.read() if isinstance(weight, LazyWeight) else weight.detach()
    return tensor.to(dtype or weight.dtype)


def lazy_cast(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the weight in another dtype, with no more memory. It is a plain tensor if it is stored in that dtype."""
    if isinstance(weight, LazyWeight):
        source = weight.source
    else:
        stored = weight.detach()
        source = WeightSource(read=lambda: stored, hash=lambda: values_hash(stored), stored=stored)
    if source.stored is not None and source.stored.dtype == dtype:
        return source.stored
    return LazyWeight(source, weight, dtype, weight.device)


class _Slot(NamedTuple):
    """A place in a model that holds a weight."""

    name: str  # within the model
    module: Any
    key: str  # within the module


def replace_weights(model: Any, convert: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """Replace each weight by a frozen `convert(name, weight)`, in place and one at a time. Return the model.

    Tied weights stay tied, and another model that shares a weight keeps the old one.
    """
    slots_by_weight: dict[int, list[_Slot]] = {}
    for slot in _slots(model):
        slots_by_weight.setdefault(id(slot.module._parameters[slot.key]), []).append(slot)
    for tied_slots in slots_by_weight.values():
        name, module, key = tied_slots[0]
        replacement = torch.nn.Parameter(convert(name, module._parameters[key]).detach(), requires_grad=False)
        for slot in tied_slots:
            slot.module._parameters[slot.key] = replacement
    return model


def _slots(model: Any) -> Iterator[_Slot]:
    for path, module in model.named_modules():
        for key, weight in module._parameters.items():
            if weight is not None:
                yield _Slot(f"{path}.{key}".removeprefix("."), module, key)


def sharing_weights(model: Any) -> Any:
    """Return a copy of the model's layers around the same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
