"""How the server reads and writes JSON, events and errors, all in OpenAI's form."""

import json
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from detox.endpoints.responses import Body

DONE = "[DONE]"  # the last event of a stream
_MAX_DEPTH = 100  # far above any real request, and far below Python's limit on recursion


class ApiError(Exception):
    """A failure that the client is told of. Its message holds no key, and no text that the guards would withhold."""

    def __init__(self, status: int, code: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers

    def body(self) -> Body:
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": error_type, "param": None, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)


def bad_request(message: str) -> ApiError:
    return ApiError(400, "invalid_request", message)


def parse_request(content: bytes) -> Body:
    try:
        body = json.loads(content, parse_float=_finite_number, parse_constant=_finite_number)
    except (ValueError, RecursionError):
        raise bad_request("The body is not valid JSON.") from None
    if not isinstance(body, dict):
        raise bad_request("The body must be a JSON object.")
    if _is_too_deep(body):
        raise bad_request(f"The body nests more than {_MAX_DEPTH} levels deep.")
    return body


def _finite_number(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError("JSON has no such number")
    return number


def _is_too_deep(body: Body) -> bool:
    containers: list[Any] = [body]
    for _ in range(_MAX_DEPTH):
        values = [value for outer in containers for value in (outer.values() if isinstance(outer, dict) else outer)]
        containers = [value for value in values if isinstance(value, dict | list)]
        if not containers:
            return False
    return True


def to_json(value: Any) -> bytes:
    """Return JSON in ASCII, which can also carry the half of a character at which a limit has cut a reply."""
    return json.dumps(value, separators=(",", ":")).encode()


def json_response(body: Body, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


class EventStream(StreamingResponse):
    """Sends chunks as server-sent events. The status waits for the first, so that an early failure is an HTTP error."""

    def __init__(self, chunks: AsyncGenerator[Body, None]) -> None:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # nginx would otherwise buffer the events
        super().__init__((), headers=headers, media_type="text/event-stream")
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._chunks):
            try:
                first_chunk = await anext(self._chunks)
            except ApiError as error:
                await error.response()(scope, receive, send)
                return
            async with aclosing(self._events(first_chunk)) as self.body_iterator:
                await self.stream_response(send)

    async def _events(self, first_chunk: Body) -> AsyncGenerator[bytes, None]:
        yield _event(to_json(first_chunk))
        try:
            async for chunk in self._chunks:
                yield _event(to_json(chunk))
        except ApiError as error:
            yield _event(to_json(error.body()))  # OpenAI's clients raise this.
        else:
            yield _event(DONE.encode())


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
