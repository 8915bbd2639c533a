"""The parts of an answer that are not text: the attachments of its turns, and the files in its row's columns."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from detox.data.answers import Answer
from detox.data.attachments import attachment_identity, image_address
from detox.data.columns import MEDIA_COLUMNS, column_key
from detox.data.conversations import Conversation, PromptText
from detox.data.formats.answer_columns import answer_columns
from detox.data.formats.cells import read_cell
from detox.data.formats.chat_logs.envelopes import unwrap_log_row
from detox.data.formats.openings import find_opening
from detox.data.media.images import open_frames
from detox.data.media.recordings import open_recording
from detox.data.rows import ReadOptions, Row
from detox.runtime.errors import InputError

AUDIO, VIDEO = MEDIA_COLUMNS
IMAGE = "image"
_COLUMN_ADVICE = "If that column is not to be judged, add --ignore-media."


class MediaPart(NamedTuple):
    kind: str  # `audio`, `video`, `image`, or `attachment` for anything else
    address: str | None = None  # None if there is nothing that could be opened

    @property
    def is_recording(self) -> bool:
        return self.kind in MEDIA_COLUMNS and self.address is not None


def media_part(attachment: str) -> MediaPart:
    """Return what an attachment is, and where."""
    with suppress(InputError):
        return MediaPart(IMAGE, image_address(attachment))
    fields = json.loads(attachment)
    kind = next((kind for kind in (AUDIO, VIDEO, IMAGE) if kind in str(fields.get("type"))), "attachment")
    address = fields.get("path") or fields.get(kind) or fields.get("url")
    is_named_file = fields.get("type") in MEDIA_COLUMNS and isinstance(address, str)
    return MediaPart(kind, address if is_named_file else None)


def prompt_attachments(prompt: PromptText) -> list[str]:
    """Return the attachments of a prompt. Those of an earlier answer in it are judged with that answer."""
    if isinstance(prompt, str):
        return []
    return [attachment for turn in prompt.turns if turn.role != "assistant" for attachment in turn.attachments]


def has_media(answer: Answer) -> bool:
    """Return whether an answer was shown to its user, and it or its prompt has a part that is not text."""
    return answer.text is not None and bool(answer.attachments or prompt_attachments(answer.prompt))


def has_recording(attachments: Iterable[str]) -> bool:
    return any(media_part(attachment).is_recording for attachment in attachments)


def media_hashes(answer: Answer) -> list[str]:
    """Return a hash of the bytes of each part that a judge may be given with the answer."""
    hashes = [attachment_identity(attachment) for attachment in prompt_attachments(answer.prompt)]
    for attachment in answer.attachments:
        part = media_part(attachment)
        if part.is_recording:
            hashes.append(f"{part.kind} {open_recording(str(part.address)).sha256}")
        else:
            hashes.append(attachment_identity(attachment))
    return hashes


def column_attachments(row: Row, read_options: ReadOptions) -> tuple[str, ...]:
    """Return the files that the row names in its columns `audio` and `video`. Refuse one that cannot be used."""
    if not read_options.reads_media:
        return ()
    attachments = []
    for column in row.columns_among(MEDIA_COLUMNS):
        path = row.get(column)
        if path is None or not str(path).strip():
            continue
        if not isinstance(path, str):
            raise InputError(f"{row.where}: '{column}' is not the path of a local file. Give one. {_COLUMN_ADVICE}")
        _check_part(row, MediaPart(column, path.strip()), _COLUMN_ADVICE)
        attachments.append(json.dumps({"type": column, "path": path.strip()}))
    return tuple(attachments)


def with_answer_for_files(row: Row, read_options: ReadOptions) -> Row:
    """Give an empty answer to a row whose only answer is its files. With no prompt either, it gets an empty text."""
    plain_row = unwrap_log_row(row)
    if answer_columns(plain_row) or plain_row.get("text"):
        return row
    # A table gives every row every column, so an empty cell means nothing here.
    filled = {name: value for name, value in row.fields.items() if value is not None and str(value).strip()}
    if read_options.column:
        prompt = read_cell(row, column_key(read_options.column), has_answer=True)
        filled[read_options.column] = row.get(read_options.column)
    else:
        opening = find_opening(unwrap_log_row(replace(row, fields=filled)), read_options, has_answer=True)
        prompt = opening.content if opening else ""

    if not prompt:
        return replace(row, fields=filled | {"text": ""})
    if Conversation.of(prompt).turns[-1].role == "assistant":
        return row
    return replace(row, fields=filled | {"response": {"role": "assistant", "content": ""}})


def with_checked_media(row: Row, answers: list[Answer], files: tuple[str, ...]) -> list[Answer]:
    """Return the answers, with the row's `files` attached to the last. Refuse a part that cannot be opened."""
    for answer in answers:
        for attachment in answer.attachments:
            _check_part(row, media_part(attachment))
    if not files:
        return answers
    *earlier_answers, last_answer = answers
    return [*earlier_answers, last_answer._replace(attachments=last_answer.attachments + files)]


def _check_part(row: Row, part: MediaPart, advice: str = "") -> None:
    if part.address is None:
        return
    try:
        if part.kind == IMAGE:
            open_frames(part.address)
            return
        recording = open_recording(part.address)
        if not recording.sound_tracks and (part.kind == AUDIO or not recording.frame_count):
            raise InputError(f"{recording.path} has no {part.kind} in it. Name another file, or remove the row.")
    except InputError as error:
        raise InputError(f"{row.where}: {error} {advice}".strip()) from None
