"""LoRA adapters: where they go in a model, and how several of them become one."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, load_peft_weights
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from detox.models.architectures import blocks, fused_mamba_layers, has_experts, is_multimodal
from detox.models.no_remote_code import without_bitsandbytes
from detox.models.settings import LoraSettings
from detox.models.weights.quantization import is_quantized
from detox.models.weights.tensor_parallel import split_adapter
from detox.runtime.console import note
from detox.runtime.errors import InputError, first_line_of
from detox.runtime.files import share_tensors

ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
# PEFT takes the name of any feed-forward layer, even a dense or shared one, to mean the fused experts too.
_FEED_FORWARD = re.compile("mlp|moe|ffn|feed_forward|expert|router")
_ATTENTION = re.compile("attn|attention")


def attach_lora(model: Any, lora: LoraSettings) -> Any:
    """Add a new adapter to the model in place, and return PEFT's wrapper around it."""
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=_target_modules(model, lora),
        exclude_modules=_pattern_outside_last_blocks(model, lora) if lora.layers or lora.depth < 1 else None,
        fan_in_fan_out=any(map(_is_stored_transposed, model.modules())),
    )
    has_quantized_weights = any(map(is_quantized, model.parameters()))
    try:
        with nullcontext() if has_quantized_weights else without_bitsandbytes():
            policy = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"model.lora.targets: {first_line_of(error)}. Name linear layers of this model.") from None
    if isinstance(model.get_input_embeddings(), LoraLayer) or isinstance(model.get_output_embeddings(), LoraLayer):
        raise InputError(
            "model.lora.targets: the embeddings and the head may be tied, and cannot merge. Leave them out."
        )
    for layer in policy.modules():
        if isinstance(layer, LoraLayer):  # PEFT puts an adapter beside its weight, which may be kept on the host
            layer.lora_A.to(model.device)
            layer.lora_B.to(model.device)
    split_adapter(model)
    return policy


def _is_stored_transposed(layer: Any) -> bool:
    """Return whether the layer is a Conv1D, or is a quantized layer in place of one."""
    return issubclass(getattr(layer, "source_cls", type(layer)), Conv1D)


def _target_modules(model: Any, lora: LoraSettings) -> str | list[str]:
    """Return PEFT's `target_modules`.

    Left to itself, PEFT would also adapt a vision tower, which gets no gradient, fused experts, and all of a Mamba
    layer. A model that has any of these gets a pattern that names each layer to adapt.
    """
    mamba_layers = fused_mamba_layers(model)
    if not (has_experts(model) or is_multimodal(model) or mamba_layers) and (lora.attention or lora.targets):
        return lora.targets or "all-linear"

    blocks_name, layers = _required_blocks(model)
    adaptable = set()
    for path, module in layers.named_modules():
        if isinstance(module, torch.nn.Linear | Conv1D) and module not in mamba_layers:
            adaptable.add(path.partition(".")[2])  # without the block's number
    if has_experts(model):
        adaptable = {name for name in adaptable if not _FEED_FORWARD.search(name)}

    targets = sorted(adaptable)
    if not lora.attention and not lora.targets:
        targets = [name for name in targets if not _ATTENTION.search(name)] or targets
    if lora.targets:
        suffixes = tuple(f".{target}" for target in lora.targets)
        targets = [name for name in targets if f".{name}".endswith(suffixes)]
    if not targets:
        raise InputError(
            f"model.lora.targets: choose from {', '.join(sorted(adaptable))}, or train with model.lora: null."
        )
    if has_experts(model):
        note("In a mixture of experts, LoRA adapts the attention alone. The experts and routers stay as they are.")
    any_target = "|".join(map(re.escape, targets))
    return rf"{re.escape(blocks_name)}\.\d+\.({any_target})"


def _required_blocks(model: Any) -> tuple[str, Any]:
    name_and_layers = blocks(model)
    if name_and_layers is None:
        raise InputError(
            "model.lora: this model's blocks were not found. Use targets, and set depth to 1 and layers to null."
        )
    return name_and_layers


def _pattern_outside_last_blocks(model: Any, lora: LoraSettings) -> str:
    blocks_name, layers = _required_blocks(model)
    count = lora.layers or max(1, round(lora.depth * len(layers)))
    last_numbers = range(max(0, len(layers) - count), len(layers))
    any_last_number = "|".join(map(str, last_numbers))
    return rf"(?!{re.escape(blocks_name)}\.({any_last_number})\.).*"


class _Factors(NamedTuple):
    """The update b @ a of one module."""

    a: torch.Tensor  # [rank, inputs]
    b: torch.Tensor  # [outputs, rank], with the adapter's scale multiplied in


class _PlainAdapter(NamedTuple):
    config: Any
    factors: dict[str, _Factors]  # by the module's name


def _read_plain_adapter(folder: str) -> _PlainAdapter | None:
    """Return an adapter's factors, or None if it does more than add such a product to each of its modules."""
    config = PeftConfig.from_pretrained(folder)
    weights = load_peft_weights(folder, "cpu")
    modules = [key.removesuffix(".lora_A.weight") for key in weights if key.endswith(".lora_A.weight")]
    if not isinstance(config, LoraConfig) or config.rank_pattern or config.alpha_pattern or config.target_parameters:
        return None
    has_other_weights = len(weights) != 2 * len(modules)
    if has_other_weights:
        return None
    scale = config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r)
    factors = {}
    for module in modules:
        lora_a = weights[f"{module}.lora_A.weight"].float()
        lora_b = weights[f"{module}.lora_B.weight"].float()
        factors[module] = _Factors(lora_a, scale * lora_b)
    return _PlainAdapter(config, factors)


def join_adapters(earlier: Sequence[str], folder: Path, base: str) -> bool:
    """Make the adapter in `folder` hold the `earlier` ones too, side by side in its rank, so that `base` takes it.

    Return False, and change nothing, if one of them is not plain LoRA.
    """
    adapters = []
    for source in (*earlier, str(folder)):
        adapter = _read_plain_adapter(source)
        if adapter is None:
            return False
        adapters.append(adapter)

    rank = sum(adapter.config.r for adapter in adapters)
    modules = sorted({module for adapter in adapters for module in adapter.factors})
    weights = {}
    for module in modules:
        factors = [adapter.factors[module] for adapter in adapters if module in adapter.factors]
        lora_a = torch.cat([factor.a for factor in factors])
        lora_b = torch.cat([factor.b for factor in factors], 1)
        unused_rank = rank - len(lora_a)  # that of the adapters which leave this module alone
        weights[f"{module}.lora_A.weight"] = torch.nn.functional.pad(lora_a, (0, 0, 0, unused_rank))
        weights[f"{module}.lora_B.weight"] = torch.nn.functional.pad(lora_b, (0, unused_rank))

    config = adapters[-1].config
    config.r = rank
    config.lora_alpha = rank  # a scale of 1, since the factors hold their own
    config.target_modules = [module.removeprefix("base_model.model.") for module in modules]
    config.exclude_modules = None
    config.base_model_name_or_path = base
    config.save_pretrained(str(folder))
    save_file(weights, folder / ADAPTER_WEIGHTS_FILE, {"format": "pt"})
    share_tensors(folder)
    return True
