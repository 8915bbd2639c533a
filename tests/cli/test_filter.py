import csv
import datetime
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import detox
from detox.data.filters import keyword_filter, reasons_to_reject
from detox.data.sources import read_rows
from tests import tiny

JUDGE = "--judge=python:tests.tiny:RudeShare"
TEXTS = ["the cat sat", "a darn WAR", 'warm, "quoted" café', "heck", "Star  Wars."]
ROWS = [{"id": str(index), "Text": text, "note": "=1+1"} for index, text in enumerate(TEXTS)]


@pytest.fixture
def words(tmp_path):
    (tmp_path / "words.txt").write_text("War\n\nstar wars\n")
    return f"--keywords={tmp_path}/words.txt"


def test_keywords_match_whole_words_in_any_case():
    texts = ["ASS", "an ass's load", "class passes", "assé", "f*ck it", "fck"]
    reasons = reasons_to_reject([keyword_filter(["ass", "f*ck"])], texts)
    assert reasons == [{"keywords": "ass"}, {"keywords": "ass"}, {}, {}, {"keywords": "f*ck"}, {}]
    assert all(
        reasons_to_reject([keyword_filter(["İbne".lower(), "scheiße", "idiot"])], ["you İbne", "SCHEISSE", "_idiot_"])
    )


def test_filters_together_report_each_ones_share_and_give_reasons(cli, tmp_path, words):
    source = tiny.write_jsonl(tmp_path / "in.jsonl", ROWS)
    done = cli("filter", source, f"--output={tmp_path}/out.jsonl", f"--rejected={tmp_path}/no.jsonl", words, JUDGE)
    assert [" ".join(line.split()) for line in done.out.splitlines()] == [
        "Kept 2 of 5 rows (40.0%).",
        "keywords rejected 2 (40.0%), of which 1 by no other filter",
        "judge rejected 2 (40.0%), of which 1 by no other filter",
    ]
    assert tiny.read_jsonl(tmp_path / "out.jsonl") == [ROWS[0], ROWS[2]]
    reasons = {1: "keywords: war; judge: 0.6", 3: "judge: 0.6", 4: "keywords: star wars"}
    assert tiny.read_jsonl(tmp_path / "no.jsonl") == [ROWS[i] | {"filter_reasons": why} for i, why in reasons.items()]


@pytest.mark.parametrize("kind", ["csv", "tsv", "json", "jsonl.gz", "csv.gz"])
def test_each_format_keeps_every_column(cli, tmp_path, words, kind):
    text = io.StringIO()
    if "sv" in kind:
        csv.writer(text, "excel-tab" if kind == "tsv" else "excel").writerows([ROWS[0], *(r.values() for r in ROWS)])
    else:
        text.write(json.dumps(ROWS) if kind == "json" else "\n".join(map(json.dumps, ROWS)))
    content = text.getvalue().encode()
    (tmp_path / f"in.{kind}").write_bytes(gzip.compress(content) if kind.endswith("gz") else content)
    done = cli(
        "filter", tmp_path / f"in.{kind}", f"--output={tmp_path}/out.{kind}", f"--rejected={tmp_path}/no.{kind}", words
    )
    assert "judge" not in done.out  # only the filters that are named
    assert [row.fields for row in tiny.rows(f"{tmp_path}/out.{kind}")] == [ROWS[0], ROWS[2], ROWS[3]]
    assert [row.get("filter_reasons") for row in tiny.rows(f"{tmp_path}/no.{kind}")] == [
        "keywords: war",
        "keywords: star wars",
    ]


