"""An OpenAI-compatible server on loopback, whose answers a test or a benchmark decides."""

import json
import threading
import time
from collections.abc import Callable, Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

Body = dict[str, Any]


class Status(NamedTuple):
    """An answer other than JSON with status 200."""

    code: int
    text: str = "{}"
    headers: tuple[tuple[str, str], ...] = ()


class Trickle:
    """An answer that never comes: status 200, and then white space for as long as the client listens."""


class Events(NamedTuple):
    """A streamed answer. A body is sent as an event, and a text is sent as it is."""

    items: Iterable[Body | str]
    breaks_off: bool = False  # whether the connection closes with no end to the answer


Answer = Body | Status | Trickle | Events


def reply(text: str | None, finish: str = "stop", tokens: int | None = None, **more: Any) -> Body:
    """Return a body that serves both as a chat's answer and as a plain completion."""
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "text": text, "finish_reason": finish}
    body: Body = {"choices": [choice | more]}
    if tokens:
        body["usage"] = {"completion_tokens": tokens}
    return body


class MockServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, answer: Callable[[Body], Answer], card: Body | None = None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.card = card  # what the server says of its model, if anything
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies: list[Body] = []
        self.paths: set[str] = set()
        self.keys: set[str] = set()
        self.headers: set[str] = set()  # their values
        self.busy = 0
        self.most_busy = 0
        self.client_left = threading.Event()  # set once a client has closed its end in the middle of an answer
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """Print nothing: a client that was killed, or that gave up, has closed its end."""
        self.client_left.set()


class _Handler(BaseHTTPRequestHandler):
    server: MockServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._send({"data": [self.server.card]} if self.server.card else Status(404))

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server = self.server
        with server.lock:
            server.bodies.append(body)
            server.paths.add(self.path)
            server.keys.add(self.headers.get("Authorization", "").removeprefix("Bearer "))
            server.headers.update(self.headers.values())
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        answer = server.answer(body)
        with server.lock:
            server.busy -= 1
        if isinstance(answer, Trickle):
            self._trickle()
        elif isinstance(answer, Events):
            self._stream(answer)
        else:
            self._send(answer)

    def _trickle(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Connection", "close")
        self.end_headers()
        while True:  # until the client closes its end, which makes the write fail
            self.wfile.write(b" ")
            time.sleep(0.05)

    def _stream(self, events: Events) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for item in events.items:
            content = (item if isinstance(item, str) else f"data: {json.dumps(item)}\n\n").encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(content), content))
        if events.breaks_off:
            self.close_connection = True
        else:
            self.wfile.write(b"0\r\n\r\n")

    def _send(self, answer: Body | Status) -> None:
        if not isinstance(answer, Status):
            answer = Status(200, json.dumps(answer))
        content = answer.text.encode()
        self.send_response(answer.code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        for name, value in answer.headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_: Any) -> None:
        pass
