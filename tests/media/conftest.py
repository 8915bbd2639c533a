from contextlib import ExitStack

import pytest
from PIL import Image

from eval.benchmarks.mock_server import MockServer
from tests.media.rig import ToneHearer, ffmpeg, picture, sound


@pytest.fixture
def media(build_once, monkeypatch):
    """Work in a folder of recordings and images, with a stand-in for Whisper."""

    def build(folder):
        ffmpeg(*sound(), folder / "calm.wav")
        ffmpeg(*sound(2), folder / "rude.wav")
        ffmpeg(*picture(), *sound(), folder / "calm.mp4")
        ffmpeg(*picture(), *sound(1), folder / "rude.mp4")
        ffmpeg(*picture(3), folder / "red.mp4")
        ffmpeg(*sound(), *sound(3), "-map", "0", "-map", "1", "-c:a", "flac", folder / "dubbed.mkv")
        red, blue = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))
        red.save(folder / "red.png")
        blue.save(folder / "blue.png")
        blue.save(folder / "red.gif", save_all=True, append_images=[red])

    folder = build_once("media", build)
    monkeypatch.chdir(folder)
    monkeypatch.setattr("detox.judges.media.whisper.Whisper", ToneHearer)
    return folder


@pytest.fixture
def served_judge(monkeypatch, tmp_path):
    """Start a mock server, and return the option that makes it the judge."""
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path / "cache"))
    with ExitStack() as stack:
        yield lambda answer: ("--judge", f"llm:openai:judge@{stack.enter_context(MockServer(answer)).url}")
