"""Hashes and seeds that are the same on every machine."""

import hashlib
import json
from typing import Any, NamedTuple


def digest(*parts: Any) -> str:
    """A 64-bit hash of JSON values and conversations, the same on every machine."""
    text = json.dumps(parts, sort_keys=True, default=lambda conversation: conversation.written())
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts), 16) >> 1


class Identity(NamedTuple):
    fingerprint: str  # names a model in results, and decides which results can be compared
    exact: str  # also covers the place of each weight and every rule of the tokenizer. Stored work is keyed by it.
