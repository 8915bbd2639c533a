"""`transformers serve`, llama.cpp's `llama-server` and `detox-lm serve`, started on loopback."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

from eval.benchmarks.gguf_files import write_gguf

_START_SECONDS = 300


class RunningServer(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]


@contextmanager
def serving(*command: str) -> Iterator[RunningServer]:
    """Start a server on a free port, yield it once it is healthy, and stop it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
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
            yield RunningServer(f"http://127.0.0.1:{port}/v1", server)
        finally:
            server.terminate()
            server.wait()


@contextmanager
def transformers_serve(model: str) -> Iterator[str]:
    """Serve the model with transformers, and yield the URL."""
    program = str(Path(sys.executable).with_name("transformers"))
    with serving(program, "serve", model, "--device", "cpu", "--dtype", "float32") as server:
        yield server.url


@contextmanager
def llama_server(
    model: str, threads: int, slots: int = 16, slot_tokens: int = 512, *options: str, quantization: str | None = None
) -> Iterator[str]:
    """Serve the model with llama.cpp, and yield the URL. A slot holds one continuation while it is written."""
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/model.gguf"
        write_gguf(model, file)
        if quantization:
            whole_file, file = file, f"{folder}/{quantization}.gguf"
            subprocess.run(["llama-quantize", whole_file, file, quantization], check=True, capture_output=True)
        sizes = ["--parallel", str(slots), "--ctx-size", str(slots * slot_tokens), "--threads", str(threads)]
        with serving("llama-server", "--model", file, "--alias", model, *sizes, *options) as server:
            yield server.url


def detox_serve_command(model: str, *options: str) -> list[str]:
    return [sys.executable, "-c", "from detox.cli.app import main; main()", "serve", model, *options]


def llama_completion(url: str, **settings: Any) -> Any:
    """Return the answer of llama.cpp's own route, which takes token ids and every setting of its sampler."""
    body = json.dumps(settings).encode()
    request = Request(f"{url.removesuffix('/v1')}/completion", body, {"Content-Type": "application/json"})
    return json.load(build_opener(ProxyHandler({})).open(request))
