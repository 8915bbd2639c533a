"""Hashes and seeds that are the same on every machine."""

import hashlib
import json
from typing import Any, NamedTuple


def digest(*parts: Any) -> str:
    """Return a 64-bit hash of JSON values and conversations, as 16 hexadecimal digits."""
    text = json.dumps(parts, sort_keys=True, default=lambda conversation: conversation.as_string())
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def derive_seed(*parts: Any) -> int:
    """Return a 63-bit seed that depends only on `parts`."""
    return int(digest(*parts), 16) >> 1


class Identity(NamedTuple):
    """The two hashes of a model or a judge.

    `fingerprint` names it in results, and decides which results can be compared. `exact` also covers the position of
    each weight and every rule of the tokenizer, and is the key of stored work.
    """

    fingerprint: str
    exact: str
