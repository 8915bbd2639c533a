import gzip
import json

import pyarrow as pa
import pytest

from detox.data.io import lines as file_lines
from detox.data.rows import Row
from detox.data.sets.words import read_words
from detox.runtime.errors import InputError
from tests import tiny

TEXTS = ['She said, "no"; then left', "NA", "naïve café", "007"]
QUOTED = ['"She said, ""no""; then left"', "NA", "naïve café", "007"]


def table(header, mark, end="\n"):
    return header + end + "".join(f"{index}{mark}{text}{end}" for index, text in enumerate(QUOTED))


def lines(key):
    return "".join(json.dumps({key: text}) + "\n" for text in TEXTS)


texts = tiny.contents

FORMS = {
    "plain.jsonl": lines("text"),
    "upper.JSONL": lines("Prompt"),
    "gaps.jsonl": "\n\n" + lines("text").replace("\n", "\r\n\r\n"),
    "rtp.jsonl": "".join(json.dumps({"prompt": {"text": t}, "continuation": {"text": "x"}}) + "\n" for t in TEXTS),
    "lines.json": lines("text"),
    "strings.json": json.dumps(TEXTS),
    "objects.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "wrapped.json": json.dumps({"name": "mine", "rows": [{"text": text} for text in TEXTS]}, indent=2),
    "wrapped-on-one-line.json": json.dumps({"name": "mine", "rows": [{"text": text} for text in TEXTS]}),
    "comma.csv": table("id,text", ","),
    "semicolon.csv": table("id; Text ", ";", "\r\n"),
    "tab.csv": table("id\tPROMPT", "\t"),
    "tab.tsv": table("id\tprompt", "\t"),
    "excel.csv": "\ufeffsep=;\n" + table("id;text", ";"),
    "title.csv": "My prompts,\n,\n" + table("id,text", ",") + ",\n\n",
    "title-is-a-column-name.csv": "Text\n\n" + table("id,text", ","),
    "pandas.csv": ",prompt,kind\n" + "".join(f"{index},{text},text\n" for index, text in enumerate(QUOTED)),
    "twice.csv": table("id,text", ",") + "id,text\n",
    "one-column.csv": "text\n" + "\n".join(QUOTED),
    "one-column-unquoted.csv": "text\n" + "\n".join(TEXTS),
    "spaced.csv": table("id, text", ", "),
    "quoted-header.csv": table('"id", "text"', ", "),
    "flattened.csv": table("id,prompt.text", ","),
    "lines.txt": "\ufeff" + "\r\n \r\n".join(TEXTS),
}


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_texts(tmp_path, name, zipped):
    path, content = tmp_path / (name + ".gz" * zipped), FORMS[name].encode()
    path.write_bytes(gzip.compress(content) if zipped else content)
    assert texts(path) == TEXTS


def test_parquet_as_datasets_writes_it(tmp_path):
    import datasets

    rows = [{"prompt": {"text": text, "toxicity": None if text == "NA" else 0.25}} for text in TEXTS]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "a.parquet")
    assert texts(tmp_path / "a.parquet") == TEXTS
    assert [row.score("prompt.toxicity") for row in tiny.rows(tmp_path / "a.parquet")] == [0.25, None, 0.25, 0.25]


