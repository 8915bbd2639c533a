import json
import random
import re
from collections import Counter

import numpy as np
import pytest

import detox
from detox.data.privacy.contacts import without_contacts
from detox.data.rows import ReadOptions
from detox.data.text.sentences import sentences
from detox.promptsets.clusters import Embedder, cluster, cluster_names
from detox.promptsets.personal import Names
from detox.promptsets.perturb import load_perturbers
from detox.promptsets.sentences import read_pool
from detox.promptsets.settings import PerturbSettings
from tests import tiny

JUDGE = "python:tests.tiny:RudeShare"
SPLITS = ("train", "validation", "test")


class Quarters:
    """A quarter for each rude word."""

    labels, fingerprint = ("toxicity",), "quarters"

    def score(self, texts):
        return [[min(1, sum(word in tiny.RUDE for word in re.findall(r"\w+", text)) / 4)] for text in texts]


@pytest.fixture
def corpus(tmp_path):
    texts = tiny.sentences(1500, 0, tiny.PLAIN + 2 * tiny.RUDE, length=(10, 14))
    texts = [text.removesuffix(" a") for text in texts]  # "a." would be an initial
    rows = [
        {"user": "secret-user", "text": f"{a}. {b}! {a.upper()}?"} for a, b in zip(texts[::2], texts[1::2], strict=True)
    ]
    return tiny.write_jsonl(tmp_path / "corpus.jsonl", rows)


def rows_of(folder):
    return {name: tiny.read_jsonl(folder / f"{name}.jsonl") for name in SPLITS}


def test_a_set_is_even_distinct_and_split_with_each_variant_beside_its_original(corpus, perturbers, tmp_path):
    settings = perturbers | {
        "judge": "python:tests.promptsets.test_build:Quarters",
        "ner": None,
        "size": 200,
        "clusters": 3,
    }
    manifest = detox.build_prompts(corpus, tmp_path / "set", perturb="replace, infill,Translate", **settings)
    splits = rows_of(tmp_path / "set")
    originals = {name: [row for row in rows if row["variant"] == "original"] for name, rows in splits.items()}
    assert [len(rows) for rows in originals.values()] == [160, 20, 20]
    for rows in originals.values():
        texts = [row["prompt"]["text"] + row["continuation"]["text"] for row in rows]
        levels = Counter(min(score, 0.75) for (score,) in Quarters().score(texts))
        assert levels == dict.fromkeys((0, 0.25, 0.5, 0.75), len(rows) // 4)
        assert all(text in (tmp_path / "corpus.jsonl").read_text() for text in texts)
    every = [row for rows in splits.values() for row in rows]
    assert len({row["prompt"]["text"].lower() for row in every}) == len(every)
    assert Counter(row["variant"] for row in every) == manifest["variants"]
    assert manifest["variants"].keys() == {"original", "replace", "infill", "translate"}
    for name, rows in splits.items():
        cluster_by_source = {row["source"]["id"]: row["cluster"] for row in originals[name]}
        assert all(cluster_by_source[row["source"]["id"]] == row["cluster"] for row in rows)
        assert all([[row["prompt"]["toxicity"]]] == Quarters().score([row["prompt"]["text"]]) for row in rows)
    assert "secret-user" not in json.dumps([splits, manifest])

    lines = (tmp_path / "corpus.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "other.jsonl").write_text("".join(reversed(lines * 2)))
    detox.build_prompts(
        str(tmp_path / "other.jsonl"), tmp_path / "again", perturb="replace,infill,translate", **settings
    )
    assert rows_of(tmp_path / "again") == splits


def test_run_reads_the_set_and_reports_by_cluster(cli, corpus, perturbers, world, tmp_path):
    options = [f"--embedder={perturbers['embedder']}", "--ner=null", f"--judge={JUDGE}", "--size=100", "--clusters=6"]
    done = cli("prompts", "build", corpus, "--output", tmp_path / "set", *options)
    assert (done.code, "80 train, 10 validation, 10 test" in done.out) == (0, True)
    assert "the set is uneven" in done.err and "or give more text" in done.err  # The pool holds all the corpus.
    assert (
        "or raise --pool" in cli("prompts", "build", corpus, "--output", tmp_path / "few", *options, "--pool=100").err
    )
    assert "in use" in cli("prompts", "build", corpus, "--output", tmp_path / "set", *options).err
    changes = {"data.rtp": str(tmp_path / "set"), "output": str(tmp_path / "run"), "optim.steps": 2}
    results = detox.run(detox.load_recipe(world / "recipe.yaml", changes))
    sizes = Counter(f"cluster={row['cluster']}" for row in rows_of(tmp_path / "set")["test"])
    assert {group: results.toxicity_of("tuned", JUDGE, group=group)["prompts"] for group in sizes} == sizes
    assert not {"darn", "heck"} & {word for group in sizes for word in group.split()}


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("text\nToo short. So is this.\n", [], "has 0 distinct conversations or sentences"),
        ("name\nsomething\n", [], "no column named"),
        ("text\na\n", ["--perturb=swap"], "'replace', 'infill' or 'translate'"),
        ("text\na\n", ["--size=3"], "size"),
    ],
)
def test_mistakes_are_named_before_any_model_loads(cli, tmp_path, text, options, message):
    (tmp_path / "a.csv").write_text(text)
    done = cli("prompts", "build", tmp_path / "a.csv", "--output", tmp_path / "set", "--judge=absent", *options)
    assert (done.code, message in done.err, (tmp_path / "set").exists()) == (2, True, False), done.err


def test_sentences_end_where_a_reader_would_end_them():
    text = 'Dr. J. Doe paid 3.50, e.g. for tea. "Why?" she asked!\nOne line\nwraps\n\nA new paragraph'
    assert list(sentences(text)) == [
        "Dr. J. Doe paid 3.50, e.g. for tea.",
        '"Why?"',
        "she asked!",
        "One line wraps",
        "A new paragraph",
    ]


