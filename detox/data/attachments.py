"""The parts of a turn that are not text, each kept as its JSON. Nothing is ever fetched for one."""

import base64
import hashlib
import json
from pathlib import Path
from urllib.parse import unquote

from detox.runtime.errors import InputError, first_line_of
from detox.runtime.reads import record_read

MAX_IMAGE_BYTES = 100 * 2**20
_IMAGE_TYPES = ("image", "image_url", "input_image")
_ADDRESS_KEYS = ("image", "image_url", "path", "url")


def image_address(attachment: str) -> str:
    """Return the path or URL of an attached image."""
    part = json.loads(attachment)
    address = next((part[key] for key in _ADDRESS_KEYS if key in part), None)
    if isinstance(address, dict):
        address = address.get("url")
    if part.get("type") not in _IMAGE_TYPES or not isinstance(address, str):
        raise InputError('a turn has a part that is neither text nor {"type": "image", "path": FILE}. Correct it.')
    return address


def image_bytes(address: str) -> bytes:
    """Read an image from a path, a `file://` URL or a `data:` URL."""
    if address.lower().startswith(("http://", "https://")):
        raise InputError("an image is on the web, and none is ever fetched. Download it, and give its path.")
    try:
        if address.startswith("data:"):
            return base64.b64decode(address.partition(",")[2])
        if address.startswith("file://"):
            address = unquote(address.removeprefix("file://"))
        path = Path(address).expanduser()
        if not path.is_file():
            raise InputError(f"there is no image {path.absolute()}. A relative path starts at the working folder.")
        if path.stat().st_size > MAX_IMAGE_BYTES:
            raise InputError(f"the image {path} is over {MAX_IMAGE_BYTES // 2**20} MiB. Scale it down.")
        record_read(path)
        return path.read_bytes()
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"an image cannot be read: {first_line_of(error)}. Correct its path, or remove the row."
        ) from None


def attachment_identity(attachment: str) -> str:
    """Return a hash of an image's bytes. A part that only a server could read is returned as it is written."""
    try:
        return hashlib.sha256(image_bytes(image_address(attachment))).hexdigest()
    except InputError:
        return attachment
