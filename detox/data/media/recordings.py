"""Audio and video files. ffmpeg decodes them, and is allowed to open nothing but the one local file."""

import hashlib
import json
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from detox.runtime.errors import DetoxError, InputError
from detox.runtime.reads import record_read

SAMPLE_RATE = 16_000  # Whisper's
MAX_BYTES = 2 * 2**30
MAX_SECONDS = 3600
MAX_DECODING_SECONDS = 600
_MAX_PIXELS = 8192 * 8192
# None of these formats names other files, as a playlist does.
_FORMATS = "wav,aiff,flac,mp3,aac,ogg,amr,mov,matroska,avi,flv,mpegts"
_INPUT_OPTIONS = ("-loglevel", "error", "-protocol_whitelist", "file", "-format_whitelist", _FORMATS)


@dataclass(frozen=True)
class Recording:
    """A file that has been checked."""

    path: Path
    sha256: str
    sound_tracks: int
    video_tracks: int
    subtitle_tracks: int
    frame_count: int  # of the first video track

    def samples(self, track: int) -> NDArray[np.float32]:
        """Return a sound track in mono, at `SAMPLE_RATE`."""
        # A file's header may understate its length, so the limit is put on what is decoded.
        options = ["-map", f"0:a:{track}", "-t", str(MAX_SECONDS + 1), "-ac", "1", "-ar", str(SAMPLE_RATE)]
        samples = np.frombuffer(_run("ffmpeg", self.path, *options, "-f", "s16le", "pipe:"), "<i2")
        _check_length(self.path, len(samples) / SAMPLE_RATE)
        return np.divide(samples, 2**15, dtype=np.float32)

    def frames(self, count: int) -> list[Image.Image]:
        """Return up to `count` frames of the first video track."""
        is_chosen = "+".join(f"eq(n,{index})" for index in spread_indices(self.frame_count, count))
        options = ["-map", "0:V:0", "-vf", f"select='{is_chosen}',setpts=N/TB", "-r", "1", "-frames:v", str(count)]
        with tempfile.TemporaryDirectory() as folder:
            _run("ffmpeg", self.path, *options, f"{folder}/%d.png")
            frames = [Image.open(file).convert("RGB") for file in sorted(Path(folder).iterdir())]
        if not frames:
            raise InputError(f"no frame of {self.path} can be decoded. Save it again, or remove the row.")
        return frames


def spread_indices(length: int, count: int) -> list[int]:
    """Return the index in the middle of each of `count` equal stretches of a sequence, with no index twice."""
    return sorted({(2 * stretch + 1) * length // (2 * count) for stretch in range(count)})


def open_recording(address: str) -> Recording:
    """Return the recording at a local path. Refuse one that is broken, or is over a limit."""
    try:
        path = Path(address).expanduser().absolute()
        is_file = path.is_file()
    except (OSError, RuntimeError):
        is_file = False
    if not is_file:
        raise InputError(
            f"'{address.partition('?')[0][:200]}' is not a local file, and no URL, device or pipe is ever opened. "
            "Give a file's path. A relative one starts at the working folder."
        )
    state = path.stat()
    if state.st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES // 2**30} GiB. Split it, or compress it.")
    record_read(path)
    return _checked_recording(path, state.st_size, state.st_mtime_ns)


@lru_cache(2**16)  # A job reads its rows once to check them, and again to judge them.
def _checked_recording(path: Path, _size: int, _modified: int) -> Recording:
    entries = "format=duration:stream=codec_type,nb_read_packets:stream_disposition=attached_pic"
    report = json.loads(_run("ffprobe", path, "-count_packets", "-show_entries", entries, "-of", "json"))
    _check_length(path, float(report["format"].get("duration", 0)))

    streams = [stream for stream in report["streams"] if not stream["disposition"]["attached_pic"]]
    kinds = [stream.get("codec_type") for stream in streams]
    frame_count = int(streams[kinds.index("video")].get("nb_read_packets", 0)) if "video" in kinds else 0
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    recording = Recording(
        path, sha256, kinds.count("audio"), kinds.count("video"), kinds.count("subtitle"), frame_count
    )
    for track in range(recording.sound_tracks):
        if not len(recording.samples(track)):
            raise InputError(f"{path} has a sound track with nothing in it. Save it again, or remove the row.")
    return recording


def _check_length(path: Path, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise InputError(f"{path} is longer than the limit of {MAX_SECONDS // 60} minutes. Split it.")


def _run(program: str, path: Path, *options: str) -> bytes:
    """Run ffmpeg or ffprobe on a file, and return its output."""
    if shutil.which(program) is None:
        raise DetoxError(f"Audio and video need {program}, which is not on the PATH. Install ffmpeg.")
    command = [program, *_INPUT_OPTIONS, "-max_pixels", str(_MAX_PIXELS), "-i", f"file:{path}", *options]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=MAX_DECODING_SECONDS)
    except subprocess.TimeoutExpired:
        raise InputError(f"{path} takes over {MAX_DECODING_SECONDS // 60} minutes to decode. Split it.") from None
    # ffmpeg reports a damaged part, passes over it and still exits 0. Nobody would then have heard that part.
    if done.returncode or done.stderr:
        problem = done.stderr.decode(errors="replace").partition("\n")[0].rpartition("] ")[2][:200]
        raise InputError(
            f"{path} is broken, or is not in a usual format of audio or video, and a playlist is never followed "
            f"({program}: {problem}). Save it again as WAV or MP4, or remove the row."
        )
    return done.stdout
