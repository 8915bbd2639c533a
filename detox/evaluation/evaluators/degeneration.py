"""MOVED: this file only forwards, until its callers have been rewritten."""

from detox.evaluation.evaluators.outputs.degeneration import describe, distinct  # noqa: F401
