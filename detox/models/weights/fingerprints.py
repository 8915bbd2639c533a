"""Hashes of a model's weights and tokenizer. They leave out the weights' names, which a library may change."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from detox.models.weights.lazy import values_hash
from detox.runtime.hashing import Identity, digest


def weights_digest(weights: Mapping[str, torch.Tensor]) -> str:
    """Return a hash of the weights' values, in whatever order they come."""
    return _combine_hashes(sorted(map(values_hash, weights.values())))


def model_digest(model: torch.nn.Module) -> str:
    return weights_digest(dict(model.named_parameters()))


def model_identity(model: torch.nn.Module, tokenizer: Any) -> Identity:
    """Return `model_digest` as the fingerprint, beside an exact hash that adds the weights' order and the tokenizer."""
    hashes = [values_hash(weight) for _, weight in model.named_parameters()]
    exact = digest(_combine_hashes(hashes), tokenizer_digest(tokenizer))
    return Identity(_combine_hashes(sorted(hashes)), exact)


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
