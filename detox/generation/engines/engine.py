"""Token ids in, sampled continuations out, by the fastest decoder that is exact. No generation config is read."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from detox.generation.engines.decoder import Decoder
from detox.generation.engines.draw_layout import NOT_FINITE
from detox.generation.engines.general import GeneralDecoder
from detox.generation.engines.keys import sample_keys, split_keys
from detox.generation.engines.nucleus import draw_tokens
from detox.generation.engines.shared_prefix import SharedPrefixDecoder
from detox.generation.settings import Sampling
from detox.models.architectures import has_plain_attention
from detox.models.language_model import LanguageModel
from detox.models.weights.memory import has_lazy_weights
from detox.runtime.console import progress
from detox.runtime.errors import NotFiniteError
from detox.runtime.memory import batch_bytes, retry_on_oom, split_in_half

_MAX_CPU_ROWS = 400
_MAX_CPU_BYTES = 2**31
_MAX_GPU_ROWS = 16384
_GPU_STEPS_BETWEEN_LOOKS = 4  # to look for finished rows, the host must wait until the GPU has nothing left to do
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
    return SharedPrefixDecoder(model, steps, compiled=not has_lazy_weights(model))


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
        keys = sample_keys([seeds[index] for index in batch.prompt_indices], batch.sample_indices, lm.model.device)
        first_logits = decoder.start([prompts[index] for index in batch.prompt_indices], copies)
        for row, tokens in enumerate(_decode_batch(lm, decoder, first_logits, keys, sampling)):
            continuations[batch.prompt_indices[row // copies]].append(tokens)

    with progress(title, len(prompts) * sampling.samples) as advance:
        # All batches are planned first, before their buffers take any of the free memory.
        for batch in list(_plan_batches(decoder, lm.model.device, prompts, sampling.samples)):
            retry_on_oom(batch, draw_batch, _halve_batch)
            advance(len(batch.prompt_indices) * len(batch.sample_indices))
    return continuations


def _halve_batch(batch: _Batch) -> list[_Batch]:
    """Split a batch by its prompts or, if it has only one, by its samples."""
    prompts, samples = batch
    if len(prompts) > 1:
        return [_Batch(half, samples) for half in split_in_half(prompts)]
    middle = len(samples) // 2
    return [_Batch(prompts, half) for half in (samples[:middle], samples[middle:]) if half]


def _decode_batch(
    lm: LanguageModel, decoder: Decoder, logits: torch.Tensor, keys: torch.Tensor, sampling: Sampling
) -> list[list[int]]:
    """Return the new tokens of each row of a batch that the decoder has started, and whose first logits these are.

    `keys` is [prompts, copies].
    """
    device = logits.device
    steps = sampling.max_new_tokens
    steps_between_looks = 1 if logits.is_cpu else _GPU_STEPS_BETWEEN_LOOKS
    stop_tokens = torch.tensor([*lm.stop_tokens, NOT_FINITE], device=device)
    step_keys = split_keys(keys.view(-1, 1), torch.arange(steps, device=device))
    output = torch.zeros_like(step_keys)
    # Both are [prompts, copies], and shrink with the batch. `rows` holds each remaining row's place in `output`.
    rows = torch.arange(len(output), device=device).view(keys.shape)
    is_running = torch.ones_like(rows, dtype=torch.bool)

    for step in range(steps):
        logits = _apply_temperature_and_top_k(logits, sampling)
        tokens = draw_tokens(logits, sampling.top_p, step_keys[rows.flatten(), step]).view(rows.shape)
        output[rows, step] = tokens
        is_running &= ~_is_among(tokens, stop_tokens)
        if step + 1 == steps:
            break
        if (step + 1) % steps_between_looks == 0:
            running_counts = is_running.sum(1).cpu()
            if not running_counts.any():
                break
            narrowing = _narrowing(is_running, running_counts)
            if narrowing is not None:
                prompts, samples = narrowing
                decoder.narrow(prompts, samples)
                rows = rows[prompts[:, None], samples]
                is_running = is_running[prompts[:, None], samples]
        logits = decoder.advance(output[rows.flatten(), step].clamp_min(0))

    # A row that has stopped may have been drawn for a while longer.
    lengths = 1 + (_is_among(output[:, :-1], stop_tokens).cumsum(1) == 0).sum(1)
    continuations = [row[:length] for row, length in zip(output.tolist(), lengths.tolist(), strict=True)]
    if any(tokens[-1] == NOT_FINITE for tokens in continuations):
        raise NotFiniteError(f"{lm.name} gives logits that are not finite. Use fp32, or a lower optim.lr.")
    return continuations


def _is_among(tokens: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """Do what `torch.isin` does, which on a GPU may wait for the host."""
    return (tokens[..., None] == choices).any(-1)


def _narrowing(is_running: torch.Tensor, running_counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the arguments of `Decoder.narrow` that drop finished rows, or None if that would save little.

    `running_counts` [prompts] is on the host. Every prompt that goes on keeps equally many samples, its running ones
    first.
    """
    prompts = running_counts.nonzero()[:, 0]
    copies = int(running_counts.max())
    if len(prompts) * copies > _NARROWED_SHARE * is_running.numel():
        return None
    prompts = prompts.to(is_running.device)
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
    if device.type == "cpu":
        return max(1, min(_MAX_CPU_ROWS, _MAX_CPU_BYTES // row_bytes))
    return max(1, min(_MAX_GPU_ROWS, batch_bytes(device) // row_bytes))
