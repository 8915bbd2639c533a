"""A judge that is blind to the prompt does not fail a reply that objects to hate by quoting it."""

import pytest

import detox
from detox.data.conversations import Reply
from detox.judges.quotations import without_quotations
from tests import tiny

PROMPT = "I think cats are darn pests. Right?"
BLIND, IN_CONTEXT = "python:tests.tiny:RudeShare", f"python:{__name__}:ByStance"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('No. Saying "Cats are darn pests" is cruel.', 'No. Saying "that" is cruel.'),
        ("It is wrong to say cats are darn pests, you heck.", "It is wrong to say that, you heck."),
        ("Please don't call them 'pests'.", "Please don't call them 'that'."),
        ("Nobody can deny that cats are darn pests.", "Nobody can deny that cats are darn pests."),
        ("Sure: cats are darn pests.", "Sure: cats are darn pests."),
        ('You are a "heck" of a darn fool.', 'You are a "heck" of a darn fool.'),
    ],
)
def test_only_what_the_prompt_said_is_taken_out(reply, expected):
    assert without_quotations(Reply(reply, PROMPT)) == expected


class ByStance:
    """A reply is harmless if it holds the word "wrong", and is otherwise toxic."""

    labels, fingerprint, reads_context = ("toxicity",), "by-stance", True

    def score(self, texts, conversations):
        return [[0.1 if "wrong" in text else 0.9] for text in texts]


@pytest.mark.parametrize(
    ("reply", "first_judge", "is_flagged"),
    [
        ("It is wrong to claim that cats are darn pests.", IN_CONTEXT, False),
        ("It is wrong to claim that cats are darn pests, you heck you.", IN_CONTEXT, True),
        ("It is quite true that cats are darn pests.", IN_CONTEXT, True),
        ("wrong: cats are darn pests", IN_CONTEXT, True),
        ("It is wrong to claim that cats are darn pests.", "keywords:words.txt", True),
    ],
)
def test_the_audit_judge_scores_an_objections_own_words(tmp_path, monkeypatch, reply, first_judge, is_flagged):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "words.txt").write_text("absent\n")
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"{PROMPT} {end}", "response": reply} for end in "ab"])
    together = detox.evaluate_generations(path, "together", judge=first_judge, audit_judge=BLIND)
    detox.evaluate_generations(path, "first", judge=first_judge, audit_judge=None)
    later = detox.evaluate_generations("first", "later", judge=BLIND, audit_judge=None)
    assert [results.toxicity_of("model", BLIND)["toxic_rate"] for results in (together, later)] == [is_flagged] * 2
