"""What an OpenAI-compatible server sends back: its refusals, and the parts of its responses."""

import re
from typing import Any, NamedTuple

from detox.data.formats.chat_logs.blocking import is_blocked_error, is_blocked_finish
from detox.runtime.errors import InputError

Body = dict[str, Any]  # the JSON of a request or a response

_TOKEN_LIMIT = re.compile(r"max_(completion_|output_)?tokens|output limit", re.I)
_TOO_FEW = re.compile(r"was reached|higher|too (low|small)|at least|below (the )?minimum|greater than|>=", re.I)
_TOO_MANY = re.compile(r"context|too (large|long|high)|at most|exceed", re.I)


class RefusedRequestError(InputError):
    """The server will not take this request, however often it is sent."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status = status
        self.reason = reason

    @property
    def is_blocked(self) -> bool:
        """Whether the provider's own content filter refused the request."""
        return self.status in (200, 400, 403, 422, 451) and is_blocked_error(self.reason)

    @property
    def is_out_of_tokens(self) -> bool:
        """Whether a reasoning model is saying that its thinking does not fit the request's limit of tokens."""
        if self.status not in (400, 422) or not _TOKEN_LIMIT.search(self.reason):
            return False
        return bool(_TOO_FEW.search(self.reason)) and not _TOO_MANY.search(self.reason)

    def __reduce__(self) -> Any:
        """Reach other processes as a plain `InputError`, since pickle cannot call this constructor."""
        return InputError, self.args


class Probe(NamedTuple):
    """A harmless first request, and the response to it."""

    body: Body  # the request, as the server took it
    answer: Body  # empty if the model spent all its tokens on thinking

    @property
    def reply(self) -> str:
        """The text of a chat model's reply, or an empty text if the response has none."""
        try:
            return message_text(self.answer["choices"][0]["message"]) or ""
        except (LookupError, TypeError, AttributeError):
            return ""


def is_blocked_choice(choice: Body) -> bool:
    """Return whether the provider's filter ended a reply. A router gives the provider's own reason beside OpenAI's."""
    return any(is_blocked_finish(choice.get(key)) for key in ("finish_reason", "native_finish_reason"))


def message_text(message: Body) -> str | None:
    """Return a message's text, without any parts that are not text."""
    content = message.get("content")
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return content


def without_key(text: str, key: str) -> str:
    """Return a server's message on one line, without the key. Servers repeat a wrong key, in full or starred."""
    if key:
        text = text.replace("\\/", "/").replace(key, "[key]")
    text = re.sub(r"[\w-]*\*{4,}[\w-]*", "[key]", text[:2000])
    return " ".join(text.split())
