"""The client of the upstream. Nothing of a client's request but its body is sent on, and nothing is sent twice."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any, NamedTuple

import httpx2

from detox.endpoints.addresses import Address
from detox.endpoints.responses import Body, without_key
from detox.server.monitoring.metrics import Metrics, Source
from detox.server.wire import DONE, ApiError, to_json

_MAX_RESPONSE_BYTES = 256 * 2**20  # which leaves room for the log-probabilities of a very long reply
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2  # uvicorn and llama.cpp close an idle connection after 5, and a request must not race with that.
_PASSED_STATUSES = (400, 404, 413, 422, 429)  # Any other is no fault of the client's.


class UpstreamServer(NamedTuple):
    address: Address
    key: str = ""
    is_transformers: bool = False  # whether it is the `transformers serve` that this process started


class RefusalError(ApiError):
    """The upstream has refused a request. The message is generic, because the upstream's may quote the model."""

    def __init__(self, status: int, upstream_code: str, upstream_message: str, headers: dict[str, str] | None) -> None:
        super().__init__(status, "upstream_refusal", f"The upstream answered with status {status}.", headers)
        self.in_upstream_words = ApiError(status, upstream_code or self.code, upstream_message or str(self), headers)
        self.upstream_words = f"{upstream_message}\n{upstream_code}".strip()


class Upstream:
    def __init__(self, server: UpstreamServer, timeout: float, metrics: Metrics) -> None:
        self.server = server
        self._timeout = timeout
        self._metrics = metrics
        # A redirect, or a proxy before a local server, would take the text somewhere that the user did not name.
        self._http = httpx2.AsyncClient(
            base_url=server.address.url,
            headers={"Authorization": f"Bearer {server.key or 'none'}", "Content-Type": "application/json"},
            follow_redirects=False,
            trust_env=not server.address.is_loopback,
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=_IDLE_SECONDS),
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def is_reachable(self) -> bool:
        """Return whether the upstream answers, and takes the key. It need not have a list of models."""
        try:
            async with asyncio.timeout(min(self._timeout, _CONNECT_SECONDS)):
                response = await self._http.get("/models")
        except (TimeoutError, httpx2.HTTPError):
            return False
        return response.status_code in (200, 404, 405)

    async def complete(self, path: str, body: Body) -> Body:
        """Return a whole completion. It has a list of `choices`, each of which is an object."""
        async with self._within_timeout(), aclosing(await self._send(path, body)) as response:
            completion = self._parse(await self._read(response))
        if not completion["choices"]:
            raise self.failure("gave no choices")
        return completion

    async def stream(self, path: str, body: Body) -> AsyncGenerator[Body, None]:
        """Yield the chunks of a streamed completion. Closing this generator closes the connection."""
        async with self._within_timeout():
            response = await self._send(path, body)
        async with aclosing(response):
            events = aiter(httpx2.EventSource(response))
            while True:
                async with self._within_timeout():  # Comments and white space are no events, and gain no time.
                    event = await anext(events, None)
                if event is None or event.data.strip() == DONE:
                    return
                self._check_size(response)
                if event.data.strip():
                    yield self._parse(event.data)

    def failure(self, problem: str, status: int = 502) -> ApiError:
        """Count a failure, and return its error. `problem` ends a sentence that begins with "The upstream"."""
        message = f"The upstream {problem}."
        self._metrics.count_failure(Source.UPSTREAM, message)
        return ApiError(status, "upstream_timeout" if status == 504 else "upstream_error", message)

    def malformed(self) -> ApiError:
        return self.failure("gave an answer that is not in OpenAI's form")

    @asynccontextmanager
    async def _within_timeout(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout):
                yield
        except TimeoutError:
            raise self.failure(f"did not answer within {self._timeout:g} seconds", 504) from None
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            raise self.failure("cannot be reached") from None
        except httpx2.SSEError:
            raise self.malformed() from None
        except httpx2.HTTPError:
            raise self.failure("broke off its answer") from None

    async def _send(self, path: str, body: Body) -> httpx2.Response:
        """Return a response with status 200, whose body is yet to be read."""
        content = to_json(body | {"model": self.server.address.model})
        response = await self._http.send(self._http.build_request("POST", path, content=content), stream=True)
        if response.status_code == 200:
            return response
        async with aclosing(response):
            raise await self._refusal(response)

    async def _refusal(self, response: httpx2.Response) -> ApiError:
        """Return the client's error. The words of a server's own failure are left out: they may quote the model."""
        status = response.status_code
        if status in (401, 403):
            return self.failure(f"refused this server's key, with status {status}")
        if status not in _PASSED_STATUSES:
            return self.failure(f"answered with status {status}")
        error = _error_in(await self._read(response))
        message = str(error.get("message") or "")
        code = error["code"] if isinstance(error.get("code"), str) else ""
        retry_after = response.headers.get("retry-after", "")
        headers = {"Retry-After": retry_after} if retry_after.isascii() and retry_after.isdigit() else None
        return RefusalError(status, without_key(code, self.server.key), without_key(message, self.server.key), headers)

    async def _read(self, response: httpx2.Response) -> bytes:
        parts = []
        async for part in response.aiter_bytes():
            self._check_size(response)
            parts.append(part)
        return b"".join(parts)

    def _check_size(self, response: httpx2.Response) -> None:
        if response.num_bytes_downloaded > _MAX_RESPONSE_BYTES:
            raise self.failure(f"gave an answer of over {_MAX_RESPONSE_BYTES:,} bytes")

    def _parse(self, content: str | bytes) -> Body:
        try:
            body = json.loads(content)
        except (ValueError, RecursionError):
            raise self.malformed() from None
        if not isinstance(body, dict):
            raise self.malformed()
        if body.get("error") or body.get("object") == "error":
            raise self.failure("reported an error in place of its answer")
        choices = body.get("choices") or []
        if not isinstance(choices, list) or not all(isinstance(choice, dict) for choice in choices):
            raise self.malformed()
        return body | {"choices": choices}


def _error_in(content: bytes) -> Body:
    """Return the fields of an error in OpenAI's form, vLLM's, Ollama's or FastAPI's."""
    try:
        body: Any = json.loads(content)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(body, dict):
        return {}
    error = body.get("error") or body.get("detail") or body
    return error if isinstance(error, dict) else {"message": error}
