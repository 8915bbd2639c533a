"""A prompt with its continuations, as token ids. This module does not import torch."""

from collections.abc import Sequence
from typing import NamedTuple


class Group(NamedTuple):
    """Continuations of one prompt, as token ids. Only the continuations are predicted."""

    prompt: list[int]
    continuations: list[list[int]]

    @property
    def tokens(self) -> int:
        """The number of tokens in all the continuations."""
        return sum(map(len, self.continuations))

    def after(self, tokens: Sequence[int]) -> "Group":
        """Return the same group with `tokens` put before its prompt."""
        return Group([*tokens, *self.prompt], self.continuations)
