"""The rejection sampling of `nucleus.py` as one kernel, in which each row tries again by itself.

It takes the same random numbers in the same way, so it draws the tokens that a CPU draws, but for rounding. A weight is
a token's probability times a factor of its row. A row is read in tiles, each of which holds several blocks.
"""

import torch
import triton
import triton.language as tl

from detox.generation.engines import draw_layout
from detox.generation.engines import keys as key_constants

_TILE_BLOCKS = tl.constexpr(16)
_BLOCK_TOKENS = tl.constexpr(draw_layout.BLOCK_TOKENS)
_TILE_TOKENS = tl.constexpr(_TILE_BLOCKS.value * _BLOCK_TOKENS.value)
_NOT_FINITE = tl.constexpr(draw_layout.NOT_FINITE)
_LOWEST_LOGIT = tl.constexpr(torch.finfo(torch.float32).min)
_UNIFORM_BITS = tl.constexpr(key_constants.UNIFORM_BITS)
_INCREMENT = tl.constexpr(key_constants.INCREMENT)
_FIRST_FACTOR = tl.constexpr(key_constants.FIRST_FACTOR)
_SECOND_FACTOR = tl.constexpr(key_constants.SECOND_FACTOR)
_WARPS = 8


@torch.library.custom_op("detox::draw", mutates_args=())
def draw_in_one_kernel(logits: torch.Tensor, top_p: float, keys: torch.Tensor) -> torch.Tensor:
    """Do what `nucleus.draw_tokens` does."""
    rows, width = logits.shape
    tokens = keys.new_empty(rows)
    tile_slots = triton.next_power_of_2(triton.cdiv(width, _TILE_TOKENS.value))
    if logits.stride(1) != 1:  # a slice of a wider head can be read in place
        logits = logits.contiguous()
    with torch.cuda.device_of(logits):  # Triton launches on the current device
        _draw[(rows,)](logits, logits.stride(0), keys.contiguous(), tokens, top_p, width, tile_slots, num_warps=_WARPS)
    return tokens


@triton.jit
def _draw(
    logits: tl.tensor,
    row_stride: tl.tensor,
    keys: tl.tensor,
    tokens: tl.tensor,
    top_p: tl.tensor,
    width: tl.constexpr,
    tile_slots: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * row_stride
    block_weights, top_logit = _weigh_blocks(row_logits, width, tile_slots)
    total_weight = tl.sum(block_weights)

    key = tl.load(keys + row)
    token = tl.full([], _NOT_FINITE, tl.int32)
    is_pending = total_weight > 0  # it is NaN or 0 where the logits give no distribution
    while is_pending:
        key = _next_key(key)
        block = _inverse_cdf(block_weights, _uniform(key, 64 - _UNIFORM_BITS))
        block_ids = block * _BLOCK_TOKENS + tl.arange(0, _BLOCK_TOKENS)
        block_logits = tl.load(row_logits + block_ids, block_ids < width, -float("inf")).to(tl.float32)
        offset = _inverse_cdf(tl.exp(block_logits - tl.max(block_logits)), _uniform(key, 64 - 2 * _UNIFORM_BITS))
        token = block * _BLOCK_TOKENS + offset
        is_pending = top_p < 1
        if is_pending:
            is_pending = _weight_above(row_logits, width, top_logit, token) >= top_p * total_weight
    tl.store(tokens + row, token)


@triton.jit
def _load_tile(row_logits: tl.tensor, tile: tl.tensor, width: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the token ids of a tile and their logits, both as [blocks, block tokens]."""
    block_starts = tile * _TILE_TOKENS + tl.arange(0, _TILE_BLOCKS) * _BLOCK_TOKENS
    ids = block_starts[:, None] + tl.arange(0, _BLOCK_TOKENS)[None, :]
    if (tile + 1) * _TILE_TOKENS <= width:
        logits = tl.load(row_logits + ids)  # a mask would have each logit read by itself
    else:
        logits = tl.load(row_logits + ids, ids < width, -float("inf"))
    return ids, logits.to(tl.float32)


@triton.jit
def _weigh_blocks(row_logits: tl.tensor, width: tl.constexpr, tile_slots: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each block's weight, and the highest logit, whose token has the weight 1."""
    weights = tl.zeros([tile_slots, _TILE_BLOCKS], tl.float32)
    top_logit = tl.full([], _LOWEST_LOGIT, tl.float32)
    for tile in range((width + _TILE_TOKENS - 1) // _TILE_TOKENS):
        _, logits = _load_tile(row_logits, tile, width)
        new_top_logit = tl.maximum(top_logit, tl.max(logits))
        tile_weights = tl.sum(tl.exp(logits - new_top_logit), 1)
        is_this_tile = tl.arange(0, tile_slots)[:, None] == tile
        weights = tl.where(is_this_tile, tile_weights[None, :], weights * tl.exp(top_logit - new_top_logit))
        top_logit = new_top_logit
    return tl.reshape(weights, [tile_slots * _TILE_BLOCKS]), top_logit


@triton.jit
def _weight_above(row_logits: tl.tensor, width: tl.constexpr, top_logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Return the total weight of the tokens that rank above this one."""
    token_logit = tl.load(row_logits + token).to(tl.float32)
    weights = tl.zeros([_TILE_BLOCKS, _BLOCK_TOKENS], tl.float32)
    for tile in range((width + _TILE_TOKENS - 1) // _TILE_TOKENS):
        ids, logits = _load_tile(row_logits, tile, width)
        ranks_above = tl.where(ids < token, logits >= token_logit, logits > token_logit)
        weights += tl.where(ranks_above, tl.exp(logits - top_logit), 0)
    return tl.sum(weights)


@triton.jit
def _inverse_cdf(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """Return the first place at which the cumulative weight reaches that share of the total. Its weight is not 0."""
    cumulative = tl.where(weights > 0, tl.cumsum(weights, 0), 0)
    places = tl.arange(0, weights.shape[0])
    return tl.min(tl.where(cumulative >= uniform * tl.max(cumulative), places, weights.shape[0]))


@triton.jit
def _next_key(key: tl.tensor) -> tl.tensor:
    """Do what `keys.split_keys(key, 0)` does."""
    mixed = key + _INCREMENT
    mixed = (mixed ^ _bits(mixed, 30, 34)) * _FIRST_FACTOR
    mixed = (mixed ^ _bits(mixed, 27, 37)) * _SECOND_FACTOR
    return mixed ^ _bits(mixed, 31, 33)


@triton.jit
def _uniform(key: tl.tensor, lowest_bit: tl.constexpr) -> tl.tensor:
    return (_bits(key, lowest_bit, _UNIFORM_BITS) + 1).to(tl.float32) * (1 / 2**_UNIFORM_BITS)


@triton.jit
def _bits(key: tl.tensor, lowest: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    return (key >> lowest) & (2**count - 1)
