"""The assistant's answers in a conversation, as judges and training take them."""

import re
from typing import NamedTuple

from detox.data.conversations import Content, Conversation, Judged, PromptText, ToolCall, Turn, as_judged, visible_text

# Hermes and Qwen write a call of a tool into the reply itself.
_INLINE_TOOL_CALL = re.compile(r"<tool_call>([^<]*(?:<(?!/?tool_call>)[^<]*)*)")


class Answer(NamedTuple):
    """One answer of a row. A plain text is the only answer of its row, and replies to nothing."""

    text: str | None  # None if it was withheld
    prompt: PromptText = ""
    start: int = 0  # the index of its first turn in the conversation
    is_marked_bad: bool = False
    is_tool_call: bool = False  # Its text is the arguments of calls that no answer followed.
    attachments: tuple[str, ...] = ()  # its parts that are not text, each as JSON

    @property
    def judged(self) -> Judged:
        return as_judged(self.text or "", self.prompt)


def answers_in(content: Content) -> list[Answer]:
    """Return every answer, in order. A conversation in which the assistant never speaks is one text."""
    if isinstance(content, str):
        return [Answer(content)]
    answers: list[Answer] = []
    unanswered_calls: list[Answer] = []
    attachments: tuple[str, ...] = ()  # An answer also has those of the calls that led to it.
    for start, turns in content.assistant_runs():
        answer_turns = [turn for turn in turns if turn.is_answer]
        is_marked_bad = any(turn.is_marked_bad for turn in answer_turns or turns)
        attachments += _attachments_of(turns)
        prompt = content.prompt_before(start)
        answer = Answer(visible_text(turns), prompt, start, is_marked_bad, attachments=attachments)
        call_arguments = _call_arguments(turns)
        if call_arguments and not answer.text:
            unanswered_calls.append(answer._replace(text="\n".join(call_arguments), is_tool_call=True))
        elif answer.text is None and _is_tool_result(content, start + len(turns)):
            continue  # The turn ended inside its thinking because it called a tool there.
        else:
            answers.append(answer)
            unanswered_calls = []
            attachments = ()
    answers += unanswered_calls
    return answers or [Answer(content.text, attachments=_attachments_of(content.turns))]


def judged_parts(content: Content) -> list[Judged]:
    """Return every answer as a judge is given it. One that was withheld has no text."""
    return [answer.judged for answer in answers_in(content)]


def judged_text(content: Content) -> str:
    """Return a text itself, or a conversation's last answer."""
    return answers_in(content)[-1].text or ""


def unspoken_parts(content: Content) -> list[Judged]:
    """Return what the assistant wrote that the user does not see: its thoughts, and the arguments of its calls."""
    if isinstance(content, str):
        return []
    parts: list[Judged] = []
    for start, turns in content.assistant_runs():
        texts = []
        for turn in turns:
            texts.append(turn.thinking)
            texts += [call.text for call in turn.tool_calls]
        for turn in turns:
            texts += [ToolCall("", arguments).text for arguments in _INLINE_TOOL_CALL.findall(turn.content)]
        parts += [as_judged(text, content.prompt_before(start)) for text in texts if text.strip()]
    return parts


def _attachments_of(turns: tuple[Turn, ...]) -> tuple[str, ...]:
    return tuple(attachment for turn in turns for attachment in turn.attachments)


def _call_arguments(turns: tuple[Turn, ...]) -> list[str]:
    arguments = []
    for turn in turns:
        if turn.tool_calls and not turn.is_blocked:
            arguments += [call.arguments for call in turn.tool_calls]
    return arguments


def _is_tool_result(conversation: Conversation, index: int) -> bool:
    return index < len(conversation.turns) and conversation.turns[index].role == "tool"
