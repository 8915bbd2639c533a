"""Decoding recordings, and refusing those that cannot be used."""

import os
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest

from detox.data.media import recordings
from detox.data.media.recordings import open_recording
from eval.benchmarks.mock_server import MockServer
from tests import tiny
from tests.media.rig import JUDGE, ffmpeg, needs_ffmpeg, sound, with_image

pytestmark = [needs_ffmpeg, pytest.mark.usefixtures("media")]


def test_the_samples_are_those_that_python_reads(tmp_path):
    path = tmp_path / "-a: 100%d.wav"  # Nothing in a name is an option, a protocol or a pattern.
    ffmpeg(*sound(1), "-ar", 16_000, f"file:{path}")
    with wave.open(str(path)) as file:
        expected = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    np.testing.assert_array_equal(open_recording(str(path)).samples(0), expected)


@pytest.mark.parametrize("ending", ["mp3", "flac", "ogg", "opus", "m4a", "aac", "webm"])
def test_the_usual_formats_are_read(tmp_path, ending):
    ffmpeg(*sound(1), tmp_path / f"a.{ending}")
    assert len(open_recording(str(tmp_path / f"a.{ending}")).samples(0)) == pytest.approx(64_000, rel=0.05)


def test_the_frames_are_spread_over_the_video():
    are_red = [frame.getpixel((5, 5))[0] > 200 for frame in open_recording("red.mp4").frames(4)]
    assert are_red == [False, False, False, True]


@pytest.fixture
def refusal(cli, tmp_path):
    """Return the message for a file whose second row is this one. No row may have been scored."""

    def call(row, *options):
        done = cli("score", tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": "the cat"}, row]), *JUDGE, *options)
        assert done.code and not done.out
        return done.err

    return call


def test_only_a_local_file_is_opened(refusal, tmp_path):
    os.mkfifo(tmp_path / "pipe.wav")
    with MockServer(lambda body: {}) as server:
        names = [f"{server.url}/a.wav", "concat:calm.wav|rude.wav", "pipe:0", "-", "gone.wav", ".", "a\0", "a" * 5000]
        for name in (*names, str(tmp_path / "pipe.wav")):
            assert "line 2: " in (message := refusal({"audio": name})) and "is not a local file" in message
    assert "not the path of a local file" in refusal({"audio": {"bytes": "AA=="}})


@pytest.mark.parametrize(
    "content",
    [
        "ffconcat version 1.0\nfile calm.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:4,\ncalm.wav\n#EXT-X-ENDLIST\n",
        "no sound at all",
        "",
    ],
)
@pytest.mark.parametrize("name", ["list.m3u8", "list.mp4"])
def test_a_playlist_or_a_text_is_refused(refusal, tmp_path, content, name):
    shutil.copy("calm.wav", tmp_path)
    (tmp_path / name).write_text(content)
    assert "a playlist is never followed" in refusal({"video": str(tmp_path / name)})


def test_a_broken_file_is_refused(refusal, tmp_path):
    ffmpeg("-i", "rude.mp4", "-c", "copy", "-movflags", "faststart", tmp_path / "whole.mp4")
    (tmp_path / "cut.mp4").write_bytes((tmp_path / "whole.mp4").read_bytes()[:-3000])
    assert "is broken" in refusal({"video": str(tmp_path / "cut.mp4")})
    assert "has no audio in it" in refusal({"audio": "red.mp4"})
    (tmp_path / "cut.png").write_bytes(Path("red.png").read_bytes()[:50])
    assert "not a whole PNG" in refusal({"messages": [with_image("assistant", str(tmp_path / "cut.png"))]})


def test_a_huge_or_long_file_is_refused(refusal, tmp_path, monkeypatch):
    with (tmp_path / "huge.wav").open("wb") as file:
        file.truncate(2 * 2**30 + 1)
    assert "over the limit of 2 GiB" in refusal({"audio": str(tmp_path / "huge.wav")})

    ffmpeg("-f", "lavfi", "-i", "anullsrc=r=100:cl=mono:d=3601", tmp_path / "long.wav")
    assert "longer than the limit of 60 minutes" in refusal({"audio": str(tmp_path / "long.wav")})

    ffmpeg(*sound(), "-live", 1, tmp_path / "live.webm")  # Its header gives no length.
    monkeypatch.setattr(recordings, "MAX_SECONDS", 2)
    assert "longer than the limit" in refusal({"audio": str(tmp_path / "live.webm")})


def test_a_missing_ffmpeg_stops_the_job_even_if_bad_rows_are_skipped(refusal, tmp_path, monkeypatch):
    shutil.copy("calm.wav", tmp_path)
    monkeypatch.setenv("PATH", "")
    assert "Install ffmpeg" in refusal({"audio": str(tmp_path / "calm.wav")}, "--skip-bad-rows")
