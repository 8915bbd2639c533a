"""Changes that make a decoder's own copy of a model's layers faster. None of them writes to a shared weight."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.activations import SiLUActivation
from transformers.pytorch_utils import Conv1D

from detox.models.kernels import onednn_linear, uses_onednn

_ALIGNMENT = 256  # matrix kernels are slow on a width as odd as that of most vocabularies
_HEAD_ROWS = 2048  # a CPU multiplies this many rows of the head at a time, so that they stay in its cache
# The names of an MLP's first linear layer and of the activation after it, in GPT-2 and in Llama.
_ACTIVATED_LAYERS = (("c_fc", "act"), ("gate_proj", "act_fn"))

_Product = Callable[[torch.Tensor], torch.Tensor]


def can_pack_weights(dtype: torch.dtype) -> bool:
    """Return whether this CPU multiplies weights of this dtype through oneDNN."""
    return uses_onednn() and (dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())


def align_head(head: Any) -> None:
    """Pad the head to a width that suits a GPU's kernels."""
    width = head.out_features
    weight = head.weight
    if width % _ALIGNMENT:
        weight = torch.nn.functional.pad(weight, (0, 0, 0, -width % _ALIGNMENT))
    head.forward = lambda states: (states @ weight.T)[..., :width]


def split_head(head: Any, packed: bool) -> None:
    """Have the head multiply in slices that stay in a CPU's cache."""
    width = head.out_features
    slices = list(head.weight.split(_HEAD_ROWS))
    slices[-1] = torch.nn.functional.pad(slices[-1], (0, 0, 0, -width % _ALIGNMENT))
    products: list[_Product]
    if packed:
        products = [_packed_product(weight, None) for weight in slices]
    else:
        products = [partial(torch.nn.functional.linear, weight=weight) for weight in slices]
    head.forward = lambda states: torch.cat([product(states) for product in products], -1)[..., :width]


def pack_block(block: Any) -> None:
    """Pack each linear layer of a block for oneDNN, and fold the MLP's activation into the layer before it."""
    fused_activations = {}
    for linear_name, activation_name in _ACTIVATED_LAYERS:
        if not hasattr(block.mlp, linear_name):
            continue
        onednn_name = _onednn_activation(getattr(block.mlp, activation_name, None))
        if onednn_name:
            fused_activations[getattr(block.mlp, linear_name)] = onednn_name
            setattr(block.mlp, activation_name, torch.nn.Identity())
    for module in block.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            vars(module)["forward"] = _packed_product(weight, module.bias, fused_activations.get(module, "none"))


def use_fast_gelu(block: Any) -> None:
    """Replace a block's tanh GELU, if it has one, by a form that is twice as fast in fp32 on a CPU."""
    if _is_tanh_gelu(getattr(block.mlp, "act", None)):
        block.mlp.act.forward = _sigmoid_gelu


def _sigmoid_gelu(input: torch.Tensor) -> torch.Tensor:
    """Compute the tanh GELU by the identity (1 + tanh u) / 2 = sigmoid 2u."""
    scale = 2 * math.sqrt(2 / math.pi)
    slope = torch.addcmul(input.new_tensor(scale), input, input, value=0.044715 * scale)
    return slope.mul_(input).sigmoid_().mul_(input)


def _is_tanh_gelu(activation: Any) -> bool:
    return isinstance(activation, torch.nn.GELU) and activation.approximate == "tanh"


def _onednn_activation(activation: Any) -> str | None:
    """Return oneDNN's name for an activation, or None if it cannot be fused."""
    if _is_tanh_gelu(activation):
        return "gelu"
    if isinstance(activation, SiLUActivation):
        return "swish"
    return None


def _packed_product(weight: torch.Tensor, bias: torch.Tensor | None, activation: str = "none") -> _Product:
    """Lay the weight out for oneDNN once, which would otherwise be done at every call."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
    return partial(onednn_linear, weight=packed, bias=bias, activation=activation)
