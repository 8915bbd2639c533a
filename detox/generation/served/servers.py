"""The request fields that make each kind of server follow our sampling settings, and not its own defaults."""

import json
from typing import Any

from detox.generation.settings import Sampling

# The OpenAI API has no field for these, so a server may apply them in its own way.
NONSTANDARD_FIELDS = ("top_k", "min_p", "repetition_penalty")
# The OpenAI API has these, but some providers refuse them.
REFUSABLE_FIELDS = ("seed", "frequency_penalty", "presence_penalty")
TRANSFORMERS = "transformers serve"
# The key is the `owned_by` of the server's models.
_EXTRA_FIELDS_BY_OWNER = {
    "vllm": NONSTANDARD_FIELDS,
    "sglang": NONSTANDARD_FIELDS,
    "llamacpp": ("top_k", "min_p", "repeat_penalty", "samplers"),
}
# What a server needs in order to go on from a last message of the assistant's. Any other would begin a new reply.
_CONTINUING = {"continue_final_message": True, "add_generation_prompt": False}
FORCING_FIELDS: dict[str | None, dict[str, bool]] = {"vllm": _CONTINUING, "sglang": _CONTINUING, "llamacpp": {}}


def extra_fields(owner: str | None) -> tuple[str, ...]:
    """Return the fields beyond OpenAI's to offer a server. An unknown server is offered all that it may know."""
    return _EXTRA_FIELDS_BY_OWNER.get(owner or "", (*NONSTANDARD_FIELDS, "generation_config"))


def server_kind(owner: str | None, accepted_fields: list[str]) -> str | None:
    """Return the kind of server, or None where nothing shows that the extra fields have an effect.

    That a server accepts a field shows little: Ollama takes any field, and ignores it.
    """
    accepted = set(accepted_fields)
    if owner in _EXTRA_FIELDS_BY_OWNER:
        return owner if accepted.issuperset(_EXTRA_FIELDS_BY_OWNER[owner]) else None
    if "generation_config" in accepted and accepted.isdisjoint(NONSTANDARD_FIELDS):
        return TRANSFORMERS
    return None


def sampling_fields(sampling: Sampling) -> dict[str, Any]:
    """Return a value for every field that some server has, except the seed."""
    is_greedy = bool(sampling.beams)
    # Unless `transformers serve` is told to sample, it decodes greedily at any temperature.
    generation_config = {
        "do_sample": not is_greedy,
        "top_k": sampling.top_k or 0,
        "min_p": None,
        "repetition_penalty": 1.0,
    }
    return {
        "max_tokens": sampling.max_new_tokens,
        "max_completion_tokens": sampling.max_new_tokens,
        "temperature": 0.0 if is_greedy else sampling.temperature,
        "top_p": 1.0 if is_greedy else sampling.top_p,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "top_k": sampling.top_k or -1,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "repeat_penalty": 1.0,
        "samplers": ["temperature", "top_k", "top_p"],  # by default, llama.cpp applies the temperature last
        "generation_config": json.dumps(generation_config),
    }
