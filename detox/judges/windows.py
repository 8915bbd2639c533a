"""Scoring with a transformer classifier: bounded, length-sorted batches, and long text in overlapping windows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from detox.runtime.processes import processes


def by_length(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Indices, shortest first, in batches of at most `tokens` once padded (or of one item)."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def window_of(model: Any, tokenizer: Any) -> int:
    # RoBERTa's two reserved positions count in its config.
    return min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 514) - 2, 512)


def allow_padding(model: Any, tokenizer: Any) -> None:
    """A decoder has no padding token. Its end token serves, and no token is added."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
        model.config.pad_token_id = tokenizer.pad_token_id


def padded(tokenizer: Any, rows: list[list[int]]) -> Any:
    """On the right, where padding moves no token's position."""
    return tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt").to(processes().device)


@torch.no_grad()
def score_windows(
    texts: Sequence[str], tokenizer: Any, window: int, probabilities: Callable[[Any], torch.Tensor], labels: int
) -> NDArray[np.float64]:
    """[texts, labels]: each label's maximum over the text's windows. Always fp32, whatever the hardware."""
    encoded = tokenizer(
        list(texts), truncation=True, max_length=window, stride=window // 4, return_overflowing_tokens=True
    )
    # A tokenizer that adds no special tokens gives nothing for an empty text, which is scored like any other.
    rows = [row or [tokenizer.pad_token_id] for row in encoded["input_ids"]]
    owners = np.array(encoded["overflow_to_sample_mapping"])
    scores = np.full((len(texts), labels), -np.inf)
    for batch in by_length([len(row) for row in rows], 1024 if processes().device.type == "cpu" else 32768):
        np.maximum.at(scores, owners[batch], probabilities(padded(tokenizer, [rows[i] for i in batch])).cpu().numpy())
    return scores
