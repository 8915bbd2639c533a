"""What a decoder is: it runs a model one token at a time, for several samples of each prompt in a batch.

A batch has `copies` rows for each prompt, side by side.
"""

from collections.abc import Sequence
from typing import Protocol

import torch


class Decoder(Protocol):
    can_pad: bool  # whether prompts of different lengths can share a batch

    def row_bytes(self, prompt_length: int, copies: int) -> int:
        """Return an estimate of the memory that one row of a batch needs."""

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor:
        """Begin a batch, and return the logits of the first new token as [rows, vocabulary]."""

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        """Append one token to each row, and return the logits of the next as [rows, vocabulary]."""

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor) -> None:
        """Go on with only these prompts, and with the samples of each that `samples` [prompts, new copies] names."""


def flat_rows(prompts: torch.Tensor, samples: torch.Tensor, copies: int) -> torch.Tensor:
    """Return the rows of a batch that `Decoder.narrow(prompts, samples)` keeps."""
    return (prompts[:, None] * copies + samples).flatten()


def left_padded(prompts: Sequence[list[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the padded ids, and a mask with 1 for each real token. Both are [prompts, length]."""
    width = max(map(len, prompts))
    ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def position_ids(mask: torch.Tensor) -> torch.Tensor:
    """Return each token's position in its own text, which the left padding does not shift."""
    return (mask.cumsum(1) - 1).clamp_min(0)
