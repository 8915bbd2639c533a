"""Frozen weights in 4 or 8 bits, by bitsandbytes. Only the storage is quantized: the arithmetic is not."""

from collections.abc import Callable
from importlib.util import find_spec

import torch

from detox.models.no_remote_code import offline_bitsandbytes
from detox.models.settings import Quantization
from detox.runtime.errors import InputError

_NF4_BLOCK_SIZE = 64
# The bytes that one weight takes: those of its code, and its share of the scales, which are never sharded.
BYTES = {"nf4": (0.5, 4 / _NF4_BLOCK_SIZE), "int8": (1.0, 0.0)}

ReadTensor = Callable[[], torch.Tensor]
StoreTensor = Callable[[torch.Tensor], ReadTensor]  # stores a tensor, and returns the function that reads it back


def check_quantization() -> None:
    if not find_spec("bitsandbytes"):
        raise InputError("model.quantization needs bitsandbytes. In the checkout, run `pip install '.[quantization]'`.")


def quantize(weight: torch.Tensor, quantization: Quantization, store: StoreTensor) -> ReadTensor:
    """Quantize a weight and `store` its codes. Return a function that reads it back, in its own dtype."""
    with offline_bitsandbytes():
        from bitsandbytes import functional  # an optional dependency

    # The returned function must not refer to `weight`, which would keep it in memory.
    shape = weight.shape
    dtype = weight.dtype
    matrix = weight.flatten(0, -2).contiguous()
    if quantization == "nf4":
        with offline_bitsandbytes():  # on a Mac, it asks the Hub at its first call
            codes, state = functional.quantize_4bit(matrix, quant_type="nf4", blocksize=_NF4_BLOCK_SIZE)
        read_codes = store(codes)
        return lambda: functional.dequantize_4bit(read_codes(), state).reshape(shape)
    codes, scales, _ = functional.int8_vectorwise_quant(matrix.to(torch.float16))
    read_codes = store(codes)
    return lambda: functional.int8_vectorwise_dequant(read_codes(), scales).to(dtype).view(shape)
