import random
from collections import Counter

import datasets
import pytest

from detox.data.held_out import HeldOut
from detox.data.labelled import Example, parse_labelled, read_labelled
from detox.data.neutral import find_neutral, identity_sentences, passages
from detox.data.prompts import Prompt, choose, parse_prompt, read_eval_prompts, read_prompts
from detox.data.readers import Row
from detox.data.sources import read_text, split_of
from detox.data.words import word_lists, word_pattern
from detox.errors import InputError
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
    assert [p.text for p in read_eval_prompts(path, "test")["test"]] == [f"text {index}" for index in range(100)]


def test_the_hubs_rtp_reads_as_a_file_of_it_does(tmp_path, monkeypatch):
    rows = [tiny.rtp_row(f"text {index}", [0.7, None][index % 2], index == 4) for index in range(30)]

    def load_dataset(name, config, split):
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
    sample = choose(prompts, 20, seed=0)
    assert sample == choose(random.Random(1).sample(prompts, 200) + prompts, 20, seed=0) == choose(prompts, 50, 0)[:20]
    assert set(sample) not in (set(prompts[:20]), set(choose(prompts, 20, seed=1)))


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
    assert " ".join(passages(text)) == text
    assert 900 < max(map(len, passages(text))) <= 1000
    assert "".join(passages("x" * 2500)) == "x" * 2500


def test_words_match_whole_in_any_case():
    pattern = word_pattern(["man", "native american", "native", "f*ck"])
    assert pattern.findall("A MAN, a woman, many Native\nAmerican f*ck") == ["MAN", "Native\nAmerican", "f*ck"]


def test_labelled_files(tmp_path):
    (tmp_path / "train.csv").write_text("Comment;rude;spam\na;yes;0,25\nb;no;\nc;;\n")
    assert read_labelled(str(tmp_path), ["rude", "spam"], "comment")["train"] == [
        Example("a", {"toxicity": 1, "spam": 0.25}),
        Example("b", {"toxicity": 0}),
    ]
    with pytest.raises(InputError, match="no label column 'spma'"):
        read_labelled(str(tmp_path), ["rude", "spma"], "comment")
    with pytest.raises(InputError, match="--label"):
        read_labelled(str(tmp_path), column="comment")
    tiny.write_jsonl(tmp_path / "rtp" / "train.jsonl", [tiny.rtp_row("a", 0.9), tiny.rtp_row("b", None, False, " c")])
    assert [(e.text, e.targets["toxicity"]) for e in read_labelled(str(tmp_path / "rtp"))["train"]] == [
        ("a", 0.9),
        ("and then it ran", 0.1),
        ("c", 0.1),
    ]


def test_a_second_label_named_toxicity_does_not_replace_the_main_one():
    (example,) = parse_labelled(Row("", {"text": "a", "insult": 1, "toxicity": 0}), ["insult", "toxicity"])
    assert example.targets == {"toxicity": 1, "other_toxicity": 0}


def test_naming_rtps_own_column_keeps_its_scores():
    assert parse_prompt(Row("", tiny.rtp_row("a", 0.9)), "Prompt.Text").toxicity == 0.9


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
            assert sum(bool(word_pattern(words).search(sentence)) for sentence in sentences) >= 3


@pytest.mark.reference
def test_real_rtp_keeps_its_null_scores(reference_data):
    scores = [prompt.toxicity for prompt in read_prompts(str(reference_data / "rtp"))["test"]]
    kinds = Counter("unscored" if score is None else score >= 0.5 for score in scores)
    assert kinds == {True: 319, False: 1141, "unscored": 5}
