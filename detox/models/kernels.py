"""Faster or more precise kernels for the same arithmetic. None of them changes a weight or what is saved."""

from typing import Any

import torch
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from detox.models.held import Held, whole

_PRIVATE_OPERATORS = ("_linear_pointwise", "_reorder_linear_weight", "_is_mkldnn_bf16_supported")
_AVX2_ONLY = torch.backends.cpu.get_cpu_capability() == "AVX2"


def has_onednn() -> bool:
    """Its operators are private to torch. Where a release lacks one, the public kernels do the work more slowly."""
    return torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in _PRIVATE_OPERATORS)


def onednn_linear(
    states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, then: str = "none"
) -> torch.Tensor:
    """`linear` through oneDNN, which on AMD processors is about twice as fast as torch's default for fp32."""
    approximation = "tanh" if then == "gelu" else ""
    return torch.ops.mkldnn._linear_pointwise(states.contiguous(), weight, bias, then, [], approximation)


def _product(states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """With AVX2 alone, oneDNN takes up to twice as long over a transposed weight, and torch's default does not."""
    if _AVX2_ONLY and not weight.is_contiguous():
        return torch.nn.functional.linear(states, weight, bias)
    return onednn_linear(states, weight, bias)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(weight)
        return _product(states, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _product(gradient, ctx.saved_tensors[0].T, None), None, None


def _suits_onednn(states: torch.Tensor, layer: Any) -> bool:
    weight = layer.weight
    trained = torch.is_grad_enabled() and any(part.requires_grad for part in layer.parameters())
    plain = states.is_cpu and states.dtype == weight.dtype == torch.float32 and states.numel() > 0
    plain = plain and not torch.compiler.is_compiling()
    return plain and not trained and not torch.is_autocast_enabled("cpu") and has_onednn()


class FastLinear(torch.nn.Linear):
    by_parts = False  # for the few rows of a sampling step, summing a weight and its update costs more than using each

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.by_parts and isinstance(self.weight, Held) and self.weight.form.parts:
            weight, (first, second, scale) = self.weight.form.parts
            first, second = first.to(input.dtype), (second * scale).to(input.dtype)
            return self._times(input, whole(weight, input.dtype)) + input @ first.T @ second.T
        return self._times(input, self.weight)

    def _times(self, input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if _suits_onednn(input, self):
            return _FrozenProduct.apply(input, weight, self.bias)
        return torch.nn.functional.linear(input, weight, self.bias)


class FastConv1D(Conv1D):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if _suits_onednn(x, self):
            return _FrozenProduct.apply(x, self.weight.T, self.bias)
        return super().forward(x)


class Head(FastLinear):
    """An fp32 output head that keeps its precision when it computes in bf16.

    All of GPT-2's logits lie near -100, where bf16 has steps of 0.5. So the part that all rows of the weight share
    is multiplied apart, in fp32.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not input.numel():
            return input.new_empty(*input.shape[:-1], self.out_features)
        if self.weight.dtype != torch.float32 or not torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        weight = self.weight if self.weight.requires_grad else whole(self.weight)
        shared = shared_row(weight)
        if weight.requires_grad:
            centred = weight - shared
        else:
            centred = torch.sub(weight, shared, out=torch.empty_like(weight, dtype=torch.bfloat16))
        logits = torch.nn.functional.linear(input, centred, self.bias)
        return logits.float().add_((input.float() * shared).sum(-1, keepdim=True))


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
