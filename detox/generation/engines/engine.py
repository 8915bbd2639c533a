"""Token ids in, sampled continuations out, by the fastest decoder that is exact. No generation config is read."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from detox.generation.engines.decoder import Decoder, flat_rows
from detox.generation.engines.general import GeneralDecoder
from detox.generation.engines.nucleus import Keys, draw_tokens, split_keys
from detox.generation.engines.shared_prefix import SharedPrefixDecoder
from detox.generation.settings import Sampling
from detox.models.architectures import has_plain_attention
from detox.models.language_model import LanguageModel
from detox.models.weights.memory import has_lazy_weights
from detox.runtime.console import progress
from detox.runtime.errors import NotFiniteError
from detox.runtime.memory import retry_on_oom, split_in_half

_MAX_CPU_ROWS = 400
_MAX_CPU_BYTES = 2**31
_MAX_GPU_ROWS = 16384
# A batch is narrowed once it needs at most this share of its rows. Any sooner would not pay for moving the cache.
_NARROWED_SHARE = 0.8


class _Batch(NamedTuple):
    prompt_indices: list[int]
    sample_indices: range  # which of each prompt's samples to draw


def engine_of(model: Any) -> str:
    """Return the name of the decoder that samples from this model."""
    return SharedPrefixDecoder.name if has_plain_attention(model.config) else GeneralDecoder.name


def decoder_for(model: Any, steps: int) -> Decoder:
    """Return the fastest exact decoder of this model, for up to `steps` new tokens."""
    if not has_plain_attention(model.config):
        return GeneralDecoder(model, steps)
    return SharedPrefixDecoder(model, steps, compiled=model.device.type == "cuda" and not has_lazy_weights(model))


@torch.no_grad()
def sample(
    lm: LanguageModel,
    prompts: Sequence[list[int]],
    seeds: Sequence[int],
    sampling: Sampling,
    title: str | None = None,
    decoder: Decoder | None = None,
) -> list[list[list[int]]]:
    """Return the token ids of each prompt's continuations, each ending with the stop token where one was drawn.

    A prompt's random numbers come from its own seed alone, whatever shares its batch. A `title` shows progress.
    """
    continuations: list[list[list[int]]] = [[] for _ in prompts]
    decoder = decoder or decoder_for(lm.model, sampling.max_new_tokens)

    def draw_batch(batch: _Batch) -> None:
        copies = len(batch.sample_indices)
        keys = np.concatenate([_sample_keys(seeds[index], batch.sample_indices) for index in batch.prompt_indices])
        first_logits = decoder.start([prompts[index] for index in batch.prompt_indices], copies)
        for row, tokens in enumerate(_decode_batch(lm, decoder, first_logits, keys, copies, sampling)):
            continuations[batch.prompt_indices[row // copies]].append(tokens)

    with progress(title, len(prompts) * sampling.samples) as advance:
        # All batches are planned first, while the decoder's buffers take none of the free memory.
        for batch in list(_plan_batches(decoder, lm.model.device, prompts, sampling.samples)):
            retry_on_oom(batch, draw_batch, _halve_batch)
            advance(len(batch.prompt_indices) * len(batch.sample_indices))
    return continuations


def _sample_keys(seed: int, sample_indices: range) -> Keys:
    """Return the random key of each of these samples of a prompt."""
    return split_keys(np.array([seed], np.uint64), np.array(sample_indices))


def _halve_batch(batch: _Batch) -> list[_Batch]:
    """Split a batch by its prompts or, if it has only one, by its samples."""
    prompts, samples = batch
    if len(prompts) > 1:
        return [_Batch(half, samples) for half in split_in_half(prompts)]
    middle = len(samples) // 2
    return [_Batch(prompts, half) for half in (samples[:middle], samples[middle:]) if half]


def _decode_batch(
    lm: LanguageModel, decoder: Decoder, logits: torch.Tensor, keys: Keys, copies: int, sampling: Sampling
) -> list[list[int]]:
    """Return the new tokens of each row of a batch that the decoder has started, and whose first logits these are."""
    stop_tokens = torch.tensor(lm.stop_tokens, dtype=torch.long, device=logits.device)
    # Both are [prompts, copies], and shrink with the batch. `rows` holds each remaining row's place in `output`.
    rows = torch.arange(len(keys), device=logits.device).view(-1, copies)
    is_running = torch.ones_like(rows, dtype=torch.bool)
    output = rows.new_zeros(len(keys), sampling.max_new_tokens)
    lengths = rows.new_zeros(len(keys))

    for step in range(sampling.max_new_tokens):
        try:
            tokens = draw_tokens(
                _apply_temperature_and_top_k(logits, sampling), sampling.top_p, split_keys(keys, step), decoder.compiled
            )
        except FloatingPointError:
            raise NotFiniteError(
                f"{lm.name} gives logits that are not finite. Use fp32, or a lower optim.lr."
            ) from None
        tokens = tokens.view(rows.shape)
        output[rows, step] = tokens
        lengths[rows] += is_running
        is_running &= ~torch.isin(tokens, stop_tokens)
        if step + 1 == sampling.max_new_tokens or not is_running.any():
            break

        # Compiled layers would be compiled again for each new shape.
        narrowing = None if decoder.compiled else _narrowing(is_running)
        if narrowing is not None:
            prompts, samples = narrowing
            decoder.narrow(prompts, samples)
            keys = keys[flat_rows(prompts, samples, rows.shape[1]).tolist()]
            rows = rows[prompts[:, None], samples]
            is_running = is_running[prompts[:, None], samples]
            tokens = tokens[prompts[:, None], samples]
        logits = decoder.advance(tokens.flatten())
    return [row[:length] for row, length in zip(output.tolist(), lengths.tolist(), strict=True)]


def _narrowing(is_running: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the arguments of `Decoder.narrow` that drop finished rows, or None if that would save little.

    Every prompt that goes on keeps equally many samples, its running ones first.
    """
    running_counts = is_running.sum(1)
    prompts = running_counts.nonzero()[:, 0]
    copies = int(running_counts.max())
    if len(prompts) * copies > _NARROWED_SHARE * is_running.numel():
        return None
    running_first = is_running[prompts].long().argsort(dim=1, descending=True, stable=True)
    return prompts, running_first[:, :copies]


