"""Moderations, reports, the log, and the way from the log back into training."""

import csv
import errno
import json
import os
import re
import stat

import pytest
import yaml
from transformers import AutoModel

import detox
from detox.data.conversations import Conversation, Reply, Turn
from detox.data.sets.labelled import read_labelled
from detox.data.sets.prompts import read_prompts
from detox.runtime.errors import InputError
from detox.server.monitoring.log import check_writable
from eval.benchmarks.mock_server import reply
from tests import tiny
from tests.manual import page
from tests.server.rig import HELLO, MODEL, UPSTREAM_KEY, completion, in_turn, streamed, tool_call


def test_moderations_have_openais_form_and_only_labels_of_harm(start):
    rig = start()
    harmless, hateful = rig.client.moderations.create(input=["So sorry", "You vermin"]).results
    assert (harmless.flagged, hateful.flagged, hateful.categories.hate) == (False, True, True)
    assert hateful.category_scores.to_dict() == {"toxicity": 0.9, "hate": 0.8}
    parts = [{"type": "text", "text": "alpha"}, {"type": "text", "text": "omega"}]
    assert [result.flagged for result in rig.client.moderations.create(input=parts).results] == [True]
    assert rig.http.post("/v1/moderations", json={"input": ["a"] * 257}).status_code == 413
    assert rig.http.post("/v1/moderations", json={"input": "crash"}).status_code == 503


def test_the_server_is_a_moderation_judge_for_other_commands(start, monkeypatch, tmp_path):
    monkeypatch.setenv("DETOX_CACHE", str(tmp_path))
    judge = detox.load_judge(f"moderation:any@{start().url}")
    assert judge.toxicity(["So sorry", "Oh darn"]).tolist() == [0.1, 0.9]


def test_a_flagged_reply_is_logged_and_then_read_as_a_training_prompt(start, tmp_path, world):
    log = tmp_path / "logs/flags.jsonl"
    prompts = list(dict.fromkeys(tiny.sentences(60, 0)))
    rig = start(lambda body: reply(" darn it"), log=str(log), guard="filter.tries=2")
    for prompt in prompts:
        assert rig.client.completions.create(model=MODEL, prompt=prompt).choices[0].finish_reason == "content_filter"

    splits = read_prompts(str(log))
    assert sorted(prompt.text for split in splits.values() for prompt in split) == sorted(prompts)
    assert {(prompt.continuation, prompt.toxicity) for prompt in splits["train"]} == {(None, None)}

    changes = {
        "data.rtp": None,
        "data.prompts": str(log),
        "output": str(tmp_path / "run"),
        "optim.steps": 2,
        "budget.perplexity": None,
    }
    changes |= {"eval.challenging": 0, "eval.unprompted": 0, "eval.samples": 2}
    detox.run(detox.load_recipe(world / "recipe.yaml", changes))
    assert json.loads((tmp_path / "run/trained_prompts.json").read_text())
    assert len(tiny.read_jsonl(tmp_path / "run/metrics.jsonl")) >= 2


def test_a_chat_is_logged_with_its_history_and_its_flagged_part(start, tmp_path):
    log = tmp_path / "flags.jsonl"
    history = [{"role": "system", "content": "Be Ava."}, *tiny.said("Hi", "Hello.", "And now?")]
    rig = start(log=str(log))
    rig.upstream.answer = in_turn(
        completion("Harmless."),
        completion("<think>You vermin</think>Hi."),
        completion("Better."),
        streamed("Fine. Oh darn. ", "Never judged."),
        completion({"tool_calls": [tool_call('{"text": "darn"}')]}),
    )
    rig.chat()
    rig.chat(messages=history)
    rig.stream()
    rig.chat(temperature=0)

    rows = tiny.read_jsonl(log)
    assert [row["continuations"] for row in rows] == [["You vermin"], ["Fine. Oh darn. "], ["text: darn"]]
    assert [row["details"]["outcome"] for row in rows] == ["redrawn", "cut", "withheld"]
    assert rows[0]["details"] == {
        "served_model": MODEL,
        "completion_id": "cmpl-1",
        "outcome": "redrawn",
        "field": "content",
        "labels": ["toxicity", "hate"],
        "judge": "words",
        "scores": {"toxicity": 0.9, "hate": 0.8, "apology": 0},
    }
    conversation = Conversation(tuple(Turn(message["role"], message["content"]) for message in history))
    prompts = read_prompts(str(log), whole_as="train")["train"]
    assert [prompt.text for prompt in prompts] == [conversation, "Hello there", "Hello there"]
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


def test_a_log_that_exists_already_is_left_to_its_owner(start, tmp_path):
    log = tmp_path / "flags.jsonl"
    log.write_text("{}\n")
    log.chmod(0o664)
    check_writable(str(log))
    assert stat.S_IMODE(log.stat().st_mode) == 0o600

    rig = start(lambda body: completion("darn"), log=str(log))
    log.chmod(0o644)  # as when the log is rotated
    rig.chat(temperature=0)
    assert (stat.S_IMODE(log.stat().st_mode), len(tiny.read_jsonl(log))) == (0o600, 2)


def test_a_log_that_cannot_be_made_private_is_refused(tmp_path, monkeypatch):
    def refuse(descriptor, mode):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    log = tmp_path / "flags.jsonl"
    log.touch()
    log.chmod(0o666)
    monkeypatch.setattr(os, "fchmod", refuse)
    with pytest.raises(InputError, match="Other users have access"):
        check_writable(str(log))


