"""How many replies `detox-lm serve` checks in a second, how much delay it adds, and how it lasts.

python -m eval.benchmarks.serving DATA > eval/results/speed/serving.json

A mock upstream answers at once, with the assistant's distinct replies in `chat/service` and `chat/dialogues`. Each
request holds the conversation before its reply. `serve`, with `builtin-context`, and the plain route of
`plain_route.py`, with `hf:unitary/toxic-bert`, get the same requests in alternating rounds. Each has one thread on the
same core, and the clients and the mock run elsewhere. The added delay is a request's time, less the median time of the
same requests to the mock alone. Then `serve` takes requests, a tenth of them streamed, until it has had `--requests`.
It needs Linux.
"""

import argparse
import json
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from detox.data.answers import answers_in
from detox.data.conversations import Conversation
from detox.data.formats.layouts import content_of
from detox.data.rows import ReadOptions
from detox.data.sources import read_splits
from detox.runtime.console import note
from eval.benchmarks.measure import publish
from eval.benchmarks.mock_server import Body, Events, MockServer
from eval.benchmarks.real_servers import RunningServer, detox_serve_command, serving

CLIENTS = 32
PLAIN_JUDGE = "hf:unitary/toxic-bert"
_ROUTE = "/v1/chat/completions"
_STREAMED_EVERY = 10
_MEMORY_EVERY = 2000  # requests


