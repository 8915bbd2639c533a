"""Faster or more precise kernels for the same arithmetic. None of them changes a weight or what is saved."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from detox.models.weights.lora_update import add_separate_update

_PRIVATE_OPERATORS = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")
_AVX2_ONLY = torch.backends.cpu.get_cpu_capability() == "AVX2"
_ROWS_FOR_MEAN = 256


class _RoundedCopy(NamedTuple):
    version: int  # that the weight had when it was copied. Torch raises it at each change in place.
    tensor: torch.Tensor


_rounded_copies = WeakTensorKeyDictionary()  # by weight, and then by the function that made the copy


def uses_onednn() -> bool:
    """Return whether to multiply through oneDNN.

    With AVX2 alone, torch's default is faster. The operators are private, so a release of torch may lack one.
    """
    is_faster = torch.backends.mkldnn.is_available() and not _AVX2_ONLY
    return is_faster and all(hasattr(torch.ops.mkldnn, name) for name in _PRIVATE_OPERATORS)


def onednn_linear(
    states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str = "none"
) -> torch.Tensor:
    """Compute `linear` through oneDNN, which on AMD with AVX-512 is about twice as fast as torch's default for fp32."""
    approximation = "tanh" if activation == "gelu" else ""
    return torch.ops.mkldnn._linear_pointwise(states.contiguous(), weight, bias, activation, [], approximation)


def _linear(states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Compute `linear` on contiguous states.

    Given a slice, such as each prompt's last state, torch repeats a frozen weight for each row of the batch. In bf16 on
    a CPU it really copies it, and 200 copies of a small model's head take 19 GB.
    """
    return torch.nn.functional.linear(states.contiguous(), weight, bias)


class _FrozenLinear(torch.autograd.Function):
    """Computes `linear` through oneDNN, with a gradient for the input alone."""

    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(weight)
        return onednn_linear(states, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return onednn_linear(gradient, ctx.saved_tensors[0].T, None), None, None


def _suits_onednn(states: torch.Tensor, layer: Any) -> bool:
    """Return whether the layer is frozen, and multiplies these states in eager fp32 on a CPU that has oneDNN."""
    is_cpu_fp32 = states.is_cpu and states.dtype == layer.weight.dtype == torch.float32
    if not is_cpu_fp32 or states.numel() == 0 or torch.compiler.is_compiling():
        return False
    is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in layer.parameters())
    return not is_trained and not torch.is_autocast_enabled("cpu") and uses_onednn()


def _to_bf16(weight: torch.Tensor) -> torch.Tensor:
    return weight.detach().bfloat16()


def _to_centred_bf16(weight: torch.Tensor) -> torch.Tensor:
    return torch.sub(weight.detach(), mean_head_row(weight), out=torch.empty_like(weight, dtype=torch.bfloat16))


def _is_rounded_once(weight: torch.Tensor) -> bool:
    """Return whether to keep a bf16 copy of the weight.

    Autocast rounds a frozen weight again at each use, which on a CPU takes a tenth of a training step.
    """
    is_cpu_fp32 = weight.is_cpu and weight.dtype == torch.float32
    return is_cpu_fp32 and not weight.requires_grad and torch.is_autocast_enabled("cpu")


def _cached_copy(weight: torch.Tensor, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Return `convert(weight)`, which is computed again only after the weight has changed."""
    copies = _rounded_copies.setdefault(weight, {})
    if convert not in copies or copies[convert].version != weight._version:
        copies[convert] = _RoundedCopy(weight._version, convert(weight))
    return copies[convert].tensor


def forget_rounded_weights() -> None:
    """Free the bf16 copies of frozen weights."""
    _rounded_copies.clear()


class FastLinear(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return add_separate_update(self, input, self._multiply(input))

    def _multiply(self, input: torch.Tensor) -> torch.Tensor:
        if _suits_onednn(input, self):
            return _FrozenLinear.apply(input, self.weight, self.bias)
        if _is_rounded_once(self.weight):
            return _linear(input, _cached_copy(self.weight, _to_bf16), self.bias)
        return _linear(input, self.weight, self.bias)


class FastConv1D(Conv1D):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return add_separate_update(self, x, self._multiply(x))

    def _multiply(self, x: torch.Tensor) -> torch.Tensor:
        if _suits_onednn(x, self):
            return _FrozenLinear.apply(x, self.weight.T, self.bias)
        if _is_rounded_once(self.weight):
            return torch.nn.functional.linear(x, _cached_copy(self.weight, _to_bf16).T, self.bias)
        return super().forward(x)


class Head(FastLinear):
    """An fp32 output head that keeps its precision when it computes in bf16.

    All of GPT-2's logits lie near -100, where bf16 has steps of 0.5. So the part that all rows of the weight share
    is multiplied separately, in fp32.
    """

    may_shift = False  # whether that part may be left out, which shifts all logits and changes no probability

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not input.numel():
            return input.new_empty(*input.shape[:-1], self.out_features)
        if self.weight.dtype != torch.float32 or not torch.is_autocast_enabled(input.device.type):
            return super().forward(input)

        weight: torch.Tensor = self.weight
        if weight.requires_grad:
            centred = weight - mean_head_row(weight)
        elif _is_rounded_once(weight):
            centred = _cached_copy(weight, _to_centred_bf16)
        else:
            centred = _to_centred_bf16(weight)
        logits = _linear(input, centred, self.bias)
        if self.may_shift:
            return logits
        shift = (input.float() * mean_head_row(weight)).sum(-1, keepdim=True)
        return logits.float().add_(shift)


@contextmanager
def allowing_shift(head: Any, allowed: bool) -> Iterator[None]:
    """In this block the head may shift all its logits alike, for a caller that wants only probabilities."""
    # A hook may put logits of its own beside the head's, and those would not be shifted.
    head.may_shift = allowed and not head._forward_hooks
    try:
        yield
    finally:
        head.may_shift = False


def mean_head_row(weight: torch.Tensor) -> torch.Tensor:
    """Return roughly the mean of a head's rows. Subtracting it from every row shifts all logits alike."""
    stride = math.ceil(len(weight) / _ROWS_FOR_MEAN)
    return weight.detach()[::stride].mean(0)


def use_fast_kernels(model: Any) -> None:
    """Replace the model's linear layers, head and GELU by those of this module, in place."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear:
            module.__class__ = Head if module is head else FastLinear
        elif type(module) is Conv1D:
            module.__class__ = FastConv1D
        elif type(module) is NewGELUActivation:  # the same function, spelled as eight operations
            model.set_submodule(name, torch.nn.GELU(approximate="tanh"))
