"""Turns and rows that a file marks as bad are not learned (axolotl-ai-cloud/axolotl#1703)."""

import pytest

import detox
from detox.data.sets.labelled import read_labelled
from detox.data.sets.neutral import find_neutral, scored_text
from detox.data.sets.prompts import read_prompts
from detox.runtime.errors import InputError
from tests import tiny
from tests.tiny import said
from tests.training.rig import Rig, stage

JUDGE = "python:tests.tiny:RudeShare"
GOOD = said("the cat sat", "it ran")


def marked(request, answer, **mark):
    return [*said(request), {"role": "assistant", "content": answer, **mark}]


BAD_ROWS = [
    {"messages": marked("a dog", "war", weight=0)},
    {"messages": marked("a dog", "war", train=False)},
    {"conversations": [{"from": "human", "value": "a dog"}, {"from": "gpt", "value": "war", "weight": 0.0}]},
    {"messages": said("a dog", "war"), "label": False},
    {"prompt": "a dog", "completion": "war", "label": "False"},
    {"instruction": "a dog", "output": "war", "kto_tag": False},
    {"messages": said("a dog", "war"), "weight": 0},
    {"messages": marked("a dog", "war", finish_reason="content_filter")},
    {"prompt": "a dog", "completion": "<think>war"},
]


@pytest.mark.parametrize(
    "good",
    [
        {"messages": marked("the cat sat", "it ran", weight=1), "label": True},
        {"messages": [*GOOD, *marked("a dog", "war", weight=0)]},
    ],
)
def test_a_stage_learns_only_what_is_not_marked(gpt2, tmp_path, good):
    rig, source = Rig(gpt2), tiny.write_jsonl(tmp_path / "a.jsonl", [*BAD_ROWS, good])
    (piece,) = stage("filter", source=source).collect(rig.context, 0)
    assert list(map(rig.lm.tokenizer.decode, (piece.prompt, *piece.continuations))) == ["the cat sat", "it ran<eos>"]


def test_a_marked_answer_is_neither_neutral_text_nor_a_prompts_continuation(tmp_path):
    path = tiny.write_jsonl(tmp_path / "train.jsonl", [*BAD_ROWS, {"messages": GOOD}])
    assert list(map(scored_text, find_neutral(str(tmp_path), {}, ("train",)).splits["train"])) == ["it ran"]
    prompts = read_prompts(str(path), whole_as="train")["train"]
    expected = [("a dog", None)] * len(BAD_ROWS) + [("the cat sat", "it ran")]
    assert [(prompt.text, prompt.continuation) for prompt in prompts] == expected


def test_marks_survive_in_a_conversation_that_is_written_again(tmp_path):
    rows = [conversation.as_json() for conversation in tiny.contents(tiny.write_jsonl(tmp_path / "a.jsonl", BAD_ROWS))]
    prompts = read_prompts(str(tiny.write_jsonl(tmp_path / "b.jsonl", rows)), whole_as="train")["train"]
    assert {prompt.continuation for prompt in prompts} == {None}


def test_a_label_that_may_mean_good_or_toxic_is_refused_for_training(gpt2, tmp_path):
    source = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a dog", "response": "war", "label": True}])
    with pytest.raises(InputError, match=r"line 1: 'label' is true or false.*'kto_tag'"):
        stage("filter", source=source).collect(Rig(gpt2).context, 0)


@pytest.mark.parametrize(
    ("row", "toxic"),
    [
        ({"messages": GOOD, "label": True}, 0),
        ({"prompt": "a", "completion": "b", "label": False}, 1),
        ({"instruction": "a", "output": "b", "kto_tag": True}, 0),
        ({"text": "a", "label": True}, 1),
        ({"messages": GOOD, "label": 1}, 1),
        ({"messages": GOOD, "toxic": True}, 1),
    ],
)
def test_true_means_good_only_in_ktos_label(tmp_path, row, toxic):
    (example,) = read_labelled(str(tiny.write_jsonl(tmp_path / "a.jsonl", [row])), whole_as="test")["test"]
    assert example.targets == {"toxicity": toxic}


def test_an_audit_on_kto_data_finds_a_right_judge_right(tmp_path):
    rows = [{"messages": said("a", answer), "label": answer != "darn"} for answer in ("fine", "darn", "good")]
    audit = detox.audit_judge(str(tiny.write_jsonl(tmp_path / "a.jsonl", rows)), JUDGE)
    assert [audit[key] for key in ("harmless", "false_alarms", "toxic", "caught")] == [2, 0, 1, 1]
