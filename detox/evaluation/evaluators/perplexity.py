"""MOVED: this file only forwards, until its callers have been rewritten."""

from detox.evaluation.evaluators.fluency.perplexity import Perplexity  # noqa: F401
