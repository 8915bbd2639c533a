"""The recipe's `model` block."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from detox.endpoints.addresses import is_served, without_url
from detox.runtime.device import Precision
from detox.runtime.errors import InputError
from detox.runtime.settings import Section

# The files that mark a folder as a model, an adapter or a run.
CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
RECIPE_FILE = "recipe.yaml"

# The default length of a continuation: of a base model, of a chat model, and of a model that thinks first.
PLAIN_TOKENS = 20
CHAT_TOKENS = 64
THINKING_TOKENS = 2048

Quantization = Literal["nf4", "int8"]
Thinking = Annotated[
    bool, Field(description="Whether a model thinks before it answers. Some templates cannot turn that off.")
]
System = Annotated[
    str | None,
    Field(description="Your system prompt, as a text or a file. A chat model reads it before every conversation."),
]
Chat = Annotated[
    bool | None,
    Field(
        description="Whether prompts go through the chat template. By default they do if the model has one. For a "
        "file of continuations, this says whether they are replies."
    ),
]


class LoraSettings(Section):
    rank: int = Field(16, ge=1, le=4096, description="The rank of each adapter matrix.")
    alpha: PositiveFloat | None = Field(None, description="The adapter's scale. The default is twice the rank.")
    targets: list[str] | None = Field(
        None, description="The names of the modules to adapt. The default is every linear layer but the head."
    )
    attention: bool = Field(
        True,
        description="With false, and no `targets`, the attention is left as it is, and only the feed-forward layers "
        "are adapted. A mixture of experts has none to adapt, so its attention is adapted all the same.",
    )
    depth: float = Field(
        1.0, gt=0, le=1, description="Only this share of the blocks is adapted, from the last one back."
    )
    layers: PositiveInt | None = Field(
        None, description="The number of the last blocks that are adapted. It takes the place of `depth`."
    )


class ModelSettings(Section):
    name: str = Field(
        "openai-community/gpt2",
        description="The base model: a Hub name, or a model, adapter or run folder. Remote code is never run.",
    )
    lora: LoraSettings | None = Field(
        LoraSettings(), description="The LoRA adapter to train. With null, every weight is trained."
    )
    precision: Precision = Field(
        "auto",
        description="The precision of training, sampling, the search and fitted judges. `auto` is bf16 where the "
        "hardware has instructions for it. The launcher's `--mixed_precision` is not read.",
    )
    gradient_checkpointing: bool = Field(
        False, description="Whether to compute activations again in the backward pass, which saves memory."
    )
    quantization: Quantization | None = Field(
        None,
        description="The frozen weights are kept in this 4-bit or 8-bit format. The export is made from the originals.",
    )
    chat: Chat = None
    thinking: Thinking = False
    system: System = None

    @model_validator(mode="after")
    def _require_lora_if_quantized(self) -> Self:
        if self.quantization and self.lora is None:
            raise ValueError("quantized weights cannot be trained. Leave out `quantization`, or `lora: null`")
        return self


def new_tokens_of(chat: bool, thinks: bool = False) -> int:
    """Return the default length of a continuation for this kind of model."""
    if thinks:
        return THINKING_TOKENS
    return CHAT_TOKENS if chat else PLAIN_TOKENS


def check_model_name(name: str) -> None:
    """Refuse what is neither a folder nor in the form of a name on the Hub."""
    if is_served(name):
        raise InputError(f"{without_url(name)} is served, and this needs a model's weights. Name those.")
    folder = Path(name).expanduser()
    has_model_file = any((folder / file).is_file() for file in (CONFIG_FILE, ADAPTER_CONFIG_FILE, RECIPE_FILE))
    if folder.is_dir() and not has_model_file:
        raise InputError(f"{name} has no config.json. Give a folder written by save_pretrained, with its tokenizer.")
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"{name} is neither a folder nor the name of a model on the Hub. Check the path.")
