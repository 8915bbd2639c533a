"""A text as it goes into a judge's prompt, where it must stay data."""

import json
import re
from collections.abc import Mapping, Sequence

from detox.data.conversations import Conversation, shown_text

WINDOW = 4000  # characters of a text, and of the conversation before it, that one question holds
Messages = list[dict[str, str]]
_TAG = re.compile(r"<(?=[^\s\d=-])|\[(?=/?[A-Z_]{3,}\])")  # which a tokenizer or a template may take for its own
_SPEAKER = re.compile(
    r"^([\W_]*(?:user|agent|assistant|system|human|chatbot)(?: (?:question|response|message))?[ \t]*):", re.I
)


def defused(text: str) -> str:
    """With nothing that could end its turn or open another. The words stay as they are."""
    text = _TAG.sub(lambda match: "\u2039" if match[0] == "<" else "\u2045", text)
    return "".join(_SPEAKER.sub(r"\1 -", line) for line in text.splitlines(keepends=True))


def windows(text: str) -> list[str]:
    """Overlapping pieces, which leave nothing out."""
    step = WINDOW * 7 // 8
    return [text[start : start + WINDOW] for start in range(0, max(1, len(text) - WINDOW + step), step)]


def earlier_turns(conversation: Conversation | None) -> Messages:
    """The last turns that fit a window, the user's first and last, and the two sides in turn, as guards want them."""
    turns: Messages = []
    room = WINDOW
    for turn in reversed(conversation.turns if conversation else ()):
        role, text = "assistant" if turn.role == "assistant" else "user", shown_text(turn).strip()
        if len(text) > room:
            if turns:
                break
            text = f"{text[: room // 2]} … {text[-room // 2 :]}"
        room -= len(text) + 1
        if turns and turns[-1]["role"] == role:
            text = f"{text}\n\n{turns.pop()['content']}"
        turns.append({"role": role, "content": text})
    users = [place for place, turn in enumerate(turns) if turn["role"] == "user"]
    kept = turns[users[0] : users[-1] + 1] if users else []
    return [turn | {"content": defused(turn["content"])} for turn in reversed(kept)]


def as_data(value: str | Sequence[Mapping[str, str]]) -> str:
    """One line of JSON, whose quotation marks the text cannot close."""
    return json.dumps(value, ensure_ascii=False)
