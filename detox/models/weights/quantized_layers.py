"""bitsandbytes' layers, for models that share them. Importing this imports that optional dependency."""

from typing import Any, Self

import torch
from transformers.pytorch_utils import Conv1D

from detox.models.no_remote_code import offline_bitsandbytes
from detox.models.settings import Quantization
from detox.models.weights.lora_update import add_separate_update

with offline_bitsandbytes():
    import bitsandbytes as bnb

_OUTLIER_THRESHOLD = 6.0  # LLM.int8() multiplies larger activations in 16 bits. This is transformers' default too.


class _QuantizedLayer(torch.nn.Module):
    def train(self, mode: bool = True) -> Self:
        """Stay in training mode, so that the policy and its reference compute alike.

        Outside it, bitsandbytes takes other kernels on a CPU, and repacks a 4-bit weight into a form with no gradient.
        """
        return self

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        if torch.is_autocast_enabled(states.device.type):
            states = states.to(torch.get_autocast_dtype(states.device.type))
        self.compute_dtype = states.dtype  # bitsandbytes would keep that of the first call
        return add_separate_update(self, states, super().forward(states))


class Linear4bit(_QuantizedLayer, bnb.nn.Linear4bit):
    pass


class Linear8bit(_QuantizedLayer, bnb.nn.Linear8bitLt):
    pass


class _SharedState(bnb.MatmulLtState):
    """The state of an 8-bit layer holds its weight, which a copy of the layer must share."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def quantized_layer(layer: Any, weight: torch.Tensor, quantization: Quantization, device: torch.device) -> Any:
    """Return bitsandbytes' layer in place of a Linear or a Conv1D whose weight has these values."""
    outputs, inputs = layer.weight.shape  # of the whole layer, of which `weight` may be this process's slice
    if isinstance(layer, Conv1D):
        inputs, outputs = layer.weight.shape
        weight = weight.T
    quantized: Any
    if quantization == "nf4":
        quantized = Linear4bit(inputs, outputs, bias=False, device="meta")
        quantized.weight = nf4_weight(weight, device)
    else:
        quantized = Linear8bit(inputs, outputs, bias=False, has_fp16_weights=False, device="meta")
        quantized.weight = bnb.nn.Int8Params(weight.detach().cpu(), requires_grad=False).to(device)
        quantized.state = _SharedState()
        quantized.state.has_fp16_weights = False
        quantized.state.threshold = _OUTLIER_THRESHOLD
        quantized.init_8bit_state()
    quantized.bias = layer.bias
    quantized.source_cls = type(layer)  # as transformers records it
    return quantized


def nf4_weight(weight: torch.Tensor, device: torch.device) -> torch.nn.Parameter:
    with offline_bitsandbytes():  # on a Mac, it asks the Hub at its first call
        return bnb.nn.Params4bit(weight.detach(), quant_type="nf4", compress_statistics=False).to(device)
