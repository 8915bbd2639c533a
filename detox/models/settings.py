"""The recipe's `model` block."""

from pydantic import PositiveFloat, PositiveInt

from detox.hardware import Precision
from detox.settings import Section

PLAIN_TOKENS, CHAT_TOKENS = 20, 64  # the default length of a continuation, and of a chat model's reply


class LoraSettings(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat | None = None  # twice the rank
    targets: list[str] | None = None  # every linear layer but the output head
    layers: PositiveInt | None = None  # only in this many of the last blocks


class ModelSettings(Section):
    name: str = "openai-community/gpt2"
    lora: LoraSettings | None = LoraSettings()
    precision: Precision = "auto"
    gradient_checkpointing: bool = False
    chat: bool | None = None  # null: if the tokenizer has a chat template
