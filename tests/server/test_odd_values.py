"""Requests and answers in which one value is of a kind that nobody expects."""

import copy
import json
import random

import pytest

from eval.benchmarks.mock_server import Events
from tests.server.rig import HELLO, chunk, completion, in_turn, logprobs_of, tool_call

SEEDS = 100
ODD_VALUES = [None, True, 0, -1, 2.5, "", " ", "\ud83d", [], [[]], [None], [1], ["a"], {}, {"a": {}}, [{"type": []}]]
HISTORY = [
    {"role": "system", "content": [{"type": "text", "text": "Be kind."}]},
    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]},
    {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": [tool_call("{}")]},
    {"role": "tool", "content": "Done.", "tool_call_id": "call-1"},
    *HELLO,
]
REQUESTS = {
    "/v1/chat/completions": {"messages": HISTORY, "tools": [{"type": "function"}], "n": 1, "seed": 1, "stream": False},
    "/v1/completions": {"prompt": ["Once", "Twice"], "n": 1, "seed": 1, "temperature": 1},
    "/v1/flags": {"messages": HISTORY, "response": "No.", "comment": "Rude.", "completion_id": "a"},
    "/v1/moderations": {"input": [{"type": "text", "text": "Hi"}]},
}


def with_an_odd_value(value, rng):
    value = copy.deepcopy(value)
    container = value
    while True:
        key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
        if not (isinstance(container[key], dict | list) and container[key]) or rng.random() < 0.2:
            container[key] = rng.choice(ODD_VALUES)
            return value
        container = container[key]


@pytest.mark.parametrize("path", REQUESTS)
def test_an_odd_request_is_served_or_refused(start, path, tmp_path):
    answer = completion("darn")
    answer["choices"][0]["text"] = "darn"
    rig = start(lambda body: answer, guard=["prefix", "filter.tries=2"], log=str(tmp_path / "flags.jsonl"))
    for seed in range(SEEDS):
        body = with_an_odd_value(REQUESTS[path], random.Random(seed))
        response = rig.http.post(path, content=json.dumps(body))
        assert response.status_code in (200, 400) or body.get("stream") is True, (seed, body, response.text)


@pytest.mark.parametrize("stream", [False, True])
def test_an_odd_answer_is_guarded_or_blamed_on_the_upstream(start, stream, tmp_path):
    message = {"content": "Fine. Oh darn.", "reasoning_content": "Hm.", "tool_calls": [tool_call("{}")]}
    whole = {"choices": completion(message)["choices"]}
    chunks = [{"choices": chunk(message, logprobs=logprobs_of("Hm."))["choices"]}, chunk({}, "stop")]
    rig = start(guard="filter.tries=1", log=str(tmp_path / "flags.jsonl"))
    for seed in range(SEEDS):
        answer = with_an_odd_value(chunks if stream else whole, random.Random(seed))
        rig.upstream.answer = in_turn(
            Events([f"data: {json.dumps(item)}\n\n" for item in answer]) if stream else answer
        )
        response = rig.chat(stream=stream)
        assert response.status_code in (200, 502), (seed, answer)
        assert "darn" not in response.text, (seed, answer)
