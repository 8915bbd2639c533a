"""The user's own system prompt, which a chat model reads before every conversation."""

import os
import re
from dataclasses import replace
from pathlib import Path

from detox.data.conversations import SYSTEM_ROLES, Conversation, PromptText, Turn
from detox.data.io.lines import read_whole
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

_MOST_BYTES = 1_000_000
_LONGEST_PATH = 1000
_FILE_NAME = re.compile(
    r"""[!-~]+                                       # one word in ASCII
    | (?:~|\.{0,2})/.* | [A-Za-z]:\\.*               # a path
    | (?:\S+\ ){0,3}\S+\.[A-Za-z]\w{0,4}             # a few words with any ending of a file
    | .*\.(?:txt|text|md|prompt|json|ya?ml|j2)       # any words with the usual ending of such a file
    """,
    re.VERBOSE | re.IGNORECASE,
)


def read_system_prompt(text_or_file: str | None) -> str:
    """Return the text of the file of that name, or else the text itself. What only looks like a file is refused."""
    if text_or_file is None:
        return ""
    value = text_or_file.strip()
    if _is_file(value):
        value = _read_file(value)
    elif len(value) <= _LONGEST_PATH and _FILE_NAME.fullmatch(value):
        raise InputError(
            f"The system prompt {value} looks like the name of a file, and there is no such file. "
            "Check the path. If it is the prompt itself, save it in a file and name that."
        )
    if not value:
        raise InputError(f"The system prompt {text_or_file!r} is empty. Fill it in, or leave it out.")
    return value


def without_its_text(text_or_file: str | None) -> str | None:
    """Return what may be shared of a system prompt: the name of its file, or else a hash of the text."""
    if text_or_file is None or _is_file(text_or_file.strip()):
        return text_or_file
    return f"a text with the hash {digest(text_or_file.strip())}"


def _is_file(value: str) -> bool:
    return os.path.isfile(os.path.expanduser(value))  # noqa: PTH111, PTH113 - `Path` would raise on a long text


def _read_file(path: str) -> str:
    if Path(path).expanduser().stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is over {_MOST_BYTES:,} bytes, too large for a system prompt. Check the path.")
    return read_whole(path).strip()


def with_system_prompt(prompt: PromptText, system: str) -> Conversation:
    """Return the prompt with `system` first in its system message, unless it stands there already, as in a log."""
    conversation = Conversation.of(prompt)
    first_turn = conversation.turns[0]
    if first_turn.role in SYSTEM_ROLES and system in first_turn.content:
        return conversation
    return add_to_system_message(conversation, before=system)


def add_to_system_message(prompt: PromptText, before: str = "", after: str = "") -> Conversation:
    """Return the prompt with further paragraphs around its system message. A prompt that has none is given one."""
    conversation = Conversation.of(prompt)
    turns = conversation.turns
    if turns[0].role not in SYSTEM_ROLES:
        turns = (Turn("system", ""), *turns)
    content = "\n\n".join(paragraph for paragraph in (before, turns[0].content, after) if paragraph)
    return replace(conversation, turns=(replace(turns[0], content=content), *turns[1:]))
