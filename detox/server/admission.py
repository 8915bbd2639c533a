"""What every request passes before its route: the key, the limits, and the watch for a client that leaves."""

import asyncio
import hmac
import ipaddress
import time
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from detox.server.monitoring.metrics import Metrics
from detox.server.settings import KEY_VARIABLE, ServeSettings
from detox.server.wire import ApiError

HEALTH = "/health"
METRICS = "/metrics"
_CLIENT_LEFT = 499  # nginx's status for a request that its client gave up
_BODY_SECONDS = 60


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class _ResponseWatcher:
    """Passes a response on, and notes its status and its end."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status = 500  # unless the route answers
        self.is_complete = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
        elif not message.get("more_body"):
            self.is_complete = True
        await self._send(message)


class Admission:
    """ASGI middleware. A route gets the request's body as `request.state.content`."""

    def __init__(
        self, app: ASGIApp, settings: ServeSettings, key: str, metrics: Metrics, routes: Collection[str]
    ) -> None:
        self._app = app
        self._settings = settings
        self._key = key
        self._metrics = metrics
        self._routes = routes
        self._open_requests = 0
        metrics.open_requests.set_function(lambda: self._open_requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == HEALTH:
            await self._app(scope, receive, send)
            return
        start = time.monotonic()
        response = _ResponseWatcher(send)
        try:
            self._check_access(Headers(scope=scope))
            if scope["path"] == METRICS:  # It must answer most of all when the queue is full.
                await self._app(scope, receive, response)
            else:
                await self._serve_within_limits(scope, receive, response)
        except ApiError as error:
            await error.response()(scope, receive, response)
        except ClientDisconnect:
            response.status = _CLIENT_LEFT
        finally:
            route = scope["path"] if scope["path"] in self._routes else "other"  # A client must not name a label.
            self._metrics.count_request(route, response.status, time.monotonic() - start)

    def _check_access(self, headers: Headers) -> None:
        if self._key:
            scheme, _, given_key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given_key.strip().encode(), self._key.encode()):
                message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
                raise ApiError(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})
            return
        # A web page can make a browser send requests to loopback, either outright or by pointing its own name there.
        urls = [f"//{host}" for host in headers.getlist("host")] + headers.getlist("origin")
        if not all(map(_is_loopback_url, urls)):
            message = f"With no key, the server answers only at a loopback address. Start it with {KEY_VARIABLE} set."
            raise ApiError(403, "forbidden_host", message)

    async def _serve_within_limits(self, scope: Scope, receive: Receive, response: _ResponseWatcher) -> None:
        if self._open_requests >= self._settings.max_requests:
            message = f"The server has {self._open_requests:,} requests open. Try again shortly."
            raise ApiError(429, "queue_full", message, {"Retry-After": "1"})
        self._open_requests += 1
        try:
            request = Request(scope, receive)
            request.state.content = await self._read_body(request)
            await self._serve_until_client_leaves(scope, receive, response)
        finally:
            self._open_requests -= 1

    async def _read_body(self, request: Request) -> bytes:
        limit = self._settings.max_body_bytes
        too_large = ApiError(413, "body_too_large", f"The body is over the limit of {limit:,} bytes.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        content = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for part in request.stream():
                    content += part
                    if len(content) > limit:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, "body_timeout", f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
        return bytes(content)

    async def _serve_until_client_leaves(self, scope: Scope, receive: Receive, response: _ResponseWatcher) -> None:
        """Run the route, and cancel it if the client leaves first. That closes the route's request to the upstream."""
        route = asyncio.ensure_future(self._app(scope, receive, response))
        departure = asyncio.ensure_future(receive())  # After the body, the only message is that the exchange is over.
        try:
            await asyncio.wait([route, departure], return_when=asyncio.FIRST_COMPLETED)
            if route.done() or response.is_complete:
                await route
                return
            route.cancel()
            await asyncio.wait([route])
            raise ClientDisconnect
        finally:
            route.cancel()
            departure.cancel()


def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