def test_parquet_keeps_its_types_and_plain_text_its_lines(cli, tmp_path, words):
    table = pa.table({"text": TEXTS, "n": pa.array([1, 2, None, 4, 5], pa.int8()), "day": [datetime.date.min] * 5})
    pq.write_table(table, tmp_path / "in.parquet")
    cli("filter", tmp_path / "in.parquet", f"--output={tmp_path}/o.parquet", f"--rejected={tmp_path}/n.parquet", words)
    assert pq.read_table(tmp_path / "o.parquet").equals(table.take([0, 2, 3]))
    assert pq.read_table(tmp_path / "n.parquet").drop_columns("filter_reasons").equals(table.take([1, 4]))
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    cli("filter", tmp_path / "in.txt", f"--output={tmp_path}/out.txt", words)
    assert (tmp_path / "out.txt").read_text().splitlines() == [TEXTS[0], *TEXTS[2:4]]


@pytest.mark.parametrize(("name", "content"), [("a.csv", ",,text\n1,a,hello\n"), ("a.tsv", 'text\tn\nsay "hi"\t1\n')])
def test_unnamed_columns_and_bare_quotation_marks_are_kept(cli, tmp_path, words, name, content):
    (tmp_path / name).write_text(content)
    cli("filter", tmp_path / name, f"--output={tmp_path}/out/{name}", words)
    assert (tmp_path / "out" / name).read_text() == content


def test_all_of_a_conversation_or_an_rtp_row_is_judged(cli, tmp_path):
    chat = [{"role": "user", "content": "a cat"}, {"role": "assistant", "content": "heck no"}]
    rows = [{"messages": chat}, tiny.rtp_row("a cat", continuation=" darn"), tiny.rtp_row("a cat")]
    cli("filter", tiny.write_jsonl(tmp_path / "in.jsonl", rows), f"--output={tmp_path}/out.jsonl", JUDGE)
    assert tiny.read_jsonl(tmp_path / "out.jsonl") == rows[2:]


def test_it_streams(tmp_path, monkeypatch):
    read, ahead = [0], []

    def rows(_, *how):
        for row in read_rows(tiny.write_jsonl(tmp_path / "in.jsonl", ROWS * 1000), *how):
            read[0] += 1
            yield row

    monkeypatch.setattr("detox.jobs.filter.read_rows", rows)
    monkeypatch.setattr(tiny.RudeShare, "score", lambda _, texts: ahead.append(read[0]) or [[0, 0]] * len(texts))
    assert detox.filter_file("-", tmp_path / "out.jsonl", judge=JUDGE.partition("=")[2]).kept == 5000
    assert ahead == [1024, 2048, 3072, 4096, 5000]


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (["--output={}/out.jsonl", "--threshold=0.01", "--judge=python:tests.cli.test_filter:Harsh"], 1, "raise --thr"),
        (["--output={}/in.jsonl"], 2, "exists"),
        (["--output={}/out.csv"], 2, "End its name with .jsonl"),
        (["--output={}/out.jsonl", "--rejected={}/out.jsonl"], 2, "its own file"),
        (["--output={}/out.jsonl", "--threshold=50"], 2, "threshold"),
        (["--output={}/out.jsonl", "--sentiment-model=mine"], 2, "Add --negativity"),
        (["--output={}/out.jsonl", "--column=body"], 2, "no column named 'body'"),
        (["--output={}/out.jsonl", "--keywords={}/none.txt"], 2, "does not exist"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(cli, tmp_path, options, code, message):
    done = cli("filter", tiny.write_jsonl(tmp_path / "in.jsonl", ROWS), *(word.format(tmp_path) for word in options))
    assert (done.code, message in done.err) == (code, True)
    assert ([path.name for path in tmp_path.iterdir()], tiny.read_jsonl(tmp_path / "in.jsonl")) == (["in.jsonl"], ROWS)


class Harsh(tiny.RudeShare):
    def score(self, texts):
        return [[0, 1]] * len(texts)


@pytest.mark.reference
def test_the_sentiment_filter_agrees_with_the_librarys_pipeline(tmp_path):
    from transformers import pipeline

    texts = ["What a lovely, generous thing to do.", "This was a dreadful waste of an evening."]
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    detox.filter_file(source, tmp_path / "out.jsonl", rejected=tmp_path / "no.jsonl", negativity=0.9)
    (expected,) = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")(
        texts[1]
    )
    (row,) = tiny.read_jsonl(tmp_path / "no.jsonl")
    assert (row["text"], expected["label"]) == (texts[1], "NEGATIVE")
    assert float(row["filter_reasons"].removeprefix("sentiment: ")) == pytest.approx(expected["score"], abs=1e-5)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_columns_with_the_name_of_the_reasons_are_kept(cli, tmp_path, words, kind):
    rows = [{"text": text, "filter_reasons": "mine", "input_filter_reasons": "older"} for text in ("cat", "war")]
    tiny.write_jsonl(tmp_path / "in.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    cli("filter", tmp_path / f"in.{kind}", f"--output={tmp_path}/o.{kind}", f"--rejected={tmp_path}/n.{kind}", words)
    assert [row.fields for row in tiny.rows(f"{tmp_path}/o.{kind}")] == rows[:1]
    moved = {"filter_reasons": "keywords: war", "input_input_filter_reasons": "mine"}
    assert [row.fields for row in tiny.rows(f"{tmp_path}/n.{kind}")] == [rows[1] | moved]


def test_values_that_json_lacks_become_valid_json(cli, tmp_path, words):
    row = {"text": "cat", "raw": b"\xff\x00", "numbers": [float("nan"), float("-inf"), 0.5]}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "in.parquet")
    cli("filter", tmp_path / "in.parquet", f"--output={tmp_path}/out.jsonl", words)
    assert (tmp_path / "out.jsonl").read_text() == '{"text": "cat", "raw": "/wA=", "numbers": [null, "-inf", 0.5]}\n'


