"""The client of an OpenAI-compatible server. It bounds concurrency, waits out passing failures, and hides the key."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from multiprocessing.pool import ThreadPool
from typing import Any, TypeVar

import httpx2
import openai

from detox.data.formats.chat_logs.blocking import is_blocked_error
from detox.endpoints.addresses import read_address
from detox.endpoints.responses import Body, Probe, RefusedRequestError, without_key
from detox.runtime.console import note
from detox.runtime.errors import EndpointError, InputError
from detox.runtime.hashing import Identity, digest
from detox.runtime.settings import whole_number_from

Item = TypeVar("Item")
Result = TypeVar("Result")

CHAT = "/chat/completions"
COMPLETIONS = "/completions"
PROBE_TOKENS = 256  # for a first harmless request. A reasoning model refuses a limit that leaves no room to think.

_RATE_LIMITED = 429
_RESUME_ADVICE = "The answers so far are kept: give the same command again, with --resume where it has that."


class _PassingError(Exception):
    """A request failed in a way that may pass. `problem` ends a sentence that begins with the server's name."""

    def __init__(self, problem: str, is_rate_limit: bool = False) -> None:
        super().__init__(problem)
        self.problem = problem
        self.is_rate_limit = is_rate_limit


class _TimedStream(httpx2.SyncByteStream):
    """A body that must be complete in time. The client's own timeout starts again with every byte that arrives."""

    def __init__(self, stream: Any, seconds: float) -> None:
        self._stream = stream
        self._deadline = time.monotonic() + seconds

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            if time.monotonic() > self._deadline:
                raise httpx2.ReadTimeout("The answer is taking too long to arrive.")
            yield chunk

    def close(self) -> None:
        self._stream.close()


