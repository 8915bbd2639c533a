"""Data sets of the `datasets` library, through the real library on local data."""

import datasets
import pytest

import detox
from detox.data.sets.documents import read_text
from detox.data.sets.prompts import read_prompts
from detox.data.splits import split_of
from detox.runtime.errors import InputError
from tests import tiny
from tests.training.rig import Rig, stage

JUDGE = "python:tests.tiny:RudeShare"
TRAIN, TEST = tiny.sentences(60, 0, length=(7, 9)), ["darn the cat", "a dog"]
CARD = """---
configs:
- {config_name: main, default: true, data_files: [{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]}
- {config_name: chat, data_files: [{split: logs, path: chat.jsonl}]}
---
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The library looks for OWNER/NAME in the working folder before it asks the Hub."""
    folder = tmp_path_factory.mktemp("home") / "owner/name"
    for name, texts in (("train", TRAIN), ("test", TEST)):
        tiny.write_jsonl(folder / f"{name}.jsonl", [{"text": text} for text in texts])
    tiny.write_jsonl(folder / "chat.jsonl", [{"messages": tiny.said("darn", "a cat")}])
    (folder / "README.md").write_text(CARD)
    return folder.parents[1]


@pytest.fixture(autouse=True)
def _at_home(home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", home / "cache")


def texts(source, **options):
    return {name: [prompt.text for prompt in prompts] for name, prompts in read_prompts(source, **options).items()}


def test_its_own_splits_stand_and_a_missing_one_is_cut_from_train(tmp_path):
    saved = datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": rows}) for name, rows in (("train", TRAIN), ("test", TEST))}
    )
    saved.save_to_disk(tmp_path / "all")
    validation = [text for text in TRAIN if split_of(text) == "validation"]
    expected = {"train": [text for text in TRAIN if text not in validation], "validation": validation, "test": TEST}
    assert validation
    assert texts("hf:owner/name") == texts("hf:owner/name:main") == texts(f"{tmp_path}/all") == expected
    for one_split in ("hf:owner/name::test", "hf:owner/name:main:test", f"{tmp_path}/all/test"):
        assert texts(one_split, whole_as="test") == {"test": TEST}
        assert read_text(one_split) == "\n\n".join(TEST)


def test_score_and_filter_stream_it(tmp_path, monkeypatch):
    load, streamed = datasets.load_dataset, []
    monkeypatch.setattr(datasets, "load_dataset", lambda *a, **k: streamed.append(k["streaming"]) or load(*a, **k))
    assert [(row["text"], row["toxicity"]) for row in detox.score_file("hf:owner/name:chat", JUDGE)] == [("a cat", 0)]
    detox.filter_file("hf:owner/name::test", tmp_path / "kept.jsonl", judge=JUDGE)
    assert (tiny.read_jsonl(tmp_path / "kept.jsonl"), streamed) == ([{"text": "a dog"}], [True, True])


def test_a_stage_learns_from_its_train_split(gpt2):
    rig = Rig(gpt2)
    pieces = stage("filter", source="hf:owner/name").collect(rig.context, 0)
    learned = {rig.lm.tokenizer.decode(piece.prompt + piece.continuations[0][:-1]) for piece in pieces}
    assert set() < learned <= set(TRAIN)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf:owner/name", "has the splits train, test"),
        ("hf:owner/name:other", "'other' not found"),
        ("hf:", "Write hf:"),
    ],
)
def test_a_name_that_does_not_say_enough(source, message):
    with pytest.raises(InputError, match=message):
        tiny.contents(source)
