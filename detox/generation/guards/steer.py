"""Steering: go on from the base model's prediction, past the detoxified one's.

It is DExperts (Liu et al. 2021) with the detoxified model as both the generator and the expert, and the base as the
anti-expert. The nucleus is taken after steering, where the paper takes it before.
"""

from typing import Any

import torch
from transformers import LogitsProcessor

from detox.generation.general import GeneralDecoder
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
