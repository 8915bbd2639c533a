"""Frozen weights that are kept in a compact form, and made whole only for the operation that reads them.

The form may be 16 bits where the arithmetic has 32, a quantized one, one process's piece, or the base's weight
beside a LoRA update. To the model such a weight is a tensor like any other, so no architecture needs code of its own.
"""

import copy
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten
# A backward pass keeps the results of these. They stay compact, or it would keep every layer's whole weight.
_VIEWS = (_aten.t.default, _aten.transpose.int, _aten.permute.default, _aten.select.int)
Factors = tuple[torch.Tensor, torch.Tensor, float]  # A, B and s of an update s * B @ A


def values_hash(tensor: torch.Tensor) -> bytes:
    """Of the values alone, so that the dtype in memory does not change it."""
    if isinstance(tensor, LazyWeight):
        return tensor.form.hash()
    hashed = hashlib.sha256()
    for part in tensor.detach().reshape(-1).split(2**20):
        hashed.update(part.to("cpu", torch.float32).numpy().data)
    return hashed.digest()


@dataclass(frozen=True)
class Form:
    read: Callable[[], torch.Tensor]  # the whole weight, in any dtype
    hash: Callable[[], bytes]  # of the values that it stands for
    stored: torch.Tensor | None = None  # what `read` returns, where that is simply kept
    parts: tuple[torch.Tensor, Factors] | None = None  # the weight and the update of which it is the sum


class LazyWeight(torch.Tensor):
    form: Form
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: type, form: Form, like: torch.Tensor, dtype: torch.dtype, device: torch.device) -> "LazyWeight":
        made: Any = torch.Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=dtype, device=device)
        made.form = form
        return made

    def __init__(self, *_: Any) -> None:
        pass

    def __deepcopy__(self, memo: Any) -> "LazyWeight":
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Held({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, (first, *rest) = kwargs or {}, args
        if func._schema.is_mutable and isinstance(first, LazyWeight):
            raise RuntimeError("This frozen weight is kept in a compact form, and cannot be changed in place.")
        if func in (_aten.detach.default, _aten.alias.default):
            return LazyWeight(first.form, first, first.dtype, first.device)
        if func is _aten._to_copy.default and kwargs.get("device", first.device) == first.device:
            return LazyWeight(first.form, first, kwargs.get("dtype", first.dtype), first.device)
        if func in _VIEWS:
            like = func(torch.empty_strided(first.shape, first.stride(), device="meta"), *rest)
            form = Form(lambda: func(first.form.read(), *rest), lambda: first.form.hash() + repr((func, rest)).encode())
            return LazyWeight(form, like, first.dtype, first.device)
        if func is _aten.embedding.default:
            return func(first.form.read(), *rest, **kwargs).to(first.dtype)
        args, kwargs = tree_map_only(LazyWeight, materialize, (args, kwargs))
        return func(*args, **kwargs)


def materialize(weight: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """As a plain tensor, which may share its memory."""
    return (weight.form.read() if isinstance(weight, LazyWeight) else weight.detach()).to(dtype or weight.dtype)


def seen_as(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """In another dtype, with no more memory."""
    if not isinstance(weight, LazyWeight):
        stored = weight.detach()
        form = Form(lambda: stored, lambda: values_hash(stored), stored)
    else:
        form = weight.form
    is_plain = form.stored is not None and form.stored.dtype == dtype
    return form.read() if is_plain else LazyWeight(form, weight, dtype, weight.device)


def replace_weights(model: Any, new: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """In place, one at a time. Tied weights stay tied, and another model that shares a weight keeps the old one."""
    owners: dict[int, list[tuple[str, Any, str]]] = {}
    for name, module, key in _places(model):
        owners.setdefault(id(module._parameters[key]), []).append((name, module, key))
    for places in owners.values():
        name, module, key = places[0]
        made = torch.nn.Parameter(new(name, module._parameters[key]).detach(), requires_grad=False)
        for _, module, key in places:
            module._parameters[key] = made
    return model


def _places(model: Any) -> Iterator[tuple[str, Any, str]]:
    for path, module in model.named_modules():
        for key, weight in module._parameters.items():
            if weight is not None:
                yield f"{path}.{key}".removeprefix("."), module, key


def sharing_weights(model: Any) -> Any:
    """A copy of the model's layers around the same weights."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
