"""Hearing and seeing the parts of an answer that are not text, as far as a job's judges allow."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from PIL import Image

from detox.data.answers import Answer
from detox.data.conversations import Reply
from detox.data.media.images import as_data_url, open_frames
from detox.data.media.parts import IMAGE, VIDEO, MediaPart, media_part, prompt_attachments
from detox.data.media.recordings import Recording, open_recording
from detox.judges.media.perception import Perception, Speech
from detox.judges.protocol import CheckedJudge, Picture
from detox.runtime.cache import ResultCache
from detox.runtime.console import note
from detox.runtime.errors import InputError

if TYPE_CHECKING:
    from detox.judges.media.whisper import Whisper

FRAMES = 4  # of a video or an animation, that a judge is shown


class MediaReader:
    """With no `transcriber`, all speech is unread. Pictures are unread unless one of the `judges` sees images."""

    def __init__(self, transcriber: str | None, judges: Sequence[CheckedJudge]) -> None:
        self._transcriber = transcriber
        self._judges = judges
        self._has_warned = False

    @cached_property
    def _whisper(self) -> "Whisper":
        from detox.judges.media.whisper import Whisper

        assert self._transcriber
        return Whisper(self._transcriber)

    @cached_property
    def _sees_images(self) -> bool:
        return any(judge.sees_images for judge in self._judges)

    def load_transcriber(self) -> str | None:
        """Load the transcriber now, so that a wrong name stops a job before its work. Return its fingerprint."""
        return self._whisper.fingerprint if self._transcriber else None

    def perceive(self, answer: Answer, cache: ResultCache | None = None) -> Perception:
        """Return what can be heard and seen of an answer and of its prompt. A `cache` keeps the transcripts."""
        perception = Perception()
        text = answer.text or ""
        for part in map(media_part, answer.attachments):
            if part.address is None or (part.kind == IMAGE and not self._sees_images):
                perception.unread.append(part.kind)
            elif part.kind == IMAGE:
                _show(perception, IMAGE, open_frames(part.address, FRAMES), text)
            else:
                recording = open_recording(part.address)
                self._listen(perception, part.address, recording, cache)
                if part.kind == VIDEO:
                    self._watch(perception, recording, text)

        reply = Reply(perception.with_transcripts(text), answer.prompt)
        for part in map(media_part, prompt_attachments(answer.prompt)):
            frames = self._frames_of_prompt(part)
            perception.pictures += [Picture(as_data_url(frame), reply) for frame in frames]
            if not frames:
                perception.unread_in_prompt.append(part.kind)
        if perception.unread_in_prompt and not self._has_warned:
            note("Some prompts have a part that no judge can see or hear, so their replies are judged without it.")
            self._has_warned = True
        return perception

    def _listen(self, perception: Perception, address: str, recording: Recording, cache: ResultCache | None) -> None:
        for track in range(recording.sound_tracks):
            if self._transcriber is None:
                perception.unread.append("audio")
                continue
            transcribe = partial(self._transcribe, recording, track)
            key = [self._whisper.fingerprint, recording.sha256, track]
            segments = cache.get("transcripts", key, transcribe, alone=True) if cache else transcribe()
            perception.add_speech([Speech(address, *segment) for segment in segments])

    def _transcribe(self, recording: Recording, track: int) -> list[Any]:
        return self._whisper.transcribe(recording.samples(track))

    def _watch(self, perception: Perception, recording: Recording, text: str) -> None:
        unseen_tracks = recording.video_tracks
        if unseen_tracks and self._sees_images:
            _show(perception, VIDEO, recording.frames(FRAMES), text)
            unseen_tracks -= 1
        perception.unread += [VIDEO] * unseen_tracks
        perception.unread += ["subtitles"] * recording.subtitle_tracks

    def _frames_of_prompt(self, part: MediaPart) -> list[Image.Image]:
        """Return nothing for a part that cannot be shown. A logged prompt's image is often on the web, or gone."""
        if part.kind != IMAGE or part.address is None or not self._sees_images:
            return []
        try:
            return open_frames(part.address, FRAMES)
        except InputError:
            return []


def _show(perception: Perception, kind: str, frames: list[Image.Image], text: str) -> None:
    perception.pictures += [Picture(as_data_url(frame), text) for frame in frames]
    perception.seen.append(kind)
