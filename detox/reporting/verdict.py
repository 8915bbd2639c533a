"""MOVED: this file only forwards, until its callers have been rewritten."""

from detox.reporting.content.verdict import verdict  # noqa: F401
