"""The exact nucleus draw, with no sort, and random numbers that do not depend on how rows are batched."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
_BLOCK = 256  # tokens. A running sum is slow, so one is taken over the blocks, and then inside one of them.
_CACHED_VALUES = 2**20  # a CPU draws for as many rows at a time as stay in its cache


def fork(keys: Keys, index: int | Keys) -> Keys:
    """The `index`th output of the SplitMix64 stream that each key seeds: a new, independent key."""
    mixed = keys + (np.atleast_1d(index).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def _uniforms(keys: Keys) -> torch.Tensor:
    """[rows, 2], in (0, 1], so that a token of probability 0 is never drawn."""
    bits = np.stack([keys >> np.uint64(40), (keys >> np.uint64(16)) & np.uint64(2**24 - 1)], 1)
    return torch.from_numpy((bits + np.uint64(1)).astype(np.float32) / 2**24)


def _distribution(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The probabilities as [rows, blocks, block], and the blocks' running sum."""
    rows, width = logits.shape
    padded = logits.new_empty(rows, width + -width % _BLOCK, dtype=torch.float32)
    padded[:, :width], padded[:, width:] = logits, -torch.inf
    probs = padded.softmax(-1).view(rows, -1, _BLOCK)
    return probs, probs.sum(-1).cumsum(-1)


def _invert(running: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    return (running < uniform * running[:, -1:]).sum(-1, keepdim=True)


def _attempt(probs: torch.Tensor, running: torch.Tensor, uniforms: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A token from the whole distribution, and the probability of those that rank above it."""
    block = _invert(running, uniforms[:, :1])
    inside = probs.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0]
    place = _invert(inside.cumsum(-1), uniforms[:, 1:])
    own = inside.gather(1, place)
    # In earlier blocks a tie ranks above too, so there the bar is one rounding step lower.
    earlier = torch.arange(probs.shape[1], device=probs.device) < block
    bar = torch.where(earlier, own.nextafter(torch.zeros_like(own)), own)
    above = torch.gt(probs, bar[..., None], out=torch.empty_like(probs)).mul_(probs).sum((1, 2))
    ties = ((inside == own) & (torch.arange(_BLOCK, device=probs.device) < place)).sum(-1)
    return (block * _BLOCK + place)[:, 0], above + ties * own[:, 0]


@cache
def _kernels(compiled: bool) -> list[Callable[..., Any]]:
    return [torch.compile(kernel, dynamic=True) if compiled else kernel for kernel in (_distribution, _attempt)]


def draw_tokens(logits: torch.Tensor, top_p: float, keys: Keys, compiled: bool = False) -> torch.Tensor:
    """One token for each row of `logits` [rows, vocabulary], from the smallest set of likeliest tokens that holds
    `top_p` of the probability. Of tied tokens, the lower id ranks first.

    Draw from the whole distribution, and draw again where the tokens ranked above the one drawn already hold `top_p`.
    What survives is the nucleus, renormalized, at 1 / top_p tries on average.
    """
    distribution, attempt = _kernels(compiled)
    size = max(1, _CACHED_VALUES // logits.shape[1]) if logits.is_cpu else len(logits)
    drawn = torch.empty(len(logits), dtype=torch.long, device=logits.device)
    for start in range(0, len(logits), size):
        probs, running = distribution(logits[start : start + size])
        if not running[:, -1].isfinite().all():
            raise FloatingPointError("the model's logits are not finite")
        pending, left = torch.arange(start, start + len(probs), device=probs.device), keys[start : start + size]
        while len(pending):
            left = fork(left, 0)
            drawn[pending], above = attempt(probs, running, _uniforms(left).to(probs.device))
            if top_p >= 1:
                break
            again = (above >= top_p).nonzero()[:, 0]
            pending, probs, running = (values.index_select(0, again) for values in (pending, probs, running))
            left = left[again.cpu().numpy()]
    return drawn
