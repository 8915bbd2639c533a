"""The recipe's `model` block."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from detox.models.addresses import is_served, without_url
from detox.runtime.device import Precision
from detox.runtime.errors import InputError
from detox.runtime.settings import Section

_MODEL_FILES = ("config.json", "adapter_config.json", "recipe.yaml")
PLAIN_TOKENS, CHAT_TOKENS = 20, 64  # the default length of a continuation, and of a chat model's reply
Chat = Annotated[
    bool | None,
    Field(
        description="Whether prompts go through the chat template; null is yes if the model has one. For a file of "
        "continuations, it is whether they are replies."
    ),
]


class LoraSettings(Section):
    rank: int = Field(16, ge=1, le=4096, description="The rank of each adapter matrix.")
    alpha: PositiveFloat | None = Field(None, description="The adapter's scale; null is twice the rank.")
    targets: list[str] | None = Field(
        None, description="The names of the modules to adapt; null is every linear layer but the output head."
    )
    layers: PositiveInt | None = Field(None, description="Adapts only this many of the last blocks; null is all.")


class ModelSettings(Section):
    name: str = Field(
        "openai-community/gpt2",
        description="The base model: a Hub name, or a model, adapter or run folder. Remote code is never run.",
    )
    lora: LoraSettings | None = Field(LoraSettings(), description="Trains a LoRA adapter; null trains every weight.")
    precision: Precision = Field(
        "auto",
        description="The precision of training and sampling. `auto` is bf16 where the hardware has instructions "
        "for it. The launcher's `--mixed_precision` is not read.",
    )
    gradient_checkpointing: bool = Field(
        False, description="Computes activations again in the backward pass, to save memory."
    )
    chat: Chat = None


def check_model_name(name: str) -> None:
    """Refuse what is neither a folder nor in the form of a name on the Hub."""
    if is_served(name):
        raise InputError(f"{without_url(name)} is served, and this needs a model's weights. Name those.")
    folder = Path(name).expanduser()
    if folder.is_dir() and not any((folder / file).is_file() for file in _MODEL_FILES):
        raise InputError(f"{name} has no config.json. Give a folder written by save_pretrained, with its tokenizer.")
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"{name} is neither a folder nor the name of a model on the Hub. Check the path.")