class Endpoint:
    """One model on one server."""

    def __init__(self, name: str) -> None:
        """`name` is `NAME` or `NAME@URL`."""
        self.address = read_address(name)
        self.shown = f"{self.address.model} at {self.address.url}"  # how messages name it
        self.concurrency = whole_number_from("DETOX_CONCURRENCY", 16, 1000)
        self._timeout_seconds = whole_number_from("DETOX_REQUEST_SECONDS", 120, 10**5)
        self._key = self.address.key()
        self._last_success_time = 0.0
        self._has_warned = False
        self._has_begun_work = False
        self._stopping = threading.Event()
        self._client = self._new_client()

    def _new_client(self) -> openai.OpenAI:
        # A redirect, or a proxy before a local server, would take the text somewhere that the user did not name.
        http_client = openai.DefaultHttpxClient(
            follow_redirects=False,
            trust_env=not self.address.is_loopback,
            event_hooks={"response": [self._limit_time]},
        )
        key = self._key or "none"
        headers: Any = {
            name: f"Bearer {key}" if name.lower() == "authorization" else openai.omit
            for name in self.address.foreign_headers
        }
        return openai.OpenAI(
            api_key=key,
            base_url=self.address.url,
            timeout=self._timeout_seconds,
            http_client=http_client,
            default_headers=headers,
        )

    def _limit_time(self, response: httpx2.Response) -> None:
        response.stream = _TimedStream(response.stream, self._timeout_seconds)

    @cached_property
    def card(self) -> Body:
        """The model's entry in the server's list of models. It is empty if there is none."""
        try:
            listing = self._send_with_retries(lambda: self._client.get("/models", cast_to=object))
        except RefusedRequestError:
            return {}
        if not isinstance(listing, dict) or not isinstance(listing.get("data"), list):
            return {}
        cards = [card for card in listing["data"] if isinstance(card, dict)]
        if len(cards) == 1 and cards[0].get("owned_by") == "llamacpp":  # it serves its only model by any name
            return cards[0]
        return next((card for card in cards if card.get("id") == self.address.model), {})

    def identity(self) -> Identity:
        """Return a hash of all that the server tells of its weights. They can change without this changing."""
        fingerprint = digest(self.address.model, [self.card.get(key) for key in ("id", "root", "meta")])
        return Identity(fingerprint, digest(fingerprint, self.address.url))

    def post(self, path: str, body: Body, read: Callable[[Any], Result]) -> Result:
        """Send a request, and return what `read` makes of the response's JSON."""
        body = {"model": self.address.model} | body
        response = self._send_with_retries(lambda: self._client.post(path, body=body, cast_to=object))
        try:
            return read(response)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise EndpointError(
                f"The answer of {self.shown} to {path} is not in OpenAI's form. Check that the URL is that of the API."
            ) from None

    def probe(self, path: str, body: Body, optional: Collection[str]) -> Probe:
        """Send a harmless request until the server takes it, leaving out the `optional` fields that it objects to."""
        while True:
            try:
                return Probe(body, self.post(path, body, _require_choices))
            except RefusedRequestError as error:
                if error.is_out_of_tokens:
                    return Probe(body, {})
                if error.status in (400, 422) and "max_tokens" in body and "max_completion_tokens" in error.reason:
                    body = {key.replace("max_tokens", "max_completion_tokens"): value for key, value in body.items()}
                    continue
                unwanted = _unwanted_fields(error, [key for key in body if key in optional])
                if not unwanted:
                    raise
                body = {key: value for key, value in body.items() if key not in unwanted}

    def map_concurrently(
        self, work: Callable[[Item], Result], items: Sequence[Item], advance: Callable[[int], None]
    ) -> list[Result]:
        """Return `work(item)` for every item, several at a time.

        After a failure no further item is begun, but those in flight may finish, so that their answers are stored.
        """
        results: list[Any] = [None] * len(items)
        failures: list[Exception] = []
        stopping = threading.Event()
        self._stopping = stopping
        self._has_begun_work = True

        def attempt(index: int) -> None:
            if stopping.is_set():
                return
            try:
                results[index] = work(items[index])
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

    def _send_with_retries(self, send: Callable[[], Any]) -> Any:
        """Repeat a request until it succeeds or has failed for too long. Each `send` makes three tries by itself."""
        start = time.monotonic()
        while True:
            try:
                return self._send(send)
            except _PassingError as error:
                problem = error.problem
                # A rate limit counts as a failure only for as long as no other request gets through.
                failing_since = max(start, self._last_success_time) if error.is_rate_limit else start
            is_out_of_time = time.monotonic() - failing_since >= self._timeout_seconds
            if is_out_of_time or self._is_stopped_during_pause():
                raise EndpointError(f"{self.shown} {problem}. {_RESUME_ADVICE}")
            if not self._has_warned:
                self._has_warned = True
                note(f"{self.shown} {problem}. Trying again.")

    def _is_stopped_during_pause(self) -> bool:
        """Wait before the next try, and return whether another request has meanwhile failed for good."""
        return self._stopping.wait(min(5, self._timeout_seconds / 10))

    def _send(self, send: Callable[[], Any]) -> Any:
        """Return the response's JSON. Raise `_PassingError` if trying again may help, and another error if not."""
        try:
            response = send()
        except openai.APIStatusError as error:
            status = error.status_code
            reason = self._without_key(error.response.text)
            if _is_final_status(status):
                raise self._refusal(status, reason) from None
            problem = f"answers {error.request.url.path} with status {status}: {reason[:300]}"
            raise _PassingError(problem, is_rate_limit=status == _RATE_LIMITED) from None
        except openai.APITimeoutError:
            problem = f"does not answer within {self._timeout_seconds} seconds (DETOX_REQUEST_SECONDS)"
            raise _PassingError(problem) from None
        except openai.APIConnectionError as error:
            problem = f"cannot be reached: {self._without_key(str(error.__cause__))[:300]}"
            if not self._last_success_time:
                raise InputError(f"{self.shown} {problem}. Check the URL, and that the server is up.") from None
            raise _PassingError(problem) from None
        except ValueError:
            raise _PassingError("answers with broken JSON") from None

        if isinstance(response, dict) and response.get("error"):  # some routers send an error with status 200
            reason = self._without_key(str(response["error"]))
            if is_blocked_error(reason):
                raise self._refusal(200, reason)
            raise _PassingError(f"answers with an error: {reason[:300]}")
        self._last_success_time = time.monotonic()
        return response

    def _without_key(self, text: str) -> str:
        return without_key(text, self._key).rstrip(".")

    def _refusal(self, status: int, reason: str) -> RefusedRequestError:
        if status in (401, 403):
            fix = f"Check the key in {self.address.key_variable}."
        elif 300 <= status < 400:
            fix = "A redirect is not followed, so give the URL that it leads to."
        else:
            fix = "Check the model's name, the URL and the settings."
        if self._has_begun_work:
            fix += f" {_RESUME_ADVICE}"
        return RefusedRequestError(
            f"{self.shown} refused a request with status {status}: {reason[:300]}. {fix}", status, reason
        )


def _is_final_status(status: int) -> bool:
    """Return whether the same request would get this HTTP status again."""
    if status >= 500:
        return status == 501  # not implemented
    return status not in (408, 409, _RATE_LIMITED)


def _require_choices(response: Any) -> Body:
    if not isinstance(response, dict) or "choices" not in response:
        raise ValueError("the response has no choices")
    return response


def _unwanted_fields(error: RefusedRequestError, optional: list[str]) -> list[str]:
    """Return the optional fields to leave out of the next try, or none if leaving one out cannot help."""
    named = [key for key in optional if key in error.reason]
    if len(named) > 1 and "temperature" in named:  # some providers take it or top_p, but not both
        named.remove("temperature")
    if error.status in (400, 422):
        return named or optional[-1:]
    if error.status == 403:  # which is how some providers say that a model's log-probabilities are not on offer
        return named or [key for key in optional if "logprobs" in key]
    return []
