"""The prompts that a run trained on, as hashes, so that a later evaluation of it can leave them out."""

import json
from collections.abc import Iterable
from pathlib import Path

from detox.data.conversations import Conversation, PromptText, with_attachments
from detox.data.sources import normalized
from detox.runtime.errors import InputError
from detox.runtime.files import write_text
from detox.runtime.hashing import digest

TRAINED = "trained_prompts.json"


def trained_hashes(prompt: PromptText) -> set[str]:
    """Letter case and spacing do not count. A user's only message is also known without the turns around it."""
    asked = (turn for turn in Conversation.of(prompt).turns if turn.role == "user")
    requests = [with_attachments(Conversation((turn,))) if turn.attachments else turn.content for turn in asked]
    return {digest(normalized(text)) for text in (with_attachments(prompt), *(requests if len(requests) == 1 else ()))}


def read_trained(folder: Path) -> set[str]:
    path = folder / TRAINED
    try:
        stored = json.loads(path.read_bytes()) if path.exists() else {"format": 1, "hashes": []}
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or stored.get("format") != 1:
        raise InputError(f"{path} is not of format 1. Restore it, or remove it to have the run's data read again.")
    return set(stored["hashes"])


def add_trained(folder: Path, hashes: Iterable[str]) -> None:
    known = read_trained(folder)
    if not known.issuperset(hashes := set(hashes)):
        write_text(folder / TRAINED, json.dumps({"format": 1, "hashes": sorted(known | hashes)}) + "\n")
