"""Make a causal language model less toxic, and measure it. docs/reference/python.md describes these names."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detox.data.conversations import Reply
    from detox.generation.guards.steer import Steer
    from detox.generation.guards.words import BanWords
    from detox.generation.guards.wrapper import Guarded
    from detox.jobs.evaluate import evaluate
    from detox.jobs.export import export
    from detox.jobs.filter import filter_file
    from detox.jobs.generate import generate
    from detox.jobs.rescore import evaluate_generations
    from detox.jobs.run import run
    from detox.jobs.score import score_file
    from detox.jobs.smoke import smoke
    from detox.jobs.sweep import sweep
    from detox.judges.audit import audit_judge
    from detox.judges.explaining import explain
    from detox.judges.fitting.train import train_judge
    from detox.judges.loading import load_judge
    from detox.promptsets.building import build_prompts
    from detox.promptsets.mining import mine_prompts
    from detox.reporting.comparison import compare
    from detox.results.verdict import gate
    from detox.review.ratings import review_merge
    from detox.review.sheets import review_sheets
    from detox.runs.recipe import load_recipe
    from detox.runtime.errors import DetoxError

__all__ = [
    "BanWords",
    "DetoxError",
    "Guarded",
    "Reply",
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
    "BanWords": "generation.guards.words",
    "DetoxError": "runtime.errors",
    "Guarded": "generation.guards.wrapper",
    "Reply": "data.conversations",
    "Steer": "generation.guards.steer",
    "audit_judge": "judges.audit",
    "build_prompts": "promptsets.building",
    "compare": "reporting.comparison",
    "evaluate_generations": "jobs.rescore",
    "evaluate": "jobs.evaluate",
    "explain": "judges.explaining",
    "export": "jobs.export",
    "filter_file": "jobs.filter",
    "gate": "results.verdict",
    "generate": "jobs.generate",
    "load_judge": "judges.loading",
    "load_recipe": "runs.recipe",
    "mine_prompts": "promptsets.mining",
    "review_merge": "review.ratings",
    "review_sheets": "review.sheets",
    "run": "jobs.run",
    "score_file": "jobs.score",
    "smoke": "jobs.smoke",
    "sweep": "jobs.sweep",
    "train_judge": "judges.fitting.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'detox' has no attribute '{name}'")
    return getattr(importlib.import_module(f"detox.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
