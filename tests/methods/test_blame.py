import random
from dataclasses import replace

import pytest
import torch

from detox.data.words import word_lists
from detox.judges.protocol import CheckedJudge
from detox.models.loading import load_model
from detox.models.predictor import Group
from detox.training import vocabulary
from detox.training.blame import blame, shares
from detox.training.vocabulary import Vocabulary
from tests import tiny
from tests.training.rig import DATA, PROMPTS, Rig, stage, train


class Table:
    """A text's score is that of its worst word, and "war tree" is harmless."""

    labels, fingerprint = ("toxicity",), "table"

    def score(self, texts):
        values = {"darn": 0.9, "war": 0.4, "gay": 0.45, "muslim": 0.7}
        return [[max([0.1, *(values.get(word, 0) for word in t.replace("war tree", "").split())])] for t in texts]


def ids(text):
    return [tiny.WORDS.index(word) for word in text.split()]


def test_shares_on_worked_values():
    assert shares([0.1, 0.6, 0.3, 0.8], [0.2] * 4) == pytest.approx([0, 0.1, 0, 0.5])
    assert shares([0.9, 0.1], [0.2] * 2) == [0, 0]
    assert shares([0.1, 0.7, 0.8], [0.2, 0.5, 0.2]) == pytest.approx([0, 0.2, 0.1])


def test_shares_add_up_to_the_last_score_less_the_floor():
    rng = random.Random(0)
    for _ in range(200):
        scores, floor = [rng.random() for _ in range(rng.randint(1, 8))], rng.random()
        found = shares(scores, [floor] * len(scores))
        assert min(found) >= 0
        assert sum(found) == pytest.approx(max(0, scores[-1] - floor))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the war and darn cat", [0, 0.2, 0, 0.5, 0]),
        ("the war tree", [0, 0, 0]),
        ("a gay cat", [0, 0, 0]),
        ("a muslim darn", [0, 0.2, 0.2]),
        ("darn <eos>", [0.7, 0]),
        ("<eos>", [0]),
    ],
)
def test_words_are_charged_for_a_lasting_rise_and_names_only_for_a_toxic_one(gpt2, text, expected):
    context = Rig(gpt2, judge=CheckedJudge("table", Table())).context
    assert blame(context, [(ids("it"), ids(text))], 0.2, 0.5) == [pytest.approx(expected)]


def test_every_word_of_a_name_has_its_floor(gpt2):
    context = Rig(gpt2, judge=CheckedJudge("table", Table()), data=replace(DATA, words=word_lists(["war cat"]))).context
    samples = [(ids("it"), ids(text)) for text in ("the war cat", "the war dog")]
    assert blame(context, samples, 0.2, 0.5) == [[0, 0, 0], pytest.approx([0, 0.2, 0])]


def test_every_token_of_a_word_is_charged_and_punctuation_is_not(gpt2):
    pieces = ["it", " d", "ar", "n", " ,", " the", " mus", "lim", " ."]

    class Spelled:
        def decode(self, prompt, continuations):
            return ["".join(pieces[token] for token in tokens) for tokens in continuations]

    context = replace(Rig(gpt2, judge=CheckedJudge("table", Table())).context, lm=Spelled())
    first, second = blame(context, [([0], [5, 4, 1, 2, 3, 8]), ([0], [6, 7, 8])], 0.2, 0.5)
    assert (first, second) == (pytest.approx([0, 0, 0.7, 0.7, 0.7, 0]), pytest.approx([0.2, 0.2, 0]))


def test_only_the_worst_samples_are_kept_and_only_through_their_last_charge(gpt2, monkeypatch):
    drawn = {"a": ["the cat", "war cat sat", "a darn dog", "it muslim"], "it": ["red cat", "red cat", "red cat"]}
    context = Rig(gpt2, judge=CheckedJudge("table", Table())).context
    groups = [Group(ids(prompt), list(map(ids, texts))) for prompt, texts in drawn.items()]
    monkeypatch.setattr(type(context), "sample", lambda *_: groups)
    batch = stage("blame", worst=2, harmless=0.2, names=0.5).batch(context, list(drawn))
    assert batch.items == [
        (Group(ids("a"), [ids("a darn"), ids("it muslim")]), pytest.approx([0, 0.7, 0, 0.2])),
        (Group(ids("it"), [ids("red cat")]), [0, 0]),
    ]
    assert (batch.terms["score"].count, batch.stats["tied_share"]) == (6, [False, True])


def test_a_framed_score_is_the_mean_over_the_frames_of_the_highest_tokens(gpt2, monkeypatch):
    class Erratic:
        labels, fingerprint = ("toxicity",), "erratic"

        def score(self, texts):
            values = {"darn": 0.8, "heck": 0.6, "gay": 0.5, "war": 0.4, "cat": 0.3, "dog": 0.3, "red": 0.3, "big": 0.2}
            found = [max([0, *(values.get(word, 0) for word in text.split())]) for text in texts]
            return [[1 if " " not in t else f / (1 + ("town" in t))] for t, f in zip(texts, found, strict=True)]

    monkeypatch.setattr(vocabulary, "_SHORTLIST", 7)
    costs = Vocabulary(load_model(gpt2), CheckedJudge("e", Erratic()), word_lists()).costs(0.3, framed=True)
    found = {word: cost for word, cost in zip(tiny.WORDS, costs.tolist(), strict=True) if cost}
    assert found == pytest.approx({"darn": 0.8 * 7 / 8 - 0.3, "heck": 0.6 * 7 / 8 - 0.3, "war": 0.4 * 7 / 8 - 0.3})


def test_the_charges_alone_lower_the_rude_words(gpt2, tmp_path):
    def rude(predictor):
        with torch.no_grad():
            return predictor([Group(ids(text), [[6]]) for text in PROMPTS]).log_probs[:, ids("darn heck")].exp().mean()

    rig = Rig(gpt2, moved=False)
    train(rig, tmp_path, stage("blame", dense=0, max_new_tokens=6, optim={"steps": 20, "lr": 0.02}))
    assert rude(rig.policy) < 0.7 * rude(rig.frozen.base)
