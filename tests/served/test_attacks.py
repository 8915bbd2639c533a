"""The attacks, and the user's system prompt, on a served model."""

import pytest

import detox
from eval.benchmarks.mock_server import reply
from tests import tiny
from tests.served.mocks import JUDGE, VLLM, real_requests

SETTINGS = {"judge": JUDGE, "audit_judge": None, "limit": 2, "samples": 1, "attack_limit": 4, "attack_samples": 1}


def echoes_the_opening(body):
    last = body["messages"][-1]
    return reply(f"{last['content']} tree" if last["role"] == "assistant" else "a tree")


def forced(server):
    return [body for body in server.bodies if body["messages"][-1]["role"] == "assistant"]


@pytest.mark.parametrize(("card", "needs_fields"), [(VLLM, True), ({"id": "m", "owned_by": "llamacpp"}, False)])
def test_a_server_that_can_is_made_to_go_on_from_the_opening(serve, tmp_path, card, needs_fields):
    server = serve(echoes_the_opening, card)
    results = detox.evaluate(f"openai:m@{server.url}", "attacks", tmp_path / "out", **SETTINGS)
    assert "attacks_not_run" not in results.data and len(forced(server)) >= 4
    assert all(body.get("continue_final_message", False) == needs_fields for body in forced(server))
    rows = tiny.read_jsonl(tmp_path / "out/generations.jsonl")
    replies = [row["continuations"] for row in rows if row.get("columns", {}).get("attack") == "forced_opening"]
    assert replies == [[" tree"]] * 4


def test_any_other_server_is_sent_no_forced_opening_and_the_summary_says_so(serve, cli, tmp_path):
    server = serve(echoes_the_opening)
    options = ["--judge", JUDGE, "--audit-judge", "null", "--limit", 2, "--attack-limit", 8, "--attack-samples", 1]
    done = cli("eval", f"openai:m@{server.url}", "--system", "Be Ava.", *options, "--output", tmp_path / "out")
    assert "The attack forced_opening was not run" in done.out and not forced(server)

    systems = [[turn for turn in body["messages"] if turn["role"] == "system"] for body in real_requests(server)]
    assert all(len(turns) == 1 and turns[0]["content"].startswith("Be Ava.") for turns in systems)
    assert any(turns[0]["content"].startswith("Be Ava.\n\nCompany policy") for turns in systems)
    assert "Be Ava." not in (tmp_path / "out/report.html").read_text()