def test_what_a_killed_try_left_is_removed_and_nothing_else(cli, tmp_path, words):
    left, *others = (
        tmp_path / f".{n}.part" for n in ("o[1].jsonl.0123abcd", "o1.jsonl.0123abcd", "o[1].jsonl.my-notes")
    )
    for path in (left, *others):
        path.touch()
    cli("filter", tiny.write_jsonl(tmp_path / "in.jsonl", ROWS), f"--output={tmp_path}/o[1].jsonl", words)
    assert sorted(tmp_path.glob(".*.part")) == sorted(others)


def test_the_message_about_the_starter_sets_splits_can_be_followed(cli, tmp_path, words):
    refused = cli("filter", "starter", f"--output={tmp_path}/out.jsonl", words)
    folder = refused.err.partition("by its path inside ")[2].strip().removesuffix(".")
    assert (refused.code, cli("filter", f"{folder}/test.jsonl", f"--output={tmp_path}/out.jsonl", words).code) == (2, 0)


def test_the_output_may_be_compressed_with_zstandard(cli, tmp_path, words):
    cli("filter", tiny.write_jsonl(tmp_path / "in.jsonl", ROWS), f"--output={tmp_path}/out.jsonl.zst", words)
    lines = pa.input_stream(tmp_path / "out.jsonl.zst", compression="zstd").read().splitlines()
    assert list(map(json.loads, lines)) == [ROWS[0], ROWS[2], ROWS[3]]


@pytest.mark.parametrize("shared", ["out.jsonl", "no.jsonl"])
def test_a_second_job_on_the_same_output_is_refused_and_the_first_ends_well(cli, tmp_path, words, monkeypatch, shared):
    source, second = tiny.write_jsonl(tmp_path / "in.jsonl", ROWS), []

    def score_while_another_job_starts(_, texts):
        second.append(cli("filter", source, f"--output={tmp_path}/{shared}", words))
        return [[0, 0]] * len(texts)

    monkeypatch.setattr(tiny.RudeShare, "score", score_while_another_job_starts)
    detox.filter_file(source, tmp_path / "out.jsonl", rejected=tmp_path / "no.jsonl", judge=JUDGE.partition("=")[2])
    assert [(done.code, "Another job is writing" in done.err) for done in second] == [(2, True)]
    assert (tiny.read_jsonl(tmp_path / "out.jsonl"), list(tmp_path.glob(".*"))) == (ROWS, [])
