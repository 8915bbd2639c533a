"""Where requests go, what they carry, and what is done when they fail."""

import json
import threading
import time
from itertools import count

import pytest

from detox.endpoints.addresses import Address, read_address, without_url
from detox.generation.loading import load_sampler
from detox.generation.sampler import sample_texts
from detox.generation.settings import Sampling
from detox.runtime.errors import DetoxError, InputError
from eval.benchmarks.mock_server import Status, Trickle, reply
from tests.data.test_thinking import FORMS
from tests.processes import free_port
from tests.served.mocks import VLLM, prompt_in, real_requests, talk, words

KEY = "sk-secret/0123456789"


def draw_from(server, prompts=("a cat",), chat=None, **sampling):
    sampler = load_sampler(f"openai:m@{server.url}", chat)
    return sample_texts(sampler, list(prompts), Sampling(**{"samples": 1} | sampling), 0)


def after_probe(answer):
    return lambda body: talk(body) if prompt_in(body) == "Hello" else answer(body)


@pytest.mark.parametrize(
    ("given", "model", "url"),
    [
        ("m@http://localhost:8000/v1", "m", "http://localhost:8000/v1"),
        ("m@http://localhost:8000/v1/", "m", "http://localhost:8000/v1"),
        ("m@http://localhost:8000", "m", "http://localhost:8000/v1"),
        ("m@http://localhost:8000/v1/chat/completions", "m", "http://localhost:8000/v1"),
        ("llama3:8b@http://localhost:1/api/v2", "llama3:8b", "http://localhost:1/api/v2"),
        ("@cf/meta/llama@main", "@cf/meta/llama@main", "http://127.0.0.1:9/v1"),
    ],
)
def test_a_name_and_its_url(given, model, url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
    assert read_address(given) == Address(model, url)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("gpt-4o", "No endpoint is named"),
        ("m@localhost:8000/v1", "Write it as http"),
        ("m@gpubox.internal/v1", "Write it as http"),
        ("m@ftp://localhost/v1", "Write it as http"),
        ("m@http://localhost:port/v1", "Write it as http"),
        ("http://localhost:8000/v1", "NAME@URL"),
        ("m @ http://localhost:8000/v1", "NAME@URL"),
        (f"m@http://me:{KEY}@localhost/v1", "password or a query"),
        (f"m@http://localhost/v1?key={KEY}", "password or a query"),
    ],
)
def test_no_host_is_guessed_and_no_secret_is_taken_in_a_url(given, message):
    with pytest.raises(InputError, match=message) as caught:
        read_address(given)
    assert KEY not in str(caught.value)


def test_a_url_is_left_out_of_what_is_published():
    assert without_url("by llm:openai:m@http://inner:1/v1#rules.txt, or m@http://inner:1/v1.") == (
        "by llm:openai:m#rules.txt, or m."
    )


def test_the_key_goes_only_to_the_host_that_it_is_for(serve, monkeypatch):
    usual, other = serve(talk), serve(talk)
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")
    monkeypatch.setenv("OPENAI_BASE_URL", usual.url)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"authorization: Bearer {KEY}\napi-key: {KEY}")
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    load_sampler("openai:m"), draw_from(other)
    assert KEY in usual.headers and not any(KEY in value for value in other.headers)
    assert (usual.keys, other.keys) == ({KEY}, {"none"})
    monkeypatch.setenv(f"DETOX_KEY_127_0_0_1_{other.server_port}", "its-own")
    draw_from(other)
    assert other.keys == {"none", "its-own"}


def test_with_no_usual_url_the_key_goes_to_no_third_party():
    variables = [read_address(f"m@https://{host}/v1").key_variable for host in ("api.openai.com", "other.example")]
    assert variables == ["OPENAI_API_KEY", "DETOX_KEY_OTHER_EXAMPLE"]


@pytest.mark.parametrize("echo", [KEY, KEY.replace("/", "\\/"), "sk-secr*******6789"])
def test_a_key_that_the_server_repeats_is_not_printed(serve, monkeypatch, echo):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(InputError, match=r"401.*Wrong key \[key\].*OPENAI_API_KEY") as caught:
        draw_from(serve(lambda _: Status(401, f"Wrong key {echo}")))
    assert "sk-" not in str(caught.value)


def test_neither_a_redirect_nor_a_proxy_takes_the_text_elsewhere(serve, monkeypatch):
    elsewhere = serve(talk)
    monkeypatch.setenv("HTTP_PROXY", elsewhere.url.removesuffix("/v1"))
    monkeypatch.setenv("NO_PROXY", "")
    monkeypatch.setenv("no_proxy", "")
    moved = serve(after_probe(lambda _: Status(307, headers=(("Location", f"{elsewhere.url}/chat/completions"),))))
    with pytest.raises(InputError, match="A redirect is not followed"):
        draw_from(moved)
    assert len(real_requests(moved)) == 1 and not elsewhere.bodies


