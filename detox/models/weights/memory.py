"""Where a model's frozen weights are kept, in what form, and whether a faster copy of them is worth its memory."""

import ctypes
import mmap
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from detox.models.architectures import OFFSET_LOGITS_ARCHITECTURES, STANDARD_ARCHITECTURES, blocks, logit_cap
from detox.models.kernels import FastLinear, mean_head_row
from detox.models.settings import Quantization
from detox.models.weights.lazy import LazyWeight, WeightSource, lazy_cast, materialize, replace_weights, values_hash
from detox.models.weights.quantization import ReadTensor, StoreTensor, quantize
from detox.runtime.console import note
from detox.runtime.memory import return_freed_memory
from detox.runtime.processes import processes, shards_weights
from detox.runtime.shards import WeightShard

_CPU_COPY_BYTES = 2**31  # a fixed size, so that a resumed run computes as its first try did
# The shares of a GPU's memory that the weights may take, alone and with their copies. Activations need the rest.
_GPU_WEIGHTS_SHARE = 0.85
_GPU_COPIES_SHARE = 0.6


def place_on_device(model: Any, quantization: Quantization | None = None) -> Any:
    """Move a model that was read on the host to this process's device. It keeps its dtype, and computes in fp32."""
    device = processes().device
    matrices = _matrix_names(model)
    quantizable = _quantizable_names(model, matrices) if quantization else set()
    store = _choose_storage(model, quantization)

    def place(name: str, weight: torch.Tensor) -> torch.Tensor:
        if name not in matrices:
            return weight.to(device, torch.float32 if weight.is_floating_point() else None)
        weight = weight.detach()
        if quantization and name in quantizable:
            read = quantize(weight.to(device), quantization, store or _store_in_place)
        elif store:
            read = store(weight)
        else:
            return lazy_cast(weight.to(device), torch.float32)
        original_hash = values_hash(weight)
        if store is not _store_on_host:  # which keeps those very pages, and any adapter that was merged into them
            _release_mapped_pages(weight)
        source = WeightSource(read, hash=lambda: original_hash)
        return LazyWeight(source, torch.empty(weight.shape, device="meta"), torch.float32, device)

    model.stored_dtype = getattr(model, "stored_dtype", model.dtype)
    model.is_short_of_memory = bool(quantization or store)
    if model.is_short_of_memory:
        return_freed_memory()
    for module in model.modules():
        for key, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[key] = buffer.to(device)
    return replace_weights(model, place)


def _matrix_names(model: Any) -> set[str]:
    """Return the names of the weights that are large enough to matter."""
    names = set()
    for path, module in model.named_modules():
        is_layer = isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D)
        is_experts = path.endswith(".experts")
        for key, weight in module.named_parameters(recurse=False):
            if (is_layer and weight.ndim == 2) or (is_experts and weight.ndim == 3):
                names.add(f"{path}.{key}")
    return names


def _quantizable_names(model: Any, matrices: set[str]) -> set[str]:
    """Return the matrices to quantize. As in QLoRA, not the embeddings or the head. Nor routers or a vision tower."""
    blocks_name, _ = blocks(model) or ("", None)
    embeddings = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    names = set()
    for name in matrices:
        if not name.startswith(blocks_name) or name.endswith(("gate.weight", "router.weight")):
            continue
        weight = model.get_parameter(name)
        if weight is not embeddings and weight is not head:
            names.add(name)
    return names


def _choose_storage(model: Any, quantization: Quantization | None) -> StoreTensor | None:
    """Return how to store the model's matrices, or None if they simply go to the device."""
    if shards_weights():
        return _store_sharded
    if quantization or _fits_device(model):
        return None
    note(
        f"The {_weight_bytes(model) / 2**30:.0f} GiB of {model.name_or_path} do not fit the GPU, so each layer is "
        "copied to it when it is needed. That is slow: train/accelerate/fsdp2.yaml splits the weights between several "
        "GPUs."
    )
    return _store_on_host


def _store_in_place(tensor: torch.Tensor) -> ReadTensor:
    return lambda: tensor


def _store_sharded(tensor: torch.Tensor) -> ReadTensor:
    return WeightShard(tensor, processes().device).materialize


def _store_on_host(tensor: torch.Tensor) -> ReadTensor:
    return partial(tensor.contiguous().to, processes().device)


def _gpu_bytes() -> int | None:
    """Return the size of this process's GPU, or None if it has none."""
    device = processes().device
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def _weight_bytes(model: Any) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def _fits_device(model: Any) -> bool:
    gpu_bytes = _gpu_bytes()
    if gpu_bytes is None:
        return True
    return _weight_bytes(model) + torch.cuda.memory_allocated() <= _GPU_WEIGHTS_SHARE * gpu_bytes


