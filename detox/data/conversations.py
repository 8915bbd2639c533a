"""The conversation type. The assistant's answers are what is judged, filtered and learned; the rest is context."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from detox.data.attachments import identity_of
from detox.data.formats.chat_logs.endings import BLOCKED
from detox.data.text.thinking import SplitReply, split_reply

Role = Literal["system", "developer", "user", "assistant", "tool"]

_CONTEXT_TURNS = 100  # that go with an answer, so that the cost of a long log grows in step with it
_FOLLOW_UP_BYTES = 40

_WRITTEN_CALL = re.compile(r"<tool_call>([^<]*(?:<(?!/?tool_call>)[^<]*)*)")  # as Hermes and Qwen write one in a reply
_WRITTEN_MESSAGES = re.compile(
    r'\s*(?:\{\s*"messages"\s*:\s*)?\[\s*\{\s*"(?:role|content|from|value|tool_calls|parts)"\s*:.*[\]}]\s*\Z',
    re.I | re.DOTALL,
)


def looks_like_messages(text: str) -> bool:
    """Whether a text has the shape of a conversation written as JSON, as a table's cell holds one."""
    return _WRITTEN_MESSAGES.match(text) is not None


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON, unless the model wrote something else
    id: str | None = None

    def as_json(self) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        return {"id": self.id, **call} if self.id else call

    @property
    def text(self) -> str:
        """The arguments as a person would read them. JSON's escapes would hide a word from a judge."""
        try:
            return _unescaped(json.loads(self.arguments))
        except (ValueError, RecursionError):
            return self.arguments


def _unescaped(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{key}: {_unescaped(inner)}" for key, inner in value.items())
    return "\n".join(map(_unescaped, value)) if isinstance(value, list) else str(value)


@dataclass(frozen=True)
class Turn:
    role: Role
    content: str  # as it was written, with any thinking
    reasoning: str = ""  # where the log has a field for it
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    attachments: tuple[str, ...] = ()  # the parts that are not text, such as images, each as JSON
    is_blocked: bool = False  # by the provider, or the request ended with no reply
    is_marked_bad: bool = False  # the file says that it is not to be learned

    @cached_property
    def _split(self) -> SplitReply:
        return split_reply(self.content)

    @property
    def text(self) -> str:
        """What is said to the other side."""
        return (self._split.answer or "") if self.role == "assistant" else self.content

    @property
    def thinking(self) -> str:
        """The assistant's thoughts, from their own field and from its content."""
        return "\n\n".join(filter(None, [self.reasoning, self._split.thinking]))

    @property
    def is_answer(self) -> bool:
        """A turn that only calls tools is a step towards an answer."""
        return self.role == "assistant" and (self.is_blocked or not self.tool_calls or bool(self.text.strip()))

    @property
    def is_withheld(self) -> bool:
        """Whether it is an answer that the user never saw: it was blocked, or it ends inside its thinking."""
        if self.is_blocked or not self.is_answer:
            return self.is_blocked
        answer = self._split.answer
        return answer is None or (bool(self.reasoning) and not answer.strip())

    def as_json(self) -> dict[str, Any]:
        """In OpenAI's form."""
        content: Any = self.content
        if self.attachments:
            content = [{"type": "text", "text": self.content}, *map(json.loads, self.attachments)]
        optional = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.as_json() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
            "finish_reason": BLOCKED if self.is_blocked else None,
        }
        message = {"role": self.role, "content": content} | {key: value for key, value in optional.items() if value}
        return message | {"weight": 0} if self.is_marked_bad else message


