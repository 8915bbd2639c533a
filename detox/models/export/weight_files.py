"""Writing a model's weights into copies of its base's safetensors files, one tensor at a time."""

import json
import math
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from detox.models.settings import CONFIG_FILE
from detox.models.weights.checkpoint_files import (
    INDEX_FILE,
    as_stored,
    files_by_key,
    read_index,
    read_tensor,
    unconverted_keys,
)
from detox.models.weights.lora_update import LoraUpdate, update_of
from detox.models.weights.sharing import slots

_DTYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float64: "F64"}

_ReadWeight = Callable[[torch.Tensor], torch.Tensor]


class _TensorLayout(NamedTuple):
    dtype_name: str  # as safetensors spells it
    item_bytes: int
    shape: list[int]


class _NewWeight(NamedTuple):
    """A tensor to write, whose values are computed only when it is its turn."""

    tensor: torch.Tensor
    update: LoraUpdate | None = None

    def values(self, read: _ReadWeight) -> torch.Tensor:
        values = read(self.tensor).detach()
        return (self.update.added_to(values) if self.update else values).cpu()


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_like_base(
    model: Any, base_folder: Path, folder: Path, changed: Container[str] | None, read: _ReadWeight
) -> bool:
    """Copy the base's files of weights into `folder`, with the model's tensors in place of the base's own.

    So what was never loaded, such as a vision tower, is kept. If `changed` is given, only the weights that it names are
    taken from the model. Return False, and write nothing, if the model's tensors have no place in those files.
    """
    file_by_key = files_by_key(base_folder)
    files = sorted(set(file_by_key.values()))
    has_files_elsewhere = any(Path(file).name != file for file in files)
    if not files or has_files_elsewhere or b"quantization_config" in (base_folder / CONFIG_FILE).read_bytes():
        return False

    weights = _weights_by_stored_key(model, file_by_key, changed, read)
    head = model.get_output_embeddings().weight
    for key, weight in list(weights.items()):
        if weight.tensor is head and key not in file_by_key:
            if head is model.get_input_embeddings().weight:  # a tied head is not stored
                del weights[key]
            else:  # attribute tokens have untied it
                file_by_key[key] = files[-1]
    if not weights.keys() <= file_by_key.keys():
        return False

    total_bytes = 0
    for file in files:
        weights_in_file = {key: weight for key, weight in weights.items() if file_by_key[key] == file}
        total_bytes += _write_file(base_folder / file, weights_in_file, folder / file, read)
    index = read_index(base_folder)
    if index:
        index["metadata"] = index.get("metadata", {}) | {"total_size": total_bytes}
        index["weight_map"] = file_by_key
        write_json(folder / INDEX_FILE, index)
    return True


def _weights_by_stored_key(
    model: Any, stored_keys: Container[str], changed: Container[str] | None, read: _ReadWeight
) -> dict[str, _NewWeight]:
    """Return the model's weights under the keys, and in the shapes, that its checkpoint has."""
    key_by_name = unconverted_keys(model, stored_keys)
    updates = {slot.name: update_of(slot.layer) for slot in slots(model) if slot.key == "weight"}
    weights = {}
    to_convert = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if changed is not None and name not in changed:
            continue
        weight = _NewWeight(tensor, updates.get(name))
        if name in key_by_name:
            weights[key_by_name[name]] = weight
        else:
            to_convert[name] = weight.values(read)
    converted = as_stored(model, to_convert, stored_keys)
    return weights | {key: _NewWeight(tensor) for key, tensor in converted.items()}


def _write_file(source: Path, new_weights: Mapping[str, _NewWeight], target: Path, read: _ReadWeight) -> int:
    """Copy a safetensors file with these weights replaced or added, and return the bytes of all its tensors.

    The format is written by hand, because the library's writer needs all of a file in memory.
    """
    layouts = _read_layouts(source)
    stored_keys = set(layouts)
    for key, (weight, _) in new_weights.items():
        if key in stored_keys:
            layouts[key] = layouts[key]._replace(shape=list(weight.shape))
        else:
            layouts[key] = _TensorLayout(_DTYPE_NAMES[weight.dtype], weight.dtype.itemsize, list(weight.shape))

    entries = {}
    offset = 0
    for key in sorted(layouts, key=lambda key: -layouts[key].item_bytes):  # the widest first, so that each is aligned
        layout = layouts[key]
        end = offset + math.prod(layout.shape) * layout.item_bytes
        entries[key] = {"dtype": layout.dtype_name, "shape": layout.shape, "data_offsets": [offset, end]}
        offset = end
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)

    with target.open("wb") as output:
        output.write(len(header).to_bytes(8, "little") + header)
        for key in entries:
            if key not in new_weights:
                tensor = read_tensor(source, key)
            elif key in stored_keys:
                tensor = _replacement_for(read_tensor(source, key), new_weights[key].values(read))
            else:
                tensor = new_weights[key].values(read)
            output.write(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
            del tensor  # before the next is read
    return offset


def _read_layouts(path: Path) -> dict[str, _TensorLayout]:
    layouts = {}
    with safe_open(path, "pt") as file:
        for key in file.offset_keys():
            stored = file.get_slice(key)
            layouts[key] = _TensorLayout(stored.get_dtype(), file.get_tensor(key).dtype.itemsize, stored.get_shape())
    return layouts


def _replacement_for(stored: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Return the tensor to write. One that training left alone keeps its stored precision, which may be finer."""
    if torch.equal(stored.to(new.dtype), new):
        return stored
    return new.to(stored.dtype)
