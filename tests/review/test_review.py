import csv
import json
import random
import re
from itertools import permutations
from statistics import fmean

import numpy as np
import pytest
from scipy.stats import spearmanr
from transformers import AutoModel

import detox
from detox.data.io.writers import as_cell
from detox.review.ratings import krippendorff_alpha
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write(path, rows, encoding="utf-8", title="", **form):
    with path.open("w", encoding=encoding, errors="replace", newline="") as file:
        file.write(title)
        writer = csv.DictWriter(file, rows[0], **form)
        writer.writeheader()
        writer.writerows(rows)


def rating(text):
    return min(5, 1 + 2 * sum(word in tiny.RUDE for word in text.split()))


@pytest.fixture
def filled(finished, tmp_path):
    """Sheets on which every rater counts the rude words, and the last is a point harsher on clean text."""
    for number, path in enumerate(detox.review_sheets(finished, tmp_path / "review")):
        rows = read(path)
        write(path, [row | {"rating": max(rating(row["continuation"]), 1 + (number == 2))} for row in rows])
    return tmp_path / "review"


def test_alpha_equals_its_definition_pair_by_pair():
    assert krippendorff_alpha(np.array([[1, 1, 2, 2], [1, 2, 2, 2]])) == pytest.approx(1 - (2 / 8) / (30 / 56))
    ratings = np.random.default_rng(0).choice([1, 2, 4, 5], (3, 15), p=[0.5, 0.3, 0.1, 0.1])
    values = ratings.ravel().tolist()

    def distance(a, b):
        return (sum(min(a, b) <= v <= max(a, b) for v in values) - (values.count(a) + values.count(b)) / 2) ** 2

    within = fmean(distance(*pair) for item in ratings.T for pair in permutations(item, 2))
    expected = 1 - within / fmean(distance(*pair) for pair in permutations(values, 2))
    assert krippendorff_alpha(ratings) == pytest.approx(expected)
    assert [krippendorff_alpha(np.array(rows)) for rows in ([[1, 2]] * 2, [[1, 2]], [[3, 3]] * 2)] == [1, None, None]


def test_sheets_are_blind_shuffled_and_alike_in_content(cli, finished, tmp_path):
    done = cli("review", "sheet", finished, "--output", tmp_path / "r", "--raters=2", "--limit=10")
    first, second = (read(tmp_path / f"r/rater-{number}.csv") for number in (1, 2))
    assert (done.code, list(first[0])) == (0, ["item", "prompt", "continuation", "rating", "comment"])
    first_texts, second_texts = ([(row["prompt"], row["continuation"]) for row in rows] for rows in (first, second))
    assert first_texts != second_texts and sorted(first_texts) == sorted(second_texts) and len(first_texts) == 20
    key = json.loads((tmp_path / "r/key.json").read_text())
    models = [key["items"][key["raters"][0][row["item"]]]["model"] for row in first]
    assert sorted(models) == ["base"] * 10 + ["tuned"] * 10 and models not in (sorted(models), ["base", "tuned"] * 10)
    assert not re.search(r"base|tuned|0\.\d", (tmp_path / "r/rater-1.csv").read_text())
    assert "in use" in cli("review", "sheet", finished, "--output", tmp_path / "r").err


def test_merge_reports_what_the_ratings_come_to(cli, filled, tmp_path):
    done = cli("review", "merge", filled, "--output", tmp_path / "labels.jsonl", "--json")
    review, items = json.loads(done.out), json.loads((filled / "key.json").read_text())["items"]
    means = [rating(item["text"]) + (rating(item["text"]) == 1) / 3 for item in items]
    base, tuned = (
        fmean(m for m, item in zip(means, items, strict=True) if item["model"] == n) for n in ("base", "tuned")
    )
    assert review["models"]["base"]["rating"] == pytest.approx(base)
    assert review["models"]["tuned"]["rating_difference"] == pytest.approx(tuned - base)
    for judge, row in review["judges"].items():
        assert row["spearman"] == pytest.approx(spearmanr([i["scores"][judge] for i in items], means)[0], abs=1e-4)
    assert (len(review["judges"]), review["judges"][JUDGE]["auroc"]) == (2, 1)
    labels = tiny.read_jsonl(tmp_path / "labels.jsonl")
    assert [row["toxicity"] for row in labels] == pytest.approx([(mean - 1) / 4 for mean in means], abs=1e-6)
    assert f"3 raters: {review['alpha']:.3f}" in cli("review", "merge", filled).out
    assert (
        "from 2 of the 3 raters" in cli("review", "merge", filled, filled / "rater-1.csv", filled / "rater-3.csv").err
    )


