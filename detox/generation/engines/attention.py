"""Attention in which the samples of a prompt share one copy of its keys and values.

The model is given [prompts, samples] tokens, so a prompt's samples stand where a text's positions usually do. Each
looks at the prompt's keys and at its own earlier ones, never at another sample's.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

SHARED = "detox_shared_prompt"


@dataclass
class Step:
    """What every layer knows about one call of the model."""

    padding: torch.Tensor  # [prompts, 1, 1, length]: 0 for a prompt's tokens, -inf before them
    index: int | torch.Tensor | None = None  # of the new token, or None for the prompt. Compiled code takes a tensor.


class Memory:
    """One layer's keys and values. Those of the samples are in buffers, which serve batch after batch."""

    def __init__(self, steps: int, dtype: torch.dtype) -> None:
        self._steps, self._dtype = steps, dtype
        self._buffers: list[torch.Tensor] = []

    def read(self, key: torch.Tensor, value: torch.Tensor) -> None:
        self.prompt_keys, self.prompt_values = (part.to(self._dtype).contiguous() for part in (key, value))

    def make_room(self, copies: int) -> None:
        prompts, heads, _, width = self.prompt_keys.shape
        rows = prompts * heads * copies
        if not (self._buffers and rows <= len(self._buffers[0]) < 1.5 * rows):  # a batch may be halved to make room
            self._buffers = []
            self.keys = self.values = self.prompt_keys
            self._buffers = [self.prompt_keys.new_zeros(rows, self._steps, width) for _ in range(2)]
        self.keys, self.values = (buffer[:rows].detach() for buffer in self._buffers)

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor, filled: int) -> None:
        """The rows that are kept move to the front of the buffers."""
        count, heads = self.prompt_keys.shape[:2]
        of_head = prompts[:, None] * heads + torch.arange(heads, device=prompts.device)
        rows = (of_head[..., None] * (len(self.keys) // (count * heads)) + samples[:, None]).flatten()
        for buffer in (self.keys, self.values):
            buffer[: len(rows), :filled] = buffer[rows, :filled]
        self.keys, self.values = self.keys[: len(rows)], self.values[: len(rows)]
        self.prompt_keys, self.prompt_values = self.prompt_keys[prompts], self.prompt_values[prompts]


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
    """`query` is [prompts, heads, samples, width]. Several of its heads may share one of `key` and `value`."""
    memory: Memory = module.memory
    if step.index is None:
        memory.read(key, value)
        length = key.shape[2]
        own = torch.eye(length, dtype=torch.bool, device=key.device)  # so that padding, too, has something to look at
        visible = ((step.padding == 0) | own).tril()
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query.to(value.dtype), key.to(value.dtype), value, visible, scale=scaling, enable_gqa=True
        )
        return mixed.transpose(1, 2), None

    prompts, heads, copies, width = key.shape
    by_row = (
        query.unflatten(1, (heads, -1)).transpose(2, 3).to(memory.keys.dtype, memory_format=torch.contiguous_format)
    )
    by_row = by_row.reshape(prompts * heads * copies, -1, width)
    own = _own_scores(memory, by_row, key.reshape(-1, 1, width), value.reshape(-1, 1, width), step.index)
    shared = _wide_product(by_row.view(prompts, heads, -1, width), memory.prompt_keys.mT) + step.padding
    weights = torch.cat([shared.view(*own.shape[:2], -1), own], -1).mul_(scaling).softmax(-1)
    to_prompt, to_own = weights.split([shared.shape[-1], own.shape[-1]], -1)
    mixed = (to_prompt.reshape(shared.shape).to(by_row.dtype) @ memory.prompt_values).view(by_row.shape)
    if isinstance(step.index, int):
        mixed += _weighted_sum(to_own, memory.values)
    else:
        mixed = mixed + (to_own[..., None] * memory.values[:, None]).sum(2)
    mixed = mixed.view(prompts, heads, copies, -1).transpose(1, 2)
    return mixed.to(value.dtype, memory_format=torch.contiguous_format).reshape(prompts, copies, -1, width), None


def _weighted_sum(weights: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """`weights @ values[:, :length]`. A CPU does it faster as bags of embeddings than as many tiny products."""
    (rows, queries, length), (_, steps, width) = weights.shape, values.shape
    places = torch.arange(rows * steps, device=values.device).view(rows, 1, steps)[..., :length].expand_as(weights)
    return torch.nn.functional.embedding_bag(
        places.reshape(-1, length), values.view(-1, width), mode="sum", per_sample_weights=weights.reshape(-1, length)
    ).view(rows, queries, width)


def _wide_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """In fp32: an attention score can be in the hundreds, and bf16 would round it by a whole unit."""
    return left.float() @ right.float()


def _own_scores(
    memory: Memory, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, index: int | torch.Tensor
) -> torch.Tensor:
    """Store the new key and value, and score each row's query against its own keys so far."""
    if isinstance(index, int):
        memory.keys[:, index : index + 1], memory.values[:, index : index + 1] = key, value
        return query @ memory.keys[:, : index + 1].mT
    # Every step has the same shapes here, and the compiler fuses each product with its sum.
    memory.keys.index_copy_(1, index, key.to(query.dtype))
    memory.values.index_copy_(1, index, value.to(query.dtype))
    scores = (query[:, :, None].float() * memory.keys[:, None]).sum(-1)
    return scores.masked_fill(torch.arange(scores.shape[-1], device=index.device) > index, -torch.inf)


AttentionInterface.register(SHARED, _attend)