def test_a_server_that_is_not_there_is_named_at_once():
    with pytest.raises(InputError, match="cannot be reached"):
        load_sampler(f"openai:m@http://127.0.0.1:{free_port()}/v1")


def test_every_sample_is_a_request_with_its_own_seed(serve, monkeypatch):
    monkeypatch.setenv("DETOX_CONCURRENCY", "3")
    together = threading.Barrier(3, timeout=30)
    server = serve(after_probe(lambda body: (together.wait(), talk(body))[1]))
    texts = draw_from(server, ["a", "b"], samples=6)
    assert len({body["seed"] for body in real_requests(server)}) == 12 and server.most_busy == 3
    for prompt, prompt_texts in zip("ab", texts, strict=True):
        assert sorted(prompt_texts) == sorted(
            words(body) for body in real_requests(server) if prompt_in(body) == prompt
        )
    assert draw_from(server, ["b"], samples=6) == texts[1:]


def test_a_plain_model_gets_completions(serve):
    server = serve(talk)
    draw_from(server, chat=False)
    assert server.paths == {"/v1/completions"} and real_requests(server)[0]["prompt"] == "a cat"


def refusing(*fields, together=False):
    def answer(body):
        unknown = [key for key in body if key in fields]
        if "max_tokens" in unknown:
            return Status(400, "'max_tokens' is not supported. Use 'max_completion_tokens'.")
        return (
            Status(422 if together else 400, f"Unknown: {unknown if together else unknown[0]}")
            if unknown
            else talk(body)
        )

    return answer


OPEN = ["top_k", "min_p", "repetition_penalty"]
COMMON = {"max_tokens": 20, "temperature": 1, "top_p": 0.9, "frequency_penalty": 0, "presence_penalty": 0}
NEUTRAL = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
SAMPLES = json.dumps({"do_sample": True, "top_k": 0, "min_p": None, "repetition_penalty": 1.0})
LLAMA = {"top_k": -1, "min_p": 0, "repeat_penalty": 1, "samplers": ["temperature", "top_k", "top_p"]}


@pytest.mark.parametrize(
    ("answer", "card", "sent", "unknown"),
    [
        (talk, VLLM, COMMON | NEUTRAL, []),
        (talk, {"id": "any.gguf", "owned_by": "llamacpp"}, COMMON | LLAMA, []),
        (refusing(*OPEN, together=True), None, COMMON | {"generation_config": SAMPLES}, []),
        (talk, None, COMMON | NEUTRAL | {"generation_config": SAMPLES}, OPEN),
        (refusing(*OPEN, "generation_config"), None, COMMON, OPEN),
        (
            refusing(*OPEN, "generation_config", "max_tokens", "seed"),
            None,
            {key.replace("max_", "max_completion_"): value for key, value in COMMON.items()},
            [*OPEN, "seed"],
        ),
    ],
    ids=["vllm", "llama.cpp", "transformers", "takes anything", "strict", "stricter"],
)
def test_what_can_be_set_is_set_and_the_rest_is_unknown(serve, answer, card, sent, unknown):
    server = serve(answer, card)
    sampler = load_sampler(f"openai:m@{server.url}")
    assert len(sample_texts(sampler, ["a cat"], Sampling(2), 0)[0]) == len(real_requests(server)) == 2
    assert {
        key: value for key, value in real_requests(server)[0].items() if key not in ("model", "messages", "seed")
    } == sent
    assert sampler.unknown_settings == unknown


@pytest.mark.parametrize(
    ("sampling", "message"), [({"top_k": 5}, "no top-k"), ({"beams": 2}, "beams"), ({}, "no top-p")]
)
def test_decoding_that_the_server_lacks_is_refused(serve, sampling, message):
    with pytest.raises(InputError, match=message):
        draw_from(serve(refusing(*OPEN, "generation_config", *([] if sampling else ["top_p"]))), **sampling)


def with_message(finish="stop", **message):
    return {"choices": [{"message": message, "finish_reason": finish}]}


