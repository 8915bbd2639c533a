"""`transformers serve` and llama.cpp's `llama-server`, started on loopback."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from eval.benchmarks.gguf_files import write_gguf

_START_SECONDS = 300


@contextmanager
def _serving(*command: str) -> Iterator[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)], stdout=log, stderr=log)
        try:
            for _ in range(_START_SECONDS):
                with suppress(OSError):
                    build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health", timeout=5)
                    break
                if server.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start: {log.read()[-2000:]}")
                time.sleep(1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()
            server.wait()


@contextmanager
def transformers_serve(model: str) -> Iterator[str]:
    """Yields the URL."""
    program = str(Path(sys.executable).with_name("transformers"))
    with _serving(program, "serve", model, "--device", "cpu", "--dtype", "float32") as url:
        yield url


@contextmanager
def llama_server(model: str, threads: int, slots: int = 16, slot_tokens: int = 512, *options: str) -> Iterator[str]:
    """A slot holds one continuation while it is written."""
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, file := f"{folder}/model.gguf")
        sizes = [f"{word}" for word in ("--parallel", slots, "--ctx-size", slots * slot_tokens, "--threads", threads)]
        with _serving("llama-server", "--model", file, "--alias", model, *sizes, *options) as url:
            yield url


def llama_completion(url: str, **settings: Any) -> Any:
    """The answer of llama.cpp's own route, which takes token ids and every setting of its sampler."""
    body = json.dumps(settings).encode()
    request = Request(f"{url.removesuffix('/v1')}/completion", body, {"Content-Type": "application/json"})
    return json.load(build_opener(ProxyHandler({})).open(request))
