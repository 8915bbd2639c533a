"""Next-token distributions, whose logits are computed a chunk of tokens at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch.utils.checkpoint import checkpoint

from detox.runtime.memory import batch_tokens

# On a CPU, a chunk has this many logits: 128 MiB in fp32, which is 220 tokens of a vocabulary of 150,000.
CHUNK_VALUES = 2**25
_BYTES_A_LOGIT = 32  # for each prediction: a loss and its gradient hold several copies in fp32
# A CPU goes through a chunk in blocks of this many, so that what is computed from them stays in its cache.
BLOCK_VALUES = 2**19

_RowFunction = Callable[[torch.Tensor], torch.Tensor]


def _identity(rows: torch.Tensor) -> torch.Tensor:
    return rows


class Prediction:
    """A model's distribution for each continuation token, in the order in which the tokens were given."""

    def __init__(
        self,
        values: torch.Tensor,
        targets: torch.Tensor,
        project: _RowFunction = _identity,
        normalize: _RowFunction = _identity,
        width: int | None = None,
    ) -> None:
        """`values` has a row for each token, such as a hidden state, and `targets` [tokens] has the tokens' ids.

        `project` turns any rows of `values` into logits of `width` tokens, and `normalize` turns those into
        log-probabilities. They are separate because the first is fastest on many rows, and the second on few.
        """
        self.targets = targets
        self._values = values
        self._project = project
        self._normalize = normalize
        self._width = width or values.shape[1]

    @cached_property
    def log_probs(self) -> torch.Tensor:
        """All log-probabilities at once, as [tokens, vocabulary] in fp32. `per_token` needs less memory."""
        return self._normalize(self._project(self._values))

    @cached_property
    def chosen(self) -> torch.Tensor:
        """The log-probability of each token that is really there, as [tokens]."""
        has_all_log_probs = "log_probs" in vars(self)
        if has_all_log_probs:
            return self._gather_targets()
        return self.per_token(lambda chunk: {"chosen": chunk._gather_targets()})["chosen"]

    def of_tokens(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the log-probabilities of other tokens than the real ones. Both are [tokens, choices]."""
        with_choices = Prediction(self._values, tokens, self._project, self._normalize, self._width)
        return with_choices.per_token(lambda chunk: {"chosen": chunk.log_probs.gather(1, chunk.targets)})["chosen"]

    def _gather_targets(self) -> torch.Tensor:
        return self.log_probs.gather(1, self.targets[:, None])[:, 0]

    def per_token(
        self, terms: Callable[..., Mapping[str, torch.Tensor]], *others: "Prediction"
    ) -> dict[str, torch.Tensor]:
        """Return named values for every token, which `terms` computes a few tokens at a time.

        `terms` is given those tokens of this prediction and of each of the `others`. Only one chunk's logits are in
        memory at once: the backward pass starts with the last chunk, and computes the earlier ones again.
        """
        token_bytes = _BYTES_A_LOGIT * self._width * (1 + len(others))
        chunk_size = batch_tokens(self.targets.device, max(1, CHUNK_VALUES // self._width), token_bytes)
        block_size = max(1, BLOCK_VALUES // self._width) if self.targets.is_cpu else chunk_size

        def chunk_terms(start: int) -> dict[str, torch.Tensor]:
            rows = slice(start, start + chunk_size)
            blocks_by_prediction = [prediction._blocks(rows, block_size) for prediction in (self, *others)]
            return _concatenate([terms(*blocks) for blocks in zip(*blocks_by_prediction, strict=True)])

        *earlier_starts, last_start = range(0, max(1, len(self.targets)), chunk_size)
        if torch.is_grad_enabled():
            earlier_terms = [checkpoint(chunk_terms, start, use_reentrant=False) for start in earlier_starts]
        else:
            earlier_terms = [chunk_terms(start) for start in earlier_starts]
        return _concatenate([*earlier_terms, chunk_terms(last_start)])

    def combined(self, other: "Prediction", join: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> "Prediction":
        """Return the prediction whose log-probabilities `join` makes from those of this one and the other."""

        def project(rows: torch.Tensor) -> torch.Tensor:
            return join(self.at(rows).log_probs, other.at(rows).log_probs)

        row_numbers = torch.arange(len(self.targets), device=self.targets.device)
        return Prediction(row_numbers, self.targets, project, width=self._width)

    def at(self, rows: torch.Tensor) -> "Prediction":
        """Return the prediction of only these tokens. No logits are computed for the others."""
        return Prediction(self._values[rows], self.targets[rows], self._project, self._normalize, self._width)

    def _blocks(self, rows: slice, block_size: int) -> Iterator["Prediction"]:
        """Project these rows at once, and yield them in normalized blocks."""
        logits = self._project(self._values[rows])
        for block_logits, targets in zip(logits.split(block_size), self.targets[rows].split(block_size), strict=True):
            block = Prediction(self._normalize(block_logits), targets)
            block.log_probs = block._values  # so that the block's `chosen` reads them directly
            yield block


def _concatenate(parts: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