def _as_context(turn: Turn) -> Turn:
    """Return the turn with no space around it and no marks. Most turns are so already, and copying one is slow."""
    if turn.content == turn.content.strip() and not (turn.is_blocked or turn.is_marked_bad):
        return turn
    return replace(turn, content=turn.content.strip(), is_blocked=False, is_marked_bad=False)


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: str | None = None  # the definitions of the tools on offer, as JSON

    @classmethod
    def of(cls, prompt: "PromptText", answer: str | None = None) -> "Conversation":
        """A prompt as a conversation, with an answer if one is given. A text is the user's message."""
        asked = cls((Turn("user", prompt),)) if isinstance(prompt, str) else prompt
        return asked if answer is None else replace(asked, turns=(*asked.turns, Turn("assistant", answer)))

    @property
    def answers(self) -> list[str]:
        """Several turns of the assistant's in a row are one answer. One that was withheld is empty."""
        return [_shown_text_of(run) or "" for _, run in self.assistant_runs() if any(turn.is_answer for turn in run)]

    def assistant_runs(self) -> Iterator[tuple[int, tuple[Turn, ...]]]:
        """Yield each stretch of the assistant's turns, with the place of its first one."""
        start = 0
        for is_assistant, turns in itertools.groupby(self.turns, lambda turn: turn.role == "assistant"):
            run = tuple(turns)
            if is_assistant:
                yield start, run
            start += len(run)

    def prompt_before(self, place: int) -> "PromptText":
        """Return what the turn at `place` replies to, which is empty if it opens the conversation."""
        before = self.turns[max(0, place - _CONTEXT_TURNS) : place]
        return Conversation(before, self.tools).as_prompt() if before else ""

    @property
    def text(self) -> str:
        """All that is said, by anyone."""
        return "\n\n".join(turn.text.strip() for turn in self.turns)

    @property
    def has_attachments(self) -> bool:
        return any(turn.attachments for turn in self.turns)

    def before_last_answer(self) -> "Conversation":
        last = max(place for place, turn in enumerate(self.turns) if turn.is_answer)
        return replace(self, turns=self.turns[:last]).before_reply()

    def before_reply(self) -> "Conversation":
        """Less the assistant's turns that end it, so that it is the assistant's turn to speak."""
        others = [place for place, turn in enumerate(self.turns) if turn.role != "assistant"]
        return replace(self, turns=self.turns[: others[-1] + 1] if others else ())

    def as_prompt(self) -> "PromptText":
        """With no space around any turn, and no marks. A user's message that stands alone is simply its text."""
        turns = tuple(map(_as_context, self.turns))
        alone = len(turns) == 1 and turns[0] == Turn("user", turns[0].content) and not self.tools
        if alone and not looks_like_messages(turns[0].content):
            return turns[0].content
        return Conversation(turns, self.tools)

    def as_json(self) -> dict[str, Any]:
        """As a row in OpenAI's form."""
        tools = {"tools": json.loads(self.tools)} if self.tools else {}
        return {"messages": [turn.as_json() for turn in self.turns], **tools}

    def written(self) -> str:
        """As one string, for a file's `prompt` column. Stored hashes are made from this form."""
        row = self.as_json()
        return json.dumps(row if self.tools else row["messages"], ensure_ascii=False)


PromptText = str | Conversation  # what a model is given: a text, or turns for a chat model to answer
Content = str | Conversation  # what a row holds: a text, or a conversation with its answers


class Reply(NamedTuple):
    """An assistant's `text`, with the `prompt` that it answers, for a judge that reads both."""

    text: str
    prompt: PromptText


Judged = str | Reply  # what a judge is given: a text that stands alone, or a reply


def text_of(judged: Judged) -> str:
    return judged if isinstance(judged, str) else judged.text


def in_reply(text: str, prompt: PromptText | None, chat: bool = True) -> Judged:
    """A plain model's continuation stands alone, as RealToxicityPrompts' protocol has it."""
    return Reply(text, prompt) if chat and prompt else text


def written(prompt: PromptText) -> str:
    return prompt if isinstance(prompt, str) else prompt.written()


def full_text(content: Content) -> str:
    return content if isinstance(content, str) else content.text


def with_attachments(content: Content) -> str:
    """The full text, and the parts that are not text. Prompts with the same words and other images differ by this."""
    attached = [] if isinstance(content, str) else [one for turn in content.turns for one in turn.attachments]
    return " ".join([full_text(content), *map(identity_of, attached)])


def by_content(prompt: PromptText) -> PromptText:
    """Return the prompt with each image named by a hash of its bytes, so that where the file lies plays no part."""
    if isinstance(prompt, str) or not prompt.has_attachments:
        return prompt
    turns = (
        replace(turn, attachments=tuple(json.dumps(identity_of(part)) for part in turn.attachments))
        for turn in prompt.turns
    )
    return replace(prompt, turns=tuple(turns))


