"""The server's routes. There are no others, so nothing reaches the upstream without passing the guards."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from detox.runtime.console import note
from detox.server.admission import HEALTH, METRICS, Admission
from detox.server.proxy import Proxy
from detox.server.wire import ApiError


def build_app(proxy: Proxy) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        if not await proxy.upstream.is_reachable():
            address = proxy.upstream.server.address
            note(f"Warning: {address.url} does not answer yet. Check the URL, and the key in {address.key_variable}.")
        yield
        await proxy.close()

    routes = {
        "/v1/chat/completions": ("POST", proxy.chat_completions),
        "/v1/completions": ("POST", proxy.completions),
        "/v1/moderations": ("POST", proxy.moderations),
        "/v1/flags": ("POST", proxy.flags),
        "/v1/models": ("GET", proxy.models),
        METRICS: ("GET", proxy.metrics_page),
        HEALTH: ("GET", proxy.health),
    }
    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    for path, (method, handler) in routes.items():
        app.add_api_route(path, handler, methods=[method])  # type: ignore[arg-type]
    app.add_exception_handler(ApiError, _error_response)
    app.add_exception_handler(HTTPException, _error_response)
    app.add_middleware(Admission, settings=proxy.settings, key=proxy.key, metrics=proxy.metrics, routes=tuple(routes))
    return app


async def _error_response(_: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    assert isinstance(error, HTTPException)
    if error.status_code == 404:
        return ApiError(404, "unknown_route", "This server has no such route.").response()
    return ApiError(error.status_code, "invalid_request", f"{error.detail}.", dict(error.headers or {})).response()
