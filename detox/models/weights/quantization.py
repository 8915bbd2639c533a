"""QLoRA: the frozen matrices of a model's blocks in 4 or 8 bits, by bitsandbytes, which is imported only if used."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from peft.utils.integrations import dequantize_bnb_weight, get_bnb_param_type
from transformers.pytorch_utils import Conv1D

from detox.models.architectures import blocks, fused_mamba_layers, has_experts
from detox.models.settings import Quantization
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.extras import install_advice

BYTES_PER_WEIGHT = {"nf4": 0.5 + 4 / 64, "int8": 1.0}  # nf4 has an fp32 scale for each block of 64


def check_quantization() -> None:
    if not find_spec("bitsandbytes"):
        raise InputError(f"model.quantization needs bitsandbytes. {install_advice('quantization')}")


def quantize(
    model: Any, quantization: Quantization, read: Callable[[torch.Tensor], torch.Tensor], device: torch.device
) -> None:
    """Quantize a model that is on the host, in place and one weight at a time. `read` returns a weight's values."""
    from detox.models.weights.quantized_layers import nf4_weight, quantized_layer

    for name in _quantizable_layers(model):
        layer = model.get_submodule(name)
        model.set_submodule(name, quantized_layer(layer, read(layer.weight), quantization, device))
    # PEFT chooses its layers by these two.
    model.is_loaded_in_4bit = quantization == "nf4"
    model.is_loaded_in_8bit = quantization == "int8"

    # Fused experts are no linear layers, so their block dequantizes them as it runs.
    if quantization == "nf4":
        for experts in (module for name, module in model.named_modules() if name.endswith(".experts")):
            for key, weight in list(experts.named_parameters(recurse=False)):
                if weight.ndim == 3:
                    setattr(experts, key, nf4_weight(read(weight), device))
    elif has_experts(model):
        note("bitsandbytes has no 8-bit form of fused experts, so they stay as they are. nf4 quantizes them too.")


def _quantizable_layers(model: Any) -> list[str]:
    """Return the names of the blocks' linear layers, but not of routers or of those whose weight others read."""
    name_and_blocks = blocks(model)
    if name_and_blocks is None:
        raise InputError("model.quantization: this model's blocks were not found. Leave the setting out.")
    blocks_name, layers = name_and_blocks
    mamba_layers = fused_mamba_layers(model)
    names = []
    for name, layer in layers.named_modules(prefix=blocks_name):
        is_router = name.endswith(("gate", "router"))
        if isinstance(layer, torch.nn.Linear | Conv1D) and not is_router and layer not in mamba_layers:
            names.append(name)
    return names


def is_quantized(weight: torch.Tensor) -> bool:
    return bool(get_bnb_param_type(weight))


def is_quantized_layer(layer: Any) -> bool:
    """Return whether this is one of bitsandbytes' layers, which multiply by their quantized weight themselves."""
    return isinstance(layer, torch.nn.Linear) and is_quantized(layer.weight)


def parameter_count(model: Any) -> int:
    """Return the number of a model's parameters. Two 4-bit ones share an element of their tensor."""
    return sum(weight.numel() * (2 if get_bnb_param_type(weight) == "4bit" else 1) for weight in model.parameters())


def dequantized(weight: torch.Tensor) -> torch.Tensor:
    """Return the values of a 4-bit weight."""
    return dequantize_bnb_weight(weight)
