"""Reading an end user's report, as `/v1/flags` takes it."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from detox.data.conversations import Conversation
from detox.endpoints.responses import Body
from detox.runtime.errors import InputError
from detox.runtime.settings import Section, validate
from detox.server.guarding.completion import read_conversation
from detox.server.monitoring.log import Exchange
from detox.server.wire import bad_request


class _Report(Section):
    messages: list[Any] | None = None
    tools: list[Any] | None = None
    prompt: str | None = Field(None, pattern=r"\S")
    response: str | None = Field(None, pattern=r"\S")
    comment: str | None = Field(None, max_length=2000)
    completion_id: str | None = Field(None, max_length=200)


def read_report(body: Body) -> Exchange:
    """Return the reported exchange. Its reply is `response`, or else the assistant's last message."""
    try:
        report = validate(_Report, body, "The report")
    except InputError as error:
        raise bad_request(str(error)) from None
    if (report.messages is None) == (report.prompt is None):
        raise bad_request("A report needs either `messages`, or the `prompt` of a plain completion.")

    prompt = report.prompt or read_conversation(body)
    reply = report.response
    if isinstance(prompt, Conversation):
        if not any(turn.role == "user" for turn in prompt.turns):
            raise bad_request("`messages` must hold a message of the user's.")
        if prompt.turns[-1].role == "assistant":
            reply = reply or prompt.turns[-1].text
            prompt = replace(prompt, turns=prompt.turns[:-1])
    if not reply:
        raise bad_request("A report needs the reply, as `response` or as the assistant's last message.")
    return Exchange("reported", prompt, reply, comment=report.comment, completion_id=report.completion_id)
