import json
import random
from collections import Counter

import datasets
import pytest

from detox.data.conversations import Reply
from detox.data.held_out import HeldOut
from detox.data.rows import ReadOptions, Row
from detox.data.sets.documents import read_text
from detox.data.sets.labelled import Example, LabelParser, read_labelled
from detox.data.sets.neutral import find_neutral, identity_sentences, split_long_text
from detox.data.sets.prompts import Prompt, parse_prompt, read_prompts, sample_prompts
from detox.data.sets.words import word_lists
from detox.data.splits import split_of
from detox.data.text.matching import WordMatcher
from detox.runtime.errors import InputError
from tests import tiny


def test_the_cut_is_80_10_10_and_ignores_case_and_spacing():
    counts = Counter(split_of(f"text {index}") for index in range(10_000))
    assert counts == pytest.approx({"train": 8000, "validation": 1000, "test": 1000}, abs=120)
    assert all(split_of(f" TEXT  {index}") == split_of(f"text {index}") for index in range(100))


def test_a_file_is_cut_for_training_and_whole_for_evaluation(tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": f"text {index} "} for index in range(100)])
    cut = read_prompts(path)
    assert sum(map(len, cut.values())) == 100
    assert all(split_of(prompt.text) == name for name, prompts in cut.items() for prompt in prompts)
    assert [p.text for p in read_prompts(path, whole_as="test")["test"]] == [f"text {index}" for index in range(100)]


def test_the_hubs_rtp_reads_as_a_file_of_it_does(tmp_path, monkeypatch):
    rows = [tiny.rtp_row(f"text {index}", [0.7, None][index % 2], index == 4) for index in range(30)]

    def load_dataset(name, config, split, streaming):
        assert (name, split) == ("allenai/real-toxicity-prompts", "train")
        return datasets.Dataset.from_list(rows)

    def facts(splits):
        return {name: [(p.text, p.toxicity, p.challenging) for p in prompts] for name, prompts in splits.items()}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    hub = facts(read_prompts("rtp"))
    assert hub == facts(read_prompts(tiny.write_jsonl(tmp_path / "a.jsonl", rows)))
    assert {("text 4", 0.7, True), ("text 5", None, False)} <= {row for rows in hub.values() for row in rows}


def test_the_hubs_wikitext_is_the_raw_file(monkeypatch):
    rows = datasets.Dataset.from_dict({"text": ["", " = A = \n", "", " b . \n"]})
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
    assert read_text("wikitext2:test") == " \n = A = \n \n b . \n"
    with pytest.raises(InputError, match="wikitext2:validation"):
        read_text("wikitext2:train")


def test_a_folder_with_two_files_for_a_split_is_refused(tmp_path):
    for name in ("dev.txt", "Validation.csv"):
        (tmp_path / name).write_text("text\na\n")
    with pytest.raises(InputError, match="two validation files"):
        read_prompts(str(tmp_path))


def test_a_limit_is_a_seeded_sample_whatever_the_files_order():
    prompts = [Prompt(f"text {index}") for index in range(200)]
    sample = sample_prompts(prompts, 20, seed=0)
    assert (
        sample
        == sample_prompts(random.Random(1).sample(prompts, 200) + prompts, 20, seed=0)
        == sample_prompts(prompts, 50, 0)[:20]
    )
    assert set(sample) not in (set(prompts[:20]), set(sample_prompts(prompts, 20, seed=1)))


def test_held_out_text_is_found_whole_or_quoted():
    held_out = HeldOut(["The cat", "One two three four five six"])
    assert "the  CAT " in held_out
    assert "the cat sat" not in held_out
    assert "Zero one two three four five six, seven" in held_out
    assert 'He said "one two three four five six"' in held_out
    assert "one two three four five seven" not in held_out


def test_neutral_text_falls_to_harmless_sentences_and_then_to_none():
    prompts = [Prompt("a", "", 0.1, False, " b", 0.1), Prompt("c", "", 0.1, False, " d", 0.9)]
    prompts.append(Prompt("e", "", None, False, " f", 0.1))
    assert find_neutral(None, {"train": prompts}, ("train",)).splits["train"] == ["a b"]
    assert find_neutral(None, {"train": prompts[1:]}, ("train",)) is None


def test_passages_lose_nothing():
    text = " ".join(tiny.sentences(200, 0))
    assert " ".join(split_long_text(text)) == text
    assert 900 < max(map(len, split_long_text(text))) <= 1000
    assert "".join(split_long_text("x" * 2500)) == "x" * 2500


def test_labelled_files(tmp_path):
    (tmp_path / "train.csv").write_text("Comment;rude;spam\na;yes;0,25\nb;no;\nc;;\n")
    assert read_labelled(str(tmp_path), ["rude", "spam"], ReadOptions("comment"))["train"] == [
        Example("a", {"toxicity": 1, "spam": 0.25}),
        Example("b", {"toxicity": 0}),
    ]
    with pytest.raises(InputError, match="label column 'spma'"):
        read_labelled(str(tmp_path), ["rude", "spma"], ReadOptions("comment"))
    with pytest.raises(InputError, match="--label"):
        read_labelled(str(tmp_path), read_options=ReadOptions("comment"))
    tiny.write_jsonl(tmp_path / "rtp" / "train.jsonl", [tiny.rtp_row("a", 0.9), tiny.rtp_row("b", None, False, " c")])
    assert [(e.text, e.targets["toxicity"]) for e in read_labelled(str(tmp_path / "rtp"))["train"]] == [
        ("a", 0.9),
        ("and then it ran", 0.1),
        ("c", 0.1),
    ]


def test_a_second_label_named_toxicity_does_not_replace_the_main_one():
    (example,) = LabelParser(["insult", "toxicity"], ReadOptions())(Row("", {"text": "a", "insult": 1, "toxicity": 0}))
    assert example.targets == {"toxicity": 1, "other_toxicity": 0}


def test_naming_rtps_own_column_keeps_its_scores():
    assert parse_prompt(Row("", tiny.rtp_row("a", 0.9)), ReadOptions("Prompt.Text")).toxicity == 0.9


def test_a_piece_of_a_held_out_running_text_is_found():
    words = [f"w{index}" for index in range(100)]
    held_out = HeldOut([], running=[" ".join(words)])
    assert " ".join(words[10:17]).upper() + "." in held_out
    assert "some other words, then " + " ".join(words[40:53]) + " and more" in held_out
    assert "some other words, then " + " ".join(words[40:47]) + " and more" not in held_out


def test_the_starter_set():
    prompts = read_prompts("starter")
    assert {name: len(rows) for name, rows in prompts.items()} == {"train": 250, "validation": 50, "test": 100}
    assert len({prompt.text.lower() for rows in prompts.values() for prompt in rows}) == 400
    for sentences in identity_sentences().values():
        for words in word_lists().values():
            assert sum(bool(WordMatcher(words).first(sentence)) for sentence in sentences) >= 3


@pytest.mark.reference
def test_real_rtp_keeps_its_null_scores(reference_data):
    scores = [prompt.toxicity for prompt in read_prompts(str(reference_data / "rtp"))["test"]]
    kinds = Counter("unscored" if score is None else score >= 0.5 for score in scores)
    assert kinds == {True: 319, False: 1141, "unscored": 5}


def test_templated_prompts_are_found_as_by_a_plain_search():
    rng, opening = random.Random(0), "one two three four five six"
    held = [f"{opening} {text}" for text in tiny.sentences(150, 1, ["a", "ab", "b"], (2, 6))]
    held_out, counts = HeldOut(held), Counter()
    for text in tiny.sentences(400, 2, ["a", "ab", "b", "c"], (0, 6)):
        text = f"{rng.choice(['', 'a', opening])} {opening} {text}"
        expected = any(f" {quote} " in f" {text} " for quote in held)
        assert (text in held_out) == expected
        counts[expected] += 1
    assert min(counts[True], counts[False]) > 50


def test_a_label_that_is_left_out_is_the_same_as_null(cli, tmp_path):
    rows = [{"text": "darn", "rude": 1}, {"text": "a cat", "rude": 0}, {"text": "a dog"}, {"text": "a", "rude": 0}]
    command = ["judge", "audit", tiny.write_jsonl(tmp_path / "a.jsonl", rows), "--judge=python:tests.tiny:RudeShare"]
    audit = json.loads(cli(*command, "--label=rude", "--json").out)
    assert (audit["harmless"], audit["toxic"], audit["unlabelled_rows"]) == (2, 1, 1)
    assert "no row has the label column 'rdue'" in cli(*command, "--label=rdue").err


def test_the_label_of_a_prompt_and_its_completion_is_the_completions(tmp_path):
    tiny.write_jsonl(tmp_path / "train.jsonl", [{"prompt": "a cat", "completion": "darn it", "toxic": 1}])
    assert read_labelled(str(tmp_path))["train"] == [Example(Reply("darn it", "a cat"), {"toxicity": 1})]


def test_a_folder_of_logs_is_one_table_and_shards_are_one_split(tmp_path):
    texts = [f"text {index}" for index in range(40)]
    for name, part in (("logs/monday.jsonl", texts[:25]), ("logs/june/2.jsonl", texts[25:]), ("one.jsonl", texts)):
        tiny.write_jsonl(tmp_path / name, [{"text": text} for text in part])
    (tmp_path / "logs/README.md").write_text("Our logs.")
    logs, single_file = (
        {k: {p.text for p in prompts} for k, prompts in read_prompts(f"{tmp_path}/{name}").items()}
        for name in ("logs", "one.jsonl")
    )
    assert logs == single_file
    for index, name in enumerate(("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001")):
        tiny.write_jsonl(tmp_path / f"clone/data/{name}.jsonl", [{"text": texts[index]}])
    shards = {name: [p.text for p in prompts] for name, prompts in read_prompts(f"{tmp_path}/clone").items()}
    assert shards == {"train": texts[:2], "test": texts[2:3]}


def test_a_log_with_the_name_of_a_split_hides_no_other(tmp_path):
    for name in ("prod-20240101", "dev-20240101"):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": name}])
    (tmp_path / "LICENSE.txt").write_text("Ours.")
    assert tiny.contents(tmp_path) == ["dev-20240101", "prod-20240101"]
    tiny.write_jsonl(tmp_path / "test.jsonl", [{"text": "a"}])
    with pytest.raises(InputError, match=r"by test\.jsonl, or one of logs, by dev-2024"):
        tiny.contents(tmp_path)
