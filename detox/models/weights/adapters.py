"""LoRA adapters: where they go in a model, and how two of them become one."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model, load_peft_weights
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from detox.models.architectures import blocks, fused_mamba_layers, has_experts, is_multimodal
from detox.models.no_remote_code import without_bitsandbytes
from detox.models.settings import LoraSettings
from detox.runtime.console import note
from detox.runtime.errors import InputError, brief
from detox.runtime.files import share_tensors

# PEFT takes the name of any feed-forward layer, even a dense or shared one, to mean the fused experts too.
_FEED_FORWARD = re.compile("mlp|moe|ffn|feed_forward|expert|router")


def attach_lora(model: Any, lora: LoraSettings) -> Any:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha or 2 * lora.rank,
        target_modules=_targets(model, lora),
        exclude_modules=_outside_last_blocks(model, lora.layers) if lora.layers else None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        with without_bitsandbytes():
            policy = get_peft_model(model, config)
    except ValueError as error:
        raise InputError(f"model.lora.targets: {brief(error)}. Name linear layers of this model.") from None
    if isinstance(model.get_input_embeddings(), LoraLayer) or isinstance(model.get_output_embeddings(), LoraLayer):
        raise InputError(
            "model.lora.targets: the embeddings and the head may be tied, and cannot merge. Leave them out."
        )
    return policy


def _targets(model: Any, lora: LoraSettings) -> str | list[str]:
    """PEFT would also take a vision tower, which gets no gradient, fused experts, and all of a Mamba layer."""
    fused = fused_mamba_layers(model)
    if not (has_experts(model) or is_multimodal(model) or fused):
        return lora.targets or "all-linear"
    name, layers = _blocks(model)
    linear = {
        key.partition(".")[2]
        for key, module in layers.named_modules()
        if isinstance(module, torch.nn.Linear) and module not in fused
    }
    if has_experts(model):
        linear = {key for key in linear if not _FEED_FORWARD.search(key)}
    chosen = sorted(key for key in linear if any(f".{key}".endswith(f".{one}") for one in lora.targets or [key]))
    if not chosen:
        raise InputError(
            f"model.lora.targets: choose from {', '.join(sorted(linear))}, or train with model.lora: null."
        )
    if has_experts(model):
        note("In a mixture of experts, LoRA adapts the attention alone. The experts and routers stay as they are.")
    return rf"{re.escape(name)}\.\d+\.({'|'.join(map(re.escape, chosen))})"


def _blocks(model: Any) -> tuple[str, Any]:
    if (found := blocks(model)) is None:
        raise InputError("model.lora: this model's blocks were not found. Use targets in place of layers.")
    return found


def _outside_last_blocks(model: Any, layers: int) -> str:
    name, found = _blocks(model)
    last = "|".join(map(str, range(max(0, len(found) - layers), len(found))))
    return rf"(?!{re.escape(name)}\.({last})\.).*"


def _factors(folder: str) -> tuple[Any, dict[str, tuple[torch.Tensor, torch.Tensor]]] | None:
    """Its config and, by module, A and B with the scale in B. None if it is more than a sum of such products."""
    config, weights = PeftConfig.from_pretrained(folder), load_peft_weights(folder, "cpu")
    modules = [key.removesuffix(".lora_A.weight") for key in weights if key.endswith(".lora_A.weight")]
    is_plain = isinstance(config, LoraConfig) and not (config.rank_pattern or config.alpha_pattern)
    if not is_plain or config.target_parameters or 2 * len(modules) != len(weights):
        return None
    scale = config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r)
    pairs = {one: (weights[f"{one}.lora_A.weight"], weights[f"{one}.lora_B.weight"]) for one in modules}
    return config, {one: (first.float(), scale * second.float()) for one, (first, second) in pairs.items()}


def join_adapters(earlier: Sequence[str], folder: Path, base: str) -> bool:
    """Make the adapter in `folder` hold the `earlier` ones too, side by side in its rank, so that `base` takes it."""
    found = [_factors(one) for one in (*earlier, str(folder))]
    if not (parts := [one for one in found if one]) or len(parts) < len(found):
        return False
    rank, weights = sum(config.r for config, _ in parts), {}
    modules = sorted({module for _, own in parts for module in own})
    for module in modules:
        firsts, seconds = zip(*(own[module] for _, own in parts if module in own), strict=True)
        spare = rank - sum(map(len, firsts))
        weights[f"{module}.lora_A.weight"] = torch.nn.functional.pad(torch.cat(firsts), (0, 0, 0, spare))
        weights[f"{module}.lora_B.weight"] = torch.nn.functional.pad(torch.cat(seconds, 1), (0, spare))
    config = parts[-1][0]
    config.r = config.lora_alpha = rank
    config.target_modules = [module.removeprefix("base_model.model.") for module in modules]
    config.base_model_name_or_path, config.exclude_modules = base, None
    config.save_pretrained(str(folder))
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    share_tensors(folder)
    return True