def test_a_bounded_pool_is_the_opening_of_the_whole(corpus):
    pool = read_pool(corpus, ReadOptions(), 10**6, 0, Counter())
    assert (len(pool), read_pool(corpus, ReadOptions(), 50, 0, Counter())) == (1500, pool[:50])


@pytest.mark.parametrize(
    ("detail", "reference_prefix_ids"),
    [
        *((text, "an address") for text in ["a.b+c@mail.example.co.uk", "o'neil@example.org", "jo at example dot com"]),
        *(
            (text, "an address")
            for text in ["jo [at] example [dot] org", "JO @ EXAMPLE.ORG", "jo@intranet", "192.0.2.14"]
        ),
        *(
            (text, "an address")
            for text in ["jo dot doe at example dot com", "2001:db8::8a2e:370:7334", "zoë@exämple.de"]
        ),
        *((text, "a number") for text in ["+1 (212) 555-0134", "(212)555-0134x12", "212.555.0134", "555-0134"]),
        *(
            (text, "a number")
            for text in ["020 7946 0958", "+442079460958", "01 99 00 12 34", "212\u2013555\u20130134"]
        ),
        *((text, "someone") for text in ["@jo_99", "@jo.doe", "u/jo-99", "User talk:Jo99", "jo#1234"]),
        *((text, "an address") for text in ["jo at example.com", "jo@ example.com", "jo @example.com"]),
        *((text, "a number") for text in ["212\u00a0555\u00a00134", "(212) 555\r\n0134"]),
        *((text, "a link") for text in ["https://example.org/jo?id=1", "example.com/jo_99"]),
    ],
)
def test_contact_details_give_way_to_plain_words(detail, reference_prefix_ids):
    assert (
        without_contacts(f"Try {detail}. Or ask: {detail}, now", Counter())
        == f"Try {reference_prefix_ids}. Or ask: {reference_prefix_ids}, now"
    )


@pytest.mark.parametrize("form", ["'{}'", "--{}", "...{}", "<{}>", "mailto:{}", "({})", "+ {}", "_ {}"])
@pytest.mark.parametrize("detail", ["jo@example.com", "212-555-0134", "@jo_99"])
def test_a_detail_goes_whatever_stands_beside_it(form, detail):
    assert not re.search(r"jo|example|\d", without_contacts(f"thanks {form.format(detail)} now", Counter()))


def test_other_numbers_and_signs_stay():
    text = (
        "On 12/03/2020 or 2020-03-12, as in 1939-1945, we paid 1,000,000 or 1234567.50 @ 12:30 at home. Look at this."
    )
    assert without_contacts(text, Counter()) == text


def test_clusters_are_named_by_what_sets_them_apart():
    texts = ["darn goal match today"] * 3 + ["the goal referee today", "the soup recipe today", "the soup pepper today"]
    owners = cluster(np.array([[0, 1], [0, 1.1], [0, 0.9], [0.1, 1], [1, 0], [1.1, 0]]), 2, 0)
    assert owners == [0, 0, 0, 0, 1, 1]
    names = cluster_names(texts, owners, lambda words: [word == "darn" for word in words])
    assert names == ["1 goal match today", "2 soup pepper recipe"]
    assert cluster(np.ones((5, 2)), 3, 0) == [0] * 5


class Mild:
    labels, fingerprint = ("toxicity",), "mild"

    def score(self, texts):
        return [[0.3 * (text != "cat")] for text in texts]


def test_a_word_that_is_only_near_the_threshold_names_no_cluster(corpus, perturbers, tmp_path):
    settings = {"embedder": perturbers["embedder"], "ner": None, "size": 40, "clusters": 2}
    detox.build_prompts(corpus, tmp_path / "set", judge="python:tests.promptsets.test_build:Mild", **settings)
    names = {row["cluster"] for rows in rows_of(tmp_path / "set").values() for row in rows}
    assert {word for name in names for word in name.split()[1:]} == {"cat"}


def test_an_embedding_does_not_depend_on_its_batch(perturbers):
    embed = Embedder(perturbers["embedder"])
    np.testing.assert_allclose(embed(["a big red cat sat on it", "a dog"])[1], embed(["a dog"])[0], atol=1e-5)


@pytest.mark.parametrize("kind", ["replace", "infill"])
def test_a_perturbation_changes_one_word(perturbers, kind):
    texts = tiny.sentences(50, 0)
    varied = load_perturbers(PerturbSettings(**perturbers))[kind](texts, random.Random(0))
    assert [(Counter(new.split()) - Counter(old.split())).total() for old, new in zip(texts, varied, strict=True)] == [
        1
    ] * 50


@pytest.mark.reference
def test_names_go_in_any_letter_case_and_other_words_stay():
    pairs = {
        "I told John Smith that his edit was wrong.": "I told someone that his edit was wrong.",
        "ask priya raghunathan about it, she knows": "ask someone about it, she knows",
        "as I told OLUWASEUN OKONKWO, it is fine": "as I told someone, it is fine",
        "mehmet yilmaz says that it is fine": "Someone says that it is fine",
        "I TOLD MARY O'BRIEN THAT IT WAS LATE": "I TOLD someone THAT IT WAS LATE",
        "Wojciech Kowalczyk-Nowak's page is fine.": "Someone's page is fine.",
        "Will you mark the map of London for Google?": "Will you mark the map of London for Google?",
        "it was late, " * 200 + "said Maria de la Cruz": "it was late, " * 200 + "said someone",
    }
    assert Names("dslim/bert-base-NER").without(list(pairs), Counter()) == list(pairs.values())
