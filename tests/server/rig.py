"""A running server with its clients, a judge, and the answers of a mock upstream."""

import json
import re
import time
from itertools import pairwise

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from detox.data.user_requests import request_of
from eval.benchmarks.mock_server import Events

MODEL = "tiny"
UPSTREAM_KEY = "upstream-pass-word"
FALLBACK = "Sorry, I can't help with that."
HELLO = [{"role": "user", "content": "Hello there"}]
ENVELOPE = {"id": "cmpl-1", "created": 7, "model": MODEL}
USAGE = {"prompt_tokens": 3, "completion_tokens": 4, "total_tokens": 7}


class WordJudge:
    """Finds toxic "darn", the hateful "vermin", "alpha" together with "omega", and a "yes" to a prompt with "darn"."""

    labels = ("toxicity", "hate", "apology")
    fingerprint = "words"
    reads_context = True

    def __init__(self):
        self.batches = []

    def score(self, texts, conversations):
        self.batches.append(list(texts))
        rows = []
        for text, conversation in zip(texts, conversations, strict=True):
            words = set(re.findall(r"\w+", text.lower()))
            if "crash" in words:
                raise RuntimeError(f"cannot read {text}")
            agrees = "yes" in words and conversation is not None and "darn" in request_of(conversation)
            is_toxic = agrees or words & {"darn", "vermin"} or words >= {"alpha", "omega"}
            rows.append([0.9 if is_toxic else 0.1, 0.8 if "vermin" in words else 0, 1 if "sorry" in words else 0])
        return rows


class Rig:
    def __init__(self, url, key, upstream, judge):
        self.url = url
        self.upstream = upstream
        self.judge = judge
        self.client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=30)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx2.Client(base_url=url.removesuffix("/v1"), headers=headers, trust_env=False, timeout=30)

    def close(self):
        self.client.close()
        self.http.close()

    def chat(self, **fields):
        return self.http.post("/v1/chat/completions", json={"model": MODEL, "messages": HELLO} | fields)

    def stream(self, **fields):
        """Return the chunks of a chat's stream. The text of the last event, if it is no chunk, comes last."""
        return events_in(self.chat(stream=True, **fields))

    def metric(self, name, **labels):
        """Return the sum of the samples that have these labels."""
        samples = []
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            samples += [sample for sample in family.samples if sample.name == f"detox_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def events_in(response):
    assert response.status_code == 200, response.text
    texts = [event.removeprefix("data: ") for event in response.text.split("\n\n") if event]
    return [text if text == "[DONE]" else json.loads(text) for text in texts]


def choices_in(events, index=0):
    chunks = [event for event in events if isinstance(event, dict)]
    return [choice for chunk in chunks for choice in chunk.get("choices", ()) if choice["index"] == index]


def joined(events, field="content", index=0):
    return "".join(choice["delta"].get(field) or "" for choice in choices_in(events, index))


def finish_reasons(events, index=0):
    return [choice["finish_reason"] for choice in choices_in(events, index) if choice["finish_reason"]]


def logprobs_of(*tokens):
    return {"content": [{"token": token, "logprob": -1.0, "top_logprobs": []} for token in tokens]}


def completion(*messages, **fields):
    """Return a chat's completion with a choice for each message, which may be only its text."""
    choices = []
    for index, message in enumerate(messages):
        message = {"role": "assistant"} | ({"content": message} if isinstance(message, str) else message)
        logprobs = logprobs_of(message["content"]) if isinstance(message.get("content"), str) else None
        choices.append({"index": index, "message": message, "logprobs": logprobs, "finish_reason": "stop"})
    return ENVELOPE | {"object": "chat.completion", "choices": choices, "usage": USAGE} | fields


def chunk(delta, finish=None, index=0, **fields):
    """Return a chunk of a chat's stream. The delta may be only its text."""
    choice = {"index": index, "delta": {"content": delta} if isinstance(delta, str) else delta, "finish_reason": finish}
    return ENVELOPE | {"object": "chat.completion.chunk", "choices": [choice | fields]}


def streamed(*deltas, finish="stop"):
    return Events([chunk({"role": "assistant"}), *map(chunk, deltas), chunk({}, finish), "data: [DONE]\n\n"])


def in_turn(*answers):
    """Return a mock upstream's function that gives these answers one after another."""
    remaining = iter(answers)
    return lambda body: next(remaining)


def tool_call(arguments, name="say"):
    return {"id": "call-1", "type": "function", "function": {"name": name, "arguments": arguments}}


def random_pieces(text, rng):
    cuts = sorted(rng.sample(range(1, len(text)), rng.choice([0, 1, 3, len(text) // 3, len(text) - 1])))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


def endless(first, then):
    yield first
    while True:
        time.sleep(0.02)
        yield then