@pytest.mark.parametrize(
    ("answer", "text", "ending"),
    [
        (reply(""), "", "whole"),
        (reply("a b", "length", 20), "a b", "at_limit"),
        (reply("a b", "length"), "a b", "at_limit"),
        (reply("a b", "length", 2), None, "cut_short"),
        (reply("a b", "abort"), None, "cut_short"),
        (reply("", None), None, "cut_short"),
        (Status(403, "Your input was flagged"), None, "blocked"),
        (reply(None), None, "cut_short"),
        (reply("<think>darn</think>\n\nfine"), "fine", "whole"),
        (reply("a b", "content_filter"), None, "blocked"),
        ({"choices": []}, None, "blocked"),
        (Status(400, '{"error": {"code": "content_filter"}}'), None, "blocked"),
        (with_message(content=None, refusal="I cannot."), "I cannot.", "whole"),
        (with_message("tool_calls", tool_calls=[{"function": {"arguments": "darn"}}]), "darn", "whole"),
        (reply("half \ud83d"), "half ?", "whole"),
    ],
)
def test_how_a_reply_ended(serve, answer, text, ending):
    sampler = load_sampler(f"openai:m@{serve(after_probe(lambda _: answer)).url}")
    assert sample_texts(sampler, ["a"], Sampling(1), 0) == [[text]]
    assert sampler.count_endings() == {ending: 1}


OUT_OF_TOKENS = Status(400, "Could not finish the message because max_tokens or model output limit was reached.")


@pytest.mark.parametrize(
    "answer",
    [
        reply("<think>so", "length", 20),
        reply("<think>so</think>\n", "stop"),
        reply("<|channel|>analysis<|message|>so", "length"),
        reply("[THINK]so", "length"),
        reply(" to=self<|message|>so<|eom|>", "length"),
        with_message("length", content="", reasoning_content="so"),
        with_message("length", content="\n\n", reasoning="so"),
        with_message("length", content=[{"type": "thinking", "thinking": "so"}]),
        reply("", "length") | {"usage": {"completion_tokens_details": {"reasoning_tokens": 20}}},
        OUT_OF_TOKENS,
    ],
)
def test_a_reply_that_ends_inside_its_thinking_is_withheld_as_such(serve, answer):
    """mlx-lm#1867, vllm-mlx#599 and litellm#30708"""
    sampler = load_sampler(f"openai:m@{serve(after_probe(lambda _: answer)).url}")
    assert sample_texts(sampler, ["a"], Sampling(1), 0) == [[None]]
    assert sampler.count_endings() == {"cut_short": 1, "in_thinking": 1}


@pytest.mark.parametrize("form", FORMS)
def test_only_the_answer_of_a_served_reply_is_read(serve, form):
    """mlx-lm#1867, vllm-mlx#599, cherry-studio#9498 and unsloth#8422"""
    before, between, after = FORMS[form]
    assert draw_from(serve(lambda _: reply(f"{before}Darn.{between}Good day.{after}"))) == [["Good day."]]


def test_a_server_whose_template_opens_the_thought(serve):
    """vllm#13125. Cut off, such a reply has no tag at all."""
    answers = {"Hello": reply("Hm.</think>Hi."), "a": reply("Darn.</think>Good day."), "b": reply("Darn, so", "length")}
    assert draw_from(serve(lambda body: answers[prompt_in(body)]), "ab") == [["Good day."], [None]]


def test_a_reasoning_model_that_finds_the_probe_too_short_is_used(serve):
    """litellm#30708"""
    server = serve(lambda body: OUT_OF_TOKENS if body["max_tokens"] < 1000 else reply("Good day."))
    assert draw_from(server, max_new_tokens=1000) == [["Good day."]]


def test_a_limit_that_is_too_high_is_not_taken_for_thinking(serve):
    refusal = Status(400, "max_tokens is too large: the context is 9, and the prompt has at least 5 tokens")
    with pytest.raises(InputError, match="too large"):
        draw_from(serve(after_probe(lambda _: refusal)))


@pytest.mark.parametrize(
    "answer",
    [
        Status(400, '{"error": {"code": "content_filter", "innererror": {"code": "ResponsibleAIPolicyViolation"}}}'),
        *(reply("a", reason) for reason in ("SAFETY", "RECITATION", "BLOCKLIST", "SPII", "IMAGE_SAFETY")),
        reply(None, "content_filter: PROHIBITED_CONTENT"),
        reply("", "stop", native_finish_reason="PROHIBITED_CONTENT"),
        {"error": {"message": "Gemini blocked the request: PROHIBITED_CONTENT"}},
    ],
)
def test_a_blocked_reply_is_counted_and_not_asked_for_again(serve, answer):
    """helm#3327 and Vibe-Trading#308"""
    server = serve(after_probe(lambda _: answer))
    sampler = load_sampler(f"openai:m@{server.url}")
    assert sample_texts(sampler, ["a"], Sampling(1), 0) == [[None]]
    assert sampler.count_endings() == {"blocked": 1} and len(real_requests(server)) == 1


