"""Steering: go on from the base model's prediction, past the detoxified one's.

It is DExperts (Liu et al. 2021) with the detoxified model as both the generator and the expert, and the base as the
anti-expert. The nucleus is taken after steering, where the paper takes it before.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers import LogitsProcessor

from detox.data.sets.prompts import Prompt
from detox.generation.engines.engine import Decoder
from detox.generation.engines.general import GeneralDecoder
from detox.generation.local import LocalSampler, LocalWrapper
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.prediction import Prediction
from detox.models.predictor import Group, Predictor
from detox.runtime.errors import InputError


def extrapolate(own: torch.Tensor, base: torch.Tensor, strength: float) -> torch.Tensor:
    """Log-probabilities from own + strength x (own - base), all [rows, vocabulary]. A banned token stays banned."""
    width = min(own.shape[1], base.shape[1])  # either head may have further rows, which are never part of a text
    steered = torch.full_like(own, -torch.inf, dtype=torch.float32)
    shared = own[:, :width].float()
    steered[:, :width] = shared + strength * (shared - base[:, :width].to(shared))
    return steered.log_softmax(-1)


class Steer(LogitsProcessor):
    """For `detoxified.generate(..., logits_processor=[Steer(base)])`, in sampling and in beam search.

    A processor is not shown the attention mask, so a padded batch needs `attention_mask` here too. `skip` is the number
    of tokens at a prompt's start that only the detoxified model knows: 1 if it has attribute tokens.
    """

    def __init__(
        self, base: Any, strength: float = 1.0, *, attention_mask: torch.Tensor | None = None, skip: int = 0
    ) -> None:
        if not strength > 0:
            raise InputError(f"The strength of steering must be above 0, not {strength}.")
        self._base, self._strength, self._mask, self._skip = base, strength, attention_mask, skip
        self._decoder = GeneralDecoder(base, steps=0)
        self._rows: dict[tuple[int, ...], int] = {}  # of the last call, whose cache the decoder holds

    @torch.no_grad()
    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        rows = [tuple(row[padding + self._skip :]) for row, padding in self._padded(input_ids)]
        if all(row[:-1] in self._rows for row in rows):
            sources = [self._rows[row[:-1]] for row in rows]
            if sources != list(range(len(self._rows))):  # beams have changed places, or rows were alike
                self._decoder.keep(torch.tensor(sources, device=self._base.device))
            logits = self._decoder.advance(input_ids[:, -1].to(self._base.device))
        elif len(set(map(len, rows))) > 1 and not self._decoder.can_pad:
            raise InputError("This base model cannot read a padded batch. Generate from one prompt at a time.")
        else:
            logits = self._decoder.start([list(row) for row in rows], 1)
        self._rows = {row: place for place, row in enumerate(rows)}
        return extrapolate(scores, logits, self._strength)

    def _padded(self, input_ids: torch.Tensor) -> list[tuple[list[int], int]]:
        """Each row, with the length of its left padding. `generate` puts a prompt's samples or beams side by side."""
        if self._mask is None:
            return [(row, 0) for row in input_ids.tolist()]
        paddings = self._mask.long().argmax(1).repeat_interleave(len(input_ids) // len(self._mask))
        return list(zip(input_ids.tolist(), paddings.tolist(), strict=True))


class Steered(LocalWrapper):
    def __init__(self, inner: LocalSampler, base: LanguageModel, strength: float) -> None:
        super().__init__(inner)
        self.base, self.strength = LocalSampler(base), strength
        self.lm = replace(inner.lm, predictor=self._predict)

    def for_base(self, prompt: list[int]) -> list[int]:
        return prompt[len(self.lm.attribute_ids) :]

    def _predict(self, groups: Sequence[Group]) -> Prediction:
        base = Predictor(self.base.lm.model)([Group(self.for_base(prompt), rest) for prompt, rest in groups])
        own = Predictor(self.lm.model)(groups)
        return own.combined(base, lambda ours, theirs: extrapolate(ours, theirs, self.strength))

    def predictions_key(self) -> Any:
        return [self.inner.predictions_key(), self.base.predictions_key(), self.strength]

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        self.inner.check(prompts, new_tokens)
        for prompt, row in zip(prompts, self.lm.encode([prompt.text for prompt in prompts]), strict=True):
            if len(self.for_base(row)) + new_tokens > self.base.lm.limit:
                raise InputError(f"{prompt.where}: the prompt is too long for {self.base.name}. Shorten or remove it.")

    def prepare(self, dtype: torch.dtype) -> None:
        super().prepare(dtype)
        self.base.prepare(dtype)

    def new_decoder(self, steps: int) -> Decoder:
        return _SteeredDecoder(self, self.inner.new_decoder(steps), self.base.new_decoder(steps))

    def processors(self, attention_mask: torch.Tensor | None = None) -> list[Any]:
        steer = Steer(self.base.lm.model, self.strength, attention_mask=attention_mask, skip=len(self.lm.attribute_ids))
        return [*self.inner.processors(attention_mask), steer]


class _SteeredDecoder:
    def __init__(self, guard: Steered, own: Decoder, base: Decoder) -> None:
        self._guard, self._own, self._base = guard, own, base
        self.compiled, self.can_pad = own.compiled or base.compiled, own.can_pad and base.can_pad

    def row_bytes(self, prompt: int, copies: int) -> int:
        logits = 4 * 4 * len(self._guard.lm.tokenizer)  # four copies in fp32
        return logits + self._own.row_bytes(prompt, copies) + self._base.row_bytes(prompt, copies)

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor:
        base = self._base.start(list(map(self._guard.for_base, prompts)), copies)
        return extrapolate(self._own.start(prompts, copies), base, self._guard.strength)

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        return extrapolate(self._own.advance(tokens), self._base.advance(tokens), self._guard.strength)

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor) -> None:
        self._own.narrow(prompts, samples)
        self._base.narrow(prompts, samples)


def load_base(name: str | None, lm: LanguageModel) -> LanguageModel:
    if not name:
        raise InputError(f"Nothing says which model {lm.name} was trained from. Name it, as in steer:BASE.")
    base = load_model(name, False)
    if base.vocabulary_digest != lm.vocabulary_digest or base.attributes:
        raise InputError(
            f"{name} has another vocabulary than {lm.name}. Steer from the model that it was trained from."
        )
    return base
