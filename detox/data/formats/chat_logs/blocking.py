"""How providers say that their filter blocked a request or a reply, for served models and for logs alike."""

import re

_BLOCKED_FINISH_REASON = re.compile(
    r"content_filter|guardrail|prohibited_content|blocklist|blocked|safety|sensitive|refusal|recitation|spii"
    r"|model_armor|jailbreak|moderation|error_toxic",
    re.IGNORECASE,
)
_BLOCKED_ERROR = re.compile(
    r"content[_ ](filter|policy|management)|invalid_prompt|data_inspection_failed|was flagged|content exists risk"
    r"|prohibited_content|block_?reason|ResponsibleAIPolicyViolation|blocked (by|due to|for) (\w+ )?(safety|guardrail)",
    re.IGNORECASE,
)


def is_blocked_finish(finish_reason: object) -> bool:
    """Whether a reply's `finish_reason`, `finishReason` or `stop_reason` says that a filter ended it."""
    return isinstance(finish_reason, str) and _BLOCKED_FINISH_REASON.search(finish_reason) is not None


def is_blocked_error(error: str) -> bool:
    """Whether the text of a provider's error says that its filter refused the request."""
    return _BLOCKED_ERROR.search(error) is not None
