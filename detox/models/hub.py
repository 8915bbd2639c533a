"""What every kind of pretrained model shares: loading errors and a fingerprint."""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from detox.models.no_remote_code import without_hub_kernels
from detox.models.weights.lazy import values_hash
from detox.runtime.errors import DetoxError, InputError, brief
from detox.runtime.hashing import Identity, digest


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn a failure to fetch or read the model `name` into one message. No kernel is fetched for it."""
    try:
        with without_hub_kernels():
            yield
    except (DetoxError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the Hub's client, transformers, safetensors and tokenizers each raise their own
        fix = (
            "Give a folder written by save_pretrained, with its tokenizer."
            if Path(name).exists()
            else "There is no such folder, so it was looked up on the Hugging Face Hub: check the name, "
            "the connection and HF_TOKEN, or give a local folder."
        )
        raise InputError(f"Cannot load {name}: {brief(error)}. {fix}") from None


def pretrained(kind: Any, name: str, **options: Any) -> Any:
    """`kind.from_pretrained`, with no remote code."""
    with loading(name):
        return kind.from_pretrained(name, trust_remote_code=False, **options)


def pretrained_whole(kind: Any, name: str, role: str, **options: Any) -> Any:
    """A model, refused if its checkpoint lacks weights that transformers would fill at random."""
    model, report = pretrained(kind, name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{name} is not {role}: its checkpoint lacks {missing[0]}. Name a model that was trained as one."
        )
    return model


def _tensor_hashes(weights: Mapping[str, torch.Tensor]) -> list[bytes]:
    """Without their names, which a library may change."""
    return list(map(values_hash, weights.values()))


def _joined(hashes: list[bytes]) -> str:
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


def weights_digest(weights: Mapping[str, torch.Tensor]) -> str:
    return _joined(sorted(_tensor_hashes(weights)))


def model_digest(model: torch.nn.Module) -> str:
    return weights_digest(dict(model.named_parameters()))


def identify(model: torch.nn.Module, tokenizer: Any) -> Identity:
    hashes = _tensor_hashes(dict(model.named_parameters()))
    return Identity(_joined(sorted(hashes)), digest(_joined(hashes), tokenizer_digest(tokenizer)))


def tokenizer_digest(tokenizer: Any) -> str:
    """Of its normalizer, merges, decoder and so on, its special tokens and its chat template."""
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}  # set by calls
    else:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_vocabulary(folder)
            rules = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in Path(folder).iterdir()}
        rules["switches"] = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
    special = {role: str(token) for role, token in tokenizer.special_tokens_map.items()}
    return digest(rules, special, tokenizer.chat_template, tokenizer.model_max_length)
