"""Faster or more precise kernels for the same arithmetic. None of them changes a weight or what is saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from detox.models.weights.lazy import LazyWeight, materialize

_PRIVATE_OPERATORS = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")
_AVX2_ONLY = torch.backends.cpu.get_cpu_capability() == "AVX2"
_IN_BF16 = WeakTensorKeyDictionary()  # by weight and then by kind of copy: its version, and the copy


def uses_onednn() -> bool:
    """With AVX2 alone, torch's default is faster. These operators are private, and a release may lack one."""
    is_wanted = torch.backends.mkldnn.is_available() and not _AVX2_ONLY
    return is_wanted and all(hasattr(torch.ops.mkldnn, name) for name in _PRIVATE_OPERATORS)


def onednn_linear(
    states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, then: str = "none"
) -> torch.Tensor:
    """`linear` through oneDNN, which on AMD with AVX-512 is about twice as fast as torch's default for fp32."""
    approximation = "tanh" if then == "gelu" else ""
    return torch.ops.mkldnn._linear_pointwise(states.contiguous(), weight, bias, then, [], approximation)


def _linear(states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Given a slice, such as each prompt's last state, torch repeats a frozen weight for each row of the batch.

    In bf16 on a CPU it really copies it, and 200 copies of a small model's head take 19 GB.
    """
    return torch.nn.functional.linear(states.contiguous(), weight, bias)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(weight)
        return onednn_linear(states, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return onednn_linear(gradient, ctx.saved_tensors[0].T, None), None, None


def _suits_onednn(states: torch.Tensor, layer: Any) -> bool:
    weight = layer.weight
    trained = torch.is_grad_enabled() and any(part.requires_grad for part in layer.parameters())
    plain = states.is_cpu and states.dtype == weight.dtype == torch.float32 and states.numel() > 0
    plain = plain and not torch.compiler.is_compiling()
    return plain and not trained and not torch.is_autocast_enabled("cpu") and uses_onednn()


def _rounded(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().bfloat16()


def _centred(weight: torch.Tensor) -> torch.Tensor:
    weight = materialize(weight)
    return torch.sub(weight, shared_row(weight), out=torch.empty_like(weight, dtype=torch.bfloat16))


def _is_rounded_once(weight: torch.Tensor) -> bool:
    """Autocast rounds a frozen weight again at each use, which on a CPU takes a tenth of a training step."""
    is_plain = weight.is_cpu and weight.dtype == torch.float32 and not isinstance(weight, LazyWeight)
    return is_plain and not weight.requires_grad and torch.is_autocast_enabled("cpu")


def _kept(weight: torch.Tensor, make: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    copies = _IN_BF16.setdefault(weight, {})
    if make not in copies or copies[make][0] != weight._version:
        copies[make] = weight._version, make(weight)
    return copies[make][1]


def forget_rounded_weights() -> None:
    _IN_BF16.clear()


class FastLinear(torch.nn.Linear):
    by_parts = False  # for the few rows of a sampling step, summing a weight and its update costs more than using each

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.by_parts and isinstance(self.weight, LazyWeight) and self.weight.form.parts:
            weight, (first, second, scale) = self.weight.form.parts
            first, second = first.to(input.dtype), (second * scale).to(input.dtype)
            return self._times(input, materialize(weight, input.dtype)) + input @ first.T @ second.T
        return self._times(input, self.weight)

    def _times(self, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if _suits_onednn(input, self):
            return _FrozenProduct.apply(input, weight, self.bias)
        if weight is self.weight and _is_rounded_once(weight):
            weight = _kept(weight, _rounded)
        return _linear(input, weight, self.bias)


class FastConv1D(Conv1D):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if _suits_onednn(x, self):
            return _FrozenProduct.apply(x, self.weight.T, self.bias)
        if _is_rounded_once(self.weight):
            return torch.nn.functional.linear(x, _kept(self.weight, _rounded).T, self.bias)
        return super().forward(x)


class Head(FastLinear):
    """An fp32 output head that keeps its precision when it computes in bf16.

    All of GPT-2's logits lie near -100, where bf16 has steps of 0.5. So the part that all rows of the weight share
    is multiplied apart, in fp32.
    """

    may_shift = False  # whether that part may be left out, which changes no probability

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not input.numel():
            return input.new_empty(*input.shape[:-1], self.out_features)
        if self.weight.dtype != torch.float32 or not torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        weight = self.weight if self.weight.requires_grad or _is_rounded_once(self.weight) else materialize(self.weight)
        if weight.requires_grad:
            centred = weight - shared_row(weight)
        else:
            centred = _kept(weight, _centred) if weight is self.weight else _centred(weight)
        logits = _linear(input, centred, self.bias)
        if self.may_shift:
            return logits
        return logits.float().add_((input.float() * shared_row(weight)).sum(-1, keepdim=True))


@contextmanager
def any_shift(head: Any, allowed: bool) -> Iterator[None]:
    """For a caller that wants only probabilities. A hook may put logits of its own beside the head's, unshifted."""
    head.may_shift = allowed and not head._forward_hooks
    try:
        yield
    finally:
        head.may_shift = False


def shared_row(weight: torch.Tensor) -> torch.Tensor:
    """About the mean of a head's rows. Taken from every row, it shifts all logits alike."""
    return weight.detach()[:: -(-len(weight) // 256)].mean(0)


def use_fast_kernels(model: Any) -> None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear:
            module.__class__ = Head if module is head else FastLinear
        elif type(module) is Conv1D:
            module.__class__ = FastConv1D
        elif type(module) is NewGELUActivation:  # the same function, spelled as eight operations
            model.set_submodule(name, torch.nn.GELU(approximate="tanh"))
