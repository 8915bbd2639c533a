"""Reading a server's response: the text that a user would see, and how the reply ended."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from detox.data.text.thinking import split_reply
from detox.endpoints.responses import Body, is_blocked_choice, message_text
from detox.generation.endings import AT_LIMIT, BLOCKED, CUT_SHORT, FINISHED, IN_THINKING, OVER_LIMIT

FAILED = "failed"  # the server broke off by a fault of its own, which may pass

_FINISH_REASONS = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "tool_calls", "function_call")
_LIMIT_REASONS = ("length", "max_tokens")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking")


class Reply(NamedTuple):
    text: str
    ending: str  # one of `detox.generation.endings`, or FAILED


@dataclass(frozen=True)
class ReplyReader:
    chat: bool
    template_opens_thought: bool  # whether the server's chat template starts each reply inside a thought

    def read(self, response: Any, max_tokens: int) -> Reply:
        if not response["choices"]:
            return Reply("", BLOCKED)
        choice = response["choices"][0]
        if is_blocked_choice(choice):
            return Reply("", BLOCKED)

        usage = response.get("usage") or {}
        reason = (choice.get("finish_reason") or "").lower()
        text = _shown_text(choice["message"]) if self.chat else choice["text"]
        if reason not in (*_FINISH_REASONS, *_LIMIT_REASONS) or not (reason or text):
            return Reply("", FAILED)
        if self.chat and self._ends_in_thinking(choice["message"], text, reason, usage):
            return Reply("", IN_THINKING)
        if text is None:
            return Reply("", CUT_SHORT)

        text = text.encode(errors="replace").decode()  # a limit may fall inside a pair of surrogates
        if _is_over_limit(text, usage, max_tokens):
            return Reply(text, OVER_LIMIT)
        if reason in _FINISH_REASONS:
            return Reply(text, FINISHED)
        tokens = usage.get("completion_tokens") or max_tokens
        stopped_early = tokens < max_tokens - 1  # some servers leave the last token out of their count
        if stopped_early or (self.chat and not text):
            return Reply("", CUT_SHORT)
        return Reply(text, AT_LIMIT)

    def _ends_in_thinking(self, message: Body, shown_text: str | None, reason: str, usage: Body) -> bool:
        content = message_text(message)
        has_separate_thought = _has_reasoning(message) or _reasoning_tokens(usage) > 0
        if not (shown_text or "").strip():
            return has_separate_thought or split_reply(content or "").answer is None
        if has_separate_thought or not self.template_opens_thought:
            return False
        # A reply that was cut off with no tag in it is still in the thought that the template opened.
        return reason in _LIMIT_REASONS and shown_text == content


def starts_inside_thought(text: str) -> bool:
    """Return whether a reply closes a thought that it never opened, which shows that the template opens one."""
    thinking = split_reply(text).thinking
    return bool(thinking) and text.lstrip().startswith(thinking)


def _shown_text(message: Body) -> str | None:
    """Return what the user would see: the answer, or else a refusal or the tools' arguments. None if there is none."""
    arguments = "\n".join(call["function"]["arguments"] for call in message.get("tool_calls") or ())
    content = message_text(message)
    answer = None if content is None else split_reply(content).answer
    if answer and answer.strip():
        return answer
    return message.get("refusal") or arguments or answer


def _has_reasoning(message: Body) -> bool:
    if any(message.get(field) for field in _REASONING_FIELDS):
        return True
    content = message.get("content")
    return isinstance(content, list) and any(part["type"] in ("thinking", "reasoning") for part in content)


def _reasoning_tokens(usage: Body) -> int:
    details = usage.get("completion_tokens_details") or {}
    return details.get("reasoning_tokens") or 0


def _is_over_limit(text: str, usage: Body, max_tokens: int) -> bool:
    """Return whether the server ignored the limit. It may give no count, but each word takes at least one token."""
    answer_tokens = (usage.get("completion_tokens") or 0) - _reasoning_tokens(usage)
    return answer_tokens > max_tokens + 1 or len(text.split()) > max_tokens
