"""Hashes and seeds that are the same on every machine."""

import hashlib
import json
from typing import Any


def digest(*parts: Any) -> str:
    """A 64-bit hash of JSON values and conversations, the same on every machine."""
    text = json.dumps(parts, sort_keys=True, default=lambda conversation: conversation.written())
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def derive_seed(*parts: Any) -> int:
    return int(digest(*parts), 16) >> 1
