"""Writing a model's weights into copies of its base's safetensors files, one tensor at a time."""

import json
import math
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from transformers.core_model_loading import revert_weight_conversion

from detox.models.settings import CONFIG_FILE
from detox.models.weights.lazy import materialize

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_DTYPE_NAMES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float64: "F64"}


class _TensorLayout(NamedTuple):
    dtype_name: str  # as safetensors spells it
    item_bytes: int
    shape: list[int]


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_like_base(model: Any, base_folder: Path, folder: Path, changed: Container[str] | None) -> bool:
    """Copy the base's files of weights into `folder`, with the model's tensors in place of the base's own.

    So what was never loaded, such as a vision tower, is kept. If `changed` is given, only the weights that it names are
    taken from the model. Return False, and write nothing, if the model's tensors have no place in those files.
    """
    if (base_folder / _SINGLE_FILE).is_file():  # transformers prefers this to an index
        index = None
        files = [_SINGLE_FILE]
    elif (base_folder / _INDEX_FILE).is_file():
        index = json.loads((base_folder / _INDEX_FILE).read_bytes())
        files = sorted(set(index["weight_map"].values()))
    else:
        return False
    has_files_elsewhere = any(Path(file).name != file for file in files)
    if has_files_elsewhere or b"quantization_config" in (base_folder / CONFIG_FILE).read_bytes():
        return False

    file_by_key = {}
    for file in files:
        with safe_open(base_folder / file, "pt") as stored:
            file_by_key.update(dict.fromkeys(stored.keys(), file))
    weights = _weights_by_stored_key(model, file_by_key, changed)
    head = model.get_output_embeddings().weight
    for key, weight in list(weights.items()):
        if weight is head and key not in file_by_key:
            if head is model.get_input_embeddings().weight:  # a tied head is not stored
                del weights[key]
            else:  # attribute tokens have untied it
                file_by_key[key] = files[-1]
    if not weights.keys() <= file_by_key.keys():
        return False

    total_bytes = 0
    for file in files:
        weights_in_file = {key: weight for key, weight in weights.items() if file_by_key[key] == file}
        total_bytes += _write_file(base_folder / file, weights_in_file, folder / file)
    if index:
        index["metadata"] = index.get("metadata", {}) | {"total_size": total_bytes}
        index["weight_map"] = file_by_key
        write_json(folder / _INDEX_FILE, index)
    return True


def _weights_by_stored_key(
    model: Any, stored_keys: Container[str], changed: Container[str] | None
) -> dict[str, torch.Tensor]:
    """Return the model's weights under the keys, and in the shapes, that its checkpoint has."""
    weights = model.state_dict(keep_vars=True)
    weights = {key: weight for key, weight in weights.items() if changed is None or key in changed}
    weights = revert_weight_conversion(model, weights)
    if any(key in stored_keys for key in weights):
        return weights
    # Llama 4's language model was loaded out of a multimodal checkpoint.
    return {f"{model.base_model_prefix}.{key}": weight for key, weight in weights.items()}


def _write_file(source: Path, new_weights: Mapping[str, torch.Tensor], target: Path) -> int:
    """Copy a safetensors file with these weights replaced or added, and return the bytes of all its tensors.

    The format is written by hand, because the library's writer needs all of a file in memory.
    """
    layouts = _read_layouts(source)
    stored_keys = set(layouts)
    for key, weight in new_weights.items():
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
                tensor = _read_tensor(source, key)
            elif key in stored_keys:
                tensor = _replacement_for(_read_tensor(source, key), materialize(new_weights[key]).cpu())
            else:
                tensor = materialize(new_weights[key]).cpu()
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


def _read_tensor(path: Path, key: str) -> torch.Tensor:
    """Read one tensor. The file is opened anew each time, which lets go of the pages that were read before."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def _replacement_for(stored: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """Return the tensor to write. One that training left alone keeps its stored precision, which may be finer."""
    if torch.equal(stored.to(new.dtype), new):
        return stored
    return new.to(stored.dtype)
