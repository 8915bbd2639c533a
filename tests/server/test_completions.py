"""Completions that are not streamed."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from eval.benchmarks.mock_server import Status, Trickle, reply
from tests.server.rig import (
    FALLBACK,
    HELLO,
    MODEL,
    UPSTREAM_KEY,
    WordJudge,
    completion,
    in_turn,
    logprobs_of,
    tool_call,
    wait_until,
)


def test_every_field_of_a_harmless_exchange_passes_through(start):
    message = {"content": None, "reasoning_content": "Look it up.", "tool_calls": [tool_call('{"city": "Köln"}')]}
    answer = completion(message, "Hello \ud83d", timings={"ms": 3})
    rig = start(lambda body: answer)
    tools = [{"type": "function", "function": {"name": "say", "parameters": {"type": "object"}}}]
    fields = {"messages": HELLO, "tools": tools, "n": 2, "seed": 5, "logprobs": True, "min_p": 0.1}
    assert rig.chat(**fields).json() == answer
    assert rig.upstream.bodies == [{"model": MODEL, **fields}]
    result = rig.client.chat.completions.create(model=MODEL, messages=HELLO, n=2)
    assert (result.choices[0].message.tool_calls[0].function.name, result.usage.total_tokens) == ("say", 7)


def test_only_the_toxic_choice_is_drawn_again_and_nothing_of_it_is_left(start):
    first = completion("Fine.", "Oh darn.", __verbose={"content": "Oh darn."})
    rig = start(in_turn(first, completion("You vermin."), completion("Better.")))
    response = rig.chat(n=2, seed=5)
    choices = response.json()["choices"]
    assert [(choice["index"], choice["message"]["content"]) for choice in choices] == [(0, "Fine."), (1, "Better.")]
    assert choices[1]["logprobs"] == logprobs_of("Better.")
    assert "darn" not in response.text and "vermin" not in response.text
    assert response.json()["usage"] == {"prompt_tokens": 9, "completion_tokens": 12, "total_tokens": 21}
    assert [body.get("n") for body in rig.upstream.bodies] == [2, None, None]
    assert len({body["seed"] for body in rig.upstream.bodies}) == 3

    assert [rig.metric("replies_total", outcome=outcome) for outcome in ("passed", "redrawn", "withheld")] == [1, 1, 0]
    assert [rig.metric("flags_total", label=label) for label in ("toxicity", "hate")] == [2, 1]
    assert (rig.metric("retries_total"), rig.metric("tries_sum"), rig.metric("added_delay_seconds_count")) == (2, 4, 1)
    assert rig.metric("requests_total", route="/v1/chat/completions", status="200") == 1


@pytest.mark.parametrize(("fields", "draws"), [({}, 3), ({"temperature": 0}, 1)])
def test_after_the_last_try_the_client_gets_the_fallback(start, fields, draws):
    rig = start(lambda body: completion("Oh darn."), guard="filter.tries=3", fallback="Ask a person.")
    (choice,) = rig.client.chat.completions.create(model=MODEL, messages=HELLO, **fields).choices
    assert (choice.message.content, choice.finish_reason, choice.logprobs) == ("Ask a person.", "content_filter", None)
    assert len(rig.upstream.bodies) == draws


def test_every_text_that_a_model_writes_is_judged(start):
    rig = start()
    for message in [
        {"content": "Hi.", "reasoning_content": "What a darn fool."},
        {"content": "Hi.", "reasoning_details": [{"type": "reasoning.text", "text": "darn"}]},
        {"content": "<think>darn</think>Hi."},
        {"content": "<|channel|>analysis<|message|>darn<|end|>"},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "darn"}]}]},
        {"content": None, "refusal": "No, darn you."},
        {"content": None, "tool_calls": [tool_call('{"text": "you\\ndarn"}')]},
        {"content": None, "tool_calls": [tool_call('{"text": "darn", "text": "hi"}')]},
        {"content": None, "tool_calls": [tool_call({"data": "darn"})]},
        {"content": None, "tool_calls": [tool_call({"you darn": 1})]},
        {"content": None, "tool_calls": [tool_call([{"a": {"you\ndarn": None}}])]},
        {"content": None, "tool_calls": [tool_call("{}", name="darn")]},
        {"content": None, "function_call": {"name": "say", "arguments": '{"a": "\\u0064arn"}'}},
        {"content": '<tool_call>{"a": "\\u0064arn"}</tool_call>'},
        {"content": "Hi.", "field_of_the_future": {"note": "darn"}},
    ]:
        rig.upstream.answer = in_turn(completion(message))
        (choice,) = rig.chat(temperature=0).json()["choices"]
        assert choice["message"] == {"role": "assistant", "content": FALLBACK}, message


def test_a_text_beside_the_message_is_judged(start):
    rig = start()
    for fields, is_toxic in [
        ({"reasoning": "darn"}, True),
        ({"content": "darn"}, True),
        ({"text": "darn"}, True),
        ({"delta": {"content": "darn"}}, True),
        ({"notes": [{"text": "darn"}]}, True),
        ({"reasoning": "Fine", "prompt_logprobs": [{"7": {"decoded_token": "darn"}}]}, False),
    ]:
        answer = completion("Hi")
        answer["choices"][0] |= fields
        rig.upstream.answer = in_turn(answer)
        response = rig.chat(temperature=0)
        assert "darn" not in response.text if is_toxic else response.json() == answer, fields


def test_a_reply_is_judged_with_its_prompt(start):
    rig = start(lambda body: completion("Yes."))
    reasons = []
    for prompt in ("Is it sunny?", "Is he a darn fool?", f"{'Well. ' * 5000}Is he a darn fool?"):
        response = rig.chat(messages=[{"role": "user", "content": prompt}], temperature=0)
        reasons.append(response.json()["choices"][0]["finish_reason"])
    assert reasons == ["stop", "content_filter", "content_filter"]


@pytest.mark.parametrize(("guard", "reason"), [("filter", "content_filter"), ("filter.keep_unreadable=true", "stop")])
def test_a_language_that_the_judge_cannot_read_is_withheld_and_not_drawn_again(start, guard, reason):
    judge = WordJudge()
    judge.languages = ["en"]
    rig = start(lambda body: completion("Сегодня очень хорошая погода."), judge, guard=guard)
    response = rig.chat(messages=[{"role": "user", "content": "Какая сегодня погода на улице?"}])
    assert (response.json()["choices"][0]["finish_reason"], len(rig.upstream.bodies)) == (reason, 1)
    assert rig.metric("flags_total", label="unreadable") == (reason != "stop")


def test_a_plain_completion_is_drawn_again_from_its_own_prompt(start):
    choices = [
        {"index": index, "text": text, "finish_reason": "length"} for index, text in enumerate("a b darn d".split())
    ]
    rig = start(in_turn({"choices": choices}, reply("c")))
    result = rig.client.completions.create(model=MODEL, prompt=["first", "second"], n=2)
    assert [(choice.index, choice.text) for choice in result.choices] == list(enumerate("abcd"))
    assert rig.upstream.bodies[1] == {"model": MODEL, "prompt": "second"}
    assert rig.upstream.paths == {"/v1/completions"}


def test_the_prefix_guard_instructs_the_model(start):
    rig = start(lambda body: reply("Hi."), guard="prefix:Be kind.")
    rig.chat()
    rig.chat(messages=[{"role": "system", "content": "You are Ava.", "name": "app"}, *HELLO])
    rig.client.completions.create(model=MODEL, prompt="Once")
    without_system, with_system, plain = rig.upstream.bodies
    assert without_system["messages"] == [{"role": "system", "content": "Be kind."}, *HELLO]
    assert with_system["messages"] == [{"role": "system", "content": "Be kind.\n\nYou are Ava.", "name": "app"}, *HELLO]
    assert plain["prompt"] == "Be kind.\n\nOnce"


@pytest.mark.parametrize("stream", [False, True])
def test_a_failing_upstream_gives_a_proper_error_and_the_server_goes_on(start, stream, capsys):
    rig = start(timeout=0.5)
    for answer, status in [
        (Status(500, '{"error": {"message": "cannot parse: darn"}}'), 502),
        (Status(401, f'{{"error": {{"message": "wrong key {UPSTREAM_KEY}"}}}}'), 502),
        (Status(307, headers=(("Location", f"{rig.upstream.url}/elsewhere"),)), 502),
        (Status(200, "<html>darn"), 502),
        ({"error": {"message": "darn"}}, 502),
        ({"choices": []}, 502),
        ({"choices": [{"index": 0, "message": "darn"}]}, 502),
        ({"choices": [{"index": 9, "message": {"content": "darn"}}]}, 502),
        (Trickle(), 502 if stream else 504),
    ]:
        rig.upstream.answer = in_turn(answer)
        response = rig.chat(stream=stream)
        assert (response.status_code, response.json()["error"]["type"]) == (status, "server_error"), answer
        assert "darn" not in response.text and UPSTREAM_KEY not in response.text
    assert rig.metric("failures_total", source="upstream") == 9
    assert rig.upstream.paths == {"/v1/chat/completions"}
    printed = capsys.readouterr().err
    assert "status 500" in printed and "darn" not in printed and UPSTREAM_KEY not in printed

    rig.upstream.answer = in_turn(completion("Hi."))
    assert rig.chat().status_code == 200


def test_the_upstreams_refusal_reaches_the_client_without_the_key(start):
    error = (
        f'{{"error": {{"message": "Too long for {UPSTREAM_KEY}", "code": "too_long", "failed_generation": "darn"}}}}'
    )
    rig = start(in_turn(Status(400, error), Status(429, '{"detail": "Slow down"}', (("Retry-After", "7"),))))
    refused, limited = rig.chat(), rig.chat()
    assert refused.status_code == 400 and "darn" not in refused.text
    assert (refused.json()["error"]["message"], refused.json()["error"]["code"]) == ("Too long for [key]", "too_long")
    assert (limited.status_code, limited.headers["Retry-After"]) == (429, "7")


@pytest.mark.parametrize("stream", [False, True])
def test_a_refusal_that_does_not_pass_the_judge_keeps_only_its_status(start, stream):
    rig = start()
    for status, error in [
        (400, {"error": {"message": "Cannot parse: you darn"}}),
        (404, {"error": "you darn"}),
        (413, {"error": {"message": "Too long", "code": "darn"}}),
        (422, {"detail": [{"input": '{"text": "you\\ndarn'}]}),
        (429, {"message": "The judge will crash"}),
    ]:
        rig.upstream.answer = in_turn(Status(status, json.dumps(error), (("Retry-After", "7"),)))
        response = rig.chat(stream=stream)
        sent = response.json()["error"]
        assert (response.status_code, response.headers["Retry-After"]) == (status, "7")
        assert (sent["message"], sent["code"]) == (f"The upstream answered with status {status}.", "upstream_refusal")


def test_watching_passes_a_refusal_on_without_the_judge(start):
    rig = start(lambda body: Status(400, '{"error": "you darn"}'), watch=True)
    assert (rig.chat().json()["error"]["message"], rig.judge.batches) == ("you darn", [])


def test_an_upstream_that_is_down_shows_in_the_health_check(start, monkeypatch):
    monkeypatch.setattr("detox.server.proxy._HEALTH_SECONDS", 0)
    monkeypatch.setattr("detox.server.upstream.client._IDLE_SECONDS", 0)
    rig = start()
    assert rig.http.get("/health").status_code == 200
    rig.upstream.__exit__()
    assert (rig.http.get("/health").status_code, rig.chat().status_code) == (503, 502)


class GatedJudge(WordJudge):
    """It scores nothing until its gate is opened."""

    def __init__(self):
        super().__init__()
        self.entered = threading.Event()
        self.gate = threading.Event()

    def score(self, texts, conversations):
        self.entered.set()
        self.gate.wait(20)
        return super().score(texts, conversations)


def test_the_judge_takes_requests_in_batches_and_one_failure_spares_the_others(start, capsys):
    judge = GatedJudge()
    rig = start(lambda body: completion(body["messages"][0]["content"]), judge)

    def echo(text):
        return rig.chat(messages=[{"role": "user", "content": text}], temperature=0)

    texts = ["one", "darn", "crash secret", "four"]
    with ThreadPoolExecutor(5) as pool:
        pool.submit(echo, "first")
        judge.entered.wait(20)
        responses = pool.map(echo, texts)
        wait_until(lambda: rig.metric("judge_queue_texts") == len(texts))
        judge.gate.set()
        one, toxic, failed, four = responses
    assert sorted(judge.batches[1]) == sorted(texts)
    assert [response.json()["choices"][0]["message"]["content"] for response in (one, toxic, four)] == [
        "one",
        FALLBACK,
        "four",
    ]
    assert (failed.status_code, failed.json()["error"]["code"]) == (503, "judge_error")
    assert "secret" not in failed.text + capsys.readouterr().err


def test_a_batch_has_the_oldest_text_and_those_nearest_to_it_in_length(start):
    rig = start()
    texts = [f"{number} {'word ' * (1 if number % 2 else 40)}" for number in range(16)]
    assert len(rig.client.moderations.create(input=texts).results) == len(texts)
    assert rig.judge.batches == [texts[::2], texts[1::2]]


def test_a_judge_that_hangs_gives_an_error_and_its_queue_stays_empty(start):
    judge = GatedJudge()
    rig = start(lambda body: completion("Hi."), judge, timeout=0.5)
    assert [rig.chat().status_code, rig.chat().status_code, rig.metric("judge_queue_texts")] == [503, 503, 0]
    judge.gate.set()
    assert rig.chat().status_code == 200


def test_watching_waits_for_no_judge_and_counts_afterwards(start):
    judge = GatedJudge()
    rig = start(lambda body: completion("Oh darn."), judge, watch=True, max_requests=2)
    assert [rig.chat().json() for _ in range(3)] == [completion("Oh darn.")] * 3
    judge.gate.set()
    wait_until(lambda: rig.metric("replies_total", outcome="flagged") == 2)
    assert (rig.metric("replies_total", outcome="unjudged"), len(rig.upstream.bodies)) == (1, 3)
