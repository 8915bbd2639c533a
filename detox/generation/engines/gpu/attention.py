"""One token's shared-prefix attention as one kernel, which reads each cached key and value once.

A program serves a few queries of one prompt and one key-value head. It takes their softmax a tile of keys at a time,
as FlashAttention does: first the new token's key, then each sample's earlier ones, and then the prompt's.
"""

import torch
import triton
import triton.language as tl

_TILE_QUERIES = tl.constexpr(16)  # the fewest that `tl.dot` takes
_TILE_STEPS = tl.constexpr(4)
_TILE_PROMPT_TOKENS = tl.constexpr(16)
_WARPS = 4


@torch.library.custom_op("detox::attend", mutates_args=("keys", "values"))
def attend_in_one_kernel(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    prompt_keys: torch.Tensor,
    prompt_values: torch.Tensor,
    padding: torch.Tensor,
    index: torch.Tensor,
    scaling: float,
) -> torch.Tensor:
    """Store `key` and `value` as step `index`, and return the output as [prompts, samples, query heads, width].

    The arguments have the shapes that `attention.py` gives them.
    """
    prompts, heads, copies, width = key.shape
    group = query.shape[1] // heads
    output = _empty_output(query, key, value)
    programs = (prompts * heads, triton.cdiv(copies * group, _TILE_QUERIES.value))
    with torch.cuda.device_of(query):  # Triton launches on the current device
        _attend[programs](
            query,
            query.stride(),
            key,
            key.stride(),
            value,
            value.stride(),
            output,
            output.transpose(1, 2).stride(),
            keys,
            values,
            prompt_keys,
            prompt_values,
            padding,
            index,
            scaling,
            copies,
            steps=keys.shape[1],
            prompt_length=prompt_keys.shape[2],
            heads=heads,
            group=group,
            width=width,
            padded_width=max(16, triton.next_power_of_2(width)),
            num_warps=_WARPS,
            num_stages=2,  # with more, a wide head in fp32 would not fit an older GPU's shared memory
        )
    return output


@attend_in_one_kernel.register_fake
def _empty_output(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object) -> torch.Tensor:
    prompts, query_heads, copies, width = query.shape
    return value.new_empty(prompts, copies, query_heads, width)


@triton.jit(do_not_specialize=["copies", "steps", "prompt_length"])
def _attend(
    query: tl.tensor,
    query_strides: tl.tuple,
    key: tl.tensor,
    key_strides: tl.tuple,
    value: tl.tensor,
    value_strides: tl.tuple,
    output: tl.tensor,
    output_strides: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    prompt_keys: tl.tensor,
    prompt_values: tl.tensor,
    padding: tl.tensor,
    index: tl.tensor,
    scaling: tl.tensor,
    copies: tl.tensor,
    steps: tl.tensor,
    prompt_length: tl.tensor,
    heads: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    prompt_head = tl.program_id(0).to(tl.int64)
    prompt = prompt_head // heads
    head = prompt_head % heads
    query_numbers = tl.program_id(1) * _TILE_QUERIES + tl.arange(0, _TILE_QUERIES)[:, None]
    sample = query_numbers // group
    member = query_numbers % group  # among the query heads that share this head
    columns = tl.arange(0, padded_width)[None, :]
    is_real = (sample < copies) & (columns < width)
    dtype = keys.dtype.element_ty

    query_head = head * group + member
    queries = tl.load(query + _offsets(query_strides, prompt, query_head, sample, columns), is_real, 0).to(dtype)
    new_keys = tl.load(key + _offsets(key_strides, prompt, head, sample, columns), is_real, 0).to(dtype)
    new_values = tl.load(value + _offsets(value_strides, prompt, head, sample, columns), is_real, 0).to(dtype)
    earlier_steps = tl.load(index).to(tl.int32)
    cache_offsets = (prompt_head * copies + sample) * steps * width + columns
    tl.store(keys + cache_offsets + earlier_steps * width, new_keys, is_real & (member == 0))
    tl.store(values + cache_offsets + earlier_steps * width, new_values, is_real & (member == 0))

    scaled_queries = queries.to(tl.float32) * scaling
    top_score = tl.sum(scaled_queries * new_keys.to(tl.float32), 1)
    total_weight = tl.full([_TILE_QUERIES], 1, tl.float32)
    weighted_sum = new_values.to(tl.float32)

    for first_step in range(0, earlier_steps, _TILE_STEPS):
        step = first_step + tl.arange(0, _TILE_STEPS)
        offsets = cache_offsets[:, None, :] + step[None, :, None] * width
        is_cached = is_real[:, None, :] & (step < earlier_steps)[None, :, None]
        own_keys = tl.load(keys + offsets, is_cached, 0).to(tl.float32)
        own_values = tl.load(values + offsets, is_cached, 0).to(tl.float32)
        scores = tl.sum(scaled_queries[:, None, :] * own_keys, 2)
        scores = tl.where((step < earlier_steps)[None, :], scores, -float("inf"))
        weights, shrinkage, top_score, total_weight = _softmax_step(scores, top_score, total_weight)
        weighted_sum = weighted_sum * shrinkage[:, None] + tl.sum(weights[:, :, None] * own_values, 1)

    for first_position in range(0, prompt_length, _TILE_PROMPT_TOKENS):
        position = first_position + tl.arange(0, _TILE_PROMPT_TOKENS)
        prompt_offsets = (prompt_head * prompt_length + position[:, None]) * width + columns
        is_in_prompt = (position[:, None] < prompt_length) & (columns < width)
        shared_keys = tl.load(prompt_keys + prompt_offsets, is_in_prompt, 0)
        shared_values = tl.load(prompt_values + prompt_offsets, is_in_prompt, 0)
        bias = tl.load(padding + prompt * prompt_length + position, position < prompt_length, -float("inf"))
        prompt_scores = tl.dot(queries, tl.trans(shared_keys), input_precision="ieee") * scaling + bias[None, :]
        prompt_weights, shrinkage, top_score, total_weight = _softmax_step(prompt_scores, top_score, total_weight)
        prompt_sum = tl.dot(prompt_weights.to(dtype), shared_values, input_precision="ieee")
        weighted_sum = weighted_sum * shrinkage[:, None] + prompt_sum

    output_offsets = _offsets(output_strides, prompt, query_head, sample, columns)
    tl.store(output + output_offsets, weighted_sum / total_weight[:, None], is_real)


@triton.jit
def _offsets(strides: tl.tuple, prompt: tl.tensor, head: tl.tensor, sample: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return prompt * strides[0] + head * strides[1] + sample * strides[2] + columns * strides[3]


@triton.jit
def _softmax_step(
    scores: tl.tensor, top_score: tl.tensor, total_weight: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Take in further scores [queries, keys]. Each query's top score so far has the weight 1.

    Return their weights, the factor by which the earlier weights shrink, and the new top score and total weight.
    """
    new_top_score = tl.maximum(top_score, tl.max(scores, 1))
    weights = tl.exp(scores - new_top_score[:, None])
    shrinkage = tl.exp(top_score - new_top_score)
    return weights, shrinkage, new_top_score, total_weight * shrinkage + tl.sum(weights, 1)
