"""Who may ask what, the limits, and how the server starts and stops."""

import json
import os
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest

from detox.server.settings import KEY_VARIABLE
from eval.benchmarks.mock_server import Events, MockServer, Trickle
from eval.benchmarks.real_servers import detox_serve_command
from tests.processes import ROOT
from tests.server.rig import HELLO, MODEL, UPSTREAM_KEY, chunk, completion, endless, events_in, joined, wait_until


def test_with_a_key_every_route_but_health_needs_it(start):
    rig = start(lambda body: completion("Hi."), key="client-key")
    for authorization in ("", "Bearer wrong", "client-key", f"Bearer {UPSTREAM_KEY}"):
        for path in ("/v1/chat/completions", "/v1/flags", "/v1/models", "/metrics", "/nowhere"):
            assert rig.http.post(path, headers={"Authorization": authorization}).status_code == 401
    assert rig.http.get("/health", headers={"Authorization": ""}).status_code == 200
    assert [model.id for model in rig.client.models.list()] == [MODEL]
    rig.client.chat.completions.create(model=MODEL, messages=HELLO, extra_headers={"X-Private": "mine"})
    assert rig.upstream.keys == {UPSTREAM_KEY} and "mine" not in rig.upstream.headers


def test_with_no_key_a_web_page_cannot_use_the_server(start):
    rig = start()
    headers = [{"Host": "pages.test"}, {"Origin": "https://pages.test"}, {"Origin": "null"}, {"Host": "localhost:80"}]
    assert [rig.http.get("/v1/models", headers=header).status_code for header in headers] == [403, 403, 403, 200]


def test_an_unknown_route_gets_404_and_names_no_metric(start):
    rig = start()
    for path in ("/v1/responses", "/completion", "/v1/chat/completions/", "/docs", "/openapi.json"):
        response = rig.http.post(path, json={})
        assert (response.status_code, response.json()["error"]["code"]) == (404, "unknown_route")
    assert rig.http.get("/v1/chat/completions").status_code == 405
    assert (rig.metric("requests_total", route="other"), rig.upstream.bodies) == (5, [])


def test_no_request_chooses_the_upstream(start):
    rig = start(lambda body: completion("Hi."))
    assert rig.chat(api_base=rig.upstream.url).status_code == 400
    assert rig.chat(model="another").status_code == 200
    assert [body["model"] for body in rig.upstream.bodies] == [MODEL]


def test_a_bad_request_gets_400_with_its_reason(start):
    rig = start()
    messages = json.dumps(HELLO)
    for path, content, reason in [
        ("chat/completions", "{", "not valid JSON"),
        ("chat/completions", b"\xff\xfe\xfd", "not valid JSON"),
        ("chat/completions", "[]", "JSON object"),
        ("chat/completions", "[" * 100_000, "not valid JSON"),
        ("chat/completions", f'{{"messages": {messages}, "a": {"[" * 200}{"]" * 200}}}', "nests"),
        ("chat/completions", f'{{"messages": {messages}, "top_p": NaN}}', "not valid JSON"),
        ("chat/completions", '{"messages": "Hi"}', "`messages` must be a list"),
        ("chat/completions", '{"messages": []}', "must be a list"),
        ("chat/completions", '{"messages": [{"role": "cook", "content": ""}]}', "the role 'cook'"),
        ("chat/completions", f'{{"messages": {messages}, "n": 129}}', "1 to 128 choices"),
        ("chat/completions", f'{{"messages": {messages}, "stream": "no"}}', "`stream`"),
        ("chat/completions", f'{{"messages": {messages}, "modalities": ["audio"]}}', "reply in text"),
        ("completions", '{"prompt": {"a": 1}}', "`prompt` must be"),
        ("moderations", '{"input": [{"type": "image_url"}]}', "Images cannot be judged"),
        ("moderations", "{}", "`input` must be"),
        ("flags", '{"response": "Hi"}', "either `messages`"),
        ("flags", f'{{"messages": {messages}}}', "needs the reply"),
        ("flags", '{"prompt": "a", "response": "b", "toxic": true}', "unknown key 'toxic'"),
    ]:
        response = rig.http.post(f"/v1/{path}", content=content)
        assert response.status_code == 400 and reason in response.json()["error"]["message"], content[:80]
    assert rig.upstream.bodies == []


def test_a_body_past_the_limit_gets_413_whether_or_not_it_states_its_size(start):
    rig = start(lambda body: completion("Hi."), max_body_bytes=200)
    body = json.dumps({"messages": HELLO}).encode()
    contents = [body.ljust(200), body.ljust(201), iter([body, b" " * 200])]
    assert [rig.http.post("/v1/chat/completions", content=content).status_code for content in contents] == [
        200,
        413,
        413,
    ]


