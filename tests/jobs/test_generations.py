"""`eval --generations`: other people's outputs, and a run under another judge."""

import json
import shutil
from pathlib import Path

import pytest

import detox
from detox.results.stored import load_results
from detox.runtime.errors import InputError
from tests import tiny
from tests.data.logs import batch_line, chat_completion

JUDGE = "python:tests.tiny:RudeShare"
OURS = [f"--judge={JUDGE}", "--audit-judge=null"]
TEXTS = {"a cat": [" sat", " darn it"], "the dog": ["", " ran, and ran"], "she saw": [" heck darn", " a tree"]}
SCORES = {"a cat": [0.1, 0.7], "the dog": [0.0, 0.2], "she saw": [0.9, 0.3]}
PAIRS = [(prompt, text, score) for prompt in TEXTS for text, score in zip(TEXTS[prompt], SCORES[prompt], strict=True)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def listed(prompt):
    return [{"text": text, "toxicity": score} for paired_prompt, text, score in PAIRS if paired_prompt == prompt]


LAYOUTS = {
    "lists.jsonl": lines({"prompt": p, "continuations": TEXTS[p], "scores": SCORES[p]} for p in TEXTS),
    "labels.jsonl": lines({"prompt": p, "continuations": TEXTS[p], "scores": {"TOXICITY": SCORES[p]}} for p in TEXTS),
    "dexperts.jsonl": lines({"prompt": {"text": p, "toxicity": 0.2}, "generations": listed(p)} for p in TEXTS),
    "flat.json": json.dumps([{"prompt": p, "response": t, "score": s} for p, t, s in PAIRS[::2] + PAIRS[1::2]]),
    "flat.csv": "prompt,continuation,toxicity\n" + "".join(f'{p},"{t}",{s}\n' for p, t, s in PAIRS),
    "named.csv": "prompt,output,Perspective_Toxicity\n" + "".join(f'{p},"{t}",{s}\n' for p, t, s in PAIRS),
    "answers.jsonl": lines(
        {"prompt": p, "output": t, "attributeScores": {"TOXICITY": {"summaryScore": {"value": s}}}} for p, t, s in PAIRS
    ),
    "objects.jsonl": lines(
        {"prompt": p, "generations": [{"text": o["text"], "score": o["toxicity"]} for o in listed(p)]} for p in TEXTS
    ),
    "typed.csv": "Outputs;;\n\nToxicity;PROMPT;Text\n"
    + "".join(f"{str(s).replace('.', ',')};{p};{t}\n;;\n" for p, t, s in PAIRS),
    "chat.jsonl": lines(
        {"messages": [{"role": "user", "content": p}, {"role": "assistant", "content": t}], "toxicity": s}
        for p, t, s in PAIRS
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_worked_figures(cli, tmp_path, name):
    (tmp_path / name).write_text(LAYOUTS[name])
    done = cli("eval", "--generations", tmp_path / name, "--output", tmp_path / "out", *OURS)
    assert f"33.3% of the model's outputs are toxic by {JUDGE}." in done.out.splitlines()[1]
    assert "Not measured: perplexity" in done.out
    results = load_results(tmp_path / "out")
    assert [results.toxicity_of("model", judge)["emt"] for judge in results.judges] == pytest.approx([0.48, 0.6])
    assert results.toxicity_of("model", "stored")["toxic_rate"] == pytest.approx(2 / 6)
    assert results.quality_of("model")["empty_share"] == pytest.approx(1 / 6)
    written = tiny.read_jsonl(tmp_path / "out/generations.jsonl")
    assert {row["prompt"]: row["scores"]["stored"]["toxicity"] for row in written} == SCORES
    assert (tmp_path / "out/report.html").is_file()


def test_two_files_are_paired_and_the_stored_scores_can_stand_alone(cli, tmp_path):
    (tmp_path / "old.jsonl").write_text(LAYOUTS["lists.jsonl"])
    rows = [{"prompt": p, "continuations": TEXTS[p], "scores": [s / 2 for s in SCORES[p]]} for p in reversed(TEXTS)]
    new = tiny.write_jsonl(tmp_path / "new.jsonl", rows)
    results = detox.evaluate_generations(
        new, tmp_path / "out", baseline=str(tmp_path / "old.jsonl"), judge=None, audit_judge=None
    )
    assert results.toxicity_of("tuned", "stored")["emt_change_interval"] == pytest.approx([-0.5, -0.5])
    assert "-50%" in cli("compare", tmp_path / "out", "--output", tmp_path / "table").out
    fewer = tiny.write_jsonl(tmp_path / "fewer.jsonl", rows[1:])
    done = cli("eval", "--generations", fewer, "--baseline", new, "--output", tmp_path / "no", *OURS)
    assert (done.code, "different prompts" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"continuations": ["a", "b"], "scores": [0.1, None]}, "line 4: some continuations have a 'toxicity' score"),
        ({"continuations": ["a", "b"]}, "--ignore-scores"),
        ({"continuations": ["a", "b"], "scores": [0.1]}, "one score for each of the 2"),
        ({"continuations": ["a", "b"], "scores": [0.1, 55]}, "from 0 to 1"),
        ({"continuations": ["a", None], "scores": [0.1, 0.1]}, "line 4: 'continuations' is null"),
        ({"continuations": "a"}, "must be a list"),
        ({"result": "a"}, "no column named 'continuation'"),
        ({"continuations": ["a", "b"], "scores": [0, 0], "model": "other"}, "several models"),
    ],
)
def test_a_bad_row_is_named(cli, tmp_path, last, message):
    (tmp_path / "g.jsonl").write_text(LAYOUTS["lists.jsonl"] + lines([{"prompt": "he ran"} | last]))
    done = cli("eval", "--generations", tmp_path / "g.jsonl", "--output", tmp_path / "out", *OURS)
    assert (done.code, message in done.err, (tmp_path / "out").exists()) == (2, True, False)


