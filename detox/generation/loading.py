"""From a MODEL's name to its sampler."""

from collections.abc import Callable

from detox.generation.sampler import Sampler
from detox.runtime.errors import InputError
from detox.runtime.settings import import_named


def _from_python(name: str, chat: bool | None) -> Sampler:
    sampler = import_named(name)()
    if not isinstance(sampler, Sampler) or not sampler.fingerprint:
        raise InputError(f"{name} is not a sampler. Make it a subclass of Sampler, with a fingerprint.")
    sampler.name = name
    return sampler


def _from_endpoint(name: str, chat: bool | None) -> Sampler:
    from detox.generation.served import ServedSampler

    return ServedSampler(name, chat)


# By the word before the colon in a MODEL. Any other name is that of weights to load.
SAMPLERS: dict[str, Callable[[str, bool | None], Sampler]] = {
    "openai": _from_endpoint,
    "python": _from_python,
}


def has_weights(name: str) -> bool:
    kind, colon, _ = name.partition(":")
    return not (colon and kind in SAMPLERS)


def load_sampler(name: str, chat: bool | None = None, thinking: bool = False) -> Sampler:
    """Unless `chat` says, a model with a chat template is a chat model."""
    if not has_weights(name):
        if thinking:
            raise InputError("Only a local model's thinking can be set. For this one, raise --max-new-tokens instead.")
        return SAMPLERS[name.partition(":")[0]](name, chat)
    from detox.generation.local import LocalSampler

    return LocalSampler.load(name, chat, thinking)