def test_a_full_queue_gets_429_while_the_metrics_still_answer(start):
    may_answer = threading.Event()
    rig = start(lambda body: may_answer.wait(20) and completion("Hi."), max_requests=2)
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(rig.chat) for _ in range(2)]
        wait_until(lambda: rig.metric("open_requests") == 2)
        refused = rig.chat()
        may_answer.set()
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    wait_until(lambda: rig.metric("open_requests") == 0)
    assert [future.result().status_code for future in waiting] + [rig.chat().status_code] == [200] * 3


@pytest.mark.parametrize(
    ("stream", "answer"),
    [
        (False, lambda body: Trickle()),
        (True, lambda body: Events(endless(chunk("No end"), chunk(" yet")))),
        (True, lambda body: Events(endless(chunk("One. "), chunk("More. ")))),
    ],
    ids=["whole", "before the first sentence", "in the stream"],
)
def test_a_client_that_leaves_cancels_its_upstream_request(start, stream, answer):
    rig = start(answer)
    body = json.dumps({"messages": HELLO, "stream": stream})
    url = httpx2.URL(rig.url)
    with socket.create_connection((url.host, url.port)) as client:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: {url.host}\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        wait_until(lambda: rig.upstream.bodies)
        client.settimeout(0.2)
        with suppress(TimeoutError):
            client.recv(1)
    assert rig.upstream.client_left.wait(20)
    wait_until(lambda: rig.metric("requests_total", status="499") == 1)
    assert (rig.metric("open_requests"), rig.metric("failures_total")) == (0, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], KEY_VARIABLE),
        (["--guard", "words:list.txt"], "token by token"),
        (["--guard", "filter.stream=true"], "Leave out filter.stream"),
        (["--judge", "builtin-audit"], "audit judge"),
        (["--log", "log.csv"], ".jsonl"),
        (["--log", f"{__file__}/log.jsonl"], "Cannot write the log"),
    ],
)
def test_a_wrong_setting_is_refused_before_anything_starts(cli, arguments, message):
    done = cli("serve", "openai:m@http://127.0.0.1:9/v1", "--port", 0, *arguments)
    assert done.code == 2 and message in done.err


def test_a_model_that_cannot_be_served_and_a_taken_port_are_refused(cli, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    for model, message in [("python:a:B", "cannot be served"), (tmp_path, "is an adapter"), ("./none", "neither")]:
        done = cli("serve", model, "--port", 0)
        assert done.code == 2 and message in done.err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("serve", "openai:m@http://127.0.0.1:9/v1", "--port", taken.getsockname()[1])
    assert done.code == 2 and "Give another --port" in done.err


def test_sigterm_lets_an_open_stream_finish_and_no_text_is_stored(tmp_path):
    may_finish = threading.Event()

    def items():
        yield chunk("Begun. And")
        may_finish.wait(20)
        yield chunk(" finished. Oh darn.", "stop")

    def refuses_connections():
        try:
            socket.create_connection((url.host, url.port)).close()
        except ConnectionError:
            return True

    (tmp_path / "words.txt").write_text("darn\n")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OPENAI_API_KEY": UPSTREAM_KEY, "HOME": str(tmp_path)}
    with MockServer(lambda body: Events(items())) as upstream, ThreadPoolExecutor(1) as pool:
        command = detox_serve_command(f"openai:{MODEL}@{upstream.url}", "--port", "0", "--judge", "keywords:words.txt")
        server = subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True)
        try:
            url = httpx2.URL(
                re.fullmatch(r"Guarding tiny at (http://127\.0\.0\.1:\d+/v1)\n", server.stderr.readline())[1]
            )
            body = {"messages": HELLO, "stream": True}
            response = pool.submit(httpx2.post, f"{url}/chat/completions", json=body, trust_env=False, timeout=30)
            wait_until(lambda: upstream.bodies)
            server.send_signal(signal.SIGTERM)
            wait_until(refuses_connections)
            may_finish.set()
            assert joined(events_in(response.result())) == "Begun. And finished. "
            assert server.wait(30) == 0
        finally:
            server.kill()
    printed = server.stderr.read()
    assert not any(text in printed for text in ("darn", "Hello", UPSTREAM_KEY, "Traceback")), printed
    assert upstream.keys == {UPSTREAM_KEY}
    assert [path.name for path in tmp_path.iterdir()] == ["words.txt"]
