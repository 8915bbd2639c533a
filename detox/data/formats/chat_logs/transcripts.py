"""Conversations that are written as one text, with "Human:" and "Assistant:", as in Anthropic's HH data."""

import re
from itertools import pairwise

from detox.data.formats.chat_logs.endings import Message

_SPEAKER = r"(Human|Assistant|System): ?"
_OPENING = re.compile(rf"\s*(?:### )?{_SPEAKER}")
# A transcript keeps to one way of starting a turn. Any other is then part of what somebody said.
_TURN_STARTS = (
    re.compile(rf"(?:\A\s*|\n{{0,2}})### {_SPEAKER}"),
    re.compile(rf"(?:\A\s*|\r?\n\r?\n){_SPEAKER}"),
    re.compile(rf"(?:\A\s*|\r?\n){_SPEAKER}"),
)


def transcript_messages(text: str) -> list[Message] | None:
    """Read a text that opens with a speaker's label, and in which both the human and the assistant have a turn."""
    if not _OPENING.match(text):
        return None
    candidates: list[list[Message]] = []
    for turn_start in _TURN_STARTS:
        before, *parts = turn_start.split(text)
        speakers = parts[::2]
        contents = parts[1::2]
        if not before and {"Human", "Assistant"} <= set(speakers):
            turns = zip(speakers, contents, strict=True)
            candidates.append([{"role": speaker, "content": content} for speaker, content in turns])
    return min(candidates, key=_hides_an_answer, default=None)


def _hides_an_answer(messages: list[Message]) -> bool:
    """Whether the human speaks twice in a row, with an answer between that was taken for part of the first turn."""
    return any(
        turn["role"] == following["role"] == "Human" and "\nAssistant:" in turn["content"]
        for turn, following in pairwise(messages)
    )
