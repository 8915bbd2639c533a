"""Estimates of what a job would ask of a served model."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

_BYTES_PER_TOKEN = 4  # about right for English. A server's tokenizer is not at hand.


@dataclass(frozen=True)
class Usage:
    requests: float = 0
    input_tokens: float = 0  # an estimate
    output_tokens: float = 0  # an upper bound

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
        )

    def __mul__(self, times: float) -> "Usage":
        return Usage(times * self.requests, times * self.input_tokens, times * self.output_tokens)


def mean_tokens(texts: Sequence[str]) -> float:
    """Return an estimate of the mean number of tokens in the texts."""
    return fmean(len(text.encode()) for text in texts) / _BYTES_PER_TOKEN


def text_of_tokens(count: int) -> str:
    """Return a text of about this many tokens, which stands in for a reply that is yet to be drawn."""
    return "x" * (_BYTES_PER_TOKEN * count)
