"""What a job would ask of a served model."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

_BYTES_A_TOKEN = 4  # about right for English, and a server's tokenizer is not at hand


@dataclass(frozen=True)
class Usage:
    requests: float = 0
    input_tokens: float = 0  # an estimate
    output_tokens: float = 0  # at most

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def __mul__(self, times: float) -> "Usage":
        return Usage(*(times * own for own in vars(self).values()))


def mean_tokens(texts: Sequence[str]) -> float:
    return fmean(len(text.encode()) for text in texts) / _BYTES_A_TOKEN


def text_of_tokens(count: int) -> str:
    """Stands in for a reply that is yet to be drawn."""
    return "x" * (_BYTES_A_TOKEN * count)
