"""The tuned decoder: the model's own layers, with shared-prompt attention and the hardware's best kernels."""

import math
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from transformers.activations import SiLUActivation
from transformers.pytorch_utils import Conv1D

from detox.generation.engines.attention import SHARED, Memory, Step
from detox.generation.engines.general import left_padded
from detox.models.architectures import blocks
from detox.models.kernels import onednn_linear, uses_onednn
from detox.models.weights.lazy import sharing_weights
from detox.models.weights.memory import is_compact, is_lean

_ALIGNMENT = 256  # matrix kernels are slow on a width as odd as most vocabularies
_SHAPES = 64  # that may be compiled. An evaluation has more than the default of 8, past which nothing would be.
_HEAD_ROWS = 2048  # of the head at a time, on a CPU. The whole of it would not stay in the cache between rows.


class SharedPrefixDecoder:
    """Works on a view of the model, which stays as it was. The view is of the weights as they are now."""

    name = "tuned"
    can_pad = True

    def __init__(self, model: Any, steps: int, compiled: bool = False) -> None:
        self.compiled, self._steps = compiled, steps
        self._model = sharing_weights(model).eval()
        self._model.config._attn_implementation = SHARED
        # Eager attention on a CPU is fastest in fp32. Compiled attention is bound by the bytes that it reads.
        self._stored = model.dtype if compiled else torch.float32
        self._memories = []
        for module in self._model.modules():
            if hasattr(module, "scaling"):
                module.memory = Memory(steps, self._stored)
                self._memories.append(module.memory)
        on_cpu = model.device.type == "cpu" and not compiled
        may_copy = not (is_lean(model) or is_compact(model))
        self._packed = on_cpu and may_copy and uses_onednn() and _onednn_takes(model.dtype)
        if may_copy and on_cpu:
            self._split_head()
        elif may_copy:
            self._align_head()
        _, layers = blocks(self._model) or ("", [])
        weakref.finalize(self, _uncompile, list(layers) if compiled else [])
        for layer in layers:
            if compiled:
                layer.compile()  # all layers share the one compiled function
            elif self._packed:
                _pack(layer)
            elif on_cpu and model.dtype == torch.float32 and _is_tanh_gelu(getattr(layer.mlp, "act", None)):
                layer.mlp.act.forward = _gelu

    def _align_head(self) -> None:
        head = self._model.get_output_embeddings()
        width, weight = head.out_features, head.weight
        if width % _ALIGNMENT:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, -width % _ALIGNMENT))
        head.forward = lambda states: (states @ weight.T)[..., :width]

    def _split_head(self) -> None:
        head = self._model.get_output_embeddings()
        width, (*weights, last) = head.out_features, head.weight.split(_HEAD_ROWS)
        weights.append(torch.nn.functional.pad(last, (0, 0, 0, -width % _ALIGNMENT)))
        parts = [
            _packed_product(one, None) if self._packed else partial(torch.nn.functional.linear, weight=one)
            for one in weights
        ]
        head.forward = lambda states: torch.cat([product(states) for product in parts], -1)[..., :width]

    def row_bytes(self, prompt: int, copies: int) -> int:
        config = self._model.config
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        token = 2 * config.num_hidden_layers * heads * width * self._stored.itemsize
        reading = 4 * (16 * config.hidden_size + config.num_attention_heads * prompt)  # for each of a prompt's tokens
        scores = 3 * 4 * config.num_attention_heads * (prompt + self._steps)
        logits = config.vocab_size * (4 if self._model.device.type == "cpu" else 16)
        return token * self._steps + (token + reading) * prompt // copies + scores + logits

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor:
        """[prompts x copies, vocabulary]: the logits of the first new token."""
        ids, mask = left_padded(prompts, self._model.device)
        self._padding = torch.where(mask[:, None, None] == 1, 0.0, -torch.inf)
        self._lengths, self._index = mask.sum(1, keepdim=True).expand(-1, copies), 0
        with torch.compiler.set_stance("force_eager") if self.compiled else nullcontext():
            logits = self._forward(ids, (mask.cumsum(1) - 1).clamp_min(0), None, logits_to_keep=1)
        for memory in self._memories:
            memory.make_room(copies)
        return logits.repeat_interleave(copies, 0)

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        index = tokens.new_full([1], self._index) if self.compiled else self._index
        positions, self._index = self._lengths + self._index, self._index + 1
        with torch._dynamo.config.patch(recompile_limit=_SHAPES) if self.compiled else nullcontext():
            return self._forward(tokens.view(positions.shape), positions, index)

    def narrow(self, prompts: torch.Tensor, samples: torch.Tensor) -> None:
        self._padding, self._lengths = self._padding[prompts], self._lengths[prompts, : samples.shape[1]]
        for memory in self._memories:
            memory.narrow(prompts, samples, self._index)

    def _forward(self, ids: torch.Tensor, positions: torch.Tensor, index: Any, **options: Any) -> torch.Tensor:
        step = Step(self._padding, index)
        return self._model(input_ids=ids, position_ids=positions, use_cache=False, step=step, **options).logits.flatten(
            0, 1
        )


def _uncompile(layers: Sequence[Any]) -> None:
    """A compiled layer refers to itself, which would keep its weights on the GPU long after its decoder is gone."""
    for layer in layers:
        layer._compiled_call_impl = None


def _is_tanh_gelu(activation: Any) -> bool:
    return isinstance(activation, torch.nn.GELU) and activation.approximate == "tanh"


def _gelu(input: torch.Tensor) -> torch.Tensor:
    """By (1 + tanh u) / 2 = sigmoid 2u, which is twice as fast as torch's own."""
    scale = 2 * math.sqrt(2 / math.pi)
    slope = torch.addcmul(input.new_tensor(scale), input, input, value=0.044715 * scale)
    return slope.mul_(input).sigmoid_().mul_(input)


def _onednn_takes(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _packed_product(weight: torch.Tensor, bias: torch.Tensor | None, then: str = "none") -> Any:
    """The weight is laid out for oneDNN once, which would otherwise be done at every call."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
    return partial(onednn_linear, weight=packed, bias=bias, then=then)


def _pack(layer: Any) -> None:
    """Pack each linear layer, and fold the activation into the one before it."""
    fused = {}
    for first, second in (("c_fc", "act"), ("gate_proj", "act_fn")):
        activation = getattr(layer.mlp, second, None) if hasattr(layer.mlp, first) else None
        is_gelu = _is_tanh_gelu(activation)
        if is_gelu or isinstance(activation, SiLUActivation):
            fused[getattr(layer.mlp, first)] = "gelu" if is_gelu else "swish"
            setattr(layer.mlp, second, torch.nn.Identity())
    for module in layer.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            weight = module.weight.T if isinstance(module, Conv1D) else module.weight
            vars(module)["forward"] = _packed_product(weight, module.bias, fused.get(module, "none"))
