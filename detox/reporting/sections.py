"""MOVED: this file only forwards, until its callers have been rewritten."""

from detox.reporting.content.notes import notes  # noqa: F401
from detox.reporting.content.warnings import all_warnings, warnings  # noqa: F401
