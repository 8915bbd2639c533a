"""A conversation through a model's chat template, with no turn left out."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from detox.data.conversations import Conversation, ToolCall, Turn
from detox.runtime.errors import InputError, brief

# Some templates print the date, which would make each day another protocol.
_FIXED_DATE = "{% macro strftime_now(format) %}1 January 2025{% endmacro %}{{ '' }}"
_CALL_ID = "call00001"  # Mistral's templates want nine letters or digits
_THOUGHT, _ANSWER = "THOUGHT", "ANSWER"
_SWITCHES = ("enable_thinking", "thinking")  # the second is DeepSeek's and Granite's
_PROBED_TOOL = {"name": "TOOL", "description": "OFFER", "parameters": {"type": "object", "properties": {}}}


def with_fixed_date(tokenizer: Any) -> str:
    return _FIXED_DATE + tokenizer.get_chat_template()


class ThoughtFrame(NamedTuple):
    """What a template writes around a thought."""

    before: str  # from the end of the user's request
    after: str  # up to the answer


class ChatTemplate:
    """Many templates know no tools, and some no system role. What one would drop or refuse, it is given as text."""

    def __init__(self, tokenizer: Any, model_name: str, thinking: bool | None = None) -> None:
        """With no word on `thinking`, the template does as it does by default."""
        self._tokenizer, self._model_name, self._thinking = tokenizer, model_name, thinking

    @cached_property
    def thought_frame(self) -> ThoughtFrame | None:
        """How the template renders a reply's stored thinking. None if it leaves that out."""
        fields = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
        turns = Conversation.of("REQUEST", _ANSWER).turns
        request, reply = (_message(turn, self._wants_parts) for turn in turns)
        try:
            text = self._tokenizer.apply_chat_template(
                [request, reply | fields],
                tokenize=False,
                chat_template=with_fixed_date(self._tokenizer),
                **dict.fromkeys(_SWITCHES, True),
            )
        except (TemplateError, TypeError, ValueError):
            return None
        before, _, rest = text.rpartition("REQUEST")[2].partition(_THOUGHT)
        after, has_answer, _ = rest.partition(_ANSWER)
        return ThoughtFrame(before, after) if has_answer else None

    def before_answer(self, conversation: Conversation) -> str:
        """What the template puts before a stored answer. To have a model write one, it may open a thought instead."""
        text = self.render(Conversation.of(conversation, _ANSWER), open_reply=False)
        return text.rpartition(_ANSWER)[0] or self.render(conversation)

    def render(self, conversation: Conversation, open_reply: bool = True) -> str:
        turns = (replace(turn, role="system") if turn.role == "developer" else turn for turn in conversation.turns)
        conversation = replace(conversation, turns=tuple(turns))
        if conversation.tools and not self._shows_tools:
            conversation = _tools_as_text(conversation)
        if any(turn.tool_calls or turn.role == "tool" for turn in conversation.turns) and not self._shows_calls:
            conversation = _calls_as_text(conversation)
        if any(turn.role == "system" for turn in conversation.turns) and not self._shows_system:
            conversation = _system_as_user(conversation)
        try:
            text = self._apply(conversation, open_reply)
        except (TemplateError, TypeError, ValueError) as error:
            roles = ", ".join(turn.role for turn in conversation.turns[:20])
            raise InputError(
                f"the chat template of {self._model_name} refuses the turns {roles}: {brief(error)}."
            ) from None
        if any(turn.role == "system" and turn.content not in text for turn in conversation.turns[1:]):
            raise InputError(f"the chat template of {self._model_name} drops a later system message. Put it first.")
        return text

    def _apply(self, conversation: Conversation, open_reply: bool, in_parts: bool | None = None) -> str:
        return self._tokenizer.apply_chat_template(
            [_message(turn, self._wants_parts if in_parts is None else in_parts) for turn in conversation.turns],
            tools=json.loads(conversation.tools) if conversation.tools else None,
            tokenize=False,
            add_generation_prompt=open_reply,
            chat_template=with_fixed_date(self._tokenizer),
            **({} if self._thinking is None else dict.fromkeys(_SWITCHES, self._thinking)),
        )

    def _shows(self, conversation: Conversation, *marks: str, in_parts: bool | None = None) -> bool:
        try:
            text = self._apply(conversation, True, in_parts)
        except (TemplateError, TypeError, ValueError):
            return False
        return all(mark in text for mark in marks)

    @cached_property
    def _wants_parts(self) -> bool:
        """A vision model's template may skip a message whose content is not a list."""
        asked = Conversation.of("REQUEST")
        return not self._shows(asked, "REQUEST", in_parts=False) and self._shows(asked, "REQUEST", in_parts=True)

    @cached_property
    def _shows_system(self) -> bool:
        return self._shows(Conversation((Turn("system", "RULES"), Turn("user", "a"))), "RULES")

    @cached_property
    def _shows_tools(self) -> bool:
        tools = json.dumps([{"type": "function", "function": _PROBED_TOOL}])
        return self._shows(Conversation((Turn("user", "a"),), tools), "OFFER")

    @cached_property
    def _shows_calls(self) -> bool:
        call = Turn("assistant", "", tool_calls=(ToolCall("TOOL", '{"key": "ARGUMENT"}', _CALL_ID),))
        turns = (Turn("user", "a"), call, Turn("tool", "RESULT", tool_call_id=_CALL_ID, name="TOOL"))
        return self._shows(Conversation(turns), "ARGUMENT", "RESULT")


def _arguments(call: ToolCall) -> Any:
    """Templates take an object, where OpenAI's logs have a string."""
    try:
        return json.loads(call.arguments)
    except ValueError:
        return call.arguments


def _message(turn: Turn, in_parts: bool) -> dict[str, Any]:
    message = turn.as_json()
    if in_parts or turn.attachments:
        message["content"] = [*({"type": "image"} for _ in turn.attachments), {"type": "text", "text": turn.content}]
    for given, call in zip(message.get("tool_calls", ()), turn.tool_calls, strict=True):
        given["function"]["arguments"] = _arguments(call)
    return message


def _joined(conversation: Conversation, turns: list[Turn]) -> Conversation:
    """Turns of one role in a row become one, since many templates want the two sides to alternate."""
    joined: list[Turn] = []
    for turn in turns:
        if joined and joined[-1].role == turn.role != "tool" and not (turn.tool_calls or joined[-1].tool_calls):
            content, attachments = f"{joined[-1].content}\n\n{turn.content}", joined[-1].attachments + turn.attachments
            joined[-1] = replace(joined[-1], content=content, attachments=attachments)
        else:
            joined.append(turn)
    return replace(conversation, turns=tuple(joined))


def _tools_as_text(conversation: Conversation) -> Conversation:
    turns = list(conversation.turns)
    after_system = 1 if turns[0].role == "system" else 0
    turns.insert(after_system, Turn("system", f"<tools>\n{conversation.tools}\n</tools>"))
    return _joined(replace(conversation, tools=None), turns)


def _calls_as_text(conversation: Conversation) -> Conversation:
    turns = []
    for turn in conversation.turns:
        if turn.role == "tool":
            turns.append(Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>"))
            continue
        calls = (json.dumps({"name": c.name, "arguments": _arguments(c)}, ensure_ascii=False) for c in turn.tool_calls)
        parts = [turn.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        turns.append(replace(turn, content="\n".join(filter(None, parts)), tool_calls=()))
    return _joined(conversation, turns)


def _system_as_user(conversation: Conversation) -> Conversation:
    return _joined(conversation, [replace(t, role="user") if t.role == "system" else t for t in conversation.turns])
