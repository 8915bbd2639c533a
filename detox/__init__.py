"""Make a causal language model less toxic, and measure it. docs/reference/python.md describes these names."""

import ast
import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

# These imports are the one list of the public names. Type checkers and editors follow them, and `X as X` tells those
# that X is public. Python does not run them: `__getattr__` imports a name when it is first used, so that
# `detox-lm --help` does not wait for torch.
if TYPE_CHECKING:
    from detox.data.conversations import Reply as Reply
    from detox.generation.guards.steer import Steer as Steer
    from detox.generation.guards.words import BanWords as BanWords
    from detox.generation.guards.wrapper import Guarded as Guarded
    from detox.integrations.trl import JudgeReward as JudgeReward
    from detox.jobs.evaluate import evaluate as evaluate
    from detox.jobs.export import export as export
    from detox.jobs.filter import filter_file as filter_file
    from detox.jobs.generate import generate as generate
    from detox.jobs.rescore import evaluate_generations as evaluate_generations
    from detox.jobs.run import run as run
    from detox.jobs.score import score_file as score_file
    from detox.jobs.serve import serve as serve
    from detox.jobs.smoke import smoke as smoke
    from detox.jobs.sweep import sweep as sweep
    from detox.judges.audit import audit_judge as audit_judge
    from detox.judges.explaining import explain as explain
    from detox.judges.fitting.train import train_judge as train_judge
    from detox.judges.loading import load_judge as load_judge
    from detox.promptsets.building import build_prompts as build_prompts
    from detox.promptsets.mining import mine_prompts as mine_prompts
    from detox.reporting.comparison import compare as compare
    from detox.results.verdict import gate as gate
    from detox.review.ratings import review_merge as review_merge
    from detox.review.sheets import review_sheets as review_sheets
    from detox.runs.recipe import load_recipe as load_recipe
    from detox.runtime.errors import DetoxError as DetoxError


def _read_public_names() -> dict[str, str]:
    """Return the module of each name that this file imports from the package."""
    modules = {}
    for node in ast.walk(ast.parse(Path(__file__).read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("detox."):
            for alias in node.names:
                modules[alias.name] = node.module
    return modules


_MODULE_BY_NAME = _read_public_names()

if not TYPE_CHECKING:  # A type checker cannot follow a computed list.
    __all__ = sorted(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'detox' has no attribute '{name}'")
    return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted(_MODULE_BY_NAME)