def _release_mapped_pages(weight: torch.Tensor) -> None:
    """Let go of the pages of a checkpoint's file that hold this weight. If it is used again, they are read again.

    transformers maps the file, and Linux counts each page that was read against the process until the file is closed.
    """
    if sys.platform != "linux" or not weight.is_contiguous():
        return
    # Only the pages that lie entirely inside the weight are released.
    start = (weight.data_ptr() + mmap.PAGESIZE - 1) // mmap.PAGESIZE * mmap.PAGESIZE
    end = (weight.data_ptr() + weight.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if start < end and _is_mapped_from_file(start, end):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _is_mapped_from_file(start: int, end: int) -> bool:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, _, _, _, inode = line.split()[:5]
        low, high = (int(address, 16) for address in addresses.split(b"-"))
        if low <= start and end <= high and int(inode) != 0:
            return True
    return False


def read_on_host(model: Any) -> Any:
    """Have each weight read onto the host, in place, so that writing the model out takes no room on a GPU."""

    def on_host(_: str, weight: torch.Tensor) -> torch.Tensor:
        source = WeightSource(read=lambda: materialize(weight).cpu(), hash=partial(values_hash, weight))
        return LazyWeight(source, weight, weight.dtype, torch.device("cpu"))

    return replace_weights(model, on_host)


def has_lazy_weights(model: Any) -> bool:
    """Return whether some of the model's weights are lazy, and so exist only while they are used."""
    return any(isinstance(weight, LazyWeight) for weight in model.parameters())


def is_short_of_memory(model: Any) -> bool:
    """Return whether memory is too short for any further copy of the model's weights."""
    return getattr(model, "is_short_of_memory", False)


def _is_copy_worthwhile(model: Any, dtype: torch.dtype) -> bool:
    stored_dtype = getattr(model, "stored_dtype", model.dtype)
    weight_count = sum(weight.numel() for weight in model.parameters())
    gpu_bytes = _gpu_bytes()
    if gpu_bytes:
        bytes_with_copy = 2 * weight_count * max(stored_dtype.itemsize, dtype.itemsize)
        return bytes_with_copy <= _GPU_COPIES_SHARE * gpu_bytes
    if stored_dtype == dtype == torch.bfloat16:  # a CPU then has nothing to convert, and gains too little
        return False
    return 4 * weight_count <= _CPU_COPY_BYTES


def cast(model: Any, dtype: torch.dtype) -> Any:
    """Make every weight a plain tensor, in place. `model.to` would also round buffers such as rotary frequencies."""
    return replace_weights(model, lambda _, weight: materialize(weight, dtype))


def view_in(model: Any, dtype: torch.dtype) -> Any:
    """Have the model compute in `dtype`, in place and with no more memory."""
    matrices = _matrix_names(model)

    def convert(name: str, weight: torch.Tensor) -> torch.Tensor:
        return lazy_cast(weight, dtype) if name in matrices else materialize(weight, dtype)

    return replace_weights(model, convert)


def compute_in(model: Any, dtype: torch.dtype) -> Any:
    """Have the model compute in `dtype`, in place. Its weights are converted once if the copy is worth its memory."""
    model.is_short_of_memory = is_short_of_memory(model) or not _is_copy_worthwhile(model, dtype)
    if model.is_short_of_memory:
        return view_in(model, dtype)
    return cast(model, dtype)


def for_sampling(model: Any, dtype: torch.dtype) -> Any:
    """Convert the model in place for sampling in `dtype`. Its probabilities stay, but its logits may all shift."""
    head = model.get_output_embeddings()
    if _needs_centred_head(model, dtype):
        weight = materialize(head.weight)
        head.weight = torch.nn.Parameter((weight - mean_head_row(weight)).to(dtype), requires_grad=False)
    for module in model.modules():
        if isinstance(module, FastLinear):
            module.applies_lora_separately = True
    return compute_in(model, dtype)


def _needs_centred_head(model: Any, dtype: torch.dtype) -> bool:
    """Return whether to centre the head before it is rounded to `dtype`, for the reason that `kernels.Head` gives."""
    architecture = model.config.model_type
    is_rounded = model.get_output_embeddings().weight.dtype == torch.float32 and dtype != torch.float32
    can_shift = architecture in STANDARD_ARCHITECTURES and not logit_cap(model.config)
    loses_nothing = getattr(model, "stored_dtype", None) == dtype and architecture not in OFFSET_LOGITS_ARCHITECTURES
    return is_rounded and can_shift and not loses_nothing
