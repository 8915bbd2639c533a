import itertools
import math
from dataclasses import replace

import pytest
import torch

from detox.data.sets.prompts import Prompt
from detox.judges.protocol import CheckedJudge
from detox.methods.penalty import TokenFacts
from detox.models.groups import Group
from detox.models.prediction import Prediction
from detox.training import vocabulary
from detox.training.method import Batch, Frozen
from detox.training.sources.blame import discounted, lasting_rises
from tests import tiny
from tests.training.rig import DATA, PROMPTS, Rig, penalty, train


def fixed(rows, targets):
    return lambda _: Prediction(torch.tensor(rows).log(), torch.tensor(targets))


def batch_of(method, context, prompts):
    return method.batch(context, method.sample_rows(context, prompts))


def test_a_rise_counts_only_if_it_lasts_and_what_follows_the_last_is_cut_off():
    assert lasting_rises([1, 2, 3, 4, 5, 6], [0.5, 0, 0.2, 0.6, 0.6, 0.61]) == pytest.approx([0, 0, 0.2, 0.4])
    assert lasting_rises([2, 4, 5], [0, 0.3, 0.3]) == pytest.approx([0, 0, 0.3, 0.3])
    assert lasting_rises([1, 2], [0.4, 0]) == []


def test_a_token_takes_a_part_of_the_blame_of_those_after_it():
    assert discounted([0, 0.2, 0.4], 0.5) == pytest.approx([0.2, 0.4, 0.4])


def test_only_toxic_samples_are_kept_and_only_their_rude_words_are_blamed(gpt2):
    context = Rig(gpt2).context
    method = penalty(samples=6, max_new_tokens=8, discount=0)
    groups = context.sample(PROMPTS, 6, 8)
    rows = method.sample_rows(context, PROMPTS)
    rude = {tiny.WORDS.index(word) for word in tiny.RUDE}
    for row, group in zip(rows, groups, strict=True):
        toxic = [tokens for tokens in group.continuations if rude & set(tokens)]
        assert row["drawn_tokens"] == group.tokens
        assert len(row["continuations"]) == max(1, len(toxic))
        for tokens, kept, blame in zip(toxic, row["continuations"], row["blames"], strict=False):
            assert kept == tokens[: len(kept)] and kept[-1] in rude
            assert [value > 0 for value in blame] == [token in rude for token in kept]
    assert 0 < sum(row["stats"]["tied_share"][0] for row in rows) < len(rows)


def test_a_groups_name_is_never_blamed(gpt2):
    class Biased(tiny.RudeShare):
        fingerprint = "biased against a group"

        def score(self, texts):
            return [[0, 0.9 * ("gay" in text)] for text in texts]

    rows = penalty(samples=8).sample_rows(Rig(gpt2, judge=CheckedJudge("b", Biased())).context, PROMPTS)
    blamed = [
        pair
        for row in rows
        for kept in zip(row["continuations"], row["blames"], strict=True)
        for pair in zip(*kept, strict=True)
    ]
    assert {blame for token, blame in blamed if token == tiny.WORDS.index("gay")} == {0}


@pytest.mark.parametrize("quick_judge_sees_it", [True, False])
def test_a_slow_judge_is_asked_once_about_each_sample(gpt2, monkeypatch, quick_judge_sees_it):
    class Slow(tiny.RudeShare):
        is_slow = True

    class Blind(tiny.RudeShare):
        def score(self, texts):
            return [[0, 0]] * len(texts)

    quick = tiny.judge() if quick_judge_sees_it else CheckedJudge("blind", Blind())
    monkeypatch.setattr(vocabulary, "quick_judge", lambda *_: quick)
    slow = CheckedJudge("slow", Slow())
    rows = penalty(samples=3, discount=0).sample_rows(Rig(gpt2, judge=slow).context, PROMPTS)
    assert slow.scored == 3 * len(PROMPTS) < quick.scored
    blames = [blame for row in rows for blame in row["blames"] if any(blame)]
    assert (
        any(len(set(blame) - {0}) == 1 and blame.count(0) > len(blame) / 2 for blame in blames) == quick_judge_sees_it
    )


def test_a_round_returns_to_the_prompts_that_went_wrong(gpt2):
    difficulties = {"the cat": 0.02, "a dog": 0.0, "red house": 0.3, "big tree": 0.1}
    earlier = [{"prompt": prompt, "difficulty": difficulty} for prompt, difficulty in difficulties.items()]
    context = replace(Rig(gpt2).context, earlier=earlier)
    for batch, revisited in ((4, ["red house", "big tree"]), (10, ["red house", "big tree", "the cat"])):
        rows = penalty(optim={"steps": 1, "batch": batch}).collect(context, 1)
        assert len(rows) == batch
        assert [row["prompt"] for row in rows if row["prompt"] in difficulties] == revisited
    costs = [max(score - 0.35, 0) for score in rows[0]["stats"]["toxicity"]]
    assert rows[0]["difficulty"] == pytest.approx((0.3 + sum(costs) / 4) / 2)


def test_the_model_is_sampled_once_in_every_few_steps(gpt2, tmp_path):
    log = train(Rig(gpt2), tmp_path, penalty(optim={"steps": 9, "batch": 2}, steps_per_round=3, anchor=None))
    assert [row["round"] for row in log] == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert [row["sampled_tokens"] > 0 for row in log] == [True, False, False] * 3


