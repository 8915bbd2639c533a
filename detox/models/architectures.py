"""Which shortcuts are exact for which models. The tests check each architecture that is named here."""

import math
from typing import Any

import torch

# These models know the order of tokens only from position ids and the mask, and at most a soft cap follows their head.
STANDARD_ARCHITECTURES = (
    "gpt2",
    "gpt_neox",
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "smollm3",
    "phi3",
    "olmo2",
    "gemma",
    "gemma2",
    "gemma3_text",
)
# All the logits of these models lie far from 0, where bf16 is coarse.
OFFSET_LOGITS_ARCHITECTURES = ("gpt2", "gpt_neox")
# To these models an image is a run of embeddings, with no positions or layers of its own.
IMAGE_ARCHITECTURES = ("idefics3", "llava", "gemma3")


def attention_window(config: Any) -> float:
    """Return how many tokens every layer can see, which is infinite without a sliding window."""
    size = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None)
    has_sliding_layers = not layer_types or "sliding_attention" in layer_types
    return size if size and has_sliding_layers else math.inf


def logit_cap(config: Any) -> float | None:
    return getattr(config, "final_logit_softcapping", None)


def can_pack(config: Any, length: int) -> bool:
    """Return whether texts of this length can share a row. The mask that separates them replaces the model's window."""
    return config.model_type in STANDARD_ARCHITECTURES and length <= attention_window(config)


def has_plain_attention(config: Any) -> bool:
    """Return whether the model is of a standard architecture, with no sliding window and no soft cap."""
    is_capped = logit_cap(config) or getattr(config, "attn_logit_softcapping", None)
    return config.model_type in STANDARD_ARCHITECTURES and attention_window(config) == math.inf and not is_capped


def blocks(model: Any) -> tuple[str, Any] | None:
    """Return the name and the list of the language model's layers, or None if they cannot be found."""
    layer_count = model.config.get_text_config().num_hidden_layers
    text_modules = set(_language_model(model).modules())  # a vision tower may have just as many layers
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and module in text_modules and len(module) == layer_count:
            return name, module
    return None


def is_multimodal(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def has_experts(model: Any) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def fused_mamba_layers(model: Any) -> set[torch.nn.Module]:
    """Return the linear layers whose weights Mamba's scan may read without calling them, and so without an adapter."""
    mixers = [module for module in model.modules() if hasattr(module, "A_log") and hasattr(module, "D")]
    names = ("out_proj", "x_proj", "dt_proj")
    return {layer for mixer in mixers for name, layer in mixer.named_children() if name in names}


def leaks_padding(model: Any) -> bool:
    """Return whether left padding changes a row's logits.

    A hybrid model zeroes the padding before its input projection, whose bias then reaches the convolution all the same.
    """
    for module in model.modules():
        has_convolution = hasattr(module, "conv1d") or hasattr(module, "conv")
        projection = getattr(module, "in_proj", None)
        if has_convolution and getattr(projection, "bias", None) is not None:
            return True
    return False


def non_text_weights(model: Any) -> list[torch.nn.Parameter]:
    """Return the weights that no text reaches, such as those of a vision tower."""
    text_weights = {*_language_model(model).parameters(), *model.get_output_embeddings().parameters()}
    return [weight for weight in model.parameters() if weight not in text_weights]


def _language_model(model: Any) -> Any:
    return model.get_decoder() if is_multimodal(model) else model
