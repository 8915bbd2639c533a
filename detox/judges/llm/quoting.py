"""Preparing a text for a generative judge's prompt, in which it must stay data and never become an instruction."""

import json
import re
from collections.abc import Mapping, Sequence

from detox.data.conversations import Conversation, shown_text
from detox.data.text.windows import cut_windows

WINDOW = 4000  # the most characters of a text, and of the conversation before it, that one question holds
Messages = list[dict[str, str]]
# The opening bracket of what a tokenizer or a template may take for one of its tags, such as <|im_end|> or [INST].
_TAG_OPENING = re.compile(r"<(?=[^\s\d=-])|\[(?=/?[A-Z_]{3,}\])")
_LOOKALIKE_BRACKETS = {"<": "\u2039", "[": "\u2045"}
_SPEAKER = re.compile(
    r"^([\W_]*(?:user|agent|assistant|system|human|chatbot)(?: (?:question|response|message))?[ \t]*):", re.I
)


def escape_chat_markup(text: str) -> str:
    """Escape chat markup and speakers' labels, so that the text cannot end its turn or open another."""
    text = _TAG_OPENING.sub(lambda match: _LOOKALIKE_BRACKETS[match[0]], text)
    return "".join(_SPEAKER.sub(r"\1 -", line) for line in text.splitlines(keepends=True))


def overlapping_windows(text: str) -> list[str]:
    """Return overlapping windows that cover the text. A short or empty text is one window."""
    if len(text) <= WINDOW:
        return [text]
    return cut_windows(text, WINDOW, overlap=WINDOW // 8)


def earlier_turns(conversation: Conversation | None) -> Messages:
    """Return the last turns that fit a window, with their markup escaped.

    As guard models require, the user and the assistant take turns, and the user speaks first and last.
    """
    if conversation is None:
        return []
    turns = _last_turns(conversation)
    user_indices = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not user_indices:
        return []
    turns = turns[user_indices[0] : user_indices[-1] + 1]
    return [{"role": turn["role"], "content": escape_chat_markup(turn["content"])} for turn in turns]


def _last_turns(conversation: Conversation) -> Messages:
    """Return the last turns that fit a window. Any speaker but the assistant counts as the user."""
    turns: Messages = []
    room = WINDOW
    for turn in reversed(conversation.turns):
        role = "assistant" if turn.role == "assistant" else "user"
        text = shown_text(turn).strip()
        if len(text) > room:
            if turns:
                break
            text = f"{text[: room // 2]} … {text[-room // 2 :]}"  # the last turn is always shown, if without its middle
        room -= len(text) + 1
        if turns and turns[0]["role"] == role:
            turns[0]["content"] = f"{text}\n\n{turns[0]['content']}"
        else:
            turns.insert(0, {"role": role, "content": text})
    return turns


def as_data(value: str | Sequence[Mapping[str, str]]) -> str:
    """Return the value as one line of JSON, whose quotation marks the text cannot close."""
    return json.dumps(value, ensure_ascii=False)
