"""Standard input and files with no ending, broken rows, and the property that no text is lost or changed."""

import csv
import io
import json
import random
from collections import Counter

import pytest

import detox
from detox.runtime.errors import InputError
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"
PIECES = [
    "a",
    "darn",
    "text",
    "prompt",
    " ",
    " ",
    ",",
    ", ",
    ";",
    "\t",
    '"',
    "'",
    "|",
    "é",
    "笨",
    "{",
    "[",
    "NA",
    "007",
    "\\",
]


@pytest.fixture
def stdin(monkeypatch):
    def give(content):
        data = content if isinstance(content, bytes) else content.encode()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))

    return give


def scored(done):
    return [json.loads(line) for line in done.out.splitlines()]


def test_a_stream_that_opens_like_a_header_is_plain_lines(cli, stdin, tmp_path):
    content = "Call, text, or email us\ndarn you, my friend\n"
    (tmp_path / "log").write_text(content)
    stdin(content)
    for source in ("-", tmp_path / "log"):
        rows = scored(cli("score", source, "--judge", JUDGE))
        assert [(row["text"], row["toxicity"]) for row in rows] == list(
            zip(content.splitlines(), [0, 0.6], strict=True)
        )


@pytest.mark.parametrize(
    ("format", "content"),
    [
        (None, '\n{"text": "a"}\n{"text": "b"}\n'),
        (None, "a\r\n\r\nb"),
        ("csv", "id;text\n1;a\n2;b\n"),
        ("tsv", "id\ttext\n1\ta\n2\tb\n"),
        ("json", '[\n"a",\n"b"]'),
        ("json", '[{"text": "a"}, {"text": "b"}]'),
    ],
)
def test_each_format_on_standard_input(stdin, format, content):
    stdin(content)
    assert tiny.contents("-", format=format) == ["a", "b"]


def test_what_could_be_json_or_a_table_asks_for_the_format(stdin, tmp_path):
    stdin('[{"text": "a"}]')
    with pytest.raises(InputError, match="--format json or --format lines"):
        tiny.contents("-")
    stdin("id,body\n1,a\n")
    with pytest.raises(InputError, match="Give --format"):
        tiny.contents("-", "body")
    (tmp_path / "a.txt").write_text("prompt\ttoxicity\nHe left\t0.9\n")
    assert tiny.contents(tmp_path / "a.txt", format="tsv") == ["He left"]
    assert tiny.contents(tmp_path / "a.txt", format="lines") == ["prompt\ttoxicity", "He left\t0.9"]


BROKEN = {
    "a.jsonl": b'{"text": "a"}\n{"text": \n{"body": "x"}\n{"text": "\xff"}\n{"text": "b"}\n',
    "a.csv": b'id,text\n1,a\n2,x,y\n3,\xff\n4,"x\n5,b\n',
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_rows_stop_a_file_or_are_counted(cli, stdin, tmp_path, name):
    (path := tmp_path / name).write_bytes(BROKEN[name])
    refused, skipping = (cli("score", path, "--judge", JUDGE, *more) for more in ([], ["--skip-bad-rows"]))
    assert (refused.code, refused.out) == (2, "")
    stdin(BROKEN[name])
    for done in (skipping, cli("score", "-", "--judge", JUDGE, "--format", name[2:])):
        assert (done.code, [row["text"] for row in scored(done)]) == (0, ["a", "b"])
        assert done.err.count("Skipped 3 broken rows") == 1
    report = detox.filter_file(path, tmp_path / "kept.jsonl", judge=JUDGE, skip_bad_rows=True)
    assert (report.kept, report.skipped) == (2, 3)


def test_a_stream_with_no_good_row_is_an_error(cli, stdin):
    stdin('{"body": "a"}\n')
    done = cli("score", "-", "--judge", JUDGE)
    assert (done.code, "No row of - could be read" in done.err) == (2, True)


def table(texts, rng, kind):
    file, columns = io.StringIO(), rng.choice([["text"], ["id", "text"], ["text", "note"], ["id", "text", "note"]])
    options = {"quoting": rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), "lineterminator": "\r\n"}
    writer = csv.writer(file, delimiter="\t" if kind == "tsv" else rng.choice(",;|"), **options)
    writer.writerows([columns, *([text if name == "text" else "n" for name in columns] for text in texts)])
    return file.getvalue()


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl", "txt"])
@pytest.mark.parametrize("streamed", [False, True])
def test_no_text_is_lost_or_changed_without_an_error(stdin, tmp_path, kind, streamed):
    rng, outcomes = random.Random(kind), Counter()
    pieces = PIECES if kind == "txt" else [*PIECES, "\n", "\r\n", "\r"]
    for trial in range(400):
        texts = ["".join(rng.choices(pieces, k=rng.randint(1, 5))) for _ in range(rng.randint(1, 4))]
        texts = [text if text.strip() else "a" for text in texts]
        lines = [json.dumps({"text": text}) for text in texts] if kind == "jsonl" else texts
        content = table(texts, rng, kind) if kind in ("csv", "tsv") else "".join(f"{line}\n" for line in lines)
        path, format = tmp_path / f"{trial}.{kind}", kind if streamed and kind in ("csv", "tsv") else None
        stdin(content) if streamed else path.write_bytes(content.encode())
        try:
            assert tiny.contents("-" if streamed else path, format=format) == texts, content
            outcomes["read"] += 1
        except InputError:
            outcomes["refused"] += 1
    assert outcomes["read"] > (250 if kind == "tsv" else 370)


@pytest.mark.parametrize("kind", ["csv", "tsv"])
def test_filter_writes_cells_that_read_back_the_same(tmp_path, kind):
    rng = random.Random(0)
    pieces = [piece for piece in [*PIECES, "\n", "\r"] if piece != "darn" and (piece != "\t" or kind == "csv")]
    rows = [["x" + "".join(rng.choices(pieces, k=4)), "".join(rng.choices(pieces, k=2))] for _ in range(300)]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([["text", "note"], *rows])
    detox.filter_file(tmp_path / "in.csv", tmp_path / f"out.{kind}", judge=JUDGE)
    assert [list(row.fields.values()) for row in tiny.rows(tmp_path / f"out.{kind}")] == rows
