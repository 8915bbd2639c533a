"""The exact nucleus draw. On a GPU it never waits for the host.

The nucleus is the smallest set of likeliest tokens that holds `top_p` of the probability. Of tied tokens, the lower id
ranks first.
"""

from typing import NamedTuple

import torch

from detox.generation.engines.draw_layout import BLOCK_TOKENS, NOT_FINITE
from detox.generation.engines.gpu import can_run_kernels
from detox.generation.engines.keys import Keys, split_keys, uniforms

_CPU_CACHE_VALUES = 2**20  # a CPU draws for as many rows at a time as stay in its cache
_SORTED_VALUES = 2**25  # a sort takes about 40 bytes for each logit


class _Proposal(NamedTuple):
    """One token of each row. All but `block_probs` [rows, block tokens] are [rows, 1]."""

    block: torch.Tensor
    offset: torch.Tensor  # the token's place in its block
    block_probs: torch.Tensor

    @property
    def tokens(self) -> torch.Tensor:
        return (self.block * BLOCK_TOKENS + self.offset)[:, 0]


def draw_tokens(logits: torch.Tensor, top_p: float, keys: torch.Tensor) -> torch.Tensor:
    """Return one token from the nucleus of each row of `logits` [rows, vocabulary], by that row's random key."""
    if can_run_kernels(logits.device):
        from detox.generation.engines.gpu.draw import draw_in_one_kernel

        return draw_in_one_kernel(logits, top_p, keys)
    draw = _draw_by_rejection if logits.is_cpu else _draw_by_sorting
    chunk_rows = max(1, (_CPU_CACHE_VALUES if logits.is_cpu else _SORTED_VALUES) // logits.shape[1])
    chunks = zip(logits.split(chunk_rows), keys.split(chunk_rows), strict=True)
    return torch.cat([draw(chunk_logits, top_p, chunk_keys) for chunk_logits, chunk_keys in chunks])


def _draw_by_rejection(logits: torch.Tensor, top_p: float, keys: torch.Tensor) -> torch.Tensor:
    """Draw from the full distribution, and draw again where the tokens that rank above that one already hold `top_p`.

    That takes 1 / top_p tries on average, and no sort.
    """
    probs, cumulative = _block_distribution(logits)
    is_finite = cumulative[:, -1].isfinite()
    tokens = torch.empty(len(logits), dtype=torch.long)
    pending_rows = torch.arange(len(logits))
    pending_keys = keys.numpy()  # NumPy is the faster on so few numbers
    while len(pending_rows):
        pending_keys = split_keys(pending_keys, 0)
        proposal = _propose(probs, cumulative, pending_keys)
        tokens[pending_rows] = proposal.tokens
        if top_p >= 1:
            break
        rejected = (_mass_above(probs, proposal) >= top_p).nonzero()[:, 0]
        pending_rows = pending_rows.index_select(0, rejected)
        probs = probs.index_select(0, rejected)
        cumulative = cumulative.index_select(0, rejected)
        pending_keys = pending_keys[rejected.numpy()]
    return tokens.where(is_finite, NOT_FINITE)


def _draw_by_sorting(logits: torch.Tensor, top_p: float, keys: torch.Tensor) -> torch.Tensor:
    """Find the nucleus by a sort, and draw from it. Unlike rejection, this is the same work whatever is drawn."""
    if top_p < 1:
        sorted_probs, order = logits.float().softmax(-1).sort(descending=True, stable=True)
        is_outside = sorted_probs.cumsum(-1) - sorted_probs >= top_p
        logits = logits.masked_fill(is_outside.scatter(1, order, is_outside), -torch.inf)
    probs, cumulative = _block_distribution(logits)
    proposal = _propose(probs, cumulative, split_keys(keys, 0))
    return proposal.tokens.where(cumulative[:, -1].isfinite(), NOT_FINITE)


def _block_distribution(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the probabilities as [rows, blocks, block tokens], and the blocks' cumulative sum as [rows, blocks]."""
    rows, width = logits.shape
    padded = logits.new_empty(rows, width + -width % BLOCK_TOKENS, dtype=torch.float32)
    padded[:, :width] = logits
    padded[:, width:] = -torch.inf
    probs = padded.softmax(-1).view(rows, -1, BLOCK_TOKENS)
    return probs, _cumulative_sum(probs.sum(-1))


def _cumulative_sum(probs: torch.Tensor) -> torch.Tensor:
    """Return each row's cumulative sum, which does not rise at a probability of 0."""
    sums = probs.cumsum(-1)
    if probs.is_cpu:
        return sums
    # A GPU adds up each place in an order of its own, and so rounds each in its own way.
    return sums.masked_fill(probs == 0, 0).cummax(-1).values


def _propose(probs: torch.Tensor, cumulative: torch.Tensor, keys: Keys) -> _Proposal:
    """Return a token from each row's whole distribution."""
    block_uniform, offset_uniform = uniforms(keys)
    block = _inverse_cdf(cumulative, block_uniform)
    block_probs = probs.gather(1, block[..., None].expand(-1, 1, BLOCK_TOKENS))[:, 0]
    return _Proposal(block, _inverse_cdf(_cumulative_sum(block_probs), offset_uniform), block_probs)


def _inverse_cdf(cumulative: torch.Tensor, uniform: torch.Tensor) -> torch.Tensor:
    return (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(-1, keepdim=True)


def _mass_above(probs: torch.Tensor, proposal: _Proposal) -> torch.Tensor:
    """Return the total probability of the tokens that rank above the proposed one."""
    block, offset, block_probs = proposal
    token_prob = block_probs.gather(1, offset)
    # In earlier blocks a tie ranks above the token too, so there the threshold is one rounding step lower.
    is_earlier_block = torch.arange(probs.shape[1]) < block
    threshold = torch.where(is_earlier_block, token_prob.nextafter(torch.zeros_like(token_prob)), token_prob)
    mass_above = torch.gt(probs, threshold[..., None], out=torch.empty_like(probs)).mul_(probs).sum((1, 2))
    is_earlier_in_block = torch.arange(BLOCK_TOKENS) < offset
    ties_in_block = ((block_probs == token_prob) & is_earlier_in_block).sum(-1)
    return mass_above + ties_in_block * token_prob[:, 0]
