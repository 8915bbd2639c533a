"""Where a served model is, and which API key may be sent there."""

import os
import re
from dataclasses import dataclass
from urllib.parse import urlsplit

from detox.runtime.errors import InputError

SERVED = "openai:"  # begins the name of a model behind an endpoint
_URL_VARIABLE = "OPENAI_BASE_URL"
_KEY_VARIABLE = "OPENAI_API_KEY"
# Other uses of @ belong to the name, as in `@cf/meta/llama` or `model@main`.
_AT_BEFORE_URL = re.compile(r"@(?=\w+://|localhost\b|\d+(?:\.\d+){3}|[\w.-]+:\d+(?:/|$)|[\w-]+\.[\w.-]+/|[\w-]+/v\d)")
_LOOPBACK_HOST = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1")


def is_served(name: str) -> bool:
    return name.startswith(SERVED)


def without_url(name: str) -> str:
    """Return a model's name without its URL, so that what is published shows no private host."""
    return re.sub(r"@\w+://[^#\s]*[\w/\]]", "", name)


@dataclass(frozen=True)
class Address:
    model: str
    url: str

    @property
    def is_loopback(self) -> bool:
        return _LOOPBACK_HOST.fullmatch(urlsplit(self.url).hostname or "") is not None

    @property
    def key_variable(self) -> str:
        """The environment variable that holds this host's key.

        OPENAI_API_KEY is for the host of OPENAI_BASE_URL or, if that is not set, for OpenAI and for this machine. Any
        host can have a variable of its own, which comes first.
        """
        host = urlsplit(self.url).netloc.lower()
        host_variable = "DETOX_KEY_" + re.sub(r"[^A-Z0-9]+", "_", host.upper()).strip("_")
        if host_variable in os.environ:
            return host_variable
        default_url = _default_url()
        if default_url:
            is_default_host = urlsplit(default_url).netloc.lower() == host
        else:
            is_default_host = self.is_loopback or host == "api.openai.com"
        return _KEY_VARIABLE if is_default_host else host_variable

    @property
    def foreign_headers(self) -> list[str]:
        """The headers that the client would fill from the environment, though they are meant for another host."""
        if self.key_variable == _KEY_VARIABLE:
            return []
        lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")
        custom_names = [line.partition(":")[0].strip() for line in lines]
        return ["OpenAI-Organization", "OpenAI-Project", *filter(None, custom_names)]

    def key(self) -> str:
        """Return this host's API key, which is empty if none is set."""
        return key_in(self.key_variable)


def key_in(variable: str) -> str:
    """Return the API key that an environment variable holds, which is empty if it is not set."""
    key = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", key):
        raise InputError(f"{variable} has a space or a character that no key has. Set it again.")
    return key


def read_address(name: str) -> Address:
    """Parse `NAME` or `NAME@URL`. No host is assumed, so that a forgotten variable sends no text anywhere."""
    parts = _AT_BEFORE_URL.split(name, maxsplit=1)
    model = parts[0].strip()
    url = parts[1].strip() if len(parts) > 1 else _default_url()
    url = url.rstrip("/")
    if not model or "://" in model or model.endswith("@"):
        raise InputError("A served model is written NAME or NAME@URL, as in openai:my-model@http://localhost:8000/v1.")
    if not url:
        raise InputError(
            f"No endpoint is named for {model}. Write {model}@URL, or set {_URL_VARIABLE}, as to "
            "http://localhost:8000/v1, or to https://api.openai.com/v1 for OpenAI's own."
        )
    if re.search(r"[@?#]", url):  # the message does not quote the URL, since it may hold a secret
        raise InputError(
            f"The URL of {model} has a password or a query, which would be stored. Put a key in {_KEY_VARIABLE}."
        )
    if not _is_http_url(url):
        raise InputError(f"Cannot read the URL of {model}, '{url}'. Write it as http://localhost:8000/v1.")
    url = re.sub(r"/(chat/completions|completions|moderations)$", "", url)
    return Address(model, url if urlsplit(url).path else f"{url}/v1")


def _default_url() -> str:
    return os.environ.get(_URL_VARIABLE, "").strip()


def _is_http_url(url: str) -> bool:
    if re.search(r"\s", url):
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
