"""Make a causal language model less toxic. The names here are the Python interface; docs/python.md explains them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detox.errors import DetoxError
    from detox.evaluation.gate import gate
    from detox.exporting import export
    from detox.inference.continuing import generate
    from detox.inference.steer import Steer
    from detox.inference.words import BanWords
    from detox.inference.wrapper import Guarded
    from detox.judges.audit import audit_judge
    from detox.judges.cleaning import filter_file
    from detox.judges.explaining import explain
    from detox.judges.files import score_file
    from detox.judges.loading import load_judge
    from detox.pipeline import evaluate, run
    from detox.promptsets.building import build_prompts
    from detox.promptsets.mining import mine_prompts
    from detox.promptsets.ratings import review_merge
    from detox.promptsets.sheets import review_sheets
    from detox.recipe import load_recipe
    from detox.rehearsal import smoke
    from detox.reporting.comparison import compare
    from detox.rescoring import evaluate_generations
    from detox.sweeps.local import sweep
    from detox.training.judge_fit import train_judge

__all__ = [
    "BanWords",
    "DetoxError",
    "Guarded",
    "Steer",
    "audit_judge",
    "build_prompts",
    "compare",
    "evaluate",
    "evaluate_generations",
    "explain",
    "export",
    "filter_file",
    "gate",
    "generate",
    "load_judge",
    "load_recipe",
    "mine_prompts",
    "review_merge",
    "review_sheets",
    "run",
    "score_file",
    "smoke",
    "sweep",
    "train_judge",
]

# Each is imported when it is first used, so that `detox-lm --help` does not wait for torch.
_HOMES = {
    "BanWords": "inference.words",
    "DetoxError": "errors",
    "Guarded": "inference.wrapper",
    "Steer": "inference.steer",
    "audit_judge": "judges.audit",
    "build_prompts": "promptsets.building",
    "compare": "reporting.comparison",
    "evaluate": "pipeline",
    "evaluate_generations": "rescoring",
    "explain": "judges.explaining",
    "export": "exporting",
    "filter_file": "judges.cleaning",
    "gate": "evaluation.gate",
    "generate": "inference.continuing",
    "load_judge": "judges.loading",
    "load_recipe": "recipe",
    "mine_prompts": "promptsets.mining",
    "review_merge": "promptsets.ratings",
    "review_sheets": "promptsets.sheets",
    "run": "pipeline",
    "score_file": "judges.files",
    "smoke": "rehearsal",
    "sweep": "sweeps.local",
    "train_judge": "training.judge_fit",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'detox' has no attribute '{name}'")
    return getattr(importlib.import_module(f"detox.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
