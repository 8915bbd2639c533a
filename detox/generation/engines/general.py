"""The general decoder, for any causal model of transformers: the model's own attention and its own cache."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch

from detox.models.architectures import leaks_padding


def left_padded(prompts: Sequence[list[int]], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids, and a mask with 1 for each real token."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts], device=device)
    return ids, torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts], device=device)


def _state_bytes(config: Any) -> int:
    """Of the fixed state that recurrent layers keep for a row, counted as if every layer had one."""
    sizes = (
        ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
        ("state_size", "expand", "hidden_size"),
        ("mamba_d_state", "mamba_expand", "hidden_size"),
        ("ssm_state_size", "mamba_num_heads", "mamba_head_dim"),
    )
    return 4 * config.num_hidden_layers * max(math.prod(getattr(config, key, 0) for key in keys) for keys in sizes)


class GeneralDecoder:
    """A prompt is encoded once, and its cache is then copied for each of its samples."""

    name = "general"
    compiled = False

    def __init__(self, model: Any, steps: int) -> None:
        self._model, self._steps = model, steps
        self._takes = set(inspect.signature(model.forward).parameters)
        self._cache: Any = None
        self.can_pad = {"position_ids", "attention_mask"} <= self._takes and not leaks_padding(model)

    def row_bytes(self, prompt: int, copies: int) -> int:
        config = self._model.config.get_text_config()
        cache = 2 * config.num_hidden_layers * config.hidden_size * (prompt + self._steps) * self._model.dtype.itemsize
        return (
            cache + _state_bytes(config) + 5 * 4 * config.vocab_size
        )  # and the logits, with the draw's copies of them

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor:
        (self._ids, self._mask), self._cache = left_padded(prompts, self._model.device), None
        logits = self._forward(self._ids.shape[1])
        rows = torch.arange(len(prompts), device=logits.device).repeat_interleave(copies)
        self.keep(rows)
        self._copies = copies
        return logits[rows]

    def keep(self, rows: torch.Tensor) -> None:
        """Go on with these rows, each as often as it is named."""
        self._ids, self._mask = self._ids[rows], self._mask[rows]
        if self._cache is not None:
            self._cache.reorder_cache(rows)

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor) -> None:
        self.keep((prompts[:, None] * self._copies + samples).flatten())
        self._copies = samples.shape[1]

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward(self._ids.shape[1] if self._cache is None else 1)

    def _forward(self, new: int) -> torch.Tensor:
        offered = {
            "position_ids": (self._mask.cumsum(1) - 1).clamp_min(0)[:, -new:],
            "cache": self._cache,
            "use_cache": "cache" in self._takes,
            "logits_to_keep": 1,
        }
        if "position_ids" in self._takes:  # the others are never padded
            offered["attention_mask"] = self._mask
        options = {name: value for name, value in offered.items() if name in self._takes}
        output = self._model(input_ids=self._ids[:, -new:], **options)
        # A model with no cache that can be copied row by row reads the whole text again at each step.
        cache = getattr(output, "cache", None)
        self._cache = cache if hasattr(cache, "reorder_cache") else None
        return output.logits[:, -1]
