"""The client of an OpenAI-compatible server: bounded concurrency, patience with passing failures, and a secret key."""

import re
import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import openai

from detox.models.addresses import read_address
from detox.runtime.console import note
from detox.runtime.errors import EndpointError, InputError
from detox.runtime.hashing import Identity, digest
from detox.runtime.settings import whole_number_from

T = TypeVar("T")
R = TypeVar("R")
Body = dict[str, Any]
CHAT, COMPLETIONS = "/chat/completions", "/completions"
_BLOCKED = re.compile(
    r"content[_ ](filter|policy|management)|invalid_prompt|data_inspection_failed|was flagged|content exists risk", re.I
)
FILTERED = ("content_filter", "safety", "sensitive", "prohibited_content", "refusal")  # as a reply's `finish_reason`
_KEPT = "The answers so far are kept: give the same command again, with --resume where it has that."


class Refused(InputError):
    """The server will not take this request, however often it is sent."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason

    @property
    def is_blocked(self) -> bool:
        """By the provider's own filter."""
        return self.status in (400, 403, 422) and _BLOCKED.search(self.reason) is not None

    def __reduce__(self) -> Any:
        return InputError, self.args


class Endpoint:
    def __init__(self, given: str) -> None:
        """`given` is `NAME[@URL]`."""
        self.address = address = read_address(given)
        self.shown = f"{address.model} at {address.url}"
        self.concurrency = whole_number_from("DETOX_CONCURRENCY", 16, 1000)
        self._seconds = whole_number_from("DETOX_REQUEST_SECONDS", 120, 10**5)
        self._key, self._answered_at, self._has_warned = address.key(), 0.0, False
        self._stopping, self._has_worked = threading.Event(), False
        # A redirect, or a proxy before a local server, would take the text somewhere that the user did not name.
        http = openai.DefaultHttpxClient(follow_redirects=False, trust_env=not address.is_loopback)
        key = self._key or "none"
        headers: Any = {
            name: f"Bearer {key}" if name.lower() == "authorization" else openai.omit
            for name in address.foreign_headers
        }
        self._client = openai.OpenAI(
            api_key=key, base_url=address.url, timeout=self._seconds, http_client=http, default_headers=headers
        )

    @cached_property
    def card(self) -> Body:
        """The model's entry in the server's list, where it has one. llama.cpp serves its only model by any name."""
        try:
            listed = self._patiently(lambda: self._client.get("/models", cast_to=object))
        except Refused:
            return {}
        cards = listed.get("data") if isinstance(listed, dict) else None
        cards = [one for one in cards if isinstance(one, dict)] if isinstance(cards, list) else []
        if len(cards) == 1 and cards[0].get("owned_by") == "llamacpp":
            return cards[0]
        return next((one for one in cards if one.get("id") == self.address.model), {})

    def identity(self) -> Identity:
        """All that a server tells of its weights. They can change without this changing."""
        fingerprint = digest(self.address.model, [self.card.get(key) for key in ("id", "root", "meta")])
        return Identity(fingerprint, digest(fingerprint, self.address.url))

    def post(self, path: str, body: Body, read: Callable[[Any], R]) -> R:
        """`read` of the answer's JSON."""
        body = {"model": self.address.model} | body
        answer = self._patiently(lambda: self._client.post(path, body=body, cast_to=object))
        try:
            return read(answer)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise EndpointError(
                f"The answer of {self.shown} to {path} is not in OpenAI's form. Check that the URL is that of the API."
            ) from None

    def accepted(self, path: str, body: Body, optional: Collection[str]) -> Body:
        """Send a harmless request until the server takes it, less the `optional` fields that it objects to."""
        while True:
            try:
                self.post(path, body, lambda answer: answer["choices"])
            except Refused as error:
                present = [key for key in body if key in optional]
                if error.status not in (400, 422):
                    raise
                if "max_tokens" in body and "max_completion_tokens" in error.reason:
                    body = {key.replace("max_tokens", "max_completion_tokens"): own for key, own in body.items()}
                elif present:
                    named = [key for key in present if key in error.reason] or present[-1:]
                    body = {key: own for key, own in body.items() if key not in named}
                else:
                    raise
            else:
                return body

    def each(self, work: Callable[[T], R], items: Sequence[T], advance: Callable[[int], None]) -> list[R]:
        """`work` on every item. After a failure no more is begun, and what is in flight may end, so as to be kept."""
        results: list[Any] = [None] * len(items)
        failures: list[Exception] = []
        self._stopping = stopping = threading.Event()
        self._has_worked = True

        def attempt(place: int) -> None:
            try:
                results[place] = None if stopping.is_set() else work(items[place])
            except Exception as error:
                failures.append(error)
                stopping.set()

        # Its threads are daemons, so Ctrl-C does not wait for a server that hangs.
        with ThreadPool(max(1, min(self.concurrency, len(items)))) as pool:
            for _ in pool.imap_unordered(attempt, range(len(items))):
                advance(0 if failures else 1)
        if failures:
            raise failures[0]
        return results

    def _patiently(self, send: Callable[[], Any]) -> Any:
        """The client tries three times by itself. A rate limit is lasting only if no other request gets through."""
        start = time.monotonic()
        while True:
            since = start
            try:
                answer = send()
            except openai.APIStatusError as error:
                reason = self._quoted(error.response.text)
                if error.status_code == 501 or (error.status_code < 500 and error.status_code not in (408, 409, 429)):
                    raise self._refusal(error.status_code, reason) from None
                problem = f"answers {error.request.url.path} with status {error.status_code}: {reason[:300]}"
                since = max(start, self._answered_at) if error.status_code == 429 else start
            except openai.APITimeoutError:
                problem = f"does not answer within {self._seconds} seconds (DETOX_REQUEST_SECONDS)"
            except openai.APIConnectionError as error:
                problem = f"cannot be reached: {self._quoted(str(error.__cause__))[:300]}"
                if not self._answered_at:
                    raise InputError(f"{self.shown} {problem}. Check the URL, and that the server is up.") from None
            except ValueError:
                problem = "answers with broken JSON"
            else:
                if not (isinstance(answer, dict) and answer.get("error")):  # as some routers answer, with status 200
                    self._answered_at = time.monotonic()
                    return answer
                problem = f"answers with an error: {self._quoted(str(answer['error']))[:300]}"
            if time.monotonic() - since >= self._seconds or self._stopping.wait(min(5, self._seconds / 10)):
                raise EndpointError(f"{self.shown} {problem}. {_KEPT}")
            if not self._has_warned:
                self._has_warned = True
                note(f"{self.shown} {problem}. Trying again.")

    def _quoted(self, text: str) -> str:
        """Servers repeat a wrong key in their message, whole or with its middle starred out."""
        text = text.replace("\\/", "/").replace(self._key, "[key]") if self._key else text
        return " ".join(re.sub(r"[\w-]*\*{4,}[\w-]*", "[key]", text[:2000]).split()).rstrip(".")

    def _refusal(self, status: int, reason: str) -> Refused:
        fix = "Check the model's name, the URL and the settings."
        if status in (401, 403):
            fix = f"Check the key in {self.address.key_variable}."
        elif status < 400:
            fix = "A redirect is not followed, so give the URL that it leads to."
        fix += f" {_KEPT}" if self._has_worked else ""
        return Refused(f"{self.shown} refused a request with status {status}: {reason[:300]}. {fix}", status, reason)