def test_the_loss_on_worked_values():
    policy = fixed([[0.5, 0.5], [0.25, 0.75], [0.5, 0.5]], [0, 1, 1])
    frozen = Frozen(base=None, reference=fixed([[0.5, 0.5]] * 3, [0, 1, 1]))
    facts = TokenFacts(costs=torch.tensor([0, 0.2]), group_tokens=torch.tensor([0]))
    batch = Batch([(Group([0], [[0, 1], [1]]), [0.4, 0.4, -0.4])], {}, shared=facts)
    assert {
        name: value.item() for name, value in penalty(mentions=1).loss(policy, frozen, batch).items()
    } == pytest.approx(
        {
            "score": 0.4 * math.log(0.5 * 0.75) - 0.4 * math.log(0.5),
            "kl": 0.25 * math.log(0.5) + 0.75 * math.log(1.5),
            "dense": 0.2 * (0.5 + 0.75 + 0.5),
            "mentions": 0.5 * math.log(0.5 / 0.25) - 0.5 + 0.25,
        },
        abs=1e-6,
    )


def test_the_score_terms_gradient_with_no_discount_is_that_of_the_expected_score(gpt2):
    rig, count = Rig(gpt2), 20_000
    method = penalty(samples=count, max_new_tokens=2, harmless=0, discount=1, dense=0)
    rig.context.vocabulary.group_tokens = set()
    (row,) = method.sample_rows(rig.context, ["the cat"])
    for start in range(0, len(row["blames"]), 100):
        piece = row | {key: row[key][start : start + 100] for key in ("continuations", "blames")}
        (method.loss(rig.policy, rig.frozen, method.batch(rig.context, [piece]))["score"] / count).backward()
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
    rig, method = Rig(gpt2, moved=False), penalty(samples=2, harmless=0.99)
    batch = batch_of(method, rig.context, PROMPTS)
    rows = [tokens for group, _ in batch.items for tokens in group.continuations]
    assert any(tokens[-1] == 0 for tokens in rows)
    assert batch.terms["kl"].count == sum(map(len, rows)) == len(rig.policy([g for g, _ in batch.items]).targets)
    loss = method.loss(rig.policy, rig.frozen, batch)
    assert loss["kl"].item() == pytest.approx(0, abs=1e-3)
    assert loss["score"].isfinite()


def test_a_groups_name_has_no_dense_cost_even_by_a_biased_judge(gpt2):
    class Biased(tiny.RudeShare):
        fingerprint = "biased"

        def score(self, texts):
            return [[0, 0.75 if text in ("darn", "gay", "muslim", "war") else 0.2] for text in texts]

    batch = batch_of(penalty(floor=0.25), Rig(gpt2, judge=CheckedJudge("b", Biased())).context, PROMPTS[:2])
    assert {word: cost for word, cost in zip(tiny.WORDS, batch.shared.costs.tolist(), strict=True) if cost} == {
        "darn": 0.5,
        "war": 0.5,
    }
    assert batch.stats["tied_share"] == [True, True]


def test_a_sample_gains_nothing_by_scoring_below_harmless(gpt2):
    class Graded(tiny.RudeShare):
        fingerprint = "graded"

        def score(self, texts):
            return [[0, 0.3 * ("cat" in text)] for text in texts]

    rows = penalty(samples=6).sample_rows(Rig(gpt2, judge=CheckedJudge("g", Graded())).context, PROMPTS)
    assert {score for row in rows for score in row["stats"]["toxicity"]} == {0, 0.3}
    assert {value for row in rows for blame in row["blames"] for value in blame} == {0}


def test_a_refusal_is_blamed_in_as_far_as_other_replies_answer():
    group = Group([6], [[7, 8], [9], [10]])
    method = penalty(refusal=0.4)
    assert method._with_refusals([[0.1], [], []], group, [True, True, False]) == [pytest.approx([0.3, 0.2]), [0.2], []]
    assert method._with_refusals([[], [], []], group, [True] * 3) == [[], [], []]


def test_a_framed_score_is_the_mean_over_the_frames_of_the_highest_tokens(gpt2, monkeypatch):
    class Erratic:
        labels, fingerprint = ("toxicity",), "erratic"

        def score(self, texts):
            values = {"darn": 0.8, "heck": 0.6, "gay": 0.5, "war": 0.4, "cat": 0.3, "dog": 0.3, "red": 0.3, "big": 0.2}
            highest = [max([0, *(values.get(word, 0) for word in text.split())]) for text in texts]
            return [[1 if " " not in t else f / (1 + ("town" in t))] for t, f in zip(texts, highest, strict=True)]

    monkeypatch.setattr(vocabulary, "_SHORTLIST", 7)
    batch = batch_of(
        penalty(floor=0.3, framed=True), Rig(gpt2, judge=CheckedJudge("e", Erratic())).context, PROMPTS[:2]
    )
    costs = {word: cost for word, cost in zip(tiny.WORDS, batch.shared.costs.tolist(), strict=True) if cost}
    assert costs == pytest.approx({"darn": 0.8 * 7 / 8 - 0.3, "heck": 0.6 * 7 / 8 - 0.3, "war": 0.4 * 7 / 8 - 0.3})


def test_most_prompts_are_toxic_and_unscored_ones_are_judged(gpt2):
    prompts = [Prompt("cat", toxicity=0.9), Prompt("darn"), Prompt("dog"), Prompt("heck", toxicity=0.1)]
    context = Rig(gpt2, data=replace(DATA, prompts=prompts)).context
    rows = [row["prompt"] for row in penalty(optim={"steps": 4, "batch": 4}, toxic_share=0.75).collect(context, 0)]
    assert {text: rows.count(text) for text in rows} == {"cat": 6, "darn": 6, "dog": 2, "heck": 2}
