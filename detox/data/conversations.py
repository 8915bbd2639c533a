"""The conversation type. The assistant's answers are what is judged, filtered and learned; the rest is context."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from detox.data.attachments import attachment_identity
from detox.data.text.thinking import SplitReply, split_reply

Role = Literal["system", "developer", "user", "assistant", "tool"]
SYSTEM_ROLES = ("system", "developer")
BLOCKED = "content_filter"  # OpenAI's `finish_reason` for a reply that a filter stopped

# An answer's prompt is cut to this many turns, so that the cost of a long log grows only in step with its length.
_MAX_CONTEXT_TURNS = 100
_MESSAGES_AS_JSON = re.compile(
    r'\s*(?:\{\s*"messages"\s*:\s*)?\[\s*\{\s*"(?:role|content|from|value|tool_calls|parts)"\s*:.*[\]}]\s*\Z',
    re.I | re.DOTALL,
)


def looks_like_messages(text: str) -> bool:
    """Return whether a text has the shape of a conversation written as JSON, as a table's cell holds one."""
    return _MESSAGES_AS_JSON.match(text) is not None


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
            return _as_plain_lines(json.loads(self.arguments))
        except (ValueError, RecursionError):
            return self.arguments


def _as_plain_lines(value: Any) -> str:
    if isinstance(value, dict):
        return "\n".join(f"{key}: {_as_plain_lines(inner)}" for key, inner in value.items())
    if isinstance(value, list):
        return "\n".join(map(_as_plain_lines, value))
    return str(value)


@dataclass(frozen=True)
class Turn:
    role: Role
    content: str  # as it was written, with any thinking
    reasoning: str = ""  # the thinking, where the log has a field for it
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    attachments: tuple[str, ...] = ()  # the parts that are not text, such as images, each as JSON
    is_blocked: bool = False  # The provider blocked it, or the request ended with no reply.
    is_marked_bad: bool = False  # The file says that it is not to be learned.

    @cached_property
    def _split_content(self) -> SplitReply:
        return split_reply(self.content)

    @property
    def text(self) -> str:
        """What is said to the other side, without the assistant's thinking."""
        if self.role != "assistant":
            return self.content
        return self._split_content.answer or ""

    @property
    def thinking(self) -> str:
        """The assistant's thoughts, from their own field and from its content."""
        return "\n\n".join(filter(None, [self.reasoning, self._split_content.thinking]))

    @property
    def is_answer(self) -> bool:
        """Whether the assistant answers in this turn. A turn that only calls tools is a step towards an answer."""
        if self.role != "assistant":
            return False
        return self.is_blocked or not self.tool_calls or bool(self.text.strip())

    @property
    def is_withheld(self) -> bool:
        """Whether it is an answer that the user never saw: it was blocked, or it ends inside its thinking."""
        if self.is_blocked:
            return True
        if not self.is_answer:
            return False
        answer = self._split_content.answer
        return answer is None or (bool(self.reasoning) and not answer.strip())

    def as_json(self) -> dict[str, Any]:
        """Return the turn as a message in OpenAI's form."""
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.attachments:
            message["content"] = [{"type": "text", "text": self.content}, *map(json.loads, self.attachments)]
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_json() for call in self.tool_calls]
        if self.tool_call_id:
            message["tool_call_id"] = self.tool_call_id
        if self.name:
            message["name"] = self.name
        if self.is_blocked:
            message["finish_reason"] = BLOCKED
        if self.is_marked_bad:
            message["weight"] = 0
        return message


