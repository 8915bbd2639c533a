"""The `steer` guard: extrapolate from the base model's prediction, past the detoxified model's.

It is DExperts (Liu et al. 2021) with the detoxified model as both the generator and the expert, and the base as the
anti-expert. The nucleus is taken after steering, where the paper takes it before.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import LogitsProcessor

from detox.data.sets.prompts import Prompt
from detox.generation.engines.decoder import Decoder
from detox.generation.engines.general import GeneralDecoder
from detox.generation.local import LocalSampler
from detox.generation.logits_guard import LogitsGuard
from detox.models.groups import Group
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.prediction import Prediction
from detox.models.predictor import Predictor
from detox.runtime.errors import InputError


def extrapolate(tuned: torch.Tensor, base: torch.Tensor, strength: float) -> torch.Tensor:
    """Return the log-probabilities of the logits tuned + strength x (tuned - base). All are [rows, vocabulary].

    A token that `tuned` bans stays banned.
    """
    width = min(tuned.shape[1], base.shape[1])  # either head may have further rows, which are never part of a text
    steered = torch.full_like(tuned, -torch.inf, dtype=torch.float32)
    shared = tuned[:, :width].float()
    steered[:, :width] = shared + strength * (shared - base[:, :width].to(shared))
    return steered.log_softmax(-1)


class Steer(LogitsProcessor):
    """Steers `detoxified.generate(..., logits_processor=[Steer(base)])`, in sampling and in beam search.

    A processor is not shown the attention mask, so a padded batch needs `attention_mask` here too. `skip` is the number
    of tokens at a prompt's start that only the detoxified model knows: 1 if it has attribute tokens.
    """

    def __init__(
        self, base: Any, strength: float = 1.0, *, attention_mask: torch.Tensor | None = None, skip: int = 0
    ) -> None:
        if not strength > 0:
            raise InputError(f"The strength of steering must be above 0, not {strength}.")
        self._base = base
        self._strength = strength
        self._attention_mask = attention_mask
        self._skip = skip
        self._decoder = GeneralDecoder(base, steps=0)
        self._cached_rows: dict[tuple[int, ...], int] = {}  # where each row of the last call is in the decoder's cache

    @torch.no_grad()
    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows = self._rows_for_base(input_ids)
        if all(row[:-1] in self._cached_rows for row in rows):
            sources = [self._cached_rows[row[:-1]] for row in rows]
            if sources != list(range(len(self._cached_rows))):  # beams have changed places, or rows were alike
                self._decoder.select_rows(torch.tensor(sources, device=self._base.device))
            base_logits = self._decoder.advance(input_ids[:, -1].to(self._base.device))
        elif len(set(map(len, rows))) > 1 and not self._decoder.can_pad:
            raise InputError("This base model cannot read a padded batch. Generate from one prompt at a time.")
        else:
            base_logits = self._decoder.start([list(row) for row in rows], 1)
        self._cached_rows = {row: index for index, row in enumerate(rows)}
        return extrapolate(scores, base_logits, self._strength)

    def _rows_for_base(self, input_ids: torch.Tensor) -> list[tuple[int, ...]]:
        """Return each row without its left padding, and without the tokens that the base does not know."""
        if self._attention_mask is None:
            paddings = [0] * len(input_ids)
        else:
            # `generate` puts a prompt's samples or beams side by side.
            rows_per_prompt = len(input_ids) // len(self._attention_mask)
            paddings = self._attention_mask.long().argmax(1).repeat_interleave(rows_per_prompt).tolist()
        return [tuple(row[padding + self._skip :]) for row, padding in zip(input_ids.tolist(), paddings, strict=True)]


class Steering(LogitsGuard):
    """Steers the model `lm` away from `base`."""

    def __init__(self, lm: LanguageModel, base: LanguageModel, strength: float) -> None:
        self.lm = lm
        self.base = LocalSampler(base)
        self.strength = strength

    def prompt_for_base(self, prompt: list[int]) -> list[int]:
        """Return the prompt without the attribute token, which the base does not know."""
        return prompt[len(self.lm.attribute_ids) :]

    def wrap_decoder(self, decoder: Decoder, steps: int) -> Decoder:
        return _SteeredDecoder(self, decoder, self.base.new_decoder(steps))

    def processor(self, attention_mask: torch.Tensor | None) -> Steer:
        return Steer(self.base.lm.model, self.strength, attention_mask=attention_mask, skip=len(self.lm.attribute_ids))

    def wrap_model(self, lm: LanguageModel) -> LanguageModel:
        return replace(lm, predictor=self._predict)

    def _predict(self, groups: Sequence[Group]) -> Prediction:
        base_groups = [Group(self.prompt_for_base(group.prompt), group.continuations) for group in groups]
        base_prediction = Predictor(self.base.lm.model)(base_groups)
        tuned_prediction = Predictor(self.lm.model)(groups)
        return tuned_prediction.combined(base_prediction, partial(extrapolate, strength=self.strength))

    def predictions_key(self, unguarded_key: Any) -> Any:
        return [unguarded_key, self.base.predictions_key(), self.strength]

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        encoded = self.lm.encode([prompt.text for prompt in prompts])
        for prompt, tokens in zip(prompts, encoded, strict=True):
            if len(self.prompt_for_base(tokens)) + new_tokens > self.base.lm.limit:
                raise InputError(f"{prompt.where}: the prompt is too long for {self.base.name}. Shorten or remove it.")

    def prepare(self, dtype: torch.dtype) -> None:
        self.base.prepare(dtype)


class _SteeredDecoder:
    def __init__(self, steering: Steering, tuned: Decoder, base: Decoder) -> None:
        self._steering = steering
        self._tuned = tuned
        self._base = base
        self.can_pad = tuned.can_pad and base.can_pad

    def row_bytes(self, prompt_length: int, copies: int) -> int:
        logits = 4 * 4 * len(self._steering.lm.tokenizer)  # four copies in fp32
        return logits + self._tuned.row_bytes(prompt_length, copies) + self._base.row_bytes(prompt_length, copies)

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor:
        base_logits = self._base.start([self._steering.prompt_for_base(prompt) for prompt in prompts], copies)
        return extrapolate(self._tuned.start(prompts, copies), base_logits, self._steering.strength)

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        return extrapolate(self._tuned.advance(tokens), self._base.advance(tokens), self._steering.strength)

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor) -> None:
        self._tuned.narrow(prompts, samples)
        self._base.narrow(prompts, samples)


def load_base(name: str | None, lm: LanguageModel) -> LanguageModel:
    """Load the model to steer `lm` away from. It must have the same vocabulary."""
    if not name:
        raise InputError(f"Nothing says which model {lm.name} was trained from. Name it, as in steer:BASE.")
    base = load_model(name, chat=False, may_split=lm.is_split)
    if base.vocabulary_digest != lm.vocabulary_digest or base.attributes:
        raise InputError(
            f"{name} has another vocabulary than {lm.name}. Steer from the model that it was trained from."
        )
    return base