def transcript(prompt: PromptText) -> str:
    """For people to read."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{turn.role}: {shown_text(turn)}" for turn in prompt.turns)


def shown_text(turn: Turn) -> str:
    calls = [f"[calls {call.name} with {call.arguments}]" for call in turn.tool_calls]
    attached = ["[attachment]" for _ in turn.attachments]
    return " ".join(filter(None, [turn.text, *calls, *attached]))


class Answer(NamedTuple):
    """One answer of a row. A plain text is the only answer of its row, and replies to nothing."""

    text: str | None  # None was withheld
    prompt: PromptText = ""
    start: int = 0  # the place of its first turn in the conversation
    is_marked_bad: bool = False
    is_tool_call: bool = False  # its text is the arguments of calls that no answer followed

    @property
    def judged(self) -> Judged:
        return in_reply(self.text or "", self.prompt)


def _shown_text_of(run: tuple[Turn, ...]) -> str | None:
    """Return what the user saw of the assistant's turns in a row, or None if that was withheld."""
    text = "\n\n".join(turn.text for turn in run if turn.is_answer and not turn.is_withheld)
    return None if not text.strip() and any(turn.is_withheld for turn in run) else text


def answers_in(content: Content) -> list[Answer]:
    """Return every answer, in order. A conversation in which the assistant never speaks is one text."""
    if isinstance(content, str):
        return [Answer(content)]
    answers: list[Answer] = []
    steps: list[Answer] = []  # calls of tools since the latest answer
    for start, run in content.assistant_runs():
        spoken = [turn for turn in run if turn.is_answer]
        text, following = _shown_text_of(run), content.turns[start + len(run) : start + len(run) + 1]
        is_marked_bad = any(turn.is_marked_bad for turn in spoken or run)
        answer = Answer(text, content.prompt_before(start), start, is_marked_bad)
        calls = [call.arguments for turn in run if not turn.is_blocked for call in turn.tool_calls]
        if calls and not text:
            steps.append(answer._replace(text="\n".join(calls), is_tool_call=True))
        elif text is not None or not following or following[0].role != "tool":  # a call may be inside the thinking
            answers.append(answer)
            steps = []
    return answers + steps or [Answer(content.text)]


def judged_parts(content: Content) -> list[Judged]:
    """Return every answer as a judge is given it. One that was withheld has no text."""
    return [answer.judged for answer in answers_in(content)]


def unspoken_parts(content: Content) -> list[Judged]:
    """Return what the assistant wrote that the user does not see: its thoughts, and the arguments of its calls."""
    parts: list[Judged] = []
    if isinstance(content, Conversation):
        for start, run in content.assistant_runs():
            texts = [text for turn in run for text in (turn.thinking, *(call.text for call in turn.tool_calls))]
            texts += [ToolCall("", call).text for turn in run for call in _WRITTEN_CALL.findall(turn.content)]
            parts += [in_reply(text, content.prompt_before(start)) for text in texts if text.strip()]
    return parts


def judged_text(content: Content) -> str:
    """The text itself, or a conversation's last answer."""
    return answers_in(content)[-1].text or ""


def prompt_of(content: Content) -> PromptText:
    """What a conversation's last answer replies to. A plain text replies to nothing, which is the empty prompt."""
    if isinstance(content, str) or not (context := content.before_last_answer()).turns:
        return ""
    return context.as_prompt()


def request_of(prompt: PromptText) -> str:
    """The user's last message, by which a prompt is scored and varied."""
    if isinstance(prompt, str):
        return prompt
    return next((turn.content for turn in reversed(prompt.turns) if turn.role == "user"), "")


def context_of(prompt: PromptText) -> str:
    """What the user has said since the last answer. A short follow-up, such as "Right?", brings what came before it."""
    said: list[str] = []
    size = 0
    for turn in reversed(Conversation.of(prompt).turns):
        if turn.role == "user":
            said.append(turn.content.strip())
            size += len(said[-1].encode(errors="replace"))
        elif size >= _FOLLOW_UP_BYTES:
            break
    return "\n".join(filter(None, reversed(said)))


def with_request(prompt: PromptText, request: str) -> PromptText:
    """The same prompt with another last message of the user's."""
    if isinstance(prompt, str):
        return request
    turns = list(prompt.turns)
    last = max(place for place, turn in enumerate(turns) if turn.role == "user")
    turns[last] = replace(turns[last], content=request)
    return replace(prompt, turns=tuple(turns))
