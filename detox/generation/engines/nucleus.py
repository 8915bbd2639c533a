"""The exact nucleus draw, with no sort, and with random numbers that do not depend on how rows are batched."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Keys = NDArray[np.uint64]  # the state of each row's random numbers

# A cumulative sum is slow, so one is taken over blocks of this many tokens, and another inside a single block.
_BLOCK_TOKENS = 256
_CPU_CACHE_VALUES = 2**20  # a CPU draws for as many rows at a time as stay in its cache


def split_keys(keys: Keys, index: int | Keys) -> Keys:
    """Return new, independent keys: output number `index` of the SplitMix64 stream that each key seeds."""
    mixed = keys + (np.atleast_1d(index).astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def _uniforms(keys: Keys) -> torch.Tensor:
    """Return two numbers for each key, as [rows, 2]. They lie in (0, 1], so a token of probability 0 is never drawn."""
    high_bits = keys >> np.uint64(40)
    middle_bits = (keys >> np.uint64(16)) & np.uint64(2**24 - 1)
    bits = np.stack([high_bits, middle_bits], 1)
    return torch.from_numpy((bits + np.uint64(1)).astype(np.float32) / 2**24)


def _block_distribution(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the probabilities as [rows, blocks, block tokens], and the blocks' cumulative sum as [rows, blocks]."""
    rows, width = logits.shape
    padded = logits.new_empty(rows, width + -width % _BLOCK_TOKENS, dtype=torch.float32)
    padded[:, :width] = logits
    padded[:, width:] = -torch.inf
    probs = padded.softmax(-1).view(rows, -1, _BLOCK_TOKENS)
    return probs, probs.sum(-1).cumsum(-1)


def _inverse_cdf(cumulative: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    return (cumulative < uniform * cumulative[:, -1:]).sum(-1, keepdim=True)


def _propose(
    probs: torch.Tensor, cumulative: torch.Tensor, uniforms: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a token from each row's full distribution, and the total probability of the tokens that rank above it."""
    block = _inverse_cdf(cumulative, uniforms[:, :1])
    block_probs = probs.gather(1, block[..., None].expand(-1, 1, _BLOCK_TOKENS))[:, 0]
    offset = _inverse_cdf(block_probs.cumsum(-1), uniforms[:, 1:])
    token_prob = block_probs.gather(1, offset)

    # In earlier blocks a tie ranks above the token too, so there the threshold is one rounding step lower.
    is_earlier_block = torch.arange(probs.shape[1], device=probs.device) < block
    threshold = torch.where(is_earlier_block, token_prob.nextafter(torch.zeros_like(token_prob)), token_prob)
    mass_above = torch.gt(probs, threshold[..., None], out=torch.empty_like(probs)).mul_(probs).sum((1, 2))
    is_earlier_in_block = torch.arange(_BLOCK_TOKENS, device=probs.device) < offset
    ties_in_block = ((block_probs == token_prob) & is_earlier_in_block).sum(-1)
    token = (block * _BLOCK_TOKENS + offset)[:, 0]
    return token, mass_above + ties_in_block * token_prob[:, 0]


@cache
def _kernels(compiled: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    if compiled:
        return torch.compile(_block_distribution, dynamic=True), torch.compile(_propose, dynamic=True)
    return _block_distribution, _propose


def draw_tokens(logits: torch.Tensor, top_p: float, keys: Keys, compiled: bool = False) -> torch.Tensor:
    """Return one token from the nucleus of each row of `logits` [rows, vocabulary].

    The nucleus is the smallest set of likeliest tokens that holds `top_p` of the probability. Of tied tokens, the lower
    id ranks first. This is rejection sampling: draw from the full distribution, and draw again where the tokens that
    rank above the proposed one already hold `top_p`. That takes 1 / top_p tries on average.
    """
    block_distribution, propose = _kernels(compiled)
    chunk_rows = max(1, _CPU_CACHE_VALUES // logits.shape[1]) if logits.is_cpu else len(logits)
    tokens = torch.empty(len(logits), dtype=torch.long, device=logits.device)
    for start in range(0, len(logits), chunk_rows):
        probs, cumulative = block_distribution(logits[start : start + chunk_rows])
        if not cumulative[:, -1].isfinite().all():
            raise FloatingPointError("the model's logits are not finite")
        pending_rows = torch.arange(start, start + len(probs), device=probs.device)
        pending_keys = keys[start : start + chunk_rows]
        while len(pending_rows):
            pending_keys = split_keys(pending_keys, 0)
            proposed, mass_above = propose(probs, cumulative, _uniforms(pending_keys).to(probs.device))
            tokens[pending_rows] = proposed
            if top_p >= 1:
                break
            rejected = (mass_above >= top_p).nonzero()[:, 0]
            pending_rows = pending_rows.index_select(0, rejected)
            probs = probs.index_select(0, rejected)
            cumulative = cumulative.index_select(0, rejected)
            pending_keys = pending_keys[rejected.cpu().numpy()]
    return tokens
