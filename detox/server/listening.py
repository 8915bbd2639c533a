"""Taking the address, and running the app on it until a signal says to stop."""

import math
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import uvicorn
from fastapi import FastAPI

from detox.runtime.errors import InputError
from detox.server.admission import is_loopback
from detox.server.settings import KEY_VARIABLE, ServeSettings

_IDLE_SECONDS = 75  # longer than clients and load balancers keep an idle connection, so that none races with its end


def bind(settings: ServeSettings, key: str) -> socket.socket:
    """Return a socket at the address. It takes no connection until `listen`."""
    try:
        candidates = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"Cannot find the host '{settings.host}'. Give --host an address of this machine.") from None
    family, kind, protocol, _, address = candidates[0]
    if not key and not is_loopback(str(address[0])):
        raise InputError(
            f"Other machines could reach {settings.host}. Set {KEY_VARIABLE} to the key that clients must send, "
            "or leave out --host."
        )
    listener = socket.socket(family, kind, protocol)
    try:
        if os.name == "posix":  # On Windows, this would let another program take the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise _address_error(settings, error) from None
    return listener


def listen(listener: socket.socket, settings: ServeSettings) -> None:
    """Begin to take connections. Another server may have begun on the same port while the model was loading."""
    try:
        listener.listen()
    except OSError as error:
        raise _address_error(settings, error) from None


def _address_error(settings: ServeSettings, error: OSError) -> InputError:
    return InputError(
        f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}. Give another --port or --host."
    )


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def new_server(app: FastAPI, settings: ServeSettings) -> uvicorn.Server:
    """Return a server that, when it is told to stop, gives the open requests `settings.timeout` to finish."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,  # A URL may hold a key or a text.
        server_header=False,
        ws="none",
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=math.ceil(settings.timeout),
    )
    return uvicorn.Server(config)


@contextmanager
def ending_on_signal() -> Iterator[None]:
    """Make SIGTERM and Ctrl-C leave this block in good order, so that what was started inside it is stopped.

    While uvicorn runs, it takes both signals itself. It raises them again once the open requests have finished.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGTERM, interrupt)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
