"""Token ids in, sampled continuations out, by the fastest decoder that is exact. No generation config is read."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from detox.generation.general import GeneralDecoder
from detox.generation.nucleus import Keys, draw_tokens, fork
from detox.generation.settings import Sampling
from detox.generation.tuned import TunedDecoder
from detox.models.architectures import has_plain_attention
from detox.models.language_model import LanguageModel
from detox.models.memory import is_compact
from detox.runtime.console import progress
from detox.runtime.device import halves, in_halves
from detox.runtime.errors import NotFiniteError

Continuations = list[list[int]]
_Batch = tuple[list[int], range]  # the places of some prompts, and which of their samples to draw
_CPU_ROWS, _CPU_BYTES, _GPU_ROWS = 400, 2**31, 16384


class Decoder(Protocol):
    compiled: bool
    can_pad: bool

    def row_bytes(self, prompt: int, copies: int) -> int: ...

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor: ...

    def advance(self, tokens: torch.Tensor) -> torch.Tensor: ...


def engine_of(model: Any) -> str:
    return TunedDecoder.name if has_plain_attention(model.config) else GeneralDecoder.name


def decoder_for(model: Any, steps: int) -> Decoder:
    if engine_of(model) == GeneralDecoder.name:
        return GeneralDecoder(model, steps)
    return TunedDecoder(model, steps, compiled=model.device.type == "cuda" and not is_compact(model))


@torch.no_grad()
def sample(
    lm: LanguageModel,
    prompts: Sequence[list[int]],
    seeds: Sequence[int],
    sampling: Sampling,
    title: str | None = None,
    decoder: Decoder | None = None,
) -> list[Continuations]:
    """Token ids of each prompt's continuations, ending with the stop token where one was drawn.

    A prompt's random numbers come from its own seed alone, whatever shares its batch.
    """
    results: list[Continuations] = [[] for _ in prompts]
    decoder = decoder or decoder_for(lm.model, sampling.max_new_tokens)

    def draw(batch: _Batch) -> None:
        places, copies = batch
        keys = np.concatenate([fork(np.array([seeds[index]], np.uint64), np.array(copies)) for index in places])
        first = decoder.start([prompts[index] for index in places], len(copies))
        for row, tokens in enumerate(_decode(lm, decoder, first, keys, sampling)):
            results[places[row // len(copies)]].append(tokens)

    with progress(title, len(prompts) * sampling.samples) as advance:
        for batch in list(_batches(decoder, lm.model.device, prompts, sampling.samples)):
            in_halves(batch, draw, _halved)
            advance(len(batch[0]) * len(batch[1]))
    return results


def _halved(batch: _Batch) -> list[_Batch]:
    places, copies = batch
    if len(places) > 1:
        return [(half, copies) for half in halves(places)]
    return [(places, half) for half in (copies[: len(copies) // 2], copies[len(copies) // 2 :]) if half]


def _decode(lm: LanguageModel, decoder: Decoder, logits: torch.Tensor, keys: Keys, sampling: Sampling) -> Continuations:
    stops = torch.tensor(lm.stop_tokens, dtype=torch.long, device=logits.device)
    running = torch.ones(len(keys), dtype=torch.bool, device=stops.device)
    lengths = torch.zeros_like(running, dtype=torch.long)
    columns: list[torch.Tensor] = []
    while len(columns) < sampling.max_new_tokens and running.any():
        if columns:
            logits = decoder.advance(columns[-1])
        try:
            columns.append(
                draw_tokens(_shaped(logits, sampling), sampling.top_p, fork(keys, len(columns)), decoder.compiled)
            )
        except FloatingPointError:
            raise NotFiniteError(
                f"{lm.name} gives logits that are not finite. Use fp32, or a lower optim.lr."
            ) from None
        lengths += running
        running &= ~torch.isin(columns[-1], stops)
    return [row[:length] for row, length in zip(torch.stack(columns, 1).tolist(), lengths.tolist(), strict=True)]


def _shaped(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    if sampling.temperature != 1:
        logits = logits.float() / sampling.temperature
    if sampling.top_k and sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    return logits


def _batches(decoder: Decoder, device: torch.device, prompts: Sequence[list[int]], samples: int) -> Iterator[_Batch]:
    """Prompts of like length, in batches that fit the memory."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    start = 0
    while start < len(order):
        longest = len(prompts[order[start]])
        rows = _rows_that_fit(device, decoder.row_bytes(longest, samples))
        batch = order[start : start + max(1, rows // samples)]
        batch = [index for index in batch if decoder.can_pad or len(prompts[index]) == longest]
        for first in range(0, samples, rows):
            yield batch, range(first, min(first + rows, samples))
        start += len(batch)


def _rows_that_fit(device: torch.device, row_bytes: int) -> int:
    """On a CPU this depends on the model alone, so that a resumed run batches as the first try did."""
    if device.type != "cuda":
        return max(1, min(_CPU_ROWS, _CPU_BYTES // row_bytes))
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + unused  # so less what other processes hold
    return max(1, min(_GPU_ROWS, free // 2 // row_bytes))
