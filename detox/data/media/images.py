"""Decoding an image, and encoding one for a judge."""

import base64
import io

from PIL import Image, ImageOps

from detox.data.attachments import image_bytes
from detox.data.media.recordings import spread_indices
from detox.runtime.errors import InputError

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_LONGEST_SIDE = 2048  # of an image that a judge is shown, in pixels


def open_frames(address: str, count: int = 1) -> list[Image.Image]:
    """Return an image's first frame. With a higher `count`, return up to that many frames of an animation."""
    frames = []
    try:
        with Image.open(io.BytesIO(image_bytes(address)), formats=_FORMATS) as file:
            for index in spread_indices(getattr(file, "n_frames", 1), count) if count > 1 else [0]:
                file.seek(index)
                frames.append(ImageOps.exif_transpose(file))
    except (OSError, EOFError, SyntaxError, Image.DecompressionBombError):
        raise InputError(
            f"{address[:80]} is not a whole PNG, JPEG, WebP, GIF or BMP image of a usual size. Save it again."
        ) from None
    return frames


def as_data_url(image: Image.Image) -> str:
    """Return the image as a JPEG. What is transparent becomes grey, on which both black and white writing show."""
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "grey"), image.convert("RGBA")).convert("RGB")
    flat.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    encoded = io.BytesIO()
    flat.save(encoded, "JPEG", quality=95)
    return f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}"
