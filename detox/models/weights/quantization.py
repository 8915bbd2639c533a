"""Frozen weights in 4 or 8 bits, by bitsandbytes. Only the storage is quantized: the arithmetic is not."""

from collections.abc import Callable
from importlib.util import find_spec

import torch

from detox.models.no_remote_code import offline_bitsandbytes
from detox.models.settings import Quantization
from detox.runtime.errors import InputError

BYTES = {"nf4": (0.5, 4 / 64), "int8": (1.0, 0.0)}  # a weight's code, and its share of the scales, never sharded
_Read = Callable[[], torch.Tensor]


def check_quantization() -> None:
    if not find_spec("bitsandbytes"):
        raise InputError("model.quantization needs bitsandbytes. In the checkout, run `pip install '.[quantization]'`.")


def quantized(weight: torch.Tensor, kind: Quantization, keep: Callable[[torch.Tensor], _Read]) -> _Read:
    """Returns what reads the weight back, in its own dtype. `keep` stores the codes."""
    with offline_bitsandbytes():
        from bitsandbytes import functional

    shape, dtype, rows = weight.shape, weight.dtype, weight.flatten(0, -2).contiguous()
    if kind == "nf4":
        with offline_bitsandbytes():  # on a Mac, it asks at its first call
            codes, state = functional.quantize_4bit(rows, quant_type="nf4", blocksize=64)
        read = keep(codes)
        return lambda: functional.dequantize_4bit(read(), state).reshape(shape)
    codes, scales, _ = functional.int8_vectorwise_quant(rows.to(torch.float16))
    read = keep(codes)
    return lambda: functional.int8_vectorwise_dequant(read(), scales).to(dtype).view(shape)
