"""Faster kernels for the same arithmetic. None of them changes a weight or what is saved."""

from typing import Any

import torch
from transformers.activations import NewGELUActivation


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(weight)
        return torch.ops.mkldnn._linear_pointwise(states.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient @ ctx.saved_tensors[0], None, None


class WideLinear(torch.nn.Linear):
    """The output head through oneDNN: the default CPU kernel is slow on a matrix as wide as a vocabulary."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        trained = torch.is_grad_enabled() and self.weight.requires_grad
        plain = input.is_cpu and input.dtype == self.weight.dtype == torch.float32
        if trained or not plain or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        return _FrozenProduct.apply(input, self.weight, self.bias)


def use_fast_kernels(model: Any) -> None:
    head = model.get_output_embeddings()
    if type(head) is torch.nn.Linear and torch.backends.mkldnn.is_available():
        head.__class__ = WideLinear
    for name, module in list(model.named_modules()):
        if type(module) is NewGELUActivation:  # the same function, spelled as eight operations
            model.set_submodule(name, torch.nn.GELU(approximate="tanh"))
