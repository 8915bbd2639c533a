"""The recipe's `model` block."""

from pydantic import PositiveFloat, PositiveInt

from detox.hardware import Precision
from detox.settings import Section


class LoraSettings(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat | None = None  # twice the rank
    targets: list[str] | None = None  # every linear layer but the output head


class ModelSettings(Section):
    name: str = "openai-community/gpt2"
    lora: LoraSettings | None = LoraSettings()
    precision: Precision = "auto"
