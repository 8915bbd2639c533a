"""The fast decoder: the model's own layers, with shared-prefix attention and the hardware's best kernels."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from detox.generation.engines.attention import SHARED_PREFIX_ATTENTION, LayerCache, Step
from detox.generation.engines.compiling import CompiledLayers
from detox.generation.engines.decoder import left_padded, position_ids
from detox.generation.engines.gpu import can_run_kernels
from detox.generation.engines.speedups import align_head, can_pack_weights, pack_block, split_head, use_fast_gelu
from detox.models.architectures import blocks
from detox.models.weights.memory import has_lazy_weights, is_short_of_memory
from detox.models.weights.sharing import sharing_weights


class SharedPrefixDecoder:
    """Works on a copy of the model's layers around its present weights. The model itself stays as it was."""

    name = "tuned"  # results and cache keys store this name
    can_pad = True

    def __init__(self, model: Any, steps: int, compiled: bool = False) -> None:
        self._has_kernels = can_run_kernels(model.device)
        self._steps = steps
        self._model = sharing_weights(model).eval()
        self._model.config._attn_implementation = SHARED_PREFIX_ATTENTION
        self._model.config.pad_token_id = None  # or GPT-2 would look for it at each step, and so wait for the GPU
        # The kernel is bound by the bytes that it reads, and computes in fp32 whatever they are.
        self._cache_dtype = model.dtype if self._has_kernels else torch.float32
        self._caches = []
        for module in self._model.modules():
            is_attention = hasattr(module, "scaling")
            if is_attention:
                module.layer_cache = LayerCache(steps, self._cache_dtype)
                self._caches.append(module.layer_cache)
        self._speed_up(may_copy_weights=not (is_short_of_memory(model) or has_lazy_weights(model)))
        _, layers = blocks(self._model) or ("", [])
        # torch.compile needs Triton too.
        self._compiled_layers = CompiledLayers(layers) if compiled and self._has_kernels and layers else None

    def _speed_up(self, may_copy_weights: bool) -> None:
        model = self._model
        is_cpu = model.device.type == "cpu"
        packed = is_cpu and may_copy_weights and can_pack_weights(model.dtype)
        if may_copy_weights and is_cpu:
            split_head(model.get_output_embeddings(), packed)
        elif may_copy_weights:
            align_head(model.get_output_embeddings())

        _, layers = blocks(model) or ("", [])
        for layer in layers:
            if packed:
                pack_block(layer)
            elif is_cpu and model.dtype == torch.float32:
                use_fast_gelu(layer)

    def row_bytes(self, prompt_length: int, copies: int) -> int:
        config = self._model.config
        key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        head_width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        cache_per_token = 2 * config.num_hidden_layers * key_heads * head_width * self._cache_dtype.itemsize
        prefill_per_token = 4 * (16 * config.hidden_size + config.num_attention_heads * prompt_length)
        share_of_prompt = (cache_per_token + prefill_per_token) * prompt_length // copies
        attention_scores = 3 * 4 * config.num_attention_heads * (prompt_length + self._steps)
        logits = config.vocab_size * (4 if self._model.device.type == "cpu" else 16)
        return cache_per_token * self._steps + share_of_prompt + attention_scores + logits

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor:
        ids, mask = left_padded(prompts, self._model.device)
        self._padding = torch.where(mask[:, None, None] == 1, 0.0, -torch.inf)
        self._prompt_lengths = mask.sum(1, keepdim=True).expand(-1, copies)
        self._steps_done = 0
        logits = self._forward(ids, position_ids(mask), None, logits_to_keep=1)
        for cache in self._caches:
            cache.allocate(copies)
        return logits.repeat_interleave(copies, 0)

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        index = tokens.new_full([1], self._steps_done) if self._has_kernels else self._steps_done
        positions = self._prompt_lengths + self._steps_done
        self._steps_done += 1
        forward = partial(self._forward, tokens.view(positions.shape), positions, index)
        # If compiling fails, the step is made again, which only stores the same keys and values again.
        return self._compiled_layers.run(forward) if self._compiled_layers else forward()

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor) -> None:
        self._padding = self._padding[prompts]
        self._prompt_lengths = self._prompt_lengths[prompts, : samples.shape[1]]
        for cache in self._caches:
            cache.narrow(prompts, samples, self._steps_done)

    def _forward(
        self, ids: torch.Tensor, positions: torch.Tensor, index: int | torch.Tensor | None, **options: Any
    ) -> torch.Tensor:
        step = Step(self._padding, index)
        output = self._model(input_ids=ids, position_ids=positions, use_cache=False, step=step, **options)
        return output.logits.flatten(0, 1)
