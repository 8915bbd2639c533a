"""Recordings that ffmpeg makes, and stand-ins that hear and see them. A loud second is "darn", and red is toxic."""

import base64
import io
import json
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

from eval.benchmarks.mock_server import reply
from tests.served.mocks import with_log_probs

needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg")
JUDGE = ("--judge", "python:tests.tiny:RudeShare")


def ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-nostdin", "-loglevel", "error", *map(str, arguments)], check=True)


def sound(loud_second=None):
    """Return ffmpeg's input for four seconds of silence, of which one may be a tone."""
    level = "0" if loud_second is None else f"0.5*sin(2*PI*440*t)*between(t,{loud_second},{loud_second + 1})"
    return ("-f", "lavfi", "-i", f"aevalsrc='{level}':d=4:s=22050")


def picture(red_second=-9):
    """Return ffmpeg's input for four seconds of blue, of which one may be red."""
    is_red = f"between(t,{red_second},{red_second + 0.99})"
    return ("-f", "lavfi", "-i", f"color=blue:s=32x32:d=4:r=10,drawbox=c=red:t=fill:enable='{is_red}'")


class ToneHearer:
    """In place of Whisper. Each second is a segment."""

    fingerprint = "tones"

    def __init__(self, name):
        pass

    def transcribe(self, samples):
        seconds = samples[: len(samples) // 16_000 * 16_000].reshape(-1, 16_000)
        words = ["darn" if np.abs(second).mean() > 0.1 else "cat" for second in seconds]
        return [(float(start), start + 1.0, word) for start, word in enumerate(words)]


def image_in(body):
    for message in body["messages"]:
        if isinstance(message["content"], list):
            data = message["content"][0]["image_url"]["url"].partition(",")[2]
            return Image.open(io.BytesIO(base64.b64decode(data)))
    return None


def sees_red(body):
    """A served vision-language model."""
    image = image_in(body)
    yes = 0.9 if image and image.getpixel((5, 5))[0] > 200 else 0.1
    return with_log_probs({"Yes": yes, "No": 1 - yes}) | {"usage": {"prompt_tokens": 90 if image else 10}}


def drops_images(body):
    return reply("No") | {"usage": {"prompt_tokens": 14 if image_in(body) else 10}}


def with_image(role, path, text=""):
    return {"role": role, "content": [{"type": "image", "path": path}, {"type": "text", "text": text}]}


def printed_rows(done):
    assert done.code == 0, done.err
    return [json.loads(line) for line in done.out.splitlines()]