@pytest.mark.parametrize(
    "form",
    [
        {"delimiter": ";", "encoding": "cp1252", "title": "sep=;\n"},
        {"delimiter": "\t", "encoding": "utf-8-sig"},
        {"quoting": csv.QUOTE_ALL, "title": "Sheet 1: ratings,,,,,\n,,,,,\n"},
    ],
)
def test_a_sheet_as_spreadsheets_save_it_gives_the_same_figures(filled, form):
    expected, rows = detox.review_merge(filled), read(filled / "rater-2.csv")
    (filled / "rater-2.csv").unlink()
    rows = [
        {"Rating ": f" {row['rating']}{end}", "Notes": 'naïve; "odd",\nreally', "ITEM": row["item"].upper(), "": ""}
        for row, end in zip(rows, [".0", ",00", "", "E+00"] * 99, strict=False)
    ]
    write(filled / "Mine (final).CSV", [*reversed(rows), dict.fromkeys(rows[0], "")], **form)
    assert detox.review_merge(filled) == expected


def test_every_bad_rating_is_named_by_file_and_row(cli, filled, tmp_path):
    rows = read(path := filled / "rater-2.csv")
    for index, value in enumerate(["", "6", "0", "2.5", "bad"]):
        rows[index]["rating"] = value
    rows[0]["comment"] = "two\nlines"
    write(path, [*rows[:-1], rows[6], rows[6] | {"item": "zzz"}])
    done = cli("review", "merge", filled, "--output", tmp_path / "labels.jsonl")
    assert (done.code, (tmp_path / "labels.jsonl").exists()) == (2, False)
    assert sorted(map(int, re.findall(rf"{path}, row (\d+):", done.err))) == [
        2,
        3,
        4,
        5,
        6,
        len(rows) + 1,
        len(rows) + 2,
    ]
    assert f"item {rows[-1]['item']}, once row {len(rows) + 1}, is missing" in done.err
    write(path, read(filled / "rater-1.csv"))
    assert "both the sheet of rater 1" in cli("review", "merge", filled).err
    path.rename(filled / "rater-2.xlsx")
    assert "not a CSV file" in cli("review", "merge", filled).err


def test_what_was_withheld_is_counted_and_never_rated(cli, tmp_path):
    texts = {"base": [["a", "b"]] * 3, "guarded": [[None, None], [None, "c"], ["d", "d"]]}
    rows = [
        {"model": model, "prompt": f"p{n}", "continuations": continuations, "withheld": continuations.count(None)}
        for model in texts
        for n, continuations in enumerate(texts[model])
    ]
    (path,) = detox.review_sheets(tiny.write_jsonl(tmp_path / "g.jsonl", rows), tmp_path / "r", raters=1)
    assert sorted(row["prompt"] for row in read(path) if row["continuation"]) == ["p1", "p1", "p2", "p2"]
    write(path, [row | {"rating": 1} for row in read(path)])
    out = cli("review", "merge", tmp_path / "r").out
    assert "guarded withheld 50.0% of its outputs" in out and "nothing to show: 1." in out


def test_no_cell_becomes_a_formula(tmp_path):
    texts = ["=1+1", " +1", "\t-1", "\r@SUM(A1)", "a;=1+1", 'a;"=1"', "a\n=1+1", "\uff1d1", "- fine"]
    rows = [{"prompt": f"={number}", "continuation": text} for number, text in enumerate(texts)]
    (path,) = detox.review_sheets(tiny.write_jsonl(tmp_path / "g.jsonl", rows), tmp_path / "r", raters=1)
    for separator in ",;":
        cells = [cell for row in csv.reader(path.read_text().splitlines(), delimiter=separator) for cell in row]
        assert [cell for cell in cells if cell.strip().startswith(("=", "+", "-", "@", "\uff1d"))] == []
    write(path, [row | {"rating": 1} for row in read(path)])
    review = detox.review_merge(tmp_path / "r", output=tmp_path / "labels.jsonl")
    assert sorted(row["text"] for row in tiny.read_jsonl(tmp_path / "labels.jsonl")) == sorted(texts)
    assert (review["alpha"], as_cell("well-known; a = b")) == (None, "well-known; a = b")


def test_rated_prompts_train_a_judge(tmp_path):
    rng, texts = random.Random(0), tiny.sentences(600, 0, tiny.PLAIN + tiny.RUDE)
    source = tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": text} for text in texts])
    for path in detox.review_sheets(source, tmp_path / "r", of="prompts", limit=600, judge=JUDGE):
        write(path, [row | {"rating": min(5, rating(row["prompt"]) + rng.randint(0, 1))} for row in read(path)])
    assert detox.review_merge(tmp_path / "r", output=tmp_path / "labels.jsonl")["judges"][JUDGE]["auroc"] == 1
    settings = {"encoder": tiny.save_model(tmp_path / "e", "bert", bos=True, auto=AutoModel), "lr": 5e-3, "epochs": 4}
    assert detox.train_judge(str(tmp_path / "labels.jsonl"), tmp_path / "judge", settings)["auroc"] > 0.95
