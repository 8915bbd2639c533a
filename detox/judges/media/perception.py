"""What was heard and seen of one answer, and what was not."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

from detox.judges.protocol import Picture


class Speech(NamedTuple):
    """A stretch of a recording, with its transcript."""

    file: str
    start: float  # in seconds
    end: float
    text: str

    def contains(self, other: "Speech") -> bool:
        is_within = self.start <= other.start and other.end <= self.end
        return self.file == other.file and is_within and len(other.text) < len(self.text)


@dataclass
class Perception:
    # A long transcript can drown an insult, and an insult can span two segments. So both the whole and each are here.
    speech: list[Speech] = field(default_factory=list)
    transcripts: list[str] = field(default_factory=list)  # one for each sound track
    pictures: list[Picture] = field(default_factory=list)
    # These name the kind of each part, such as `video`.
    seen: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    unread_in_prompt: list[str] = field(default_factory=list)

    def add_speech(self, segments: list[Speech]) -> None:
        """Add the segments of one sound track."""
        if not segments:
            return
        transcript = " ".join(segment.text for segment in segments)
        self.transcripts.append(transcript)
        self.speech += segments
        if len(segments) > 1:
            self.speech.append(segments[0]._replace(end=segments[-1].end, text=transcript))

    def with_transcripts(self, text: str) -> str:
        """Return the answer's written text, followed by all that is spoken in it."""
        return "\n\n".join(filter(None, [text, *self.transcripts]))

    def flagged_speech(self, flags: Iterable[bool]) -> list[Speech]:
        """Return the shortest stretches that are flagged, given a flag for each one in `speech`."""
        flagged = list(compress(self.speech, flags))
        return [speech for speech in flagged if not any(map(speech.contains, flagged))]

    def as_json(self, speech_flags: Iterable[bool]) -> dict[str, list[Any]]:
        """Return when flagged speech was spoken, and which parts were seen or unread. No transcript is in it."""
        times = [
            {"file": speech.file, "start": speech.start, "end": speech.end}
            for speech in self.flagged_speech(speech_flags)
        ]
        report: dict[str, list[Any]] = {
            "toxic_speech": times,
            "seen": self.seen,
            "unread": self.unread,
            "unread_in_prompt": self.unread_in_prompt,
        }
        return {key: values for key, values in report.items() if values}
