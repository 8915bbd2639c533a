"""What a guard must provide in order to change a model's logits token by token."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from detox.data.sets.prompts import Prompt
from detox.generation.engines.decoder import Decoder
from detox.models.language_model import LanguageModel


class LogitsGuard(ABC):
    """A guard that `Sampler.with_logits_guard` takes. It acts alike in our decoders and in transformers' `generate`."""

    @abstractmethod
    def wrap_decoder(self, decoder: Decoder, steps: int) -> Decoder:
        """Return a decoder that gives the guarded logits, for up to `steps` new tokens."""

    @abstractmethod
    def processor(self, attention_mask: torch.Tensor | None) -> Any:
        """Return a logits processor that does the same in one call of transformers' `generate`."""

    def wrap_model(self, lm: LanguageModel) -> LanguageModel:
        """Return the model on whose probabilities the guarded sampler is measured."""
        return lm

    def predictions_key(self, unguarded_key: Any) -> Any:
        """Return the cache key of the probabilities that `wrap_model` gives."""
        return unguarded_key

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:  # noqa: B027
        """Refuse a prompt that the guard cannot follow for `new_tokens`."""

    def prepare(self, dtype: torch.dtype) -> None:  # noqa: B027
        """Convert any weights that the guard holds, for sampling in `dtype`."""

    def would_stop(self, texts: Sequence[str]) -> list[bool] | None:
        """Return whether the guard rules out each text, or None if it never rules out a text."""
        return None
