"""MOVED: this file only forwards, until its callers have been rewritten."""

from detox.results.layout import identity_retention  # noqa: F401
