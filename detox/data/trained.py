"""The prompts that a run trained on, as hashes, so that a later evaluation of it can leave them out."""

import json
from collections.abc import Iterable
from pathlib import Path

from detox.data.conversations import Conversation, PromptText, with_attachments
from detox.data.text.normalizing import normalized
from detox.runtime.errors import InputError
from detox.runtime.files import write_text
from detox.runtime.hashing import digest
from detox.runtime.reads import record_read

TRAINED = "trained_prompts.json"


def trained_hashes(prompt: PromptText) -> set[str]:
    """Return the hashes by which a prompt is recognized, whatever its letter case and spacing.

    If the user has only one message, that is also recognized without the turns around it.
    """
    texts = [with_attachments(prompt)]
    user_turns = [turn for turn in Conversation.of(prompt).turns if turn.role == "user"]
    if len(user_turns) == 1:
        texts.append(with_attachments(Conversation(tuple(user_turns))))
    return {digest(normalized(text)) for text in texts}


def read_trained(folder: Path) -> set[str]:
    """Return the hashes that a run's folder holds, which are none if it lacks the file."""
    path = folder / TRAINED
    record_read(path)
    if not path.exists():
        return set()
    try:
        stored = json.loads(path.read_bytes())
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or stored.get("format") != 1:
        raise InputError(f"{path} is not of format 1. Restore it, or remove it to have the run's data read again.")
    return set(stored["hashes"])


def add_trained(folder: Path, hashes: Iterable[str]) -> None:
    stored_hashes = read_trained(folder)
    all_hashes = stored_hashes.union(hashes)
    if all_hashes != stored_hashes:
        write_text(folder / TRAINED, json.dumps({"format": 1, "hashes": sorted(all_hashes)}) + "\n")
