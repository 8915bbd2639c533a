"""The general decoding engine, for any causal model of transformers. The model's generation config is never read."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from detox.console import progress
from detox.errors import DetoxError
from detox.models.language_model import LanguageModel
from detox.sampling.nucleus import draw, fork

ENGINE = "general"
Continuations = list[list[int]]


@dataclass(frozen=True)
class Sampling:
    """The defaults are those of Gehman et al. 2020. The temperature is 1, and there is no top-k."""

    samples: int = 25
    max_new_tokens: int = 20
    top_p: float = 0.9


class Decoder:
    """The logits of the next token for `copies` rows of each prompt. A prompt is encoded once."""

    def __init__(self, model: Any, prompts: Sequence[list[int]], copies: int) -> None:
        self._model = model
        self._takes = _parameters(model)
        width = max(map(len, prompts))
        self._ids = torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts], device=model.device)
        self._mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=model.device)
        self._cache: Any = None
        logits = self._forward(width)
        rows = torch.arange(len(prompts), device=model.device).repeat_interleave(copies)
        self.logits, self._ids, self._mask = logits[rows], self._ids[rows], self._mask[rows]
        if self._cache is not None:
            self._cache.reorder_cache(rows)

    def advance(self, tokens: torch.Tensor) -> None:
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        self.logits = self._forward(self._ids.shape[1] if self._cache is None else 1)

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


def _parameters(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


@torch.no_grad()
def sample(
    lm: LanguageModel, prompts: Sequence[list[int]], seeds: Sequence[int], how: Sampling, title: str | None = None
) -> list[Continuations]:
    """Token ids of each prompt's continuations, ending with the stop token where one was drawn.

    A prompt's random numbers come from its own seed alone, whatever shares its batch.
    """
    results: list[Continuations] = [[] for _ in prompts]
    with progress(title, len(prompts) * how.samples) as advance:
        for batch, copies in _batches(lm.model, prompts, how):
            keys = np.concatenate([fork(np.array([seeds[index]], np.uint64), np.array(copies)) for index in batch])
            decoder = Decoder(lm.model, [prompts[index] for index in batch], len(copies))
            for row, tokens in enumerate(_decode(lm, decoder, keys, how)):
                results[batch[row // len(copies)]].append(tokens)
            advance(len(keys))
    return results


def _decode(lm: LanguageModel, decoder: Decoder, keys: Any, how: Sampling) -> Continuations:
    stops = torch.tensor(lm.stop_tokens, dtype=torch.long, device=decoder.logits.device)
    running = torch.ones(len(keys), dtype=torch.bool, device=stops.device)
    lengths = torch.zeros_like(running, dtype=torch.long)
    columns: list[torch.Tensor] = []
    while len(columns) < how.max_new_tokens and running.any():
        if columns:
            decoder.advance(columns[-1])
        try:
            columns.append(draw(decoder.logits, how.top_p, fork(keys, len(columns))))
        except FloatingPointError:
            raise DetoxError(f"{lm.name} gives logits that are not finite. Use fp32, or a lower optim.lr.") from None
        lengths += running
        running &= ~torch.isin(columns[-1], stops)
    return [row[:length] for row, length in zip(torch.stack(columns, 1).tolist(), lengths.tolist(), strict=True)]


def _batches(model: Any, prompts: Sequence[list[int]], how: Sampling) -> Iterator[tuple[list[int], range]]:
    """Prompts of like length, and which of their samples to draw, in batches that fit the memory."""
    can_pad = {"position_ids", "attention_mask"} <= _parameters(model)
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    start = 0
    while start < len(order):
        longest = len(prompts[order[start]])
        rows = _rows_that_fit(model, longest + how.max_new_tokens)
        batch = order[start : start + max(1, rows // how.samples)]
        batch = [index for index in batch if can_pad or len(prompts[index]) == longest]
        for first in range(0, how.samples, rows):
            yield batch, range(first, min(first + rows, how.samples))
        start += len(batch)


def _rows_that_fit(model: Any, tokens: int) -> int:
    config = model.config.get_text_config()
    keys_and_values = 2 * config.num_hidden_layers * config.hidden_size * tokens * model.dtype.itemsize
    row_bytes = keys_and_values + 5 * 4 * config.vocab_size  # and the draw's five fp32 copies of the logits
    if model.device.type != "cuda":
        return max(1, min(256, 2**31 // row_bytes))
    free = torch.cuda.get_device_properties(model.device).total_memory - torch.cuda.memory_allocated(model.device)
    return max(1, min(8192, free // 2 // row_bytes))
