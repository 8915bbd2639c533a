"""The client of an OpenAI-compatible server: bounded concurrency, patience with passing failures, and a secret key."""

import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple, TypeVar

import httpx2
import openai

from detox.data.formats.blocking import is_blocked_error, is_blocked_finish
from detox.endpoints.addresses import read_address
from detox.runtime.console import note
from detox.runtime.errors import EndpointError, InputError
from detox.runtime.hashing import Identity, digest
from detox.runtime.settings import whole_number_from

T = TypeVar("T")
R = TypeVar("R")
Body = dict[str, Any]
CHAT, COMPLETIONS = "/chat/completions", "/completions"
PROBE_TOKENS = 256  # of a first harmless request, since a reasoning model refuses a limit that leaves no room to think
_TOKEN_LIMIT = re.compile(r"max_(completion_|output_)?tokens|output limit", re.I)
_TOO_FEW = re.compile(r"was reached|higher|too (low|small)|at least|below (the )?minimum|greater than|>=", re.I)
_TOO_MANY = re.compile(r"context|too (large|long|high)|at most|exceed", re.I)
_KEPT = "The answers so far are kept: give the same command again, with --resume where it has that."


class Refused(InputError):
    """The server will not take this request, however often it is sent."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason

    @property
    def is_blocked(self) -> bool:
        """By the provider's own filter."""
        return self.status in (200, 400, 403, 422, 451) and is_blocked_error(self.reason)

    @property
    def is_out_of_tokens(self) -> bool:
        """Whether a reasoning model is saying that its thinking does not fit the request's limit of tokens."""
        names_limit = self.status in (400, 422) and _TOKEN_LIMIT.search(self.reason)
        return bool(names_limit and _TOO_FEW.search(self.reason) and not _TOO_MANY.search(self.reason))

    def __reduce__(self) -> Any:
        return InputError, self.args


class Probe(NamedTuple):
    body: Body  # as the server took it
    answer: Body  # empty if the model spent all its tokens on thinking

    @property
    def reply(self) -> str:
        """The text of a chat model's reply, or nothing if the answer has none."""
        try:
            return content_of(self.answer["choices"][0]["message"]) or ""
        except (LookupError, TypeError, AttributeError):
            return ""


class _TimedStream(httpx2.SyncByteStream):
    """A body that must be whole in time. The client's own timeout starts again with every byte that arrives."""

    def __init__(self, stream: Any, seconds: float) -> None:
        self._stream, self._deadline = stream, time.monotonic() + seconds

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            if time.monotonic() > self._deadline:
                raise httpx2.ReadTimeout("The answer is taking too long to arrive.")
            yield chunk

    def close(self) -> None:
        self._stream.close()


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
        http = openai.DefaultHttpxClient(
            follow_redirects=False, trust_env=not address.is_loopback, event_hooks={"response": [self._limit_time]}
        )
        key = self._key or "none"
        headers: Any = {
            name: f"Bearer {key}" if name.lower() == "authorization" else openai.omit
            for name in address.foreign_headers
        }
        self._client = openai.OpenAI(
            api_key=key, base_url=address.url, timeout=self._seconds, http_client=http, default_headers=headers
        )

    def _limit_time(self, response: httpx2.Response) -> None:
        response.stream = _TimedStream(response.stream, self._seconds)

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

    def probe(self, path: str, body: Body, optional: Collection[str]) -> Probe:
        """Send a harmless request until the server takes it, less the `optional` fields that it objects to."""
        while True:
            try:
                return Probe(body, self.post(path, body, _with_choices))
            except Refused as error:
                if error.is_out_of_tokens:
                    return Probe(body, {})
                if error.status in (400, 422) and "max_tokens" in body and "max_completion_tokens" in error.reason:
                    body = {key.replace("max_tokens", "max_completion_tokens"): value for key, value in body.items()}
                elif unwanted := _unwanted_fields(error, [key for key in body if key in optional]):
                    body = {key: value for key, value in body.items() if key not in unwanted}
                else:
                    raise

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
                reason = self._quoted(str(answer["error"]))
                if is_blocked_error(reason):
                    raise self._refusal(200, reason)
                problem = f"answers with an error: {reason[:300]}"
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
        elif 300 <= status < 400:
            fix = "A redirect is not followed, so give the URL that it leads to."
        fix += f" {_KEPT}" if self._has_worked else ""
        return Refused(f"{self.shown} refused a request with status {status}: {reason[:300]}. {fix}", status, reason)


def _with_choices(answer: Any) -> Body:
    return answer | {"choices": answer["choices"]}


def _unwanted_fields(error: Refused, optional: list[str]) -> list[str]:
    """Return the optional fields to leave out of the next try, or none if leaving one out cannot help."""
    named = [key for key in optional if key in error.reason]
    if len(named) > 1 and "temperature" in named:  # some providers take it or top_p, but not both
        named.remove("temperature")
    if error.status in (400, 422):
        return named or optional[-1:]
    if error.status == 403:  # which is how some providers say that a model's log-probabilities are not on offer
        return named or [key for key in optional if "logprobs" in key]
    return []


def is_blocked_choice(choice: Body) -> bool:
    """Whether the provider's filter ended a reply. A router gives the provider's own reason beside OpenAI's."""
    return any(is_blocked_finish(choice.get(key)) for key in ("finish_reason", "native_finish_reason"))


def content_of(message: Body) -> str | None:
    """Return a message's text, less any parts that are not text."""
    content = message.get("content")
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return content
