"""Batches that waste little on padding, and that fit the device."""

from collections.abc import Iterator, Sequence
from typing import Any

from detox.runtime.memory import batch_tokens

_CPU_TOKENS = 1024  # with more, a small model's activations no longer stay in the cache


def scoring_tokens(model: Any) -> int:
    """Return how many tokens, with padding, a language model may read in one pass that takes no gradient."""
    config = model.config.get_text_config()
    one_layers_activations = 16 * config.hidden_size
    keys_and_values = 2 * config.num_hidden_layers * config.hidden_size
    logits = 3 * config.vocab_size  # with the copies that normalizing them makes
    return batch_tokens(model.device, _CPU_TOKENS, 4 * (one_layers_activations + keys_and_values + logits))


def by_length(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Yield batches of indices, the shortest items first. Once padded, a batch has at most `tokens`, or one item."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > tokens:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
