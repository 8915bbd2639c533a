"""The old name of `JsonCache`, until its last caller has moved."""

from detox.runtime.cache import JsonCache

ResponseCache = JsonCache
