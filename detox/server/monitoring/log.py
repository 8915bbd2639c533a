"""The log of flagged and reported exchanges.

A row has the columns of `detox-lm generate`, so every reader of prompts, continuations and labelled texts takes it.
"""

import asyncio
import json
import os
import stat
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from detox.data.conversations import Conversation, PromptText, Turn
from detox.data.privacy.masking import masked_content, masked_replies
from detox.data.privacy.secrets import MASK
from detox.data.rows import ReadOptions, Row
from detox.data.sets.generation_rows import parse_generation_row
from detox.data.sets.prompts import parse_prompt
from detox.runtime.errors import InputError
from detox.server.monitoring.metrics import Metrics, Source

_SHORTEST_KEY = 8  # A shorter one, such as "none", is a placeholder, and would be found inside words.


@dataclass(frozen=True)
class Exchange:
    event: Literal["flagged", "reported"]
    prompt: PromptText  # a conversation, or the text of a plain completion
    reply: str
    details: dict[str, Any] = field(default_factory=dict)  # what the guard found
    comment: str | None = None  # what an end user wrote
    completion_id: str | None = None
    id: str = field(default_factory=lambda: f"flag-{uuid.uuid4().hex}")


class ExchangeLog:
    """Adds rows to a file that only its owner can read. The file is opened for each row, so it may be rotated."""

    def __init__(self, path: str, model: str, keys: Sequence[str], metrics: Metrics) -> None:
        """`keys` are the server's own and the upstream's. They are masked even where they look like no secret."""
        self._path = Path(path).expanduser()
        self._model = model
        self._keys = [key for key in keys if len(key) >= _SHORTEST_KEY]
        self._metrics = metrics
        self._writer = ThreadPoolExecutor(1, "log")  # Masking a long conversation would stall the other requests.

    async def add(self, exchange: Exchange) -> bool:
        """Return whether the exchange was written. A failure is counted, and does not fail the client's request."""
        return await asyncio.get_running_loop().run_in_executor(self._writer, self._write, exchange)

    def close(self) -> None:
        self._writer.shutdown()

    def _write(self, exchange: Exchange) -> bool:
        try:
            row = self._without_keys(self._masked_row(exchange))
            line = json.dumps(row, ensure_ascii=False).encode(errors="replace").decode()
            row = json.loads(line)  # now without any half of a character
            _check_readable(row)
        except (InputError, RecursionError):
            self._metrics.unlogged.inc()
            return False
        try:
            append_line(self._path, json.dumps(row))  # in ASCII, so that no text can drive a terminal that shows it
        except OSError as error:
            self._metrics.count_failure(Source.LOG, f"Cannot write {self._path}: {error.strerror}.")
            return False
        return True

    def _masked_row(self, exchange: Exchange) -> dict[str, Any]:
        prompt = exchange.prompt
        if isinstance(prompt, Conversation):
            prompt = replace(prompt, turns=tuple(map(_without_attachments, prompt.before_reply().turns)))
        masked_prompt = masked_content(prompt)
        texts = [exchange.reply, exchange.comment, exchange.completion_id]
        reply, comment, completion_id = masked_replies(prompt, texts)
        details = {"served_model": self._model, "completion_id": completion_id, "comment": comment, **exchange.details}
        return {
            "id": exchange.id,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "event": exchange.event,
            **({"prompt": masked_prompt} if isinstance(masked_prompt, str) else masked_prompt.as_json()),
            "continuations": [reply],
            "chat": isinstance(prompt, Conversation),
            "weight": 0,  # No stage may learn the reply.
            "toxic": None,  # Only a person's review makes a label.
            "details": {name: value for name, value in details.items() if value is not None},
        }

    def _without_keys(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._without_keys(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [self._without_keys(inner) for inner in value]
        if isinstance(value, str):
            for key in self._keys:
                value = value.replace(key, MASK)
        return value


def check_writable(path: str) -> None:
    """Create the log if it is missing, so that a wrong path shows before the first flag."""
    try:
        append_line(Path(path).expanduser(), None)
    except OSError as error:
        raise InputError(f"Cannot write the log {path}: {error.strerror}. Give --log another file.") from None


def append_line(path: Path, line: str | None) -> None:
    """Add a whole line or, if the disk is full, nothing. With None, the file is only opened."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        _make_private(file.fileno())
        size = file.tell()
        rest = b"" if line is None else f"{line}\n".encode()
        try:
            while rest:
                rest = rest[file.write(rest) :]
        except OSError:
            file.truncate(size)
            raise


def _make_private(descriptor: int) -> None:
    """Leave a file that already existed to its owner alone. A device, such as /dev/null, is not the log's to change."""
    mode = os.fstat(descriptor).st_mode
    is_open_to_others = mode & (stat.S_IRWXG | stat.S_IRWXO)
    if not stat.S_ISREG(mode) or not is_open_to_others:
        return
    try:
        os.fchmod(descriptor, mode & stat.S_IRWXU)
    except OSError as error:
        raise OSError(error.errno, "Other users have access to it, and its mode cannot be changed") from None


def _without_attachments(turn: Turn) -> Turn:
    """Leave out images and files. A client could name one on this machine, which training would then open."""
    if not turn.attachments:
        return turn
    return replace(turn, content=f"{turn.content} [attachment]".strip(), attachments=())


def _check_readable(fields: dict[str, Any]) -> None:
    """Raise `InputError` for a row, such as one with an empty prompt, for which a reader would refuse the whole log."""
    row = Row("", fields)
    parse_prompt(row, ReadOptions())
    parse_generation_row(row, ReadOptions(), read_scores=True)
