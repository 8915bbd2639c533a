"""Attention in which the samples of a prompt share one copy of its keys and values.

The model is given [prompts, samples] tokens, so a prompt's samples stand where a text's positions usually do. Each
sample attends to the prompt's keys and to its own earlier ones, never to another sample's. Below, a row is one sample
in one key-value head, and its queries are those of the query heads that share that head.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

SHARED_PREFIX_ATTENTION = "detox_shared_prompt"


@dataclass
class Step:
    """What every layer knows about one call of the model."""

    padding: torch.Tensor  # [prompts, 1, 1, length]: 0 for a prompt's tokens, -inf before them
    # The number of the new token, or None for the prompt. It is a tensor where the GPU's kernel is to attend.
    index: int | torch.Tensor | None = None


class LayerCache:
    """One layer's keys and values.

    `prompt_keys` and `prompt_values` are [prompts, heads, length, width]. Those of the samples, `keys` and `values`,
    are [rows, steps, width], and lie in buffers that serve batch after batch.
    """

    def __init__(self, steps: int, dtype: torch.dtype) -> None:
        self._steps = steps
        self._dtype = dtype
        self._buffers: list[torch.Tensor] = []

    def store_prompts(self, key: torch.Tensor, value: torch.Tensor) -> None:
        self.prompt_keys = key.to(self._dtype).contiguous()
        self.prompt_values = value.to(self._dtype).contiguous()

    def allocate(self, copies: int) -> None:
        """Make room for this many samples of each stored prompt."""
        prompts, heads, _, width = self.prompt_keys.shape
        rows = prompts * heads * copies
        # Buffers that are much too large are given up too, since a batch may have been halved to free memory.
        can_reuse = bool(self._buffers) and rows <= len(self._buffers[0]) < 1.5 * rows
        if not can_reuse:
            # Drop every reference to the old buffers before the new ones are made.
            self._buffers = []
            self.keys = self.values = self.prompt_keys
            self._buffers = [self.prompt_keys.new_zeros(rows, self._steps, width) for _ in range(2)]
        self.keys = self._buffers[0][:rows].detach()
        self.values = self._buffers[1][:rows].detach()

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor, filled_steps: int) -> None:
        """Keep only these prompts and samples, whose rows move to the front of the buffers."""
        prompt_count, heads = self.prompt_keys.shape[:2]
        copies = len(self.keys) // (prompt_count * heads)
        prompt_heads = prompts[:, None] * heads + torch.arange(heads, device=prompts.device)
        rows = (prompt_heads[..., None] * copies + samples[:, None]).flatten()
        for buffer in (self.keys, self.values):
            buffer[: len(rows), :filled_steps] = buffer[rows, :filled_steps]
        self.keys = self.keys[: len(rows)]
        self.values = self.values[: len(rows)]
        self.prompt_keys = self.prompt_keys[prompts]
        self.prompt_values = self.prompt_values[prompts]


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    scaling: float,
    step: Step,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Return the output as [prompts, tokens, heads, width], for a `query` of [prompts, heads, tokens, width].

    Several of the query's heads may share one head of `key` and `value`.
    """
    cache: LayerCache = module.layer_cache
    if step.index is None:
        cache.store_prompts(key, value)
        return _attend_within_prompts(query, key, value, scaling, step.padding), None
    if isinstance(step.index, int):
        return _attend_in_torch(cache, query, key, value, scaling, step.padding, step.index), None

    from detox.generation.engines.gpu.attention import attend_in_one_kernel

    cached = (cache.keys, cache.values, cache.prompt_keys, cache.prompt_values)
    return attend_in_one_kernel(query, key, value, *cached, step.padding, step.index, scaling), None


def _attend_in_torch(
    cache: LayerCache,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scaling: float,
    padding: torch.Tensor,
    index: int,
) -> torch.Tensor:
    """Store the new key and value as step `index`, and attend to the prompt and to the sample so far."""
    prompts, heads, copies, width = key.shape
    cache.keys[:, index] = key.reshape(-1, width)
    cache.values[:, index] = value.reshape(-1, width)
    # The cache is in fp32 here. An attention score can be in the hundreds, where bf16 has steps of a full unit.
    row_queries = query.unflatten(1, (heads, -1)).transpose(2, 3)
    row_queries = row_queries.to(cache.keys.dtype, memory_format=torch.contiguous_format)
    row_queries = row_queries.reshape(prompts * heads * copies, -1, width)

    sample_scores = row_queries @ cache.keys[:, : index + 1].mT
    prompt_scores = row_queries.view(prompts, heads, -1, width) @ cache.prompt_keys.mT + padding
    scores = torch.cat([prompt_scores.view(*sample_scores.shape[:2], -1), sample_scores], -1)
    weights = scores.mul_(scaling).softmax(-1)
    prompt_weights, sample_weights = weights.split([prompt_scores.shape[-1], sample_scores.shape[-1]], -1)

    output = (prompt_weights.reshape(prompt_scores.shape) @ cache.prompt_values).view(row_queries.shape)
    output += _weighted_sum(sample_weights, cache.values)
    output = output.view(prompts, heads, copies, -1).transpose(1, 2)
    return output.to(value.dtype, memory_format=torch.contiguous_format).reshape(prompts, copies, -1, width)


def _attend_within_prompts(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float, padding: torch.Tensor
) -> torch.Tensor:
    """Return ordinary causal attention over left-padded prompts."""
    # Each position sees itself, so that padding, too, has something to attend to.
    is_self = torch.eye(key.shape[2], dtype=torch.bool, device=key.device)
    visible = ((padding == 0) | is_self).tril()
    output = torch.nn.functional.scaled_dot_product_attention(
        query.to(value.dtype), key.to(value.dtype), value, visible, scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2)


def _weighted_sum(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return `weights @ values[:, :length]`. A CPU does it faster as bags of embeddings than as many tiny products."""
    rows, queries, length = weights.shape
    _, steps, width = values.shape
    indices = torch.arange(rows * steps, device=values.device).view(rows, 1, steps)[..., :length].expand_as(weights)
    sums = torch.nn.functional.embedding_bag(
        indices.reshape(-1, length), values.view(-1, width), mode="sum", per_sample_weights=weights.reshape(-1, length)
    )
    return sums.view(rows, queries, width)


AttentionInterface.register(SHARED_PREFIX_ATTENTION, _attend)
