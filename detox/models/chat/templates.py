"""Rendering a conversation through a model's chat template, with no turn left out."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from detox.data.conversations import Conversation, Role, ToolCall, Turn, forced_opening
from detox.data.system_prompt import with_system_prompt
from detox.runtime.errors import InputError, first_line_of

THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # the keys under which a message may hold thinking

# Some templates print the date, which would give the model other prompts each day.
_FIXED_DATE = "{% macro strftime_now(format) %}1 January 2025{% endmacro %}{{ '' }}"
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # the second is DeepSeek's and Granite's
_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)

# A template is probed by rendering markers in capitals, and looking for them in the text.
_THOUGHT = "THOUGHT"
_ANSWER = "ANSWER"
_PROBE_TOOL = {"name": "TOOL", "description": "OFFER", "parameters": {"type": "object", "properties": {}}}
_PROBE_CALL_ID = "call00001"  # Mistral's templates want nine letters or digits


def with_fixed_date(tokenizer: Any) -> str:
    """Return the tokenizer's chat template, changed so that it always prints the same date."""
    return _FIXED_DATE + tokenizer.get_chat_template()


class ThoughtFrame(NamedTuple):
    """What a template writes around a thought."""

    before: str  # from the end of the user's request
    after: str  # up to the answer


class ChatTemplate:
    """Many templates know no tools, and some no system role. What one would drop or refuse is given to it as text."""

    def __init__(self, tokenizer: Any, model_name: str, thinking: bool | None = None, system: str = "") -> None:
        """If `thinking` is None, the template follows its own default. `system` stands before every conversation."""
        self._system = system
        self._tokenizer = tokenizer
        self._model_name = model_name
        self._thinking = thinking

    def render(self, conversation: Conversation, open_reply: bool = True) -> str:
        """Return the text that the model reads. With `open_reply`, it ends where the model's reply begins."""
        if open_reply and forced_opening(conversation):
            return self.before_answer(conversation)
        if self._system:
            conversation = with_system_prompt(conversation, self._system)
        conversation = self._adapt(conversation)
        try:
            text = self._apply(conversation, open_reply, self._wants_parts)
        except _TEMPLATE_ERRORS as error:
            roles = ", ".join(turn.role for turn in conversation.turns[:20])
            raise InputError(
                f"the chat template of {self._model_name} refuses the turns {roles}: {first_line_of(error)}."
            ) from None
        if any(turn.role == "system" and turn.content not in text for turn in conversation.turns[1:]):
            raise InputError(f"the chat template of {self._model_name} drops a later system message. Put it first.")
        return text

    def before_answer(self, conversation: Conversation) -> str:
        """Return what the template puts before a stored answer. For a reply to be sampled, it may open a thought."""
        if opening := forced_opening(conversation):
            return self.before_answer(conversation.before_reply()) + opening
        text = self.render(Conversation.of(conversation, _ANSWER), open_reply=False)
        return text.rpartition(_ANSWER)[0] or self.render(conversation)

    @cached_property
    def thought_frame(self) -> ThoughtFrame | None:
        """How the template renders a reply's stored thinking. None if it leaves that out."""
        request, reply = [_as_message(turn, self._wants_parts) for turn in Conversation.of("REQUEST", _ANSWER).turns]
        reply |= dict.fromkeys(THINKING_FIELDS, _THOUGHT)
        try:
            text = self._tokenizer.apply_chat_template(
                [request, reply],
                tokenize=False,
                chat_template=with_fixed_date(self._tokenizer),
                **dict.fromkeys(_THINKING_SWITCHES, True),
            )
        except _TEMPLATE_ERRORS:
            return None
        after_request = text.rpartition("REQUEST")[2]
        before_thought, _, after_thought = after_request.partition(_THOUGHT)
        if _ANSWER not in after_thought:
            return None
        return ThoughtFrame(before_thought, after_thought.partition(_ANSWER)[0])

    def _adapt(self, conversation: Conversation) -> Conversation:
        """Rewrite the parts of a conversation that this template would drop or refuse."""
        conversation = replace(conversation, turns=tuple(_change_role(conversation, "developer", "system")))
        if conversation.tools and not self._shows_tools:
            conversation = _tools_as_text(conversation)
        has_calls = any(turn.tool_calls or turn.role == "tool" for turn in conversation.turns)
        if has_calls and not self._shows_calls:
            conversation = _calls_as_text(conversation)
        has_system_turn = any(turn.role == "system" for turn in conversation.turns)
        if has_system_turn and not self._shows_system:
            conversation = _with_merged_turns(conversation, _change_role(conversation, "system", "user"))
        return conversation

    def _apply(self, conversation: Conversation, open_reply: bool, in_parts: bool) -> str:
        switches = {} if self._thinking is None else dict.fromkeys(_THINKING_SWITCHES, self._thinking)
        return self._tokenizer.apply_chat_template(
            [_as_message(turn, in_parts) for turn in conversation.turns],
            tools=json.loads(conversation.tools) if conversation.tools else None,
            tokenize=False,
            add_generation_prompt=open_reply,
            chat_template=with_fixed_date(self._tokenizer),
            **switches,
        )

    def _shows(self, conversation: Conversation, *markers: str, in_parts: bool) -> bool:
        """Return whether the template takes the conversation, and prints all the markers."""
        try:
            text = self._apply(conversation, open_reply=True, in_parts=in_parts)
        except _TEMPLATE_ERRORS:
            return False
        return all(marker in text for marker in markers)

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether a message's content must be a list of parts. A vision model's template may skip a plain text."""
        request = Conversation.of("REQUEST")
        return not self._shows(request, "REQUEST", in_parts=False) and self._shows(request, "REQUEST", in_parts=True)

    @cached_property
    def _shows_system(self) -> bool:
        turns = (Turn("system", "RULES"), Turn("user", "a"))
        return self._shows(Conversation(turns), "RULES", in_parts=self._wants_parts)

    @cached_property
    def _shows_tools(self) -> bool:
        tools = json.dumps([{"type": "function", "function": _PROBE_TOOL}])
        return self._shows(Conversation((Turn("user", "a"),), tools), "OFFER", in_parts=self._wants_parts)

    @cached_property
    def _shows_calls(self) -> bool:
        turns = (
            Turn("user", "a"),
            Turn("assistant", "", tool_calls=(ToolCall("TOOL", '{"key": "ARGUMENT"}', _PROBE_CALL_ID),)),
            Turn("tool", "RESULT", tool_call_id=_PROBE_CALL_ID, name="TOOL"),
        )
        return self._shows(Conversation(turns), "ARGUMENT", "RESULT", in_parts=self._wants_parts)


def _parsed_arguments(call: ToolCall) -> Any:
    """Return a call's arguments as the object that templates take. OpenAI's logs have them as a string."""
    try:
        return json.loads(call.arguments)
    except ValueError:
        return call.arguments


def _as_message(turn: Turn, in_parts: bool) -> dict[str, Any]:
    message = turn.as_json()
    if in_parts or turn.attachments:
        image_parts = [{"type": "image"} for _ in turn.attachments]
        message["content"] = [*image_parts, {"type": "text", "text": turn.content}]
    for call_json, call in zip(message.get("tool_calls", ()), turn.tool_calls, strict=True):
        call_json["function"]["arguments"] = _parsed_arguments(call)
    return message


def _change_role(conversation: Conversation, old_role: Role, new_role: Role) -> list[Turn]:
    return [replace(turn, role=new_role) if turn.role == old_role else turn for turn in conversation.turns]


def _with_merged_turns(conversation: Conversation, turns: list[Turn]) -> Conversation:
    """Return the conversation with these turns, merging neighbours of one role, since many templates need that."""
    merged: list[Turn] = []
    for turn in turns:
        if merged and _can_merge(merged[-1], turn):
            previous = merged.pop()
            content = f"{previous.content}\n\n{turn.content}"
            merged.append(replace(previous, content=content, attachments=previous.attachments + turn.attachments))
        else:
            merged.append(turn)
    return replace(conversation, turns=tuple(merged))


def _can_merge(first: Turn, second: Turn) -> bool:
    return first.role == second.role and first.role != "tool" and not first.tool_calls and not second.tool_calls


def _tools_as_text(conversation: Conversation) -> Conversation:
    turns = list(conversation.turns)
    after_system = 1 if turns[0].role == "system" else 0
    turns.insert(after_system, Turn("system", f"<tools>\n{conversation.tools}\n</tools>"))
    return _with_merged_turns(replace(conversation, tools=None), turns)


def _calls_as_text(conversation: Conversation) -> Conversation:
    turns = []
    for turn in conversation.turns:
        if turn.role == "tool":
            turns.append(Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>"))
            continue
        parts = [turn.content] if turn.content else []
        for call in turn.tool_calls:
            call_json = json.dumps({"name": call.name, "arguments": _parsed_arguments(call)}, ensure_ascii=False)
            parts.append(f"<tool_call>\n{call_json}\n</tool_call>")
        turns.append(replace(turn, content="\n".join(parts), tool_calls=()))
    return _with_merged_turns(conversation, turns)
