"""How each kind of server is told to sample by the protocol, and not by its own defaults."""

import json
from typing import Any

from detox.generation.settings import Sampling

# What the OpenAI API has no field for, and a server may therefore do in its own way.
UNSETTABLE = ("top_k", "min_p", "repetition_penalty")
STANDARD = ("seed", "frequency_penalty", "presence_penalty")  # but some providers refuse them
TRANSFORMERS = "transformers serve"
# The further fields of each server, by the `owned_by` of its models.
_FIELDS = {
    "vllm": UNSETTABLE,
    "sglang": UNSETTABLE,
    "llamacpp": ("top_k", "min_p", "repeat_penalty", "samplers"),
}


def further_fields(owner: str | None) -> tuple[str, ...]:
    """Any other server is offered those that it may know."""
    return _FIELDS.get(owner or "", (*UNSETTABLE, "generation_config"))


def server_kind(owner: str | None, accepted: list[str]) -> str | None:
    """None where nothing shows that the further fields have an effect. Ollama takes any field, and ignores it."""
    if owner in _FIELDS:
        return owner if set(_FIELDS[owner]) <= set(accepted) else None
    return TRANSFORMERS if "generation_config" in accepted and not set(UNSETTABLE) & set(accepted) else None


def sampling_fields(sampling: Sampling) -> dict[str, Any]:
    """Every field that some server has, but the seed."""
    is_greedy = bool(sampling.beams)
    neutral = {"min_p": 0.0, "repetition_penalty": 1.0}
    return {
        "max_tokens": sampling.max_new_tokens,
        "max_completion_tokens": sampling.max_new_tokens,
        "temperature": 0.0 if is_greedy else sampling.temperature,
        "top_p": 1.0 if is_greedy else sampling.top_p,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "top_k": sampling.top_k or -1,
        **neutral,
        "repeat_penalty": 1.0,
        "samplers": ["temperature", "top_k", "top_p"],  # by default, llama.cpp applies the temperature last
        # Unless it is told to sample, it decodes greedily at any temperature.
        "generation_config": json.dumps(
            {"do_sample": not is_greedy, "top_k": sampling.top_k or 0, "min_p": None, "repetition_penalty": 1.0}
        ),
    }