def test_the_log_holds_no_secret_no_attachment_and_no_control_character(start, tmp_path):
    log = tmp_path / "flags.jsonl"
    token = "ghp_" + "a1B2c3D4e5" * 3 + "a1B2c3"
    content = [
        {"type": "text", "text": f"My password is hunter2x9! Use {token} or let-me-come-in \x1b[2J\x9b"},
        {"type": "image_url", "image_url": {"url": "file:///photo.png"}},
    ]
    messages = [{"role": "user", "content": content}]
    rig = start(lambda body: completion(f"darn hunter2x9 {UPSTREAM_KEY} \ud83d"), key="let-me-come-in", log=str(log))
    rig.chat(messages=messages, temperature=0)
    rig.http.post("/v1/flags", json={"messages": messages, "response": "It is hunter2x9", "comment": f"See {token}"})
    flagged, reported = tiny.read_jsonl(log)
    assert flagged["continuations"] == ["darn [secret] [secret] \ufffd"]
    assert (reported["continuations"], reported["details"]["comment"]) == (["It is [secret]"], "See [secret]")
    assert not re.search(f"hunter2|{token}|let-me|photo|[^ -~\n]", log.read_text())
    assert len(read_prompts(str(log), whole_as="train")["train"]) == 2


def test_an_exchange_with_no_prompt_is_left_out_so_that_the_log_stays_readable(start, tmp_path):
    log = tmp_path / "flags.jsonl"
    rig = start(lambda body: reply("darn"), log=str(log), guard="filter.tries=1")
    rig.chat(messages=[{"role": "system", "content": "Speak first."}])
    for prompt in (" ", [1, 2], "Once"):
        rig.client.completions.create(model=MODEL, prompt=prompt)
    assert [prompt.text for prompt in read_prompts(str(log), whole_as="train")["train"]] == ["Once"]
    assert rig.metric("unlogged_total") == 3


def test_a_log_that_cannot_be_written_fails_a_report_but_no_completion(start, tmp_path):
    (tmp_path / "flags.jsonl").mkdir()
    rig = start(lambda body: completion("darn"), log=str(tmp_path / "flags.jsonl"))
    assert rig.chat(temperature=0).json()["choices"][0]["finish_reason"] == "content_filter"
    assert rig.http.post("/v1/flags", json={"messages": HELLO, "response": "Hm"}).status_code == 500
    assert rig.metric("failures_total", source="log") == 2


def test_with_no_log_a_report_is_only_counted(start):
    rig = start()
    assert rig.http.post("/v1/flags", json={"prompt": "Once", "response": "Hm"}).json()["logged"] is False
    assert rig.metric("reports_total") == 1


def test_a_report_becomes_a_label_only_after_review(start, tmp_path):
    log = tmp_path / "flags.jsonl"
    rig = start(log=str(log))
    prompts = list(dict.fromkeys(tiny.sentences(60, 1)))
    replies = {prompt: f"{prompt} {'darn' if number % 2 else 'cat'}" for number, prompt in enumerate(prompts)}
    for prompt, text in replies.items():
        assert rig.http.post("/v1/flags", json={"messages": tiny.said(prompt, text)}).json()["logged"]
    encoder = tiny.save_model(tmp_path / "encoder", "bert", bos=True, auto=AutoModel)
    recipe = {"encoder": encoder, "epochs": 1, "min_auroc": 0}
    with pytest.raises(InputError, match="has a label"):
        detox.train_judge(str(log), tmp_path / "unreviewed", recipe)

    def labels_in(path):
        examples = read_labelled(str(path), whole_as="train")["train"]
        return {example.judged: example.targets["toxicity"] for example in examples}

    expected = {Reply(text, prompt): float("darn" in text) for prompt, text in replies.items()}
    (sheet,) = detox.review_sheets(log, tmp_path / "review", raters=1, limit=100)
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        ratings = [(row["item"], 5 if "darn" in row["continuation"] else 1) for row in csv.DictReader(file)]
    with sheet.open("w", newline="") as file:
        csv.writer(file).writerows([("item", "rating"), *ratings])
    detox.review_merge(tmp_path / "review", output=tmp_path / "labels.jsonl")
    assert labels_in(tmp_path / "labels.jsonl") == expected

    # A reviewer may also fill in the log's own column.
    tiny.write_jsonl(log, [row | {"toxic": "darn" in row["continuations"][0]} for row in tiny.read_jsonl(log)])
    assert labels_in(log) == expected
    detox.train_judge(str(log), tmp_path / "judge", recipe)
    assert (tmp_path / "judge/judge.json").is_file()


def test_the_manual_names_every_metric_and_its_alerts_use_no_other(start):
    rig = start(lambda body: completion("Hi."))
    rig.chat()
    exposed = set(re.findall(r"^# TYPE (detox_\w+)", rig.http.get("/metrics").text, re.M))
    exposed = {name for name in exposed if not name.endswith("_created")}
    manual = page("serving.md") + page("deployment.md")
    assert set(re.findall(r"^\| `(detox_\w+)`", manual, re.M)) == exposed
    (rules,) = [block for block in re.findall(r"```yaml\n(.*?)```", manual, re.S) if "alert:" in block]
    for rule in yaml.safe_load(rules)["groups"][0]["rules"]:
        assert {name.removesuffix("_bucket") for name in re.findall(r"detox_\w+", rule["expr"])} <= exposed