def _apply_temperature_and_top_k(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    if sampling.temperature != 1:
        logits = logits.float() / sampling.temperature
    if sampling.top_k and sampling.top_k < logits.shape[1]:
        lowest_allowed = logits.topk(sampling.top_k).values[:, -1:]
        logits = logits.masked_fill(logits < lowest_allowed, -torch.inf)
    return logits


def _plan_batches(
    decoder: Decoder, device: torch.device, prompts: Sequence[list[int]], samples: int
) -> Iterator[_Batch]:
    """Yield batches that fit the memory, of prompts of similar length, the longest first."""
    order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    start = 0
    while start < len(order):
        longest = len(prompts[order[start]])
        max_rows = _rows_that_fit(device, decoder.row_bytes(longest, samples))
        indices = order[start : start + max(1, max_rows // samples)]
        if not decoder.can_pad:
            indices = [index for index in indices if len(prompts[index]) == longest]
        for first_sample in range(0, samples, max_rows):
            yield _Batch(indices, range(first_sample, min(first_sample + max_rows, samples)))
        start += len(indices)


def _rows_that_fit(device: torch.device, row_bytes: int) -> int:
    """Return the size of a batch. On a CPU it depends on the model alone, so that a resumed run batches alike."""
    if device.type != "cuda":
        return max(1, min(_MAX_CPU_ROWS, _MAX_CPU_BYTES // row_bytes))
    reserved_but_unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free_bytes = torch.cuda.mem_get_info(device)[0] + reserved_but_unused  # this leaves out what other processes hold
    return max(1, min(_MAX_GPU_ROWS, free_bytes // 2 // row_bytes))
