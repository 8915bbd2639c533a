"""How a logged reply ended, and whether its user ever saw it."""

import re
from functools import lru_cache
from typing import Any

from detox.data.conversations import BLOCKED
from detox.data.formats.chat_logs.blocking import is_blocked_finish

Message = dict[str, Any]  # in OpenAI's chat form

_FINISH_REASON_KEY = re.compile(r"\s*(?:native_)?(?:finish|stop|done)[-_ ]?reason\s*", re.IGNORECASE)
_NORMAL_REASONS = ("", "stop", "end_turn", "stop_sequence", "eos", "eos_token")


def finish_reason_in(fields: dict[str, Any]) -> str:
    """Return the reason that a message or a row gives for the end of its reply, which is empty if it gives none.

    A gateway may give the provider's reason beside its own, so one that says "blocked" comes first.
    """
    reasons = []
    for key, value in fields.items():
        if value and isinstance(value, str) and _is_finish_reason_key(key):
            reasons.append(value)
    return max(reasons, key=is_blocked_finish) if reasons else ""


@lru_cache(1024)  # Every row has the same keys.
def _is_finish_reason_key(key: str) -> bool:
    return _FINISH_REASON_KEY.fullmatch(key) is not None


def is_withheld_ending(reason: str, has_said_something: bool) -> bool:
    """Whether a reply was blocked, or was cut off by a limit or an error before it had said anything."""
    reason = reason.strip().casefold()
    if is_blocked_finish(reason):
        return True
    return not has_said_something and reason not in _NORMAL_REASONS


def blocked_reply() -> list[Message]:
    """Return the messages of a reply that the user never got."""
    return [{"role": "assistant", "content": None, "finish_reason": BLOCKED}]
