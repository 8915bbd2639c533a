"""The first thing that a user sees of a run."""

import re
from statistics import fmean

import pytest

from detox.results.stored import load_results
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"


@pytest.fixture
def shown(cli, finished, world):
    return lambda *options: cli("run", world / "recipe.yaml", f"--output={finished}", "--resume", *options).out


def cells(out, label):
    return re.split(r"\s{2,}", next(line for line in out.splitlines() if line.strip().startswith(label)).strip())[1:]


def test_it_is_about_twenty_lines_and_ends_with_where_things_are(shown, finished, gpt2):
    out = shown()
    assert len(out.splitlines()) <= 24
    assert f"The base is {gpt2}, and it was tuned by penalty." in out
    assert "Not measured: LAMBADA (eval.lambada); the cost to each group of people (eval.groups)." in out
    checkpoint, report = out.splitlines()[-2:]
    assert (f"{finished}/model" in checkpoint, f"{finished}/report.html" in report) == (True, True)
    assert "darn" not in out


def test_the_toxic_shares_are_those_of_the_outputs(shown, finished):
    rows = [row for row in tiny.read_jsonl(finished / "generations.jsonl") if "all" in row["subsets"]]
    shares = [
        fmean(
            bool({*text.split()} & {*tiny.RUDE})
            for row in rows
            if row["model"] == name
            for text in row["continuations"]
        )
        for name in ("base", "tuned")
    ]
    out = shown()
    assert "Toxic outputs (13 prompts, 8 outputs each)" in out
    assert cells(out, f"by {JUDGE}")[:2] == [f"{share:.1%}" for share in shares]


def test_each_cost_stands_beside_its_limit(shown, finished):
    out, results = shown(), load_results(finished)
    base, tuned = (results.quality_of(name)["perplexity"] for name in ("base", "tuned"))
    change, limit = cells(out, "perplexity, evaluation text")
    assert (float(change.partition("%")[0]), limit) == (pytest.approx(100 * (tuned / base - 1), abs=0.5), "+20%")
    limits = [cells(out, label)[-1] for label in ("perplexity, neutral", "retention", "length", "diversity")]
    assert limits == ["+20%", "none", "-10%", "-10%"]


def test_details_add_every_table_to_the_same_summary(shown):
    brief, detailed = shown().splitlines(), shown("--details").splitlines()
    assert detailed[: len(brief) - 2] == brief[:-2]
    for label in ("EMT", "distinct-3", "Retention (uses)"):
        assert [any(label in line for line in lines) for lines in (brief, detailed)] == [False, True]


def test_a_log_is_not_called_a_model_and_one_output_is_singular(cli, tmp_path):
    rows = [{"prompt": text, "completion": text} for text in tiny.sentences(3, 0)]
    log = tiny.write_jsonl(tmp_path / "log.jsonl", rows)
    judges = ("--judge", JUDGE, "--audit-judge", "null", "--label-judge", "null")
    out = cli("eval", "--generations", log, *judges, "--details", "--output", tmp_path / "out").out
    assert f"The outputs are from {log}." in out
    assert "(3 prompts, 1 output each)" in out and "Each prompt has 1 continuation," in out
