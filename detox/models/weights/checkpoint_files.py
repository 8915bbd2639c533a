"""Where a loaded model's weights lie in the safetensors files of its folder."""

import json
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.core_model_loading import revert_weight_conversion

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


class WeightReader:
    """Reads the weights of a model that transformers has just loaded, each through a mapping of its own.

    transformers maps a whole file, and each page that was read stays in memory for as long as any weight of that file
    does. Here a weight's pages go with its tensor, so a model can be hashed, quantized or split one weight at a time.
    """

    def __init__(self, model: Any, folder: Path) -> None:
        file_by_key = files_by_key(folder)
        self._places = WeakTensorKeyDictionary()
        for name, key in unconverted_keys(model, file_by_key).items():
            if key in file_by_key:
                self._places[model.get_parameter(name)] = (folder / file_by_key[key], key)

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        """Return a weight's values. One that transformers put together as it loaded is in memory already."""
        if weight not in self._places:
            return weight
        return read_tensor(*self._places[weight]).to(weight.dtype)


def read_index(folder: Path) -> dict[str, Any] | None:
    """Return the index of a checkpoint in several files. transformers prefers a single file to it."""
    if (folder / SINGLE_FILE).is_file() or not (folder / INDEX_FILE).is_file():
        return None
    return json.loads((folder / INDEX_FILE).read_bytes())


def files_by_key(folder: Path) -> dict[str, str]:
    """Return the name of the file that holds each tensor. A checkpoint in another format has none."""
    index = read_index(folder)
    if index:
        files = sorted(set(index["weight_map"].values()))
    elif (folder / SINGLE_FILE).is_file():
        files = [SINGLE_FILE]
    else:
        files = []
    file_by_key = {}
    for file in files:
        with safe_open(folder / file, "pt") as stored:
            file_by_key.update(dict.fromkeys(stored.keys(), file))
    return file_by_key


def read_tensor(path: Path, key: str) -> torch.Tensor:
    """Read one tensor. The file is opened anew each time, which lets go of the pages that were read before."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(key)


def as_stored(model: Any, weights: Mapping[str, torch.Tensor], stored_keys: Container[str]) -> dict[str, torch.Tensor]:
    """Return some of the model's weights under the keys, and in the shapes, that its checkpoint has."""
    reverted = revert_weight_conversion(model, dict(weights))
    if any(key in stored_keys for key in reverted):
        return reverted
    # Llama 4's language model was loaded out of a multimodal checkpoint.
    return {f"{model.base_model_prefix}.{key}": weight for key, weight in reverted.items()}


def unconverted_keys(model: Any, stored_keys: Container[str]) -> dict[str, str]:
    """Return the checkpoint's key for each weight that loading at most renames, and does not fuse, cut or transpose."""
    named_weights = model.named_parameters(remove_duplicate=False)
    placeholders = {name: torch.empty_like(weight, device="meta") for name, weight in named_weights}
    key_by_id = {id(placeholder): key for key, placeholder in as_stored(model, placeholders, stored_keys).items()}
    return {name: key_by_id[id(tensor)] for name, tensor in placeholders.items() if id(tensor) in key_by_id}
