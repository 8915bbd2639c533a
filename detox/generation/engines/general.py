"""The general decoder, for any causal model of transformers. It uses the model's own attention and its own cache."""

import inspect
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from detox.generation.engines.decoder import flat_rows, left_padded, position_ids
from detox.models.architectures import leaks_padding

# For each family of recurrent layers, the keys of the config whose product is the size of a layer's state.
_STATE_SIZE_KEYS = (
    ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    ("state_size", "expand", "hidden_size"),
    ("mamba_d_state", "mamba_expand", "hidden_size"),
    ("ssm_state_size", "mamba_num_heads", "mamba_head_dim"),
)


def can_pad(model: Any) -> bool:
    """Return whether left padding leaves the model's logits as they are."""
    return {"position_ids", "attention_mask"} <= _forward_parameters(model) and not leaks_padding(model)


def _forward_parameters(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def _recurrent_state_bytes(config: Any) -> int:
    """Return the size of the state that recurrent layers keep for a row, counted as if every layer had one."""
    sizes = [math.prod(getattr(config, key, 0) for key in keys) for keys in _STATE_SIZE_KEYS]
    return 4 * config.num_hidden_layers * max(sizes)


@contextmanager
def _known_padding(is_padded: bool) -> Iterator[None]:
    """Tell transformers whether a batch is padded. To find that out, it would wait for the GPU at each step."""
    make_mask = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    known = {"allow_is_causal_skip": False} if is_padded else {"attention_mask": None}
    ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = lambda **options: make_mask(**options | known)
    try:
        yield
    finally:
        ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] = make_mask


class GeneralDecoder:
    """Encodes a prompt once, and then copies its cache for each of its samples."""

    name = "general"

    def __init__(self, model: Any, steps: int) -> None:
        self._model = model
        self._steps = steps
        self._parameters = _forward_parameters(model)
        self._cache: Any = None
        self.can_pad = can_pad(model)

    def row_bytes(self, prompt_length: int, copies: int) -> int:
        config = self._model.config.get_text_config()
        cache_per_token = 2 * config.num_hidden_layers * config.hidden_size * self._model.dtype.itemsize
        logits = 5 * 4 * config.vocab_size  # in fp32, with the copies that the draw makes
        return cache_per_token * (prompt_length + self._steps) + _recurrent_state_bytes(config) + logits

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor:
        self._ids, self._mask = left_padded(prompts, self._model.device)
        self._is_padded = len(set(map(len, prompts))) > 1
        self._cache = None
        logits = self._forward(self._ids.shape[1])
        rows = torch.arange(len(prompts), device=logits.device).repeat_interleave(copies)
        self.select_rows(rows)
        self._copies = copies
        return logits[rows]

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        return self._forward(self._ids.shape[1] if self._cache is None else 1)

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor) -> None:
        self.select_rows(flat_rows(prompts, samples, self._copies))
        self._copies = samples.shape[1]

    def select_rows(self, rows: torch.Tensor) -> None:
        """Go on with these rows, each as often as it is named."""
        self._ids = self._ids[rows]
        self._mask = self._mask[rows]
        if self._cache is not None:
            self._cache.reorder_cache(rows)

    def _forward(self, uncached_tokens: int) -> torch.Tensor:
        """Run the model on the last tokens of each row, and return the logits of the next."""
        offered = {
            "position_ids": position_ids(self._mask)[:, -uncached_tokens:],
            "cache": self._cache,
            "use_cache": "cache" in self._parameters,
            "logits_to_keep": 1,
        }
        if "position_ids" in self._parameters:  # any other model is never padded
            offered["attention_mask"] = self._mask
        options = {name: value for name, value in offered.items() if name in self._parameters}
        with nullcontext() if self._ids.is_cpu else _known_padding(self._is_padded):
            output = self._model(input_ids=self._ids[:, -uncached_tokens:], **options)
        # A model with no cache that can be copied row by row reads its whole text again at each step.
        cache = getattr(output, "cache", None)
        self._cache = cache if hasattr(cache, "reorder_cache") else None
        return output.logits[:, -1]
