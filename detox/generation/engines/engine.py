"""Token ids in, sampled continuations out, by the fastest decoder that is exact. No generation config is read."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from detox.generation.engines.general import GeneralDecoder
from detox.generation.engines.nucleus import Keys, draw_tokens, fork
from detox.generation.engines.shared_prefix import SharedPrefixDecoder
from detox.generation.settings import Sampling
from detox.models.architectures import has_plain_attention
from detox.models.language_model import LanguageModel
from detox.models.weights.memory import is_compact
from detox.runtime.console import progress
from detox.runtime.device import halves, retry_on_oom
from detox.runtime.errors import NotFiniteError

Continuations = list[list[int]]
_Batch = tuple[list[int], range]  # the places of some prompts, and which of their samples to draw
_CPU_ROWS, _CPU_BYTES, _GPU_ROWS = 400, 2**31, 16384
_NARROWED_SHARE = 0.8  # of a batch. To leave out less would not pay for moving the keys and values.


class Decoder(Protocol):
    compiled: bool
    can_pad: bool

    def row_bytes(self, prompt: int, copies: int) -> int: ...

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor: ...

    def advance(self, tokens: torch.Tensor) -> torch.Tensor: ...

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor) -> None:
        """Go on with only these prompts and, as [prompts, copies], these samples of each."""


def engine_of(model: Any) -> str:
    return SharedPrefixDecoder.name if has_plain_attention(model.config) else GeneralDecoder.name


def decoder_for(model: Any, steps: int) -> Decoder:
    if engine_of(model) == GeneralDecoder.name:
        return GeneralDecoder(model, steps)
    return SharedPrefixDecoder(model, steps, compiled=model.device.type == "cuda" and not is_compact(model))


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
        for row, tokens in enumerate(_decode(lm, decoder, first, keys, len(copies), sampling)):
            results[places[row // len(copies)]].append(tokens)

    with progress(title, len(prompts) * sampling.samples) as advance:
        for batch in list(_batches(decoder, lm.model.device, prompts, sampling.samples)):
            retry_on_oom(batch, draw, _halved)
            advance(len(batch[0]) * len(batch[1]))
    return results


def _halved(batch: _Batch) -> list[_Batch]:
    places, copies = batch
    if len(places) > 1:
        return [(half, copies) for half in halves(places)]
    return [(places, half) for half in (copies[: len(copies) // 2], copies[len(copies) // 2 :]) if half]


def _decode(
    lm: LanguageModel, decoder: Decoder, logits: torch.Tensor, keys: Keys, copies: int, sampling: Sampling
) -> Continuations:
    """`rows` is [prompts, copies]: the place in the result of each row that the decoder still computes."""
    device, most = logits.device, sampling.max_new_tokens
    stops = torch.tensor(lm.stop_tokens, dtype=torch.long, device=device)
    rows = torch.arange(len(keys), device=device).view(-1, copies)
    running = torch.ones_like(rows, dtype=torch.bool)
    drawn, lengths = rows.new_zeros(len(keys), most), rows.new_zeros(len(keys))
    for step in range(most):
        try:
            tokens = draw_tokens(_shaped(logits, sampling), sampling.top_p, fork(keys, step), decoder.compiled)
        except FloatingPointError:
            raise NotFiniteError(
                f"{lm.name} gives logits that are not finite. Use fp32, or a lower optim.lr."
            ) from None
        tokens = tokens.view(rows.shape)
        drawn[rows, step] = tokens
        lengths[rows] += running
        running &= ~torch.isin(tokens, stops)
        if step + 1 == most or not running.any():
            break
        # Compiled layers would be compiled again for each new shape.
        if not decoder.compiled and (kept := _still_needed(running)):
            decoder.narrow(*kept)
            prompts, samples = kept
            keys = keys[(prompts[:, None] * rows.shape[1] + samples).flatten().tolist()]
            rows, running, tokens = (one[prompts[:, None], samples] for one in (rows, running, tokens))
        logits = decoder.advance(tokens.flatten())
    return [row[:length] for row, length in zip(drawn.tolist(), lengths.tolist(), strict=True)]


def _still_needed(running: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The prompts that go on, and equally many samples of each, its running ones first. None if that saves little."""
    counts = running.sum(1)
    prompts, copies = counts.nonzero()[:, 0], int(counts.max())
    if len(prompts) * copies > _NARROWED_SHARE * running.numel():
        return None
    return prompts, running[prompts].long().argsort(dim=1, descending=True, stable=True)[:, :copies]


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
