"""Where a model's frozen weights are kept, in what form, and whether a faster copy of them is worth its memory."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from detox.models.architectures import OFFSET_LOGITS, REGULAR, blocks, logit_cap
from detox.models.kernels import FastLinear, shared_row
from detox.models.settings import Quantization
from detox.models.weights.lazy import Form, LazyWeight, materialize, replace_weights, seen_as, values_hash
from detox.models.weights.quantization import quantized
from detox.runtime.console import note
from detox.runtime.device import return_freed_memory
from detox.runtime.pieces import WeightShard
from detox.runtime.processes import processes, shards_weights

_CPU_COPY_BYTES = 2**31  # a fixed size, so that a resumed run computes as its first try did
_GPU_COPIES_SHARE, _GPU_WEIGHTS_SHARE = 0.6, 0.85  # of its memory. Activations need the rest.
Keep = Callable[[torch.Tensor], Callable[[], torch.Tensor]]  # stores a tensor, and returns what reads it back


def place_on_device(model: Any, quantization: Quantization | None = None) -> Any:
    """Move a model that was read on the host to this process's device. It keeps its dtype, and computes in fp32."""
    device, matrices = processes().device, _matrices(model)
    lowered = _quantizable(model, matrices) if quantization else set()
    keep = _sharded if shards_weights() else None if quantization or _fits_device(model) else _on_host

    def held(name: str, weight: torch.Tensor) -> torch.Tensor:
        if name not in matrices:
            return weight.to(device, torch.float32 if weight.is_floating_point() else None)
        weight = weight.detach()
        if quantization and name in lowered:
            read = quantized(weight.to(device), quantization, keep or _as_it_is)
        elif keep:
            read = keep(weight)
        else:
            return seen_as(weight.to(device), torch.float32)
        form = Form(read, partial(bytes, values_hash(weight)))
        if keep is not _on_host:  # which keeps those very pages, and any adapter that was merged into them
            _forget_pages(weight)
        return LazyWeight(form, torch.empty(weight.shape, device="meta"), torch.float32, device)

    model.stored_dtype = getattr(model, "stored_dtype", model.dtype)
    model.is_lean = bool(quantization or keep)
    if model.is_lean:
        return_freed_memory()
    for module in model.modules():
        module._buffers.update({key: one.to(device) for key, one in module._buffers.items() if one is not None})
    return replace_weights(model, held)


def _matrices(model: Any) -> set[str]:
    """The weights that are large enough to matter."""
    return {
        f"{path}.{key}"
        for path, module in model.named_modules()
        for key, weight in module.named_parameters(recurse=False)
        if (isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D) and weight.ndim == 2)
        or (path.endswith(".experts") and weight.ndim == 3)
    }


def _quantizable(model: Any, matrices: set[str]) -> set[str]:
    """As in QLoRA, the embeddings and the head stay as they are. So do routers and a vision tower."""
    name, _ = blocks(model) or ("", None)
    tables = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    inside = {one for one in matrices if one.startswith(name) and not one.endswith(("gate.weight", "router.weight"))}
    return {one for one in inside if all(model.get_parameter(one) is not table for table in tables)}


def _as_it_is(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    return lambda: tensor


def _sharded(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    return WeightShard(tensor, processes().device).materialize


def _on_host(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    return partial(tensor.contiguous().to, processes().device)


def _gpu_bytes() -> int | None:
    device = processes().device
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def _fits_device(model: Any) -> bool:
    total, size = _gpu_bytes(), sum(weight.nbytes for weight in model.parameters())
    if total is None or size + torch.cuda.memory_allocated() <= _GPU_WEIGHTS_SHARE * total:
        return True
    note(
        f"The {size / 2**30:.0f} GiB of {model.name_or_path} do not fit the GPU, so each layer is copied to it when "
        "it is needed. That is slow: train/accelerate/fsdp2.yaml splits the weights between several GPUs."
    )
    return False


def _forget_pages(weight: torch.Tensor) -> None:
    """transformers maps a checkpoint's file, and Linux counts each page that was read until the whole file is let go.

    Pages of a file are only dropped, and would be read from it again.
    """
    if sys.platform != "linux" or not weight.is_contiguous():
        return
    start = -(-weight.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    for line in Path("/proc/self/maps").read_bytes().splitlines() if start < end else ():
        addresses, _, _, _, inode = line.split()[:5]
        low, high = (int(address, 16) for address in addresses.split(b"-"))
        if low <= start and end <= high and int(inode):
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def read_on_host(model: Any) -> Any:
    """For writing a model out, in place. Whatever is then made of several weights at once takes no room on a GPU."""

    def moved(_: str, weight: torch.Tensor) -> torch.Tensor:
        form = Form(lambda: materialize(weight).cpu(), partial(values_hash, weight))
        return LazyWeight(form, weight, weight.dtype, torch.device("cpu"))

    return replace_weights(model, moved)


def is_compact(model: Any) -> bool:
    """Whether some weights exist only while they are used."""
    return any(isinstance(weight, LazyWeight) for weight in model.parameters())


def is_lean(model: Any) -> bool:
    """Whether no further copy of its weights is to be made."""
    return getattr(model, "is_lean", False)


def _copy_pays(model: Any, dtype: torch.dtype) -> bool:
    """A CPU that computes in the stored 16 bits has nothing to convert, and gains too little from a copy."""
    stored, count = getattr(model, "stored_dtype", model.dtype), sum(weight.numel() for weight in model.parameters())
    if total := _gpu_bytes():
        return 2 * count * max(stored.itemsize, dtype.itemsize) <= _GPU_COPIES_SHARE * total
    return 4 * count <= _CPU_COPY_BYTES and not stored == dtype == torch.bfloat16


def cast(model: Any, dtype: torch.dtype) -> Any:
    """Make every weight a plain tensor, in place. `model.to` would also round buffers such as rotary frequencies."""
    return replace_weights(model, lambda _, weight: materialize(weight, dtype))


def view_in(model: Any, dtype: torch.dtype) -> Any:
    """Have the model compute in `dtype`, in place and with no more memory."""
    matrices = _matrices(model)
    return replace_weights(model, lambda name, weight: (seen_as if name in matrices else materialize)(weight, dtype))


def compute_in(model: Any, dtype: torch.dtype) -> Any:
    """The same, with the weights converted once and for all where that pays."""
    model.is_lean = is_lean(model) or not _copy_pays(model, dtype)
    return (view_in if model.is_lean else cast)(model, dtype)


def for_sampling(model: Any, dtype: torch.dtype) -> Any:
    """Convert in place, for probabilities only: in bf16 the head is centred first, as `kernels.Head` explains."""
    layer, config = model.get_output_embeddings(), model.config
    is_exact = getattr(model, "stored_dtype", None) == dtype and config.model_type not in OFFSET_LOGITS
    can_shift = config.model_type in REGULAR and not logit_cap(config)
    if dtype != layer.weight.dtype == torch.float32 and can_shift and not is_exact:
        head = materialize(layer.weight)
        layer.weight = torch.nn.Parameter((head - shared_row(head)).to(dtype), requires_grad=False)
    for module in model.modules():
        if isinstance(module, FastLinear):
            module.by_parts = True
    return compute_in(model, dtype)
