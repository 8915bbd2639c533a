"""Hashes of a model's weights and tokenizer. They leave out the weights' names, which a library may change.

A language model is hashed as it is loaded, and carries the result as `weight_hashes`, by the name of each weight.
A merged model also carries the `merged_updates`. Whatever else changes the values must change or drop the hashes.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from detox.models.weights.lora_update import LoraUpdate
from detox.runtime.hashing import Identity, digest

_HASHED_VALUES_AT_ONCE = 2**20
_MAX_THREADS = 8  # each holds one weight in memory

_hashes_by_files: dict[str, dict[str, bytes]] = {}


def values_hash(tensor: torch.Tensor) -> bytes:
    """Return a hash of the values alone, which the dtype in memory does not change."""
    hasher = hashlib.sha256()
    for part in tensor.detach().reshape(-1).split(_HASHED_VALUES_AT_ONCE):
        hasher.update(part.to("cpu", torch.float32).numpy().data)
    return hasher.digest()


def checkpoint_hashes(
    model: torch.nn.Module, folders: Sequence[Path], read: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, bytes]:
    """Return the hash of each weight of a model that was just loaded from these folders.

    A process reads the weights for this only once, however often it loads them, unless a file has changed.
    """
    files = digest([_file_states(folder) for folder in folders])
    if files not in _hashes_by_files:
        weights = dict(model.named_parameters())
        with ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS)) as pool:
            hashes = pool.map(lambda weight: values_hash(read(weight)), weights.values())
            _hashes_by_files[files] = dict(zip(weights, hashes, strict=True))
    return _hashes_by_files[files]


def _file_states(folder: Path) -> dict[str, list[int]]:
    states = {str(path): path.stat() for path in sorted(folder.iterdir()) if path.is_file()}
    return {path: [state.st_size, state.st_mtime_ns, state.st_ctime_ns] for path, state in states.items()}


def _changed_hash(weight_hash: bytes, *change: Any) -> bytes:
    """Return the hash of a changed weight, from that of the original and from whatever decides the change."""
    return hashlib.sha256(weight_hash + repr(change).encode()).digest()


def note_rounding(model: Any, dtype: torch.dtype) -> None:
    """Change the hashes of a model that is about to compute in `dtype`, if that rounds its weights."""
    hashes = getattr(model, "weight_hashes", None)
    if hashes and dtype not in (torch.float32, model.stored_dtype, model.dtype):
        model.weight_hashes = {name: _changed_hash(weight_hash, dtype) for name, weight_hash in hashes.items()}


def weights_digest(weights: Mapping[str, torch.Tensor]) -> str:
    """Return a hash of the weights' values, in whatever order they come."""
    return _combine_hashes(sorted(map(values_hash, weights.values())))


def model_digest(model: torch.nn.Module) -> str:
    """Return the `weights_digest` of a model's weights."""
    return _combine_hashes(sorted(_weight_hashes(model)))


def model_identity(model: torch.nn.Module, tokenizer: Any) -> Identity:
    """Return `model_digest` as the fingerprint, beside an exact hash that adds the weights' order and the tokenizer."""
    hashes = _weight_hashes(model)
    exact = digest(_combine_hashes(hashes), tokenizer_digest(tokenizer))
    return Identity(_combine_hashes(sorted(hashes)), exact)


def _weight_hashes(model: Any) -> list[bytes]:
    if not getattr(model, "weight_hashes", None):
        return [values_hash(weight) for weight in model.parameters()]
    hashes = dict(model.weight_hashes)
    updates: dict[str, LoraUpdate] = getattr(model, "merged_updates", {})
    for name, update in updates.items():
        factors = (values_hash(update.a), values_hash(update.b))
        hashes[name] = _changed_hash(hashes[name], factors, update.scale, update.strength, update.dtype)
    return list(hashes.values())


def tokenizer_digest(tokenizer: Any) -> str:
    """Return a hash of the tokenizer's rules, such as its merges, and of its special tokens and chat template."""
    special_tokens = {role: str(token) for role, token in tokenizer.special_tokens_map.items()}
    return digest(_tokenizer_rules(tokenizer), special_tokens, tokenizer.chat_template, tokenizer.model_max_length)


def _tokenizer_rules(tokenizer: Any) -> dict[str, Any]:
    if hasattr(tokenizer, "backend_tokenizer"):
        # Each call of the tokenizer sets its truncation and padding anew.
        return json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_vocabulary(folder)
        file_hashes = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(folder).iterdir()}
    switches = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
    return {**file_hashes, "switches": switches}


def _combine_hashes(hashes: list[bytes]) -> str:
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]