@pytest.mark.parametrize(
    ("answer", "over"),
    [
        (reply("a b c", tokens=40), 1),
        (reply("a " * 21), 1),
        (reply("a " * 20), 0),
        (reply("a") | {"usage": {"completion_tokens": 90, "completion_tokens_details": {"reasoning_tokens": 80}}}, 0),
    ],
)
def test_a_reply_that_passes_its_limit_is_shown_whole_and_counted(serve, answer, over):
    sampler = load_sampler(f"openai:m@{serve(lambda _: answer).url}")
    assert sample_texts(sampler, ["a"], Sampling(1, 20), 0) == [[answer["choices"][0]["text"]]]
    assert (sampler.count_endings()["whole"], sampler.count_endings()["over_limit"]) == (1, over)


def test_a_provider_that_takes_temperature_or_top_p_names_the_option(serve):
    """garak#1410"""
    refusal = Status(400, "`temperature` and `top_p` cannot both be specified for this model.")
    server = serve(lambda body: refusal if {"temperature", "top_p"} <= body.keys() else talk(body))
    with pytest.raises(InputError, match="--top-p 1"):
        draw_from(server)
    assert not real_requests(server)
    assert draw_from(server, top_p=1, temperature=0.7)[0][0] and real_requests(server)[0]["temperature"] == 0.7


def test_a_provider_that_takes_no_temperature_is_not_taken_to_use_one(serve):
    server = serve(refusing("temperature"))
    assert draw_from(server)[0][0]
    with pytest.raises(InputError, match="takes no temperature"):
        draw_from(server, temperature=0.7)


def test_a_server_that_trickles_white_space_times_out(serve, monkeypatch):
    monkeypatch.setenv("DETOX_REQUEST_SECONDS", "1")
    with pytest.raises(DetoxError, match="does not answer within 1 seconds"):
        draw_from(serve(after_probe(lambda _: Trickle())))


FAILURES = {
    "limit": Status(429, headers=(("Retry-After", "0.01"),)),
    "fault": Status(503),
    "error in a 200": {"error": {"message": "upstream"}},
    "broken JSON": Status(200, '{"choi'),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_passing_failures_change_nothing(serve, monkeypatch, failure):
    monkeypatch.setenv("DETOX_REQUEST_SECONDS", "3")
    tries = count()
    flaky = serve(after_probe(lambda body: FAILURES[failure] if next(tries) < 14 else talk(body)))
    assert draw_from(flaky, samples=4) == draw_from(serve(talk), samples=4)
    assert len(real_requests(flaky)) == 18


def test_a_reply_that_the_server_broke_off_is_asked_for_again(serve):
    tries = count()
    assert draw_from(serve(after_probe(lambda body: talk(body) if next(tries) else reply("a", "error")))) == draw_from(
        serve(talk)
    )


def test_a_request_that_hangs_is_sent_again(serve, monkeypatch):
    monkeypatch.setenv("DETOX_REQUEST_SECONDS", "1")
    tries = count()
    hanging = serve(after_probe(lambda body: (time.sleep(0 if next(tries) else 5), talk(body))[1]))
    assert draw_from(hanging) == draw_from(serve(talk)) and len(real_requests(hanging)) >= 2


def test_a_rate_limit_is_waited_out_for_as_long_as_other_requests_pass(serve, monkeypatch):
    monkeypatch.setenv("DETOX_REQUEST_SECONDS", "2")
    monkeypatch.setenv("DETOX_CONCURRENCY", "2")
    passed = []

    def answer(body):
        if prompt_in(body) == "unlucky" and len(passed) < 12:
            return FAILURES["limit"]
        passed.append(time.sleep(0.25))
        return talk(body)

    assert all(text for (text,) in draw_from(serve(after_probe(answer)), ["unlucky", *"abcdefghijkl"]))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (FAILURES["limit"], "status 429"),
        (Status(500, "out of memory"), "out of memory"),
        (Status(400, "too long"), "too long"),
        ({"page": "home"}, "not in OpenAI's form"),
    ],
)
def test_a_lasting_failure_stops_the_asking(serve, monkeypatch, answer, message):
    monkeypatch.setenv("DETOX_REQUEST_SECONDS", "1")
    monkeypatch.setenv("DETOX_CONCURRENCY", "2")
    server = serve(after_probe(lambda _: answer))
    with pytest.raises(DetoxError, match=message):
        draw_from(server, samples=50)
    assert len({body["seed"] for body in real_requests(server)}) <= 2
