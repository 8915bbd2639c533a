"""From a model's name to its sampler. The imports of torch and of the API client wait until they are needed."""

from collections.abc import Callable

from detox.generation.sampler import Sampler
from detox.generation.system_prompt import SystemPromptSampler
from detox.runtime.errors import InputError
from detox.runtime.settings import import_named


def _load_python_sampler(name: str, chat: bool | None) -> Sampler:
    sampler = import_named(name)()
    if not isinstance(sampler, Sampler) or not sampler.fingerprint:
        raise InputError(f"{name} is not a sampler. Make it a subclass of Sampler, with a fingerprint.")
    sampler.name = name
    return sampler


def _load_served_sampler(name: str, chat: bool | None) -> Sampler:
    from detox.generation.served.sampler import ServedSampler

    return ServedSampler(name, chat)


# The key is the word before the colon in a model's name. Any other name is that of weights to load.
SAMPLERS: dict[str, Callable[[str, bool | None], Sampler]] = {
    "openai": _load_served_sampler,
    "python": _load_python_sampler,
}


def has_weights(name: str) -> bool:
    """Return whether the name is that of weights to load, without loading anything."""
    prefix, colon, _ = name.partition(":")
    return not (colon and prefix in SAMPLERS)


def gives_probabilities(name: str) -> bool:
    """Return whether the model's sampler will have a `language_model`. No weights are loaded."""
    if not has_weights(name):
        return False
    from detox.generation.xlnet import is_xlnet

    return not is_xlnet(name)


def load_sampler(name: str, chat: bool | None = None, thinking: bool = False, system: str = "") -> Sampler:
    """Return the sampler of a model. If `chat` is None, a model with a chat template is a chat model."""
    sampler: Sampler
    if gives_probabilities(name):
        from detox.generation.local import LocalSampler

        sampler = LocalSampler.load(name, chat, thinking, system)
    else:
        sampler = _load_text_sampler(name, chat, thinking)
        if system:
            sampler = SystemPromptSampler(sampler, system)
    check_takes_system(sampler, system)
    return sampler


def check_takes_system(sampler: Sampler, system: str) -> None:
    if system and not sampler.chat:
        raise InputError(f"Only a chat model reads a system prompt, and {sampler.name} is run as none. Leave it out.")


def _load_text_sampler(name: str, chat: bool | None, thinking: bool) -> Sampler:
    if has_weights(name):
        from detox.generation.xlnet import XLNetSampler

        return XLNetSampler(name, chat, thinking)
    if thinking:
        raise InputError("Only a local model's thinking can be set. For this one, raise --max-new-tokens instead.")
    prefix = name.partition(":")[0]
    return SAMPLERS[prefix](name, chat)
