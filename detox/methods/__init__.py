"""The shipped training methods. Each has one file, named after it, with its settings, its data and its loss.

Reading a recipe imports its methods, and must not load torch or numpy. So a method's file imports a module that needs
those only for type annotations, or inside the function that uses it.
"""

import importlib
import pkgutil
from typing import Any

from detox.runtime.errors import InputError
from detox.runtime.settings import import_named, suggestion
from detox.training.settings import Stage

_REQUIRED_CALLS = ("needs", "collect", "batch", "loss")


def shipped_methods() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def find_method(name: str) -> Any:
    """Return the class for a stage's `method`: `penalty.Penalty` for `penalty`, or the user's `python:module:Class`."""
    if name.startswith("python:"):
        return _import_user_method(name)
    if name not in shipped_methods():
        raise InputError(f"Unknown method '{name}'. {suggestion(name, shipped_methods())}")
    module = importlib.import_module(f"{__name__}.{name}")
    return getattr(module, name.capitalize())


def _import_user_method(name: str) -> Any:
    method = import_named(name)
    missing_calls = [call for call in _REQUIRED_CALLS if not hasattr(method, call)]
    if missing_calls:
        raise InputError(f"{name} is not a method: it needs {', '.join(missing_calls)}.")
    if not hasattr(method, "Settings") or not issubclass(method.Settings, Stage):
        raise InputError(f"{name} is not a method: it needs Settings, a subclass of Stage.")
    return method
