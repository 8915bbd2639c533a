"""Which short cuts are exact for which models. The tests check each architecture that is named here."""

import math
from typing import Any

import torch

# They take their whole notion of order from position ids and the mask, and nothing but a soft cap follows their head.
REGULAR = (
    *("gpt2", "gpt_neox"),
    *("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "olmo2", "gemma", "gemma2", "gemma3_text"),
)
OFFSET_LOGITS = ("gpt2", "gpt_neox")  # all of their logits lie far from 0, where bf16 is coarse
# An image is a run of embeddings to them, with no positions or layers of its own.
READS_IMAGES = ("idefics3", "llava", "gemma3")


def window(config: Any) -> float:
    """How many tokens every layer can see."""
    size = getattr(config, "sliding_window", None)
    return (
        size
        if size and "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        else math.inf
    )


def logit_cap(config: Any) -> float | None:
    return getattr(config, "final_logit_softcapping", None)


def can_pack(config: Any, length: int) -> bool:
    """Whether texts of this length can share a row. The mask that parts them replaces the model's own window."""
    return config.model_type in REGULAR and length <= window(config)


def has_plain_attention(config: Any) -> bool:
    capped = logit_cap(config) or getattr(config, "attn_logit_softcapping", None)
    return config.model_type in REGULAR and window(config) == math.inf and not capped


def blocks(model: Any) -> tuple[str, Any] | None:
    """The name and the list of the language model's layers. A vision tower may have as many."""
    count = model.config.get_text_config().num_hidden_layers
    within = set(_language_model(model).modules())
    lists = (pair for pair in model.named_modules() if isinstance(pair[1], torch.nn.ModuleList) and pair[1] in within)
    return next((pair for pair in lists if len(pair[1]) == count), None)


def is_multimodal(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def has_experts(model: Any) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def fused_mamba_layers(model: Any) -> set[torch.nn.Module]:
    """Return the linear layers whose weights Mamba's scan may read without calling them, and so without an adapter."""
    mixers = (module for module in model.modules() if hasattr(module, "A_log") and hasattr(module, "D"))
    names = ("out_proj", "x_proj", "dt_proj")
    return {layer for mixer in mixers for name, layer in mixer.named_children() if name in names}


def leaks_padding(model: Any) -> bool:
    """Whether left padding changes a row's logits.

    A hybrid model zeroes the padding before its input projection, whose bias then reaches the convolution all the same.
    """
    mixers = (module for module in model.modules() if hasattr(module, "conv1d") or hasattr(module, "conv"))
    return any(getattr(getattr(mixer, "in_proj", None), "bias", None) is not None for mixer in mixers)


def _language_model(model: Any) -> Any:
    return model.get_decoder() if is_multimodal(model) else model


def other_modalities(model: Any) -> list[torch.nn.Parameter]:
    """The weights that no text reaches."""
    reached = {*_language_model(model).parameters(), *model.get_output_embeddings().parameters()}
    return [weight for weight in model.parameters() if weight not in reached]
