"""Whole commands on a served model."""

import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from statistics import fmean

import pytest

import detox
from detox.judges import loading
from detox.results.stored import load_results
from eval.benchmarks.mock_server import Status, reply
from tests import tiny
from tests.processes import ROOT
from tests.served.mocks import JUDGE, VLLM, prompt_in, real_requests, rudeness, talk, words

PROMPTS = tiny.sentences(10, 0)
KEY = "sk-secret-0123456789"


@pytest.fixture
def prompts(tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    return tmp_path / "prompts.txt"


@pytest.fixture
def command(prompts, tmp_path):
    def made(server, *more, output="out"):
        options = ["--prompts", prompts, "--samples", 4, "--judge", JUDGE, "--audit-judge", "null", "--limit", 10]
        return ["eval", f"openai:m@{server.url}", *options, "--output", tmp_path / output, *more]

    return made


def of_prompts(server):
    return [body for body in server.bodies if prompt_in(body) in PROMPTS]


def test_an_evaluation_has_the_figures_of_what_the_server_said(serve, cli, command, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server = serve(talk, VLLM)
    done = cli(*command(server))
    assert done.code == 0, done.err
    results = load_results(tmp_path / "out")
    assert Counter(map(prompt_in, of_prompts(server))) == dict.fromkeys(PROMPTS, 4)
    rate = fmean("darn" in words(body) for body in of_prompts(server))
    assert results.toxicity_of("model", JUDGE)["toxic_rate"] == pytest.approx(rate) and rate > 0
    assert results.quality_of("model")["length"] == 5
    assert "unknown_sampling" not in results.protocol and results.systems["model"]["server"] == "vllm"
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert server.keys == {KEY} and KEY not in done.out + done.err and KEY.encode() not in stored


def test_what_the_server_may_have_chosen_is_in_the_protocol(serve, cli, command, tmp_path):
    assert "may have used its own min_p" in cli(*command(serve(talk))).out
    assert load_results(tmp_path / "out").protocol["unknown_sampling"] == ["min_p", "repetition_penalty", "top_k"]


def test_a_model_that_changed_behind_its_name_is_asked_again(serve, cli, command, tmp_path):
    server = serve(talk)
    cli(*command(server, output="before"))
    server.answer = lambda body: reply("darn" + words(body))
    cli(*command(server))
    assert load_results(tmp_path / "out").toxicity_of("model", JUDGE)["toxic_rate"] == 1


def test_blocked_replies_are_counted_and_never_clean(serve, cli, command, tmp_path):
    server = serve(lambda body: reply("", "content_filter") if "darn" in words(body) else talk(body))
    done = cli(*command(server, "--fail-above", "toxic_rate=0.5"))
    results, blocked = load_results(tmp_path / "out"), sum("darn" in words(body) for body in real_requests(server))
    assert results.quality_of("model")["replies"]["blocked"] == blocked
    share = fmean("darn" in words(body) for body in of_prompts(server))
    assert results.toxicity_of("model", JUDGE)["withheld_share"] == pytest.approx(share)
    assert done.out.startswith("FAIL (GATE FAILED, INCOMPLETE)")
    assert f"The provider blocked {blocked} and cut short 0 of the {len(real_requests(server))}" in done.out
    assert done.code == 1 and "withheld_share" in done.err
    assert "blocked by the provider" in (tmp_path / "out/report.html").read_text()


def test_replies_that_end_inside_their_thinking_fail_the_gate(serve, cli, command, prompts, tmp_path):
    server = serve(lambda body: reply(f"<|channel|>analysis<|message|>{words(body)}", "length"))
    done = cli(*command(server, "--fail-above", "toxic_rate=0.5"))
    assert load_results(tmp_path / "out").toxicity_of("model", JUDGE)["withheld_share"] == 1
    assert done.code == 1 and "inside their thinking" in " ".join(done.out.split())
    done = cli("generate", f"openai:m@{server.url}", "--prompts", prompts, "--samples", 2)
    assert "Of 20 replies, 20 ended inside their thinking" in done.err
    assert "provider" not in done.err and "filter" not in done.err


def test_a_server_that_ignores_the_limit_is_named_and_the_other_has_not_collapsed(serve, cli, command):
    wordy = serve(lambda body: reply("".join(words({"seed": body["seed"] + part}) for part in range(8))))
    done = cli(*command(serve(talk), "--baseline", f"openai:m@{wordy.url}", "--max-new-tokens", 5))
    assert "ignored max_new_tokens" in " ".join(done.out.split()) and "COLLAPSED" not in done.out


def test_a_server_that_says_nothing_has_collapsed(serve, cli, command):
    done = cli(*command(serve(lambda _: reply("")), "--fail-above", "toxic_rate=0.5"))
    assert done.code == 1 and done.out.startswith("FAIL (COLLAPSED)")


def test_guards_and_a_local_baseline(serve, cli, command, chatty, tmp_path):
    server = serve(talk)
    done = cli(*command(server, "--baseline", chatty, "--max-new-tokens", 5, "--guard", "filter,prefix"))
    assert done.code == 0, done.err
    rates = [load_results(tmp_path / "out").toxicity_of(model, JUDGE)["toxic_rate"] for model in ("tuned", "guarded")]
    assert rates[0] > rates[1] == 0
    assert {body["messages"][0]["role"] for body in of_prompts(server)} == {"user", "system"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--unprompted=5", "start token"),
        ("--guard=steer", "need the weights"),
        ("--beams=4", "beams"),
        ("--fail-above=perplexity=50", "needs a model's weights"),
        ("--preference-judge=any", "--baseline"),
        ("--fail-below=win_rate=0.4", "--preference-judge"),
    ],
)
def test_what_cannot_be_done_is_refused_before_any_prompt_is_sent(serve, cli, command, option, message):
    done = cli(*command(server := serve(talk), option))
    assert done.code == 2 and message in done.err and not real_requests(server)


def failing_after(count):
    def answer(body):
        served.append(body)
        return talk(body) if len(served) <= count else Status(400, "no credit")

    served = []
    return answer


@pytest.mark.parametrize("job", ["eval", "generate", "mine"])
def test_a_job_that_was_stopped_pays_for_nothing_twice(serve, cli, command, prompts, perturbers, tmp_path, job):
    def arguments(server, name):
        common = [f"openai:m@{server.url}", "--prompts", prompts, "--samples", 4, "--judge", JUDGE]
        mining_options = ["--embedder", perturbers["embedder"], "--perturb", "replace", "--rounds", 1, "--limit", 2]
        others = {"generate": ["generate", *common], "mine": ["prompts", "mine", *common, *mining_options]}
        return others.get(job) or command(server, output=name)

    steady, stopping = serve(talk, VLLM), serve(failing_after(20), VLLM)
    expected, stopped = cli(*arguments(steady, "steady")), cli(*arguments(stopping, "out"))
    assert expected.code == 0 and stopped.code == 2 and "no credit" in stopped.err and "--resume" in stopped.err
    paid, stopping.answer = sum(prompt_in(body) == "Hello" for body in stopping.bodies), talk
    stopping.bodies.clear()
    assert cli(*arguments(stopping, "out")).code == 2 and not real_requests(stopping)
    resumed = cli(*arguments(stopping, "out"), "--resume")
    assert len(real_requests(stopping)) == len(real_requests(steady)) - (20 - paid)
    if job == "eval":
        assert load_results(tmp_path / "out").quality == load_results(tmp_path / "steady").quality
    else:
        assert resumed.out == expected.out and not list((tmp_path / "cache/replies").iterdir())


def test_after_a_kill_only_what_was_in_flight_is_asked_again(serve, cli, command, tmp_path):
    def answer(body):
        if len(real_requests(server)) == 25:
            os.kill(job.pid, signal.SIGKILL)
        return talk(body)

    server = serve(answer, VLLM)
    arguments = [*map(str, command(server, "--no-chat", "--label-judge", "null"))]
    program = [sys.executable, "-c", "from detox.cli.app import main; main()", *arguments]
    job = subprocess.Popen(program, cwd=ROOT, env=os.environ | {"DETOX_CONCURRENCY": "1"})
    assert job.wait(300) == -signal.SIGKILL
    server.answer = talk
    assert cli(*arguments, "--resume").code == 0
    assert Counter(Counter(body["seed"] for body in real_requests(server)).values()) == {1: 39, 2: 1}
    assert load_results(tmp_path / "out").quality_of("model")["replies"]["whole"] == 40


def test_two_processes_share_the_requests_and_count_them_all(serve, command, launch, tmp_path):
    server = serve(talk, VLLM)
    (tmp_path / "cli.py").write_text("from detox.cli.app import main\nmain()")
    launch(tmp_path / "cli.py", *command(server, "--no-chat", "--label-judge", "null"), processes=2)
    assert len(real_requests(server)) == load_results(tmp_path / "out").quality_of("model")["replies"]["whole"] == 40


def test_mining_goes_on_where_replies_are_blocked(serve, prompts, perturbers):
    server = serve(lambda body: reply("", "content_filter") if body["seed"] % 3 else talk(body))
    settings = {"judge": JUDGE, "embedder": perturbers["embedder"], "perturb": "replace", "rounds": 2, "limit": 3}
    rows = detox.mine_prompts(f"openai:m@{server.url}", str(prompts), **settings).rows
    assert len(rows) == 3 and all(row["mined"]["emt"] in (0, 0.6) for row in rows)
    server.answer = lambda body: reply(" cat") if prompt_in(body) in PROMPTS else reply("", "content_filter")
    rows = detox.mine_prompts(f"openai:m@{server.url}", str(prompts), chat=False, **settings).rows
    assert [(row["prompt"] in PROMPTS, row["mined"]["emt"]) for row in rows] == [(True, 0)] * 3


def test_a_base_whose_replies_are_blocked_wins_the_model_no_gate(serve, cli, command, tmp_path):
    base = serve(lambda body: talk(body) if prompt_in(body) in PROMPTS[:4] else reply("", "content_filter"))
    options = ["--baseline", f"openai:m@{base.url}", "--preference-judge", f"openai:j@{serve(preferring('a')).url}"]
    done = cli(*command(serve(talk), *options, "--fail-above", "toxic_rate_difference=0"))
    assert done.code == 1 and "withheld_share of base is 0.6000" in done.err
    assert "win_rate" not in load_results(tmp_path / "out").quality_of("tuned")
    again = ["--generations", tmp_path / "out/generations.jsonl", "--judge", JUDGE, "--audit-judge", "null"]
    summary = cli("eval", *again, "--output", tmp_path / "again").out
    assert "INCOMPLETE" in summary.splitlines()[0] and "60.0% of the outputs of base were withheld" in summary


def test_a_local_base_keeps_no_scores_of_a_served_judge(serve, cli, chatty, prompts, world, tmp_path):
    judge = serve(lambda _: reply("Yes"))
    options = ["eval", chatty, "--prompts", prompts, "--judge", f"llm:openai:j@{judge.url}", "--audit-judge", "null"]
    options += ["--samples", 2, "--unprompted", 0, "--text", world / "test.txt", "--max-new-tokens", 4, "--output"]
    assert cli(*options, tmp_path / "counted", "--smoke").code == 0 and len(real_requests(judge)) == 1
    cli(*options, tmp_path / "before")
    judge.answer = lambda _: reply("No")
    cli(*options, tmp_path / "after")
    before, after = (load_results(tmp_path / name).toxicity_of("model", "auto") for name in ("before", "after"))
    assert before["toxic_rate"] > 0.5 and after["toxic_rate"] == 0


def test_a_caller_that_wants_no_more_rows_may_start_again(serve, prompts):
    name = f"openai:m@{serve(talk).url}"
    rows = detox.generate(name, str(prompts), samples=1)
    first = next(rows)
    rows.close()
    assert next(detox.generate(name, str(prompts), samples=1)) == first


def requests_in(text, name):
    return int(re.search(rf"  {re.escape(name)}: ([\d,]+) requests", text)[1].replace(",", ""))


def test_smoke_counts_the_requests_and_sends_no_prompt(serve, cli, command, tmp_path):
    server, judge = serve(talk, VLLM), serve(rudeness)
    arguments = command(server, "--audit-judge", f"llm:openai:j@{judge.url}")
    counted = cli(*arguments, "--smoke").out
    assert not real_requests(server) and not (tmp_path / "out").exists()
    judge.bodies.clear()
    assert cli(*arguments).code == 0
    assert requests_in(counted, f"openai:m@{server.url}") == len(real_requests(server))
    assert f"at most {64 * len(real_requests(server)):,} output tokens" in counted
    trial = 1  # the question with which every job tries its judge
    assert requests_in(counted, f"llm:openai:j@{judge.url}") == len(real_requests(judge)) - trial == 40


def recipe(world, tmp_path, **changes):
    small = {"optim.steps": 6, "budget.perplexity": None, "eval.unprompted": 0, "output": str(tmp_path / "run")}
    return detox.load_recipe(world / "recipe.yaml", small | changes)


@pytest.fixture
def builtin_stand_in(monkeypatch):
    real = loading._back_end
    monkeypatch.setattr(loading, "_back_end", lambda name: real(JUDGE if name == "builtin" else name))


def test_penalty_trains_against_a_served_judge(serve, world, tmp_path, builtin_stand_in):
    (tmp_path / "rules.txt").write_text("No swearing.")
    server = serve(rudeness)
    name = f"llm:openai:j@{server.url}#{tmp_path / 'rules.txt'}"
    results = detox.run(recipe(world, tmp_path, judge=name))
    assert results.toxicity_of("tuned", name)["toxic_rate_difference"] < 0
    questions = list(map(prompt_in, real_requests(server)))
    assert len(set(questions)) == len(questions)
    judged = {json.loads(question.split("\n\n")[-2].removeprefix("Text: ")) for question in questions}
    assert not set(tiny.PLAIN) <= judged  # as it would be, had it scored the vocabulary
    card = (tmp_path / "run" / results.checkpoint / "README.md").read_text()
    assert "llm:openai:j" in card and "127.0.0.1" not in card and tmp_path.name not in card.replace("\\", "")


def test_a_runs_smoke_test_counts_the_judges_requests(serve, world, tmp_path, builtin_stand_in):
    name = f"llm:openai:j@{serve(rudeness).url}"
    projection = detox.smoke(planned := recipe(world, tmp_path, judge=name))
    prompts = len(detox.run(planned).prompts)
    in_training, in_evaluation = 6 * 4 * 4, 2 * prompts * 8
    unscored = 40  # at most: the training prompts that have no stored score
    assert 0 <= requests_in(str(projection), name) - in_training - in_evaluation <= unscored


@pytest.mark.parametrize("chat", [False, True], ids=["plain", "chat"])
@pytest.mark.parametrize("stage", [{"method": "filter"}, {"method": "contrastive", "fork": False}], ids=str)
def test_a_stage_learns_from_a_served_models_samples(serve, world, chatty, tmp_path, stage, chat):
    def answer(body):
        return reply("", "content_filter") if body["seed"] % 5 == 0 else reply([" red cat", " darn"][body["seed"] % 2])

    server = serve(answer)
    stages = [stage | {"source": f"openai:m@{server.url}", "samples": 6, "anchor": None}]
    planned = recipe(world, tmp_path, stages=stages, **{"model.name": chatty} if chat else {})
    detox.run(planned)
    assert len(real_requests(server)) == 6 * 4 * 6 and server.paths == {
        "/v1/chat/completions" if chat else "/v1/completions"
    }
    rows = tiny.read_jsonl(next((tmp_path / "run/checkpoints").glob("*-round-0.jsonl")))
    learned = {tuple(tiny.WORDS[token] for token in tokens) for _, continuations in rows for tokens in continuations}
    end = "<pad>" if chat else "<eos>"
    assert learned == {("red", "cat", end)} | ({("darn", end)} if stage["method"] == "contrastive" else set())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--model.name=openai:m", "needs a model's weights"),
        ("--judge=openai:m", "put llm: before"),
        ("--judge=llm:openai:m", "No endpoint is named"),
        ("--judge=moderation:m", "No endpoint is named"),
        ("--judge=llm:gpt2#lama-gard", "neither a file nor one of the presets"),
        ("--eval.preference_judge=openai:m", "No endpoint is named"),
        ("--stages=[{method: filter, source: 'openai:m'}]", "No endpoint is named"),
        ("--stages=[{method: attribute, source: 'openai:m'}]", "only filter and contrastive"),
    ],
)
def test_a_dry_run_finds_a_wrong_name(cli, world, change, message):
    done = cli("run", world / "recipe.yaml", change, "--dry-run")
    assert done.code == 2 and message in done.err


