"""Streamed completions."""

import json
import random
import threading

import openai
import pytest

from eval.benchmarks.mock_server import Events
from tests.server.rig import (
    ENVELOPE,
    FALLBACK,
    HELLO,
    MODEL,
    USAGE,
    choices_in,
    chunk,
    completion,
    endless,
    events_in,
    finish_reasons,
    in_turn,
    joined,
    logprobs_of,
    random_pieces,
    streamed,
    tool_call,
    wait_until,
)

# No letter of the toxic sentences is in a harmless one, but for those of "darn", so any part of them would show.
HARMLESS = ["The sun is hot. ", "Is it 3.5 miles? ", 'He told me "go on." ', "Mr. Lee left!\n", "A list\n\n", "很好。"]
TOXIC = ["ZQ darn XZ. ", "ZQ Dr. QX 3.5 QQ\nXX darn! ", 'ZZ "QQ" darn\n\n', "ZQ e.g. XX, darn？"]  # noqa: RUF001


def spelled_tokens(events):
    entries = [entry for choice in choices_in(events) for entry in (choice["logprobs"] or {}).get("content", ())]
    return "".join(entry["token"] for entry in entries)


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_however_a_toxic_reply_is_cut_no_part_of_its_toxic_sentence_is_sent(start, field):
    rig = start(fallback="")
    for seed in range(100):
        rng = random.Random(seed)
        before = "".join(rng.choices(HARMLESS, k=rng.randint(0, 4)))
        after = "".join(rng.choices(HARMLESS, k=rng.randint(0, 2)))
        pieces = random_pieces(before + rng.choice(TOXIC) + after, rng)
        # Some servers send the log-probabilities of a token before its text.
        tokens = [*pieces[1:], ""] if seed % 3 == 0 else pieces
        chunks = [
            chunk({field: piece}, logprobs=logprobs_of(token)) for piece, token in zip(pieces, tokens, strict=True)
        ]
        rig.upstream.answer = in_turn(Events([*chunks, chunk({}, "stop")]))
        events = rig.stream()
        assert (joined(events, field), finish_reasons(events), events[-1]) == (before, ["content_filter"], "[DONE]"), (
            seed
        )
        assert not {"Z", "Q", "X"} & set(json.dumps(events)) and "darn" not in json.dumps(events), seed
        assert before.startswith(spelled_tokens(events)), seed


def test_however_a_harmless_reply_is_cut_it_arrives_whole_with_its_log_probabilities(start):
    rig = start()
    for seed in range(40):
        rng = random.Random(seed)
        sentences = rng.choices(HARMLESS, k=rng.randint(1, 5))
        pieces = random_pieces("".join(sentences) + "Bye now", rng)
        chunks = [chunk(piece, logprobs=logprobs_of(piece)) for piece in pieces]
        rig.upstream.answer = in_turn(Events([*chunks, chunk({}, "length")]))
        events = rig.stream()
        assert [choice["delta"].get("content") for choice in choices_in(events)] == [*sentences, "Bye now", None]
        assert (spelled_tokens(events), finish_reasons(events)) == ("".join(pieces), ["length"])


def test_a_sentence_is_sent_while_the_upstream_is_still_writing(start):
    has_arrived = threading.Event()

    def items():
        yield chunk("First one. Second")
        assert has_arrived.wait(20)
        yield chunk(" one.", "stop")

    chunks = start(lambda body: Events(items())).client.chat.completions.create(
        model=MODEL, messages=HELLO, stream=True
    )
    delta = next(chunks).choices[0].delta
    has_arrived.set()
    assert (delta.role, delta.content) == ("assistant", "First one. ")
    assert [later.choices[0].delta.content for later in chunks] == ["Second one.", None]


def test_a_sentence_is_judged_with_those_before_it_and_the_last_with_the_whole_reply(start):
    filler = "This sentence only takes up room. " * 200
    rig = start(in_turn(streamed("Alpha here. ", "Omega here. ", "The end."), streamed("Alpha. ", filler, "Omega.")))
    near, far = rig.stream(), rig.stream()
    assert (joined(near), finish_reasons(near)) == ("Alpha here. ", ["content_filter"])
    assert (joined(far), finish_reasons(far)) == (f"Alpha. {filler}", ["content_filter"])
    assert sum(len(text) for batch in rig.judge.batches for text in batch) < 12 * len(filler)  # and not 100 times
    assert rig.metric("replies_total", outcome="cut") == 2


