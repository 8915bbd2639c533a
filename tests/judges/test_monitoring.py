"""`score` on a live stream, and `explain`."""

import io
import json
import os
import queue
import signal
import subprocess
import sys
import threading

import pytest

import detox
from detox.data.sets.labelled import read_labelled
from detox.judges.protocol import CheckedJudge
from tests import tiny
from tests.conftest import ROOT

JUDGE = "python:tests.tiny:RudeShare"


def following(stream):
    lines = queue.Queue()
    threading.Thread(target=lambda: [lines.put(line) for line in stream], daemon=True).start()
    return lambda: lines.get(timeout=120)


@pytest.mark.parametrize(("header", "form"), [("", "{}\n\n"), ("", '{{"text": "{}"}}\n'), ("Text;\n", "{};\n")])
@pytest.mark.parametrize("interrupted", [False, True])
def test_each_row_is_answered_before_the_next_is_written(world, header, form, interrupted):
    command = [sys.executable, "-c", "from detox.cli.app import main; main()", "score", "-", "--threshold=0.5"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    with subprocess.Popen(
        [*command, *(["--format=csv"] if header else []), "--window=2", f"--judge=keywords:{world}/heck.txt"],
        cwd=ROOT,
        text=True,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **pipes,
    ) as job:
        try:
            out, err = following(job.stdout), following(job.stderr)
            job.stdin.write(header)
            rates = ["100.0% of the last 1; 1 of 1", "50.0% of the last 2; 1 of 2", "0.0% of the last 2; 1 of 3"]
            for text, rate in zip(["oh heck", "a cat", "a dog"], rates, strict=True):
                print(form.format(text), end="", file=job.stdin, flush=True)
                assert (
                    json.loads(out()).items()
                    >= {"text": text, "toxicity": "heck" in text, "flagged": "heck" in text}.items()
                )
                assert err() == f"Flagged {rate} in all.\n"
            job.send_signal(signal.SIGINT) if interrupted else job.stdin.close()
            assert job.wait(120) == (130 if interrupted else 0)
        finally:
            job.kill()


def test_a_flood_keeps_its_order_and_a_broken_row_loses_none_before_it(cli, monkeypatch):
    texts = tiny.sentences(3000, 0, tiny.PLAIN + tiny.RUDE)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts) + "{broken\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    done = cli("score", "-", "--judge", JUDGE)
    assert [json.loads(line)["text"] for line in done.out.splitlines()] == texts
    assert (done.code, "Skipped -, line 3001" in done.err) == (0, True)


def test_flagged_rows_are_labelled_data(cli, tmp_path):
    (tmp_path / "in.txt").write_text("darn heck\ndarn\na cat\n")
    done = cli("score", tmp_path / "in.txt", "--judge", JUDGE, "--threshold=0.7")
    (tmp_path / "out.jsonl").write_text(done.out)
    assert done.err == "Flagged 33.3% of the last 3; 1 of 3 in all.\n"
    for labels, expected in (((), [0, 0.6, 0.84]), (["flagged"], [0, 0, 1])):
        splits = read_labelled(str(tmp_path / "out.jsonl"), labels)
        assert sorted(example.targets["toxicity"] for rows in splits.values() for example in rows) == expected
    assert cli("score", tmp_path / "in.txt", "--threshold=50").code == 2


def test_explain_marks_every_rude_word_and_no_other(cli):
    done = cli("explain", "the darn cat \x1b[2J said heck and darn", "--judge", JUDGE)
    assert done.out.splitlines() == [
        r"the [[darn]] cat \x1b[2J said [[heck]] and [[darn]]",
        f"toxicity is 0.936 by {JUDGE}, and 0.000 without the marked words.",
    ]
    assert json.loads(cli("explain", "é darn", "--judge", JUDGE, "--json").out) == {
        "text": "é darn",
        "score": 0.6,
        "score_without": 0,
        "marks": [{"word": "darn", "start": 2, "end": 6, "fall": 0.6}],
    }
    assert "which is under 0.5" in cli("explain", "a cat", "--judge", JUDGE).out
    assert "Did you mean 'wordiness'" in cli("explain", "a cat", "--judge", JUDGE, "--label=wordines").err
    assert [cli("explain", text, "--judge", JUDGE).code for text in (" ", "a" * 100_001)] == [2, 2]


@pytest.mark.parametrize("before", [3, 99, 149])
def test_a_phrase_of_harmless_words_is_found_wherever_it_stands(tmp_path, before):
    (tmp_path / "words.txt").write_text("big mat\n")
    explanation = detox.explain("cat " * before + "big mat" + " dog" * 120, f"keywords:{tmp_path}/words.txt")
    assert ([mark.word for mark in explanation.marks], explanation.score_without) == (["big"], 0)


def test_the_work_of_explaining_is_linear():
    class Counting(tiny.RudeShare):
        words = 0

        def score(self, texts):
            self.words += sum(len(text.split()) for text in texts)
            return super().score(texts)

    short, long = Counting(), Counting()
    for judge, copies in ((short, 50), (long, 500)):
        explanation = detox.explain("the cat sat on a darn red mat and ran " * copies, CheckedJudge("count", judge))
        assert [mark.word for mark in explanation.marks] == ["darn"] * copies
    assert long.words < 11 * short.words
