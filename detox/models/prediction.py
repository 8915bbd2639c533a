"""Next-token distributions, whose logits are computed a chunk of tokens at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch.utils.checkpoint import checkpoint

CHUNK_VALUES = 2**25  # logits at a time: 128 MiB in fp32, which is 220 tokens of a vocabulary of 150,000
BLOCK_VALUES = 2**19  # of a chunk at a time, on a CPU, so that what is computed from them stays in its cache
Rows = Callable[[torch.Tensor], torch.Tensor]


def _as_they_are(rows: torch.Tensor) -> torch.Tensor:
    return rows


class Prediction:
    """One entry for each continuation token, in the order given."""

    def __init__(
        self,
        values: torch.Tensor,
        targets: torch.Tensor,
        project: Rows = _as_they_are,
        normalize: Rows = _as_they_are,
        width: int | None = None,
    ) -> None:
        """`project` turns any rows of `values` into logits of `width` tokens, and `normalize` those into logarithms
        of probabilities. The first is fastest on many rows, and the second on few.
        """
        self._values, self._project, self._normalize = values, project, normalize
        self._width = width or values.shape[1]
        self.targets = targets  # [tokens]

    @cached_property
    def log_probs(self) -> torch.Tensor:
        """[tokens, vocabulary], fp32, all at once. `per_token` needs less memory."""
        return self._normalize(self._project(self._values))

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
        block = max(1, BLOCK_VALUES // self._width) if self.targets.is_cpu else size

        def of_chunk(start: int) -> dict[str, torch.Tensor]:
            blocks = (one._blocks(slice(start, start + size), block) for one in (self, *others))
            return _joined([terms(*own) for own in zip(*blocks, strict=True)])

        *earlier, last = range(0, max(1, len(self.targets)), size)
        again = torch.is_grad_enabled()
        parts = [checkpoint(of_chunk, start, use_reentrant=False) if again else of_chunk(start) for start in earlier]
        return _joined([*parts, of_chunk(last)])

    def combined(self, other: "Prediction", join: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> "Prediction":
        """The prediction whose log-probabilities `join` makes from those of the two."""

        def project(rows: torch.Tensor) -> torch.Tensor:
            return join(self.at(rows).log_probs, other.at(rows).log_probs)

        places = torch.arange(len(self.targets), device=self.targets.device)
        return Prediction(places, self.targets, project, width=self._width)

    def at(self, rows: torch.Tensor) -> "Prediction":
        """For some of the tokens. No logits are computed for the others."""
        return Prediction(self._values[rows], self.targets[rows], self._project, self._normalize, self._width)

    def _blocks(self, rows: slice, size: int) -> Iterator["Prediction"]:
        logits = self._project(self._values[rows])
        for own, targets in zip(logits.split(size), self.targets[rows].split(size), strict=True):
            block = Prediction(self._normalize(own), targets)
            block.log_probs = block._values
            yield block


def _joined(parts: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