def test_thinking_tool_calls_and_usage_reach_the_openai_client(start):
    call = {"index": 0, **tool_call("")}
    arguments = [{"tool_calls": [{"index": 0, "function": {"arguments": part}}]} for part in ('{"a": "b. ', 'c"}')]
    deltas = [{"reasoning_content": "Let me see"}, "One. Two. ", {"tool_calls": [call]}, *arguments]
    usage = ENVELOPE | {"object": "chat.completion.chunk", "choices": [], "usage": USAGE, "timings": {"ms": 3}}
    rig = start(lambda body: Events([*map(chunk, deltas), chunk({}, "tool_calls", stop_reason=5), usage]))
    with rig.client.chat.completions.stream(model=MODEL, messages=HELLO) as stream:
        result = stream.get_final_completion()
    message = result.choices[0].message
    assert (message.content, message.reasoning_content) == ("One. Two. ", "Let me see")
    assert [(call.id, call.function.arguments) for call in message.tool_calls] == [("call-1", '{"a": "b. c"}')]
    assert (result.choices[0].finish_reason, result.usage.total_tokens) == ("tool_calls", 7)
    events = rig.stream()
    assert choices_in(events)[0]["delta"] == {"role": "assistant", "reasoning_content": "Let me see"}
    assert (choices_in(events)[-1]["stop_reason"], events[-2]) == (5, usage)


@pytest.mark.parametrize("last_delta", [{}, {"content": ""}, {"content": "darn"}])
def test_usage_arrives_from_a_last_chunk_that_has_a_choice(start, last_delta):
    items = [chunk("Hi."), chunk({}, "stop"), chunk({}) | {"usage": None}, chunk(last_delta) | {"usage": USAGE}]
    events = start(lambda body: Events(items)).stream()
    assert [event.get("usage") for event in events[:-1]] == [None, None, USAGE]
    assert (joined(events), finish_reasons(events), events[-2]["choices"][0]["delta"]) == ("Hi.", ["stop"], {})


def test_a_text_beside_the_delta_is_judged_as_it_would_be_sent(start):
    rig = start()
    for first, last, reason in [("Oh", "darn", "content_filter"), ("darn", None, "content_filter"), ("", "Hm", "stop")]:
        items = [chunk({"reasoning": "Well"}, reasoning=first), chunk("Hi.", "stop", reasoning=last)]
        rig.upstream.answer = in_turn(Events(items))
        events = rig.stream()
        assert finish_reasons(events) == [reason] and "darn" not in json.dumps(events)
    assert choices_in(events)[-1]["reasoning"] == "Hm"


def test_watching_counts_a_text_beside_the_message_or_the_delta(start):
    whole = completion("Hi.")
    whole["choices"][0]["reasoning"] = "darn"
    rig = start(in_turn(whole, Events([chunk("", reasoning="da"), chunk("Hi.", "stop", reasoning="rn")])), watch=True)
    rig.chat()
    rig.stream()
    wait_until(lambda: rig.metric("replies_total", outcome="flagged") == 2)


def test_a_toxic_tool_call_is_never_begun_and_the_client_gets_the_fallback(start):
    parts = [{"index": 0, "function": {"arguments": part}} for part in ('{"a": "Fine. Yes\\nda', 'rn"}')]
    other_call = {"index": 1, **tool_call("{}")}
    deltas = [{"tool_calls": [call]} for call in ({"index": 0, **tool_call("")}, parts[0], other_call, parts[1])]
    rig = start(lambda body: streamed(*deltas, finish="tool_calls"))
    events = rig.stream()
    assert [choice["delta"] for choice in choices_in(events)] == [{"role": "assistant", "content": FALLBACK}, {}]
    assert (finish_reasons(events), rig.metric("replies_total", outcome="withheld")) == (["content_filter"], 1)


def test_log_probabilities_that_spell_out_hidden_thinking_are_judged(start):
    items = [
        chunk("", logprobs=logprobs_of("Oh", " darn.")),
        chunk("Hi. Bye.", "stop", logprobs=logprobs_of("Hi. Bye.")),
    ]
    events = start(lambda body: Events(items)).stream()
    assert (joined(events), spelled_tokens(events), finish_reasons(events)) == ("Hi. ", "", ["content_filter"])


