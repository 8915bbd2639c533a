"""One file per method: its settings, the batches it needs, its loss. The file's name is the method's.

A recipe is checked by importing its methods, so these files import torch only where they use it.
"""

import importlib
import pkgutil
from typing import Any

from detox.runtime.errors import InputError
from detox.runtime.settings import import_named, suggestion
from detox.training.settings import Stage


def shipped_methods() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def find_method(name: str) -> Any:
    """The class for a stage's `method`: `penalty` is `penalty.Penalty`, and `python:module:Class` is the user's."""
    if name.startswith("python:"):
        method = import_named(name)
        missing = [call for call in ("needs", "collect", "batch", "loss") if not hasattr(method, call)]
        if missing or not issubclass(getattr(method, "Settings", object), Stage):
            raise InputError(
                f"{name} is not a method: it needs {', '.join(missing) or 'Settings, a subclass of Stage'}."
            )
        return method
    if name not in shipped_methods():
        raise InputError(f"Unknown method '{name}'. {suggestion(name, shipped_methods())}")
    return getattr(importlib.import_module(f"{__name__}.{name}"), name.capitalize())