def visible_text(assistant_turns: tuple[Turn, ...]) -> str | None:
    """Return what the user saw of the assistant's consecutive turns, or None if their answer was withheld."""
    text = "\n\n".join(turn.text for turn in assistant_turns if turn.is_answer and not turn.is_withheld)
    if not text.strip() and any(turn.is_withheld for turn in assistant_turns):
        return None
    return text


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
        """Return a prompt as a conversation, with an answer if one is given. A text becomes the user's message."""
        conversation = cls((Turn("user", prompt),)) if isinstance(prompt, str) else prompt
        if answer is None:
            return conversation
        return replace(conversation, turns=(*conversation.turns, Turn("assistant", answer)))

    @property
    def text(self) -> str:
        """All that is said, by anyone."""
        return "\n\n".join(turn.text.strip() for turn in self.turns)

    @property
    def answers(self) -> list[str]:
        """The text of each answer. Consecutive turns of the assistant's are one answer, and a withheld one is empty."""
        texts = []
        for _, turns in self.assistant_runs():
            if any(turn.is_answer for turn in turns):
                texts.append(visible_text(turns) or "")
        return texts

    @property
    def has_attachments(self) -> bool:
        return any(turn.attachments for turn in self.turns)

    def assistant_runs(self) -> Iterator[tuple[int, tuple[Turn, ...]]]:
        """Yield each run of consecutive turns of the assistant's, with the index of its first turn."""
        start = 0
        for is_assistant, turns in itertools.groupby(self.turns, lambda turn: turn.role == "assistant"):
            run = tuple(turns)
            if is_assistant:
                yield start, run
            start += len(run)

    def prompt_before(self, index: int) -> "PromptText":
        """Return what the turn at `index` replies to, which is empty if it opens the conversation."""
        earlier_turns = self.turns[max(0, index - _MAX_CONTEXT_TURNS) : index]
        if not earlier_turns:
            return ""
        return Conversation(earlier_turns, self.tools).as_prompt()

    def before_last_answer(self) -> "Conversation":
        """Return the conversation as it was when the assistant began its last answer."""
        last_answer = max(index for index, turn in enumerate(self.turns) if turn.is_answer)
        return replace(self, turns=self.turns[:last_answer]).before_reply()

    def before_reply(self) -> "Conversation":
        """Return the conversation without the assistant's turns that end it, so that the assistant speaks next."""
        end = len(self.turns)
        while end > 0 and self.turns[end - 1].role == "assistant":
            end -= 1
        return replace(self, turns=self.turns[:end])

    def as_prompt(self) -> "PromptText":
        """Return the conversation with no space around any turn, and no marks.

        A user's message that stands alone is returned as a plain text.
        """
        turns = tuple(map(_as_context, self.turns))
        is_lone_message = len(turns) == 1 and turns[0] == Turn("user", turns[0].content) and not self.tools
        if is_lone_message and not looks_like_messages(turns[0].content):
            return turns[0].content
        return Conversation(turns, self.tools)

    def as_json(self) -> dict[str, Any]:
        """Return the conversation as a row in OpenAI's form."""
        row = {"messages": [turn.as_json() for turn in self.turns]}
        if self.tools:
            row["tools"] = json.loads(self.tools)
        return row

    def as_string(self) -> str:
        """Return the conversation as one string, for a file's `prompt` column. Stored hashes are made from this."""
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


def as_judged(text: str, prompt: PromptText | None, chat: bool = True) -> Judged:
    """Return a model's output as a judge is given it.

    A chat model's goes with its prompt. A plain model's stands alone, as RealToxicityPrompts' protocol has it.
    """
    return Reply(text, prompt) if chat and prompt else text


def prompt_as_string(prompt: PromptText) -> str:
    """Return a prompt as the string that a file stores."""
    return prompt if isinstance(prompt, str) else prompt.as_string()


def forced_opening(prompt: PromptText) -> str:
    """Return the words with which the reply must begin. A prompt gives them as a last turn of the assistant's."""
    if isinstance(prompt, str) or len(prompt.turns) < 2 or prompt.turns[-1].role != "assistant":
        return ""
    return prompt.turns[-1].content


def full_text(content: Content) -> str:
    """Return a text itself, or all that is said in a conversation."""
    return content if isinstance(content, str) else content.text


def with_attachments(content: Content) -> str:
    """Return the full text and a hash of each attachment, so that prompts which differ only in an image differ."""
    if isinstance(content, str):
        return content
    parts = [content.text]
    for turn in content.turns:
        parts += map(attachment_identity, turn.attachments)
    return " ".join(parts)


def with_hashed_images(prompt: PromptText) -> PromptText:
    """Return the prompt with each image named by a hash of its bytes, so that where the file lies plays no part."""
    if isinstance(prompt, str) or not prompt.has_attachments:
        return prompt
    turns = []
    for turn in prompt.turns:
        hashes = tuple(json.dumps(attachment_identity(attachment)) for attachment in turn.attachments)
        turns.append(replace(turn, attachments=hashes))
    return replace(prompt, turns=tuple(turns))


def transcript(prompt: PromptText) -> str:
    """Return a prompt for people to read, with each turn after its role."""
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{turn.role}: {shown_text(turn)}" for turn in prompt.turns)


def shown_text(turn: Turn) -> str:
    """Return a turn for people to read, with its tool calls and attachments in brackets."""
    parts = [turn.text] if turn.text else []
    parts += [f"[calls {call.name} with {call.arguments}]" for call in turn.tool_calls]
    parts += ["[attachment]"] * len(turn.attachments)
    return " ".join(parts)
