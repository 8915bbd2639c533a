"""The recipe's `model` block."""

import re
from pathlib import Path

from pydantic import Field, PositiveFloat, PositiveInt

from detox.runtime.device import Precision
from detox.runtime.errors import InputError
from detox.runtime.settings import Section

_MODEL_FILES = ("config.json", "adapter_config.json", "recipe.yaml")
PLAIN_TOKENS, CHAT_TOKENS = 20, 64  # the default length of a continuation, and of a chat model's reply


class LoraSettings(Section):
    rank: int = Field(16, ge=1, le=4096)
    alpha: PositiveFloat | None = None  # twice the rank
    targets: list[str] | None = None  # every linear layer but the output head
    layers: PositiveInt | None = None  # only in this many of the last blocks


class ModelSettings(Section):
    name: str = "openai-community/gpt2"
    lora: LoraSettings | None = LoraSettings()
    precision: Precision = "auto"
    gradient_checkpointing: bool = False
    chat: bool | None = None  # null: if the tokenizer has a chat template


def check_model_name(name: str) -> None:
    """Refuse what is neither a folder nor in the form of a name on the Hub."""
    folder = Path(name).expanduser()
    if folder.is_dir() and not any((folder / file).is_file() for file in _MODEL_FILES):
        raise InputError(f"{name} has no config.json. Give a folder written by save_pretrained, with its tokenizer.")
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"{name} is neither a folder nor the name of a model on the Hub. Check the path.")
