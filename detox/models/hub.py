"""Loading any pretrained thing from a folder or the Hub, with no remote code and with errors that say what to do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_CACHE
from transformers.utils import cached_file

from detox.models.no_remote_code import without_hub_kernels
from detox.models.settings import CONFIG_FILE
from detox.runtime.errors import DetoxError, InputError, first_line_of
from detox.runtime.reads import record_read


@contextmanager
def explaining_load_errors(name: str) -> Iterator[None]:
    """Turn a failure to fetch or read the model `name` into one message. No kernel is fetched for it."""
    try:
        with without_hub_kernels():
            yield
    except (DetoxError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the Hub's client, transformers, safetensors and tokenizers each raise their own
        if Path(name).exists():
            fix = "Give a folder written by save_pretrained, with its tokenizer."
        else:
            fix = (
                "There is no such folder, so it was looked up on the Hugging Face Hub: check the name, "
                "the connection and HF_TOKEN, or give a local folder."
            )
        raise InputError(f"Cannot load {name}: {first_line_of(error)}. {fix}") from None


def load_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    """Return `auto_class.from_pretrained(name)`, with no remote code."""
    record_read(name if Path(name).is_dir() else _revisions_folder(name))
    with explaining_load_errors(name):
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)


def _revisions_folder(name: str) -> Path:
    """Return the folder in which the Hub's cache notes the commit that it holds of a model."""
    return Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "refs")


def loaded_folder(name: str) -> Path:
    """Return the folder that a model has been loaded from. For a name on the Hub, that lies in its cache."""
    if Path(name).is_dir():
        return Path(name)
    with explaining_load_errors(name):
        return Path(str(cached_file(name, CONFIG_FILE, local_files_only=True))).parent


def load_complete_model(auto_class: Any, name: str, role: str, **options: Any) -> Any:
    """Load a model, and refuse it if its checkpoint lacks weights, which transformers would fill at random.

    `role` says what the model should be, as in "a causal language model".
    """
    model, report = load_pretrained(auto_class, name, output_loading_info=True, **options)
    missing_keys = sorted(report["missing_keys"])
    if missing_keys:
        raise InputError(
            f"{name} is not {role}: its checkpoint lacks {missing_keys[0]}. Name a model that was trained as one."
        )
    return model