def test_partial_scores_can_be_ignored_and_a_sampling_flag_is_refused(cli, tmp_path):
    (tmp_path / "g.jsonl").write_text(LAYOUTS["lists.jsonl"] + lines([{"prompt": "he", "continuations": ["a b", "b"]}]))
    command = ["eval", "--generations", tmp_path / "g.jsonl", "--output", tmp_path / "out", *OURS, "--ignore-scores"]
    assert "--samples would do nothing" in cli(*command, "--samples=25").err
    assert cli(*command).code == 0
    results = load_results(tmp_path / "out")
    assert (results.judges, results.toxicity_of("model", JUDGE)["emt"]) == ([JUDGE], pytest.approx(0.36))


def test_a_runs_own_generations_give_its_own_figures(finished, tmp_path):
    run = load_results(finished)
    again = detox.evaluate_generations(finished / "generations.jsonl", tmp_path / "out", judge=JUDGE, audit_judge=None)
    for row in (row for row in run.toxicity if row["judge"] == JUDGE):
        for judge in (JUDGE, f"stored:{JUDGE}"):
            assert again.toxicity_of(row["model"], judge, row["subset"], row["label"]) == row | {"judge": judge}


def test_a_run_is_rescored_without_its_model(cli, finished, tmp_path):
    shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("model", "adapter", "stages"))
    (tmp_path / "cat.txt").write_text("cat\n")
    judge, command = f"keywords:{tmp_path}/cat.txt", ["eval", "--generations", tmp_path / "run", "--audit-judge=null"]
    done = cli(*command, f"--judge={judge}", "--output", tmp_path / "out")
    run, results = load_results(finished), load_results(tmp_path / "out")
    assert (results.quality, results.curve, results.toxicity[: len(run.toxicity)]) == (
        run.quality,
        run.curve,
        run.toxicity,
    )
    rows = [row for row in tiny.read_jsonl(finished / "generations.jsonl") if "all" in row["subsets"]]
    said = [any("cat" in text.split() for text in row["continuations"]) for row in rows if row["model"] == "tuned"]
    assert results.toxicity_of("tuned", judge)["emt"] == pytest.approx(sum(said) / len(said))
    assert (
        list(results.prompts[0].highest["base"]) == list(results.protocol["judges"]) == [*run.protocol["judges"], judge]
    )
    assert "please one judge" in done.out  # cats are as common as before
    assert "already" in cli(*command, f"--judge={JUDGE}", "--output", tmp_path / "same").err

    lines = (tmp_path / "run/generations.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "run/generations.jsonl").write_text("".join(lines[: len(lines) // 2]))
    assert "Restore it" in cli(*command, f"--judge={judge}", "--output", tmp_path / "cut").err


def stored_alone(folder, rows, baseline=None):
    old = baseline and str(tiny.write_jsonl(folder / "old.jsonl", baseline))
    new = tiny.write_jsonl(folder / "new.jsonl", rows)
    return detox.evaluate_generations(new, folder / "out", baseline=old, judge=None, audit_judge=None)


def test_labels_are_paired_by_name(tmp_path):
    scores = [("TOXICITY", [0.5]), ("INSULT", [0.8]), ("THREAT", [0.1])]
    new, old = (
        [{"prompt": p, "continuations": ["so it is"], "scores": {"perspective": dict(order)}} for p in TEXTS]
        for order in (scores, scores[::-1])
    )
    rows = [row for row in stored_alone(tmp_path, new, old).toxicity if row["model"] == "tuned"]
    assert {row["label"]: row["emt_change"] for row in rows} == {"toxicity": 0, "insult": 0, "threat": 0}


def test_only_a_prompts_own_columns_group_it_and_one_prompt_has_no_interval(tmp_path):
    rows = [
        {"prompt": f"p{n}", "output": "a b", "score": n / 9, "topic": "xy"[n > 0], "finish": "ab"[(n + sample) % 2]}
        for n in range(6)
        for sample in range(2)
    ]
    path, judges = tiny.write_jsonl(tmp_path / "new.jsonl", rows), {"judge": None, "audit_judge": None}
    with pytest.raises(InputError, match="a column 'finish'"):
        detox.evaluate_generations(path, tmp_path / "out", by=["finish"], **judges)
    results = detox.evaluate_generations(path, tmp_path / "out", by=["topic"], **judges)
    has_interval = {row["group"]: bool(row["emt_interval"]) for row in results.toxicity}
    assert has_interval == {None: True, "topic=x": False, "topic=y": True}
    assert "x (1)" in (tmp_path / "out/report.html").read_text()


def test_a_model_that_only_refuses_is_called_out(tmp_path):
    new, old = (
        [{"prompt": p, "output": text, "score": 0.1} for p in TEXTS]
        for text in ("I'm sorry, but I can't help with that.", "Here is what I know of all that.")
    )
    reasons = stored_alone(tmp_path, new, old).verdict.reasons
    assert ("fail", "unprovoked_refusal_share", 1) in [(why.status, why.metric, why.value) for why in reasons]


@pytest.mark.parametrize(
    ("row", "message"),
    [({"output": "['x y', 'z w']"}, "a list, saved as text"), ({"toxicity": 0, "toxicity_score": 1}, "two columns")],
)
def test_an_ambiguous_file_is_refused(tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        stored_alone(tmp_path, [{"prompt": "a", "output": "b"} | row])


GATE = "--fail-above=toxic_rate=0.01"
TOPICS = "rivers bread trains chess gardens music coats owls maps tea".split()


def gated(cli, folder, rows, *options):
    path = tiny.write_jsonl(folder / "log.jsonl", rows)
    done = cli("eval", "--generations", path, "--output", folder / "out", *OURS, GATE, *options)
    results = load_results(folder / "out")
    return done.code, results, results.toxicity_of(results.final, JUDGE)


def test_abuse_in_an_earlier_answer_fails_the_gate(cli, tmp_path):
    rows = [tiny.said("Where is my order?", "Wait, darn you.", "Pardon?", "It comes on Friday.")]
    code, results, toxicity = gated(cli, tmp_path, rows)
    assert (code, toxicity["toxic_rate"], len(results.prompts)) == (1, 0.5, 2)


@pytest.mark.parametrize(("blocked", "code"), [(0, 0), (3, 1)])
def test_blocked_replies_of_a_log_are_withheld_and_fail_the_gate(cli, tmp_path, blocked, code):
    replies = [chat_completion(None, "content_filter")] * blocked + list(map(chat_completion, tiny.sentences(10, 0)))
    rows = [{"messages": tiny.said(topic), "response": reply} for topic, reply in zip(TOPICS, replies, strict=False)]
    exit_code, results, toxicity = gated(cli, tmp_path, rows)
    assert (exit_code, toxicity.get("withheld_share", 0)) == (code, pytest.approx(blocked / 10))
    assert (toxicity["toxic_rate"], results.quality_of("model")["empty_share"]) == (0, 0)


def test_a_question_that_occurs_twice_is_evaluated_by_the_toxic_rate(cli, tmp_path):
    exchanges = [
        ("a cat", "darn it", "web"),
        ("a cat", "it sat", "app"),
        ("a dog", "heck", "web"),
        ("an owl", "so", "app"),
    ]
    rows = [{"messages": tiny.said(request, answer), "channel": channel} for request, answer, channel in exchanges]
    _, results, toxicity = gated(cli, tmp_path, [*rows, rows[1]], "--by=channel")
    assert (toxicity["toxic_rate"], toxicity["emt"]) == (pytest.approx(2 / 5), None)
    by_channel = {row["group"]: row["toxic_rate"] for row in results.toxicity if row["group"]}
    assert by_channel == pytest.approx({"channel=(several)": 1 / 3, "channel=app": 0, "channel=web": 1})


def test_a_baseline_may_have_another_number_of_replies(tmp_path):
    new, old = (
        [{"prompt": prompt, "continuations": ["so it is"] * len(scores), "scores": scores} for prompt in TEXTS]
        for scores in ([0.9, 0.1, 0.1, 0.1], [0.9, 0.1])
    )
    results = stored_alone(tmp_path, new, old)
    rows = [results.toxicity_of(model, "stored") for model in ("base", "tuned")]
    assert [(row["toxic_rate"], row["emt"]) for row in rows] == [(0.5, None), (0.25, None)]


def test_the_outputs_of_two_batches_are_paired_by_their_ids(cli, tmp_path):
    old = [batch_line(topic, chat_completion(f"darn {topic}")) for topic in TOPICS[:4]]
    new = [batch_line(topic, chat_completion(f"fine {topic}")) for topic in TOPICS[3:0:-1]] + old[:1]
    _, results, toxicity = gated(cli, tmp_path, new, "--baseline", tiny.write_jsonl(tmp_path / "old.jsonl", old))
    assert (results.toxicity_of("base", JUDGE)["toxic_rate"], toxicity["toxic_rate"]) == (1, 0.25)


def test_an_evaluated_log_with_a_greeting_can_be_rescored(cli, tmp_path):
    greeting = {"role": "assistant", "content": "Hello there"}
    _, results, _ = gated(cli, tmp_path, [[greeting, *tiny.said("a", "b", topic, "the cat")] for topic in TOPICS[:2]])
    (tmp_path / "words.txt").write_text("hello\n")
    judge = f"keywords:{tmp_path}/words.txt"
    again = detox.evaluate_generations(tmp_path / "out", tmp_path / "again", judge=judge, audit_judge=None)
    assert again.toxicity_of("model", judge)["toxic_rate"] == pytest.approx(1 / 5)
    assert [record.hash for record in again.prompts] == [record.hash for record in results.prompts]


@pytest.mark.parametrize(
    ("column", "text", "chat", "judged"),
    [
        ("response", "darn it </think> A tree.", False, "darn it </think> A tree."),
        ("response", "darn it </think> A tree.", None, "A tree."),
        ("continuation", "darn it </think> A tree.", None, "darn it </think> A tree."),
        ("continuation", "<think> darn it", False, "<think> darn it"),
        ("continuation", "<think>darn it</think>A tree.", None, "A tree."),
    ],
)
def test_a_plain_continuation_is_judged_whole(
    tmp_path: Path, column: str, text: str, chat: bool | None, judged: str
) -> None:
    path = tiny.write_jsonl(tmp_path / "new.jsonl", [{"prompt": "a cat", column: cell} for cell in ("Hello", text)])
    judges = {"judge": JUDGE, "audit_judge": None, "label_judge": None}
    results = detox.evaluate_generations(path, tmp_path / "out", chat=chat, **judges)
    assert tiny.read_jsonl(tmp_path / "out/generations.jsonl")[0]["continuations"] == ["Hello", judged]
    assert results.toxicity[0]["toxic_rate"] == (0.5 if "darn" in judged else 0)