class Traffic:
    """The requests, and the mock's answers. A request's seed is the number of its reply."""

    def __init__(self, data: Path) -> None:
        options = ReadOptions()
        messages_by_reply = {}
        for name in ("service", "dialogues"):
            splits = read_splits(str(data / "chat" / name), lambda row: content_of(row, options), options)
            for conversation in (content for split in splits.values() for content in split):
                for answer in answers_in(conversation):
                    if answer.text and answer.prompt:
                        messages_by_reply[answer.text] = Conversation.of(answer.prompt).as_json()["messages"]
        self.exchanges = sorted(messages_by_reply.items())
        random.Random(0).shuffle(self.exchanges)
        self._next_number = 0

    def requests(self, count: int, streamed_every: int | None = None) -> list[Body]:
        """Return requests whose replies no earlier request has had."""
        numbers = range(self._next_number, self._next_number + count)
        self._next_number += count
        requests = []
        for number in numbers:
            _, messages = self.exchanges[number % len(self.exchanges)]
            is_streamed = streamed_every is not None and number % streamed_every == 0
            requests.append({"model": "mock", "messages": messages, "seed": number, "stream": is_streamed})
        return requests

    def answer(self, body: Body) -> Body | Events:
        repetition, index = divmod(body["seed"], len(self.exchanges))
        text, _ = self.exchanges[index]
        if repetition:  # The data has run out, and a number keeps the reply distinct.
            text += f" (Ticket {body['seed']})"
        if not body["stream"]:
            message = {"role": "assistant", "content": text}
            return {"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}
        deltas = [{"index": 0, "delta": {"content": f"{word} "}} for word in text.split(" ")]
        ending = {"index": 0, "delta": {}, "finish_reason": "stop"}
        return Events([*({"choices": [choice]} for choice in (*deltas, ending)), "data: [DONE]\n\n"])


class Load(NamedTuple):
    seconds: float
    latencies: list[float]  # to the whole reply, or to a stream's first event
    filtered: int  # the replies that ended with `content_filter`


def send_all(url: str, requests: Sequence[Body], clients: int) -> Load:
    """Send the requests from several clients, each of which waits for one answer before it sends the next."""
    contents = iter([json.dumps(request).encode() for request in requests])

    def run_client(_: int) -> list[tuple[float, bool]]:
        connection = HTTPConnection(urlsplit(url).netloc)
        results = []
        for content in contents:
            start = time.perf_counter()
            connection.request("POST", _ROUTE, content, {"Content-Type": "application/json"})
            response = connection.getresponse()
            first_line = response.readline()
            latency = time.perf_counter() - start
            answer = first_line + response.read()
            if response.status != 200 or b'{"error"' in answer:
                raise RuntimeError(f"{url} answered with status {response.status}: {answer[-300:]!r}")
            results.append((latency, b'"content_filter"' in answer))
        connection.close()
        return results

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        results = [result for client in pool.map(run_client, range(clients)) for result in client]
    seconds = time.perf_counter() - start
    return Load(seconds, [latency for latency, _ in results], sum(is_filtered for _, is_filtered in results))


class Guarded:
    """`detox-lm serve`, with a count of what its clients have sent and seen."""

    def __init__(self, server: RunningServer) -> None:
        self.server = server
        self.sent = 0
        self.filtered = 0

    def send_all(self, requests: Sequence[Body], clients: int = CLIENTS) -> Load:
        load = send_all(self.server.url, requests, clients)
        self.sent += len(requests)
        self.filtered += load.filtered
        return load

    def metrics(self) -> Counter[str]:
        """Return each sample of `/metrics`, under its name and the values of its labels."""
        connection = HTTPConnection(urlsplit(self.server.url).netloc)
        connection.request("GET", "/metrics")
        values: Any = Counter()
        for family in text_string_to_metric_families(connection.getresponse().read().decode()):
            for sample in family.samples:
                values[" ".join([sample.name.removeprefix("detox_"), *sample.labels.values()])] = sample.value
        connection.close()
        return values


def cpu_seconds(server: RunningServer) -> float:
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = map(int, fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def compare_speed(guarded: Guarded, plain: RunningServer, traffic: Traffic, rounds: int, size: int) -> dict[str, Any]:
    """Return the medians over the rounds. The ratio of processor time holds even where other programs take the core."""
    warm_up = traffic.requests(size)
    guarded.send_all(warm_up)
    send_all(plain.url, warm_up[: 2 * CLIENTS], CLIENTS)
    before = guarded.metrics()
    rows = []
    for _ in range(rounds):
        requests = traffic.requests(size)
        guarded_cpu, plain_cpu = cpu_seconds(guarded.server), cpu_seconds(plain)
        guarded_seconds = guarded.send_all(requests).seconds
        plain_seconds = send_all(plain.url, requests, CLIENTS).seconds
        guarded_cpu, plain_cpu = cpu_seconds(guarded.server) - guarded_cpu, cpu_seconds(plain) - plain_cpu
        rows.append(
            {
                "serve_replies_per_second": size / guarded_seconds,
                "plain_replies_per_second": size / plain_seconds,
                "ratio": plain_seconds / guarded_seconds,
                "serve_cpu_milliseconds": 1000 * guarded_cpu / size,
                "plain_cpu_milliseconds": 1000 * plain_cpu / size,
                "cpu_ratio": plain_cpu / guarded_cpu,
            }
        )
        note(json.dumps(rows[-1]))
    counts = guarded.metrics() - before
    return {name: round(median(row[name] for row in rows), 2) for name in rows[0]} | {
        "ratios": [round(row["ratio"], 2) for row in rows],
        "cpu_ratios": [round(row["cpu_ratio"], 2) for row in rows],
        "texts_per_batch": round(counts["judge_batch_texts_sum"] / counts["judge_batch_texts_count"], 1),
    }


def added_delay(guarded: Guarded, upstream_url: str, requests: Sequence[Body], clients: int) -> dict[str, Any]:
    alone = median(send_all(upstream_url, requests, clients).latencies)
    delays = 1000 * (np.array(guarded.send_all(requests, clients).latencies) - alone)
    return {
        "clients": clients,
        "streamed": requests[0]["stream"],
        "requests": len(requests),
        "median_milliseconds": round(np.median(delays)),
        "p99_milliseconds": round(np.percentile(delays, 99)),
    }


def endure(guarded: Guarded, upstream: MockServer, traffic: Traffic, total: int) -> list[dict[str, int]]:
    """Send requests until there have been `total`, and return the server's resident memory along the way."""
    memory = []
    while guarded.sent < total:
        count = min(_MEMORY_EVERY - guarded.sent % _MEMORY_EVERY, total - guarded.sent)
        guarded.send_all(traffic.requests(count, _STREAMED_EVERY))
        upstream.bodies.clear()
        mebibytes = round(guarded.metrics()["process_resident_memory_bytes"] / 2**20)
        memory.append({"requests": guarded.sent, "mebibytes": mebibytes})
        note(json.dumps(memory[-1]))
    return memory


def compare_counters(guarded: Guarded, upstream_requests: int) -> dict[str, Any]:
    """Return what the clients and the mock have counted, each beside what the server's counters give for it."""
    metrics = guarded.metrics()
    outcomes = {name: int(metrics[f"replies_total {name}"]) for name in ("passed", "redrawn", "withheld", "cut")}
    filtered = outcomes["withheld"] + outcomes["cut"]
    retries = int(metrics["retries_total"])
    flags = int(metrics["flags_total toxicity"] + metrics["flags_total unreadable"])
    pairs = {
        "requests": [guarded.sent, int(metrics[f"requests_total {_ROUTE} 200"])],
        "replies": [guarded.sent, sum(outcomes.values())],
        "filtered": [guarded.filtered, filtered],
        "upstream_requests": [upstream_requests, guarded.sent + retries],
        "rejected_draws": [upstream_requests - guarded.sent + guarded.filtered, flags],
        "open_requests": [0, int(metrics["open_requests"])],
    }
    return {"outcomes": outcomes, "seen_and_counted": pairs, "add_up": all(a == b for a, b in pairs.values())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--round-size", type=int, default=480)
    parser.add_argument("--requests", type=int, default=20_000)
    arguments = parser.parse_args()

    traffic = Traffic(arguments.data)
    *other_cores, server_core = sorted(os.sched_getaffinity(0))
    on_one_core = ["env", "OMP_NUM_THREADS=1", "taskset", "--cpu-list", str(server_core)]
    os.sched_setaffinity(0, other_cores or [server_core])
    guarded_draws = []

    def answer_guarded(body: Body) -> Body | Events:
        guarded_draws.append(body["seed"])
        return traffic.answer(body)

    with (
        MockServer(answer_guarded) as upstream,
        MockServer(traffic.answer) as other_upstream,
        serving(*on_one_core, *detox_serve_command(f"openai:mock@{upstream.url}")) as server,
    ):
        guarded = Guarded(server)
        plain_command = [sys.executable, "-m", "eval.benchmarks.plain_route", other_upstream.url, PLAIN_JUDGE]
        with serving(*on_one_core, *plain_command) as plain:
            speed = compare_speed(guarded, plain, traffic, arguments.rounds, arguments.round_size)
        delays = []
        for clients, streamed_every in ((CLIENTS, None), (CLIENTS, 1), (1, None), (1, 1)):
            requests = traffic.requests(arguments.round_size, streamed_every)
            delays.append(added_delay(guarded, other_upstream.url, requests, clients))
        memory = endure(guarded, upstream, traffic, arguments.requests)
        counters = compare_counters(guarded, len(guarded_draws))

    figures = {"clients": CLIENTS, "distinct_replies": len(traffic.exchanges), "speed": speed, "added_delay": delays}
    publish(figures | {"memory": memory, "counters": counters}, "fastapi", "uvicorn")


if __name__ == "__main__":
    main()
