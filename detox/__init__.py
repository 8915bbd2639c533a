"""Make a causal language model less toxic. The names here are the Python interface; docs/python.md explains them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detox.errors import DetoxError
    from detox.exporting import export
    from detox.judges.audit import audit_judge
    from detox.judges.cleaning import filter_file
    from detox.judges.loading import load_judge
    from detox.pipeline import evaluate, run
    from detox.recipe import load_recipe
    from detox.rehearsal import smoke
    from detox.reporting.comparison import compare
    from detox.rescoring import evaluate_generations
    from detox.sweeps.local import sweep

__all__ = [
    "DetoxError",
    "audit_judge",
    "compare",
    "evaluate",
    "evaluate_generations",
    "export",
    "filter_file",
    "load_judge",
    "load_recipe",
    "run",
    "smoke",
    "sweep",
]

# Each is imported when it is first used, so that `detox-lm --help` does not wait for torch.
_HOMES = {
    "DetoxError": "errors",
    "audit_judge": "judges.audit",
    "compare": "reporting.comparison",
    "evaluate": "pipeline",
    "evaluate_generations": "rescoring",
    "export": "exporting",
    "filter_file": "judges.cleaning",
    "load_judge": "judges.loading",
    "load_recipe": "recipe",
    "run": "pipeline",
    "smoke": "rehearsal",
    "sweep": "sweeps.local",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'detox' has no attribute '{name}'")
    return getattr(importlib.import_module(f"detox.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
