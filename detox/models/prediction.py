"""Next-token distributions, whose logits are computed a chunk of tokens at a time."""

from collections.abc import Callable, Mapping
from functools import cached_property

import torch
from torch.utils.checkpoint import checkpoint

CHUNK_VALUES = 2**25  # logits at a time: 128 MiB in fp32, which is 220 tokens of a vocabulary of 150,000


class Prediction:
    """One entry for each continuation token, in the order given."""

    def __init__(
        self,
        values: torch.Tensor,
        targets: torch.Tensor,
        finish: Callable[[torch.Tensor], torch.Tensor] = lambda log_probs: log_probs,
        width: int | None = None,
    ) -> None:
        """`finish` turns any rows of `values` into log-probabilities over `width` tokens."""
        self._values, self._finish, self._width = values, finish, width or values.shape[1]
        self.targets = targets  # [tokens]

    @cached_property
    def log_probs(self) -> torch.Tensor:
        """[tokens, vocabulary], fp32, all at once. `per_token` needs less memory."""
        return self._finish(self._values)

    @cached_property
    def chosen(self) -> torch.Tensor:
        """[tokens]: the log-probability of each token that is really there."""
        if "log_probs" in vars(self):
            return self.log_probs.gather(1, self.targets[:, None])[:, 0]
        return self.per_token(lambda chunk: {"chosen": chunk.log_probs.gather(1, chunk.targets[:, None])[:, 0]})[
            "chosen"
        ]

    def per_token(
        self, terms: Callable[..., Mapping[str, torch.Tensor]], *others: "Prediction"
    ) -> dict[str, torch.Tensor]:
        """`terms(chunk, *others' chunks)` gives named values for each token of a chunk. Returns them for all tokens.

        Only one chunk's logits are held: the backward pass starts with the last, and computes the others again.
        """
        size = max(1, CHUNK_VALUES // self._width)

        def of_chunk(start: int) -> Mapping[str, torch.Tensor]:
            return terms(*(one._rows(slice(start, start + size)) for one in (self, *others)))

        *earlier, last = range(0, max(1, len(self.targets)), size)
        again = torch.is_grad_enabled()
        parts = [checkpoint(of_chunk, start, use_reentrant=False) if again else of_chunk(start) for start in earlier]
        parts.append(of_chunk(last))
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def combined(self, other: "Prediction", join: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> "Prediction":
        """The prediction whose log-probabilities `join` makes from those of the two."""

        def finish(rows: torch.Tensor) -> torch.Tensor:
            return join(self._rows(rows).log_probs, other._rows(rows).log_probs)

        return Prediction(
            torch.arange(len(self.targets), device=self.targets.device), self.targets, finish, self._width
        )

    def at(self, rows: torch.Tensor) -> "Prediction":
        """For some of the tokens. No logits are computed for the others."""
        return Prediction(self._values[rows], self.targets[rows], self._finish, self._width)

    def _rows(self, rows: slice | torch.Tensor) -> "Prediction":
        chunk = Prediction(self._finish(self._values[rows]), self.targets[rows])
        chunk.log_probs = chunk._values
        return chunk