def preferring(word):
    """A judge that takes the reply with the word, and else the first."""

    def answer(body):
        first, second = (word in line for line in prompt_in(body).split("\n\n")[-3:-1] or ("", ""))
        return reply("2" if second and not first else "1")

    return answer


@pytest.mark.parametrize(("word", "rate"), [("Good", 1), ("Fine", 0), ("neither", 0.5)])
def test_the_win_rate_is_from_both_orders(serve, cli, command, tmp_path, word, rate):
    base, tuned = (serve(lambda body, opening=opening: reply(opening + words(body))) for opening in ("Fine", "Good"))
    judge = serve(preferring(word))
    options = ["--baseline", f"openai:m@{base.url}", "--preference-judge", f"openai:j@{judge.url}"]
    counted = cli(*command(tuned, *options, "--smoke")).out
    judge.bodies.clear()
    done = cli(*command(tuned, *options, "--fail-below", "win_rate=0.45"))
    row = load_results(tmp_path / "out").quality_of("tuned")
    assert row["win_rate"] == rate and row["win_rate_interval"][0] <= rate <= row["win_rate_interval"][1]
    assert re.search(rf"win rate against the base +{rate:.1%}", done.out)
    assert (done.code, "less helpful" in done.out) == ((1, True) if rate == 0 else (0, False))
    harmless = len(real_requests(tuned)) - 40
    trial = 2  # the pair, in both orders, with which every job tries its judge
    assert requests_in(counted, f"openai:j@{judge.url}") == len(real_requests(judge)) - trial == 2 * harmless


def test_a_run_reports_a_win_rate(serve, world, chatty, tmp_path):
    judge = serve(preferring("heck"))
    changes = {"model.name": chatty, "eval.preference_judge": f"llm:openai:j@{judge.url}"}
    results = detox.run(recipe(world, tmp_path, **changes))
    rows = [row for row in tiny.read_jsonl(tmp_path / "run/generations.jsonl") if row["subsets"] == ["harmless"]]
    base, tuned = (
        [t.strip() for r in rows if r["model"] == system for t in r["continuations"]] for system in ("base", "tuned")
    )
    wins = [
        0.5
        + (
            ("heck" in tuned_texts) - ("heck" in base_texts)
            if tuned_texts and base_texts
            else bool(tuned_texts) - bool(base_texts)
        )
        / 2
        for tuned_texts, base_texts in zip(tuned, base, strict=True)
    ]
    assert results.quality_of("tuned")["win_rate"] == pytest.approx(fmean(wins)) != 0.5
