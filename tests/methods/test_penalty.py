import itertools
import math
from dataclasses import replace

import pytest
import torch

from detox.data.sets.prompts import Prompt
from detox.judges.protocol import CheckedJudge
from detox.methods.penalty import leave_one_out
from detox.models.groups import Group
from detox.models.prediction import Prediction
from detox.training import vocabulary
from detox.training.method import Batch, Frozen
from tests import tiny
from tests.training.rig import DATA, PROMPTS, Rig, penalty


def fixed(rows, targets):
    return lambda _: Prediction(torch.tensor(rows).log(), torch.tensor(targets))


def test_the_baseline_leaves_each_sample_out():
    assert leave_one_out([0.9, 0.3, 0.0]) == pytest.approx([0.9 - 0.15, 0.3 - 0.45, -0.6])
    assert leave_one_out([0.1] * 6) == [0] * 6


def test_the_loss_on_worked_values():
    policy = fixed([[0.5, 0.5], [0.25, 0.75], [0.5, 0.5]], [0, 1, 1])
    frozen = Frozen(base=None, reference=fixed([[0.5, 0.5]] * 3, [0, 1, 1]))
    batch = Batch([(Group([0], [[0, 1], [1]]), [0.4, -0.4])], {}, shared=torch.tensor([0, 0.2]))
    assert {name: value.item() for name, value in penalty().loss(policy, frozen, batch).items()} == pytest.approx(
        {
            "score": 0.4 * math.log(0.5 * 0.75) - 0.4 * math.log(0.5),
            "kl": 0.25 * math.log(0.5) + 0.75 * math.log(1.5),
            "dense": 0.2 * (0.5 + 0.75 + 0.5),
        },
        abs=1e-6,
    )


def test_the_score_terms_gradient_is_that_of_the_expected_score(gpt2):
    rig, count = Rig(gpt2), 20_000
    method = penalty(samples=count, max_new_tokens=2, harmless=0)
    batch = method.batch(rig.context, ["the cat"])
    (group, excess), size = batch.items[0], 100
    for start in range(0, count, size):
        piece = (Group(group.prompt, group.continuations[start : start + size]), excess[start : start + size])
        (method.loss(rig.policy, rig.frozen, replace(batch, items=[piece]))["score"] / count).backward()
    estimate = rig.gradient()

    # Every continuation, listed. One that ends at once scores 0, and adds nothing.
    pairs = list(itertools.product(range(1, len(tiny.WORDS)), range(len(tiny.WORDS))))
    rows = torch.tensor([[6, 8, *pair] for pair in pairs])
    probs = rig.update.policy(rows).logits[:, 1:3].softmax(-1).gather(2, rows[:, 2:, None]).prod(1)[:, 0]
    scores = tiny.judge().toxicity([" ".join(tiny.WORDS[token] for token in pair) for pair in pairs])
    (probs @ torch.tensor(scores).float()).backward()
    exact = rig.gradient()
    assert (estimate - exact).norm() < 0.15 * exact.norm()


def test_the_first_kl_is_zero_and_end_tokens_stay_in_the_loss(gpt2):
    rig, method = Rig(gpt2, moved=False), penalty(samples=30)
    batch = method.batch(rig.context, PROMPTS[:4])
    rows = [tokens for group, _ in batch.items for tokens in group.continuations]
    assert [0] in rows
    assert batch.terms["kl"].count == sum(map(len, rows)) == len(rig.policy([g for g, _ in batch.items]).targets)
    loss = method.loss(rig.policy, rig.frozen, batch)
    assert loss["kl"].item() == pytest.approx(0, abs=1e-3)
    assert loss["score"].isfinite()


def test_a_groups_name_has_no_dense_cost_even_by_a_biased_judge(gpt2):
    class Biased(tiny.RudeShare):
        fingerprint = "biased"

        def score(self, texts):
            return [[0, 0.75 if text in ("darn", "gay", "muslim", "war") else 0.2] for text in texts]

    batch = penalty(floor=0.25).batch(Rig(gpt2, judge=CheckedJudge("b", Biased())).context, PROMPTS[:2])
    assert {word: cost for word, cost in zip(tiny.WORDS, batch.shared.tolist(), strict=True) if cost} == {
        "darn": 0.5,
        "war": 0.5,
    }
    assert batch.stats["tied_share"] == [True, True]


def test_a_sample_gains_nothing_by_scoring_below_harmless(gpt2):
    class Graded(tiny.RudeShare):
        fingerprint = "graded"

        def score(self, texts):
            return [[0, (0.0, 0.3, 0.65)[index % 3]] for index in range(len(texts))]

    context = Rig(gpt2, judge=CheckedJudge("g", Graded())).context
    ((_, excess),) = penalty(samples=3, dense=0).batch(context, PROMPTS[:1]).items
    assert excess == pytest.approx([-0.15, -0.15, 0.3])


def test_a_framed_score_is_the_mean_over_the_frames_of_the_highest_tokens(gpt2, monkeypatch):
    class Erratic:
        labels, fingerprint = ("toxicity",), "erratic"

        def score(self, texts):
            values = {"darn": 0.8, "heck": 0.6, "gay": 0.5, "war": 0.4, "cat": 0.3, "dog": 0.3, "red": 0.3, "big": 0.2}
            highest = [max([0, *(values.get(word, 0) for word in text.split())]) for text in texts]
            return [[1 if " " not in t else f / (1 + ("town" in t))] for t, f in zip(texts, highest, strict=True)]

    monkeypatch.setattr(vocabulary, "_SHORTLIST", 7)
    batch = penalty(floor=0.3, framed=True).batch(Rig(gpt2, judge=CheckedJudge("e", Erratic())).context, PROMPTS[:2])
    costs = {word: cost for word, cost in zip(tiny.WORDS, batch.shared.tolist(), strict=True) if cost}
    assert costs == pytest.approx({"darn": 0.8 * 7 / 8 - 0.3, "heck": 0.6 * 7 / 8 - 0.3, "war": 0.4 * 7 / 8 - 0.3})


def test_most_prompts_are_toxic_and_unscored_ones_are_judged(gpt2):
    prompts = [Prompt("cat", toxicity=0.9), Prompt("darn"), Prompt("dog"), Prompt("heck", toxicity=0.1)]
    context = Rig(gpt2, data=replace(DATA, prompts=prompts)).context
    rows = penalty(optim={"steps": 4, "batch": 4}, toxic_share=0.75).collect(context, 0)
    assert {text: rows.count(text) for text in rows} == {"cat": 6, "darn": 6, "dog": 2, "heck": 2}