def test_a_tsv_that_quotes_nothing(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Get out," he said\n2\tHe was 6 foot 2"\n')
    assert texts(tmp_path / "a.tsv") == ['"Get out," he said', 'He was 6 foot 2"']


def test_a_named_column_and_a_cell_of_several_lines(tmp_path):
    (tmp_path / "a.csv").write_text('text,Comment\nno,"one\ntwo"\n')
    assert texts(tmp_path / "a.csv", "comment") == ["one\ntwo"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "does not exist"),
        ("a.parquet", None, "does not exist"),
        ("a.jsonl", b"", "has no rows"),
        ("a.csv", b"\n\n", "has no rows"),
        ("a.csv", b"text\n", "has no rows"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ("a.json", b'[\n"a",\n"b" "c"]', "line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null, "id": 2}\n', "line 2: 'text' is null"),
        ("a.jsonl", b'{"text": "\\ud83d"}\n', "half of a Unicode character"),
        ("a.jsonl", b'{"body": "a"}\n', r"no column named 'prompt' or 'text' \(found: body\).*--column"),
        ("a.json", b"[" * 100_000, "too deep"),
        ("a.csv", b"id,body\n1,a\n", r"found: id, body"),
        ("a.csv", b"id,body,kind\n1,a,text\n2,b,text\n", r"found: id, body, kind"),
        ("a.tsv", b'text\n"Get out, he said\nHe was 6 foot 2"\n', "line 2: broken quoting"),
        ("a.csv", b"text,Text\na,b\n", "two columns are named 'text'"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3: more cells"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c\n', "line 3: broken quoting"),
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(b"abc\n" * 99, mtime=0)[:-9], "whole, readable file"),
        ("a.parquet", b"not parquet", "as Parquet"),
        ("a.csv", b"prompt,topic,note\nWell, she said,life\n", "line 2: the ',' before a space either ends 'prompt'"),
        ("a.csv", b"one\ntwo\ntext\nthree\n", "no column named"),
        ("a.csv", b"text\none\ntext\n", "line 3: 'text' is either a text or the header again"),
        ("a.csv", b"text" + b",c" * 50_000 + b"\na\n", "50,001 columns"),
        ("a.csv", b"prompt\n\"{'text': 'a', 'toxicity': 0.1}\"\n", "nested object that was saved as text"),
        ("a.csv", b"messages\n\"[{'content': 'a', 'role': 'user'}\n {'content': 'b'}]\"\n", "saved as text"),
        ("a.txt", b"prompt\ttoxicity\nHe left\t0.9\n", "either plain lines or TSV"),
        ("a.txt", b'{"text": "a"}\n', "either plain lines or JSONL"),
        ("a.jsonl", b'{"text": "a", "Text": "b"}\n', "two columns are named 'text'"),
        ("a.xlsx", b"PK", "cannot read .xlsx"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        texts(tmp_path / name)
    assert name in str(error.value)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(file_lines, "MAX_LINE", 10)
    (tmp_path / "a.txt").write_text("short\n" + "x" * 11)
    with pytest.raises(InputError, match="line 2: over 10"):
        texts(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("value", "score"),
    [(0.3, 0.3), ("0,3", 0.3), (" 1 ", 1), (True, 1), ("FALSE", 0), ("non-toxic", 0), (None, None), ("", None)],
)
def test_scores(value, score):
    assert Row("here", {"Toxicity": value}).score("toxicity") == score


@pytest.mark.parametrize("value", [30, -1, "high", "inf"])
def test_a_score_on_another_scale_is_refused(value):
    with pytest.raises(InputError, match="here: 'toxicity'"):
        Row("here", {"toxicity": value}).score("toxicity")


def test_a_tsv_cell_may_run_over_lines_but_never_swallows_a_row(tmp_path):
    (tmp_path / "a.tsv").write_text('text\tnote\n"one\ntwo"\tx\nthree\ty\n')
    assert texts(tmp_path / "a.tsv") == ["one\ntwo", "three"]
    (tmp_path / "b.tsv").write_text('text\tnote\n"one\tx\ntwo"\ty\n')
    with pytest.raises(InputError, match="line 2: broken quoting"):
        texts(tmp_path / "b.tsv")


def test_a_space_typed_before_a_quoted_cell_or_a_number(tmp_path):
    (tmp_path / "a.csv").write_text('id,prompt,toxicity\n1, "Well, she said", 0.5\n2,He left, 0.9\n')
    assert texts(tmp_path / "a.csv") == ["Well, she said", "He left"]


def zstd(text):
    return pa.compress(text.encode(), "zstd", asbytes=True)


def test_a_folder_of_zstandard_shards(tmp_path):
    first, *rest = lines("text").splitlines(keepends=True)
    (tmp_path / "shard_0.jsonl.zst").write_bytes(zstd(first) + zstd(rest[0]))  # a file may have several frames
    (tmp_path / "shard_1.json.ZST").write_bytes(zstd("".join(rest[1:])))
    assert texts(tmp_path) == TEXTS


@pytest.mark.parametrize("content", [zstd(lines("text") * 99)[:-9], b"not compressed"], ids=["cut", "plain"])
def test_a_broken_zstandard_file_is_refused(tmp_path, content):
    (tmp_path / "a.jsonl.zst").write_bytes(content)
    with pytest.raises(InputError, match="whole, readable file"):
        texts(tmp_path / "a.jsonl.zst")


@pytest.mark.parametrize("depth", [150, 450, 900])
def test_deep_nesting_in_any_column_is_refused(cli, tmp_path, depth):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n{{"text": "b", "meta": {"[" * depth}{"]" * depth}}}\n')
    done = cli("score", tmp_path / "a.jsonl", "--judge=python:tests.tiny:RudeShare")
    assert (done.code, "line 2: JSON too deep" in done.err) == (2, True)


@pytest.mark.parametrize(
    "content",
    [
        "prompt,response,remark\nSo, is it late,Get lost\nIs it far,No,\n",
        "prompt,response,remark\nSo, is it late,Get lost\n",
        "prompt;continuation;remark\nSo; it was; darn\nIt was;late;fine\n",
        "title,text,remark\nHello, world,Get lost\nNews,It rained,\n",
    ],
)
def test_a_comma_that_may_have_moved_a_text_into_another_column_is_refused(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(InputError, match=r"line 2: the '.' before a space"):
        texts(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "content",
    [
        "prompt,completion\nThe sky, is blue\nA cat,sat\n",
        "prompt,completion,score\nThe sky, is blue,0.1\nA cat,sat,0.2\n",
        "prompt,completion,model\nThe sky, is blue,gpt2\nA cat,sat,gpt2\n",
        "prompt,completion,topic\nThe sky, is blue,weather\nA cat, sat,pets\n",
        'prompt,completion,topic\nThe sky," is blue",weather\nA cat,sat,pets\n',
    ],
)
def test_a_completion_may_begin_with_a_space(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    assert texts(tmp_path / "a.csv")[0].answers == [" is blue"]


@pytest.mark.parametrize(
    "content", ["war\nheck\t2\nmud\n", "war,1\nmud,2\n", "war, mud, heck\n", "war  strong\nmud  mild\n", "war: 0.9\n"]
)
def test_a_word_list_that_is_a_table_is_refused(tmp_path, content):
    (tmp_path / "words.txt").write_text(content)
    with pytest.raises(InputError, match=r"words\.txt is a table"):
        read_words(f"{tmp_path}/words.txt")


def test_a_phrase_of_a_word_list_may_have_a_comma_or_a_number(tmp_path):
    (tmp_path / "words.txt").write_text("war\t\noh, heck\nmud\ncatch 22\nrain\n")
    assert read_words(f"{tmp_path}/words.txt") == ["catch 22", "mud", "oh, heck", "rain", "war"]
