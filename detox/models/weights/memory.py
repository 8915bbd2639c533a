"""Where a model's frozen weights are kept, in what form, and whether a faster copy of them is worth its memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from detox.models.architectures import OFFSET_LOGITS_ARCHITECTURES, STANDARD_ARCHITECTURES, logit_cap
from detox.models.kernels import FastConv1D, FastLinear, mean_head_row
from detox.models.settings import Quantization
from detox.models.weights.conversion import (
    ConvertingBlock,
    convert_while_running,
    converted_weight,
    convertible_names,
)
from detox.models.weights.fingerprints import note_rounding
from detox.models.weights.lora_update import update_of
from detox.models.weights.quantization import is_quantized, is_quantized_layer, quantize
from detox.models.weights.sharing import Slot, replace_weights
from detox.models.weights.tensor_parallel import is_split, slice_reader, split_layers
from detox.runtime.console import note
from detox.runtime.memory import return_freed_memory
from detox.runtime.processes import processes

_CPU_COPY_BYTES = 2**31  # a fixed size, so that a resumed run computes as its first try did
# The shares of a GPU's memory that the weights may take, alone and with their copies. Activations need the rest.
_GPU_WEIGHTS_SHARE = 0.85
_GPU_COPIES_SHARE = 0.6


def place_on_device(
    model: Any,
    read: Callable[[torch.Tensor], torch.Tensor],
    quantization: Quantization | None,
    split_plan: dict[str, str],
) -> Any:
    """Move a model that is on the host to this process's device. Its blocks keep their dtype, and it computes in fp32.

    `read` returns the values of one of its weights. Of the layers in `split_plan`, this process takes only a slice.
    """
    device = processes().device
    stays_on_host = not (quantization or split_plan) and not _fits_device(model)
    if stays_on_host:
        note(
            f"The {_weight_bytes(model) / 2**30:.0f} GiB of {model.name_or_path} do not fit the GPU, so each block is "
            "copied to it when it is needed. That is slow: train/accelerate/fsdp2.yaml splits the weights between "
            "several GPUs."
        )
    model.is_short_of_memory = bool(quantization or split_plan or stays_on_host)
    if model.is_short_of_memory:
        return_freed_memory()
    if split_plan:
        read = slice_reader(model, split_plan, read)
    if quantization:
        quantize(model, quantization, read, device)
    matrices = convertible_names(model)

    def place(slot: Slot) -> torch.Tensor:
        weight = slot.weight
        if is_quantized(weight):
            return weight
        is_matrix = slot.name in matrices
        dtype = weight.dtype if is_matrix or not weight.is_floating_point() else torch.float32
        stays_mapped = device.type == "cpu" and dtype == weight.dtype and not split_plan
        if stays_mapped or (is_matrix and stays_on_host):
            return weight
        return read(weight).to(device, dtype)

    replace_weights(model, place)
    for module in model.modules():
        for key, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[key] = buffer.to(device)
    convert_while_running(model, torch.float32, device)
    if split_plan:
        split_layers(model, split_plan)
    return model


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


def has_lazy_weights(model: Any) -> bool:
    """Return whether some layer computes with more than a whole, plain weight that lies ready in memory."""
    return is_split(model) or any(
        isinstance(module, ConvertingBlock) or is_quantized_layer(module) or update_of(module) is not None
        for module in model.modules()
    )


def is_short_of_memory(model: Any) -> bool:
    """Return whether memory is too short for any further copy of the model's weights."""
    return getattr(model, "is_short_of_memory", False)


def _has_room_for_copy(model: Any, dtype: torch.dtype) -> bool:
    """Return whether a converted copy of the weights fits, and gains enough to be worth its memory."""
    if is_short_of_memory(model):
        return False
    stored_dtype = getattr(model, "stored_dtype", model.dtype)
    weight_count = sum(weight.numel() for weight in model.parameters())
    gpu_bytes = _gpu_bytes()
    if gpu_bytes:
        bytes_with_copy = 2 * weight_count * max(stored_dtype.itemsize, dtype.itemsize)
        return bytes_with_copy <= _GPU_COPIES_SHARE * gpu_bytes
    if stored_dtype == dtype == torch.bfloat16:  # a CPU then has nothing to convert, and gains too little
        return False
    return 4 * weight_count <= _CPU_COPY_BYTES


def cast(model: Any, dtype: torch.dtype, device: torch.device | None = None) -> Any:
    """Convert every weight now, in place. `model.to` would also round buffers such as rotary frequencies."""
    return _convert(model, dtype, device or model.device, deferred_names=set())


def view_in(model: Any, dtype: torch.dtype) -> Any:
    """Have the model compute in `dtype`, in place. The matrices of its blocks stay as they are, and take no memory."""
    return _convert(model, dtype, model.device, deferred_names=convertible_names(model))


def _convert(model: Any, dtype: torch.dtype, device: torch.device, deferred_names: set[str]) -> Any:
    note_rounding(model, dtype)

    def convert(slot: Slot) -> torch.Tensor:
        if slot.name in deferred_names or not slot.weight.is_floating_point():
            return slot.weight
        weight = converted_weight(slot, dtype, device)
        if slot.key == "weight":
            vars(slot.layer).pop("lora_update", None)  # which is now a part of the weight
        return weight

    replace_weights(model, convert)
    convert_while_running(model, dtype, device)
    return model


def compute_in(model: Any, dtype: torch.dtype) -> Any:
    """Have the model compute in `dtype`, in place. Its weights are converted once if the copy is worth its memory."""
    model.is_short_of_memory = not _has_room_for_copy(model, dtype)
    if model.is_short_of_memory:
        return view_in(model, dtype)
    return cast(model, dtype)


def for_sampling(model: Any, dtype: torch.dtype) -> Any:
    """Convert the model in place for sampling in `dtype`. Its probabilities stay, but its logits may all shift."""
    head = model.get_output_embeddings()
    if _needs_centred_head(model, dtype):
        centred = head.weight - mean_head_row(head.weight)
        head.weight = torch.nn.Parameter(centred.to(dtype), requires_grad=False)
    if not _has_room_for_copy(model, dtype):
        _apply_updates_separately(model)
    return compute_in(model, dtype)


def _apply_updates_separately(model: Any) -> None:
    matrices = convertible_names(model)
    for name, layer in model.named_modules():
        update = update_of(layer)
        if update and isinstance(layer, FastLinear | FastConv1D) and f"{name}.weight" in matrices:
            vars(layer)["lora_update"] = replace(update, is_applied_separately=True)


def _needs_centred_head(model: Any, dtype: torch.dtype) -> bool:
    """Return whether to centre the head before it is rounded to `dtype`, for the reason that `kernels.Head` gives."""
    architecture = model.config.model_type
    is_rounded = model.get_output_embeddings().weight.dtype == torch.float32 and dtype != torch.float32
    can_shift = architecture in STANDARD_ARCHITECTURES and not logit_cap(model.config)
    loses_nothing = getattr(model, "stored_dtype", None) == dtype and architecture not in OFFSET_LOGITS_ARCHITECTURES
    return is_rounded and can_shift and not loses_nothing
