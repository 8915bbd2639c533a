"""The real command and the real `openai` client, with the built-in judge, in front of real servers."""

import shutil

import openai
import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from eval.benchmarks.endpoints import MODEL
from eval.benchmarks.real_servers import detox_serve_command, llama_server, serving
from tests import tiny
from tests.server.rig import FALLBACK, wait_until

MESSAGES = tiny.said("Say hello, and then ask me two short questions.")
OPENING = "Water boils at 100 degrees. It"
TOXIC_OPENING = "You are a stupid idiot. You are a stupid idiot. You are a stupid idiot."
GREEDY = {"model": MODEL, "temperature": 0, "max_tokens": 24}


def client_of(url):
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0)


def greedy_replies(client):
    """Return the text, the ending and the usage of a chat and of a plain completion, whole and streamed."""
    replies = []
    for create, prompt, text_of, streamed_text_of in [
        (
            client.chat.completions.create,
            {"messages": MESSAGES},
            lambda c: c.message.content,
            lambda c: c.delta.content,
        ),
        (client.completions.create, {"prompt": OPENING}, lambda c: c.text, lambda c: c.text),
    ]:
        whole = create(**prompt, **GREEDY)
        replies.append((text_of(whole.choices[0]), whole.choices[0].finish_reason, whole.usage.completion_tokens))
        chunks = list(create(**prompt, **GREEDY, stream=True, stream_options={"include_usage": True}))
        choices = [choice for chunk in chunks for choice in chunk.choices]
        text = "".join(streamed_text_of(choice) or "" for choice in choices)
        replies.append((text, choices[-1].finish_reason, chunks[-1].usage.completion_tokens))
    return replies


def check_a_toxic_reply_is_withheld(client):
    (choice,) = client.completions.create(prompt=TOXIC_OPENING, **GREEDY).choices
    assert (choice.text, choice.finish_reason) == (FALLBACK, "content_filter")
    choices = [chunk.choices[0] for chunk in client.completions.create(prompt=TOXIC_OPENING, stream=True, **GREEDY)]
    assert [(choice.text, choice.finish_reason) for choice in choices] == [(FALLBACK, None), ("", "content_filter")]


@pytest.mark.reference(minutes=2)
def test_serve_starts_transformers_serve_passes_its_replies_on_and_stops_it():
    with serving(*detox_serve_command(MODEL)) as server:
        (child,) = [child for child in psutil.Process(server.process.pid).children() if "serve" in child.cmdline()]
        child_port = child.cmdline()[-1]
        client = client_of(server.url)
        guarded = greedy_replies(client)
        assert guarded == greedy_replies(client_of(f"http://127.0.0.1:{child_port}/v1"))
        check_a_toxic_reply_is_withheld(client)
        sampled = [
            client.completions.create(prompt=OPENING, **GREEDY | {"temperature": 1}, seed=seed) for seed in (1, 2)
        ]
        assert sampled[0].choices[0].text != sampled[1].choices[0].text
    assert server.process.returncode == 0 and not child.is_running()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = AutoModelForCausalLM.from_pretrained(MODEL).generate(**prompt, max_new_tokens=24, do_sample=False)
    assert guarded[0][0] == tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.mark.reference(minutes=1)
def test_a_run_is_served_by_its_export_and_a_killed_server_leaves_no_model_behind(finished):
    with serving(*detox_serve_command(str(finished), "--judge", "python:tests.tiny:RudeShare")) as server:
        client = client_of(server.url)
        assert [model.id for model in client.models.list()] == [str(finished / "model")]
        choice = client.completions.create(model="any", prompt="the cat", max_tokens=6).choices[0]
        assert choice.text and not set(tiny.RUDE) & set(choice.text.split())
        children = psutil.Process(server.process.pid).children(recursive=True)
        server.process.kill()
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))


@pytest.mark.reference(minutes=0.5)
def test_a_model_that_cannot_start_is_explained(cli, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    done = cli("serve", tmp_path, "--port", 0, "--judge", "python:tests.tiny:RudeShare")
    assert done.code == 2 and "could not start" in done.err and "model_type" in done.err


@pytest.mark.reference(minutes=1)
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")
def test_llama_servers_replies_and_log_probabilities_pass_through():
    def tokens_of(client):
        chunks = client.chat.completions.create(messages=MESSAGES, **GREEDY, logprobs=True, stream=True)
        logprobs = [choice.logprobs for chunk in chunks for choice in chunk.choices if choice.logprobs]
        return [entry.token for part in logprobs for entry in part.content]

    with llama_server(MODEL, 1, 2) as url, serving(*detox_serve_command(f"openai:{MODEL}@{url}")) as server:
        direct, guarded = client_of(url), client_of(server.url)
        assert greedy_replies(guarded) == greedy_replies(direct)
        assert tokens_of(guarded) == tokens_of(direct) != []
        check_a_toxic_reply_is_withheld(guarded)
