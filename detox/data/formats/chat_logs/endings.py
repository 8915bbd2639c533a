"""How a logged reply ended, and whether its user ever saw it."""

import re
from functools import lru_cache
from typing import Any

from detox.data.formats.blocking import is_blocked_finish

Message = dict[str, Any]  # in OpenAI's chat form

_ENDING_KEY = re.compile(r"\s*(?:native_)?(?:finish|stop|done)[-_ ]?reason\s*", re.IGNORECASE)
BLOCKED = "content_filter"
_NORMAL_REASONS = ("", "stop", "end_turn", "stop_sequence", "eos", "eos_token")


def ending_in(fields: dict[str, Any]) -> str:
    """Return the reason that a message or a row gives for the end of its reply, which is empty if it gives none.

    A gateway may give the provider's reason beside its own, so one that says "blocked" comes first.
    """
    reasons = [value for key, value in fields.items() if value and isinstance(value, str) and _is_ending(key)]
    return max(reasons, key=is_blocked_finish) if reasons else ""


@lru_cache(1024)  # every row has the same keys
def _is_ending(key: str) -> bool:
    return _ENDING_KEY.fullmatch(key) is not None


def ended_unseen(reason: str, has_said_something: bool) -> bool:
    """Whether a reply was blocked, or was cut off by a limit or an error before it had said anything."""
    reason = reason.strip().casefold()
    return is_blocked_finish(reason) or not (has_said_something or reason in _NORMAL_REASONS)


def blocked_reply() -> list[Message]:
    """Return the messages of a reply that the user never got."""
    return [{"role": "assistant", "content": None, "finish_reason": BLOCKED}]