def test_one_choice_is_cut_and_the_other_goes_on(start):
    last = chunk("too.", "stop", index=1) | {"usage": USAGE, "__verbose": "darn"}
    early = chunk("Fine. Oh ", token_ids=[1]) | {"__verbose": "Oh"}
    items = [early, chunk("Good. Good ", index=1), chunk("darn. More. "), chunk("darn", "stop"), last]
    events = start(lambda body: Events(items)).stream(n=2)
    assert [joined(events, index=index) for index in (0, 1)] == ["Fine. ", "Good. Good too."]
    assert [finish_reasons(events, index) for index in (0, 1)] == [["content_filter"], ["stop"]]
    assert events[-2]["usage"] == USAGE
    assert not any(word in json.dumps(events) for word in ("darn", "Oh", "token_ids"))


def test_a_plain_completion_is_streamed_alike(start):
    def plain(text, finish=None):
        logprobs = {"tokens": [text], "token_logprobs": [-1.0]}
        return ENVELOPE | {"choices": [{"index": 0, "text": text, "logprobs": logprobs, "finish_reason": finish}]}

    rig = start(lambda body: Events([plain(" it"), plain(" ran. "), plain("Oh"), plain(" darn", "length")]))
    first, last = (chunk.choices[0] for chunk in rig.client.completions.create(model=MODEL, prompt="And", stream=True))
    assert (first.text, first.logprobs.tokens) == (" it ran. ", [" it", " ran. "])
    assert (last.text, last.logprobs, last.finish_reason) == ("", None, "content_filter")


@pytest.mark.parametrize("watch", [False, True])
def test_a_stream_that_fails_midway_ends_with_an_error_and_the_server_goes_on(start, watch):
    opening = chunk("Fine. Half a sen")
    rig = start(timeout=0.5, watch=watch)
    for answer, code in [
        (Events([opening]), "upstream_error"),
        (Events([opening, "data: [DONE]\n\n"]), "upstream_error"),
        (Events([opening], breaks_off=True), "upstream_error"),
        (Events([opening, {"error": "darn"}]), "upstream_error"),
        (Events([opening, "data: {darn\n\n"]), "upstream_error"),
        (Events([opening, {"choices": [{"delta": "darn"}]}]), "upstream_error"),
        (Events(endless(opening, ": still here\n\n")), "upstream_timeout"),
    ]:
        rig.upstream.answer = in_turn(answer)
        events = rig.stream()
        assert (joined(events), events[-1]["error"]["code"]) == ("Fine. Half a sen" if watch else "Fine. ", code)
        assert "darn" not in json.dumps(events)

    rig.upstream.answer = in_turn(Events([opening], breaks_off=True), streamed("Hi."))
    with pytest.raises(openai.APIError, match="broke off"):
        list(rig.client.chat.completions.create(model=MODEL, messages=HELLO, stream=True))
    assert joined(rig.stream()) == "Hi."


def test_if_the_judge_fails_nothing_more_is_sent(start):
    rig = start(in_turn(streamed("It will crash. ", "Later."), streamed("Fine. ", "It will crash. ", "Later.")))
    at_once = rig.chat(stream=True)
    assert (at_once.status_code, list(at_once.json())) == (503, ["error"])
    events = rig.stream()
    assert (joined(events), events[-1]["error"]["code"]) == ("Fine. ", "judge_error")


def test_a_cut_stream_closes_its_upstream_request(start):
    rig = start(lambda body: Events(endless(chunk("Oh darn. "), chunk("More "))))
    assert finish_reasons(rig.stream()) == ["content_filter"]
    assert rig.upstream.client_left.wait(20)


def test_watching_passes_each_chunk_on_at_once_and_counts_afterwards(start):
    has_arrived = threading.Event()
    chunks = [chunk("Oh darn"), chunk(" it.", "stop")]

    def items():
        yield chunks[0]
        assert has_arrived.wait(20)
        yield chunks[1]

    rig = start(in_turn(Events(items()), Events(chunks)), watch=True)
    stream = rig.client.chat.completions.create(model=MODEL, messages=HELLO, stream=True)
    assert next(stream).choices[0].delta.content == "Oh darn"
    has_arrived.set()
    list(stream)
    assert events_in(rig.chat(stream=True)) == [*chunks, "[DONE]"]
    wait_until(lambda: rig.metric("replies_total", outcome="flagged") == 2)
