"""Starting `transformers serve` for a folder or a name on the Hub, and stopping it again."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress

import httpx2

from detox.endpoints.addresses import Address
from detox.models.loading import weights_folder
from detox.models.settings import ADAPTER_CONFIG_FILE, check_model_name
from detox.runtime.errors import InputError
from detox.server.settings import KEY_VARIABLE
from detox.server.upstream.client import UpstreamServer

_HOST = "127.0.0.1"
_POLL_SECONDS = 0.25
_STOP_SECONDS = 15
_QUOTED_LINES = 5
_PR_SET_PDEATHSIG = 1  # from prctl.h


class TransformersServe:
    """A `transformers serve` process on a free loopback port. It runs inside this context manager."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._weights = _servable_weights(name)
        self._port = _free_port()
        self._last_lines: deque[str] = deque(maxlen=_QUOTED_LINES)
        self.server = UpstreamServer(Address(self._weights, f"http://{_HOST}:{self._port}/v1"), is_transformers=True)

    def __enter__(self) -> "TransformersServe":
        command = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", self._weights]
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
        self._process = subprocess.Popen(
            [*command, "--host", _HOST, "--port", str(self._port)],
            env={name: value for name, value in os.environ.items() if name != KEY_VARIABLE},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # Ctrl-C must not stop it while requests are open.
            # If this process is killed, Linux stops the child, which would otherwise serve on with no guard.
            preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)) if prctl else None,
        )
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def wait_until_ready(self) -> None:
        """Return once the model has loaded. There is no time limit, since a download may take hours."""
        with httpx2.Client(trust_env=False) as client:
            while self._process.poll() is None:
                with suppress(httpx2.HTTPError):
                    if client.get(f"http://{_HOST}:{self._port}/health").status_code == 200:
                        return
                time.sleep(_POLL_SECONDS)
        self._reader.join(_STOP_SECONDS)
        output = "\n".join(self._last_lines)
        raise InputError(f"`transformers serve` could not start {self._name}. Its last lines were:\n{output}")

    def _read_output(self) -> None:
        """Keep the pipe from filling. The output is not shown, because an error in it may quote a request."""
        assert self._process.stdout
        for line in self._process.stdout:
            if line.strip():
                self._last_lines.append(line.rstrip()[:500])


def _servable_weights(name: str) -> str:
    """Return the name under which transformers finds the model. For a run, that is its export."""
    check_model_name(name)
    folder = weights_folder(name)
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        raise InputError(f"{name} is an adapter. Name its run, or a folder in which it is merged into its base.")
    return str(folder) if folder.is_dir() else name


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_HOST, 0))
        return probe.getsockname()[1]
