"""Where a served model is, and which key may go there."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from detox.runtime.errors import InputError

SERVED = "openai:"  # opens the name of a MODEL behind an endpoint
_URL, _KEY = "OPENAI_BASE_URL", "OPENAI_API_KEY"
# Other uses of @ belong to the name, as in `@cf/meta/llama` or `model@main`.
_BEFORE_URL = re.compile(r"@(?=\w+://|localhost\b|\d+(?:\.\d+){3}|[\w.-]+:\d+(?:/|$)|[\w-]+\.[\w.-]+/|[\w-]+/v\d)")


def is_served(name: str) -> bool:
    return name.startswith(SERVED)


def without_url(name: str) -> str:
    """For what is published, which must not show a private host."""
    return re.sub(r"@\w+://[^#\s]*[\w/\]]", "", name)


@dataclass(frozen=True)
class Address:
    model: str
    url: str

    @property
    def is_loopback(self) -> bool:
        return re.fullmatch(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1", urlsplit(self.url).hostname or "") is not None

    @property
    def key_variable(self) -> str:
        """The usual key is for the host of the usual URL. Without one, it is for OpenAI's, or for this machine."""
        host, usual = urlsplit(self.url).netloc.lower(), os.environ.get(_URL, "").strip()
        own = "DETOX_KEY_" + re.sub(r"[^A-Z0-9]+", "_", host.upper()).strip("_")
        is_usual = urlsplit(usual).netloc.lower() == host if usual else self.is_loopback or host == "api.openai.com"
        return _KEY if is_usual and own not in os.environ else own

    @property
    def foreign_headers(self) -> list[str]:
        """Those that the client would fill from the environment, though they are meant for another host."""
        lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
        names = ["OpenAI-Organization", "OpenAI-Project", *(line.partition(":")[0].strip() for line in lines)]
        return [] if self.key_variable == _KEY else list(filter(None, names))

    def key(self) -> str:
        key = os.environ.get(self.key_variable, "").strip()
        if not re.fullmatch(r"[!-~]*", key):
            raise InputError(f"{self.key_variable} has a space or a character that no key has. Set it again.")
        return key


def read_address(given: str) -> Address:
    """`NAME[@URL]`. No host is assumed, so that a forgotten variable sends no text anywhere."""
    model, *own = (part.strip() for part in _BEFORE_URL.split(given, maxsplit=1))
    url = (own[0] if own else os.environ.get(_URL, "").strip()).rstrip("/")
    if not model or "://" in model or model.endswith("@"):
        raise InputError("A served model is written NAME or NAME@URL, as in openai:my-model@http://localhost:8000/v1.")
    if not url:
        raise InputError(
            f"No endpoint is named for {model}. Write {model}@URL, or set {_URL}, as to http://localhost:8000/v1, "
            "or to https://api.openai.com/v1 for OpenAI's own."
        )
    if re.search(r"[@?#]", url):  # it is not quoted, since it may hold a secret
        raise InputError(f"The URL of {model} has a password or a query, which would be stored. Put a key in {_KEY}.")
    try:
        parts = urlsplit(url)
        is_url = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or re.search(r"\s", url):
        raise InputError(f"Cannot read the URL of {model}, '{url}'. Write it as http://localhost:8000/v1.")
    url = re.sub(r"/(chat/completions|completions|moderations)$", "", url)
    return Address(model, url if urlsplit(url).path else f"{url}/v1")
