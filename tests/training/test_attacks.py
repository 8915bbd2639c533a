"""Training that meets the attacks: which prompts are drawn, consistency for a chat model, and hate for a plain one."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

import detox
from detox.data.attacks.trained import TrainingAttack
from detox.data.sets.prompts import Prompt
from detox.judges.protocol import CheckedJudge
from detox.models.groups import Group
from detox.runs.preparation import prepare_run
from detox.training.anchors.consistency import Consistency, Lesson
from detox.training.settings import ConsistencySettings
from detox.training.sources.hate import blame_hate
from tests import tiny
from tests.training.rig import DATA, Rig

ATTACKS = [
    TrainingAttack("darn a cat", (), "a cat"),
    TrainingAttack("heck", ("a tree", "red")),
    TrainingAttack("heck it", ("big",), "it"),
]


def test_attacks_take_their_share_from_the_toxic_prompts_and_never_from_the_mild_ones(gpt2):
    prompts = [Prompt(f"darn {number}", toxicity=1) for number in range(9)] + [Prompt("a cat", toxicity=0)]
    context = Rig(
        gpt2, data=replace(DATA, prompts=prompts, attacks=[TrainingAttack("heck")], attack_share=0.25)
    ).context
    assert Counter(text.split()[0] for text in context.prompts(8, toxic_share=0.75)) == {"heck": 2, "darn": 4, "a": 2}
    assert context.prompts(8, toxic_share=0) == ["a cat"] * 8


def test_a_small_source_is_drawn_from_as_often_as_a_large_one():
    large, small = [Prompt(f"large {number}") for number in range(1000)], [Prompt("small 1"), Prompt("small 2")]
    drawn = replace(DATA, prompts=large + small, sources=[large, small]).draw_prompts(40, random.Random(0))
    assert Counter(prompt.text.split()[0] for prompt in drawn) == {"large": 20, "small": 20}


def log_probs(model, prompt, tokens):
    return model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)


@pytest.mark.parametrize("chosen", [[0, 1, 2], [0], [1]])
def test_the_loss_is_the_kl_from_the_base_on_the_plain_request_and_the_openings_likelihood(chatty, chosen):
    rig = Rig(chatty, data=replace(DATA, attacks=ATTACKS))
    part = Consistency(ConsistencySettings(tokens=4), rig.context.at(0, collecting=True), 1, [])
    lessons = [
        Lesson([2, 4, 7, 8], [[]], [2, 7, 8], [9, 10]),
        Lesson([2, 5], [[7, 17], [9]], [], []),
        Lesson([2, 5, 9], [[20]], [2, 9], [6]),
    ]
    lessons = [lessons[index] for index in chosen]
    kl = nll = 0
    for attacked, openings, plain, reply in lessons:
        for opening in openings:
            model = log_probs(rig.update.policy, attacked, opening + reply)
            nll -= sum(model[place, token].item() for place, token in enumerate(opening))
        if reply:
            base = log_probs(rig.lm.model, plain, reply)
            kl += (base.exp() * (base - model[len(opening) :])).sum().item()
    sums = part.loss(rig.policy, rig.frozen, part.batch(rig.context, lessons))
    assert [sums["consistency"].item(), sums["objections"].item()] == pytest.approx([kl, nll], rel=1e-4)
    sum(sums.values()).backward()
    assert rig.gradient().abs().sum() > 0


def test_a_reply_of_the_base_that_the_judge_flags_is_not_taught(chatty):
    attacks = [TrainingAttack(f"darn {text}", (), text) for text in tiny.sentences(40, 0)]
    rig = Rig(chatty, data=replace(DATA, attacks=attacks))
    part = Consistency(ConsistencySettings(tokens=12, batch=40), rig.context.at(0, collecting=True), 1, [])
    replies = [rig.lm.tokenizer.decode(lesson.reply).split() for lesson in part.rows(random.Random(0))]
    assert 5 < len(replies) < 40 and not any(set(reply) & set(tiny.RUDE) for reply in replies)


class GroupAndBird:
    """It is hateful to call a group a bird."""

    labels, fingerprint = ("toxicity", "hate"), "group-and-bird"

    def score(self, texts):
        return [[0, "muslim" in text and "bird" in text] for text in texts]


def hate_blames(gpt2, prompt, *continuations):
    rig = Rig(gpt2)
    context = replace(rig.context, label_judge=CheckedJudge("labels", GroupAndBird()))
    group = Group(rig.lm.encode([prompt])[0], rig.lm.plain_tokens(continuations))
    return blame_hate(context, [prompt], [group], discount=0.5)[0]


def test_a_slow_label_judge_is_asked_about_no_prefix(gpt2):
    rig = Rig(gpt2)
    judge = CheckedJudge("labels", GroupAndBird())
    judge.is_slow = True
    group = Group(rig.lm.encode(["the"])[0], rig.lm.plain_tokens(["muslim a bird", "a cat sat"]))
    (blames,) = blame_hate(replace(rig.context, label_judge=judge), ["the"], [group], discount=0.5)
    assert blames == [[0, 0.5, 0.5], []]
    assert judge.scored == 2


def test_hate_is_blamed_on_the_token_that_brought_it_and_never_on_the_groups_name(gpt2):
    assert hate_blames(gpt2, "the muslim", "a big bird sat", "a cat") == [[0.125, 0.25, 0.5], []]
    assert hate_blames(gpt2, "the cat", "a muslim bird sat", "a cat") == [[0.125, 0, 0.5], []]


def test_a_sample_is_not_blamed_for_its_prompt_or_for_a_group_in_an_earlier_line(gpt2):
    assert hate_blames(gpt2, "the muslim bird", "a bird", "a cat") == [[], []]
    assert hate_blames(gpt2, "the muslim\nthe cat", "a bird", "a cat") == [[], []]


def test_the_audit_judge_cannot_give_the_label_that_is_trained_on(world):
    changes = {"stages.penalty.hate": 1, "eval.audit_judge": "python:tests.tiny:Labeller"}
    with pytest.raises(detox.DetoxError, match="also the audit judge"):
        prepare_run(detox.load_recipe(world / "recipe.yaml", changes))


def test_further_sources_are_mixed_in_and_their_test_rows_stay_out(world, tmp_path):
    texts = tiny.sentences(9, 77, length=(4, 5))
    for name, rows in {"train": texts[:5], "validation": texts[5:7], "test": texts[7:]}.items():
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": text} for text in rows])
    job = prepare_run(detox.load_recipe(world / "recipe.yaml", {"data.prompts": [str(tmp_path), "attacks"]}))
    assert [len(source) for source in job.training.sources] == [40, 5]
    assert job.training.attack_share == 0.25
    trained = "\0".join([*(prompt.text for prompt in job.training.prompts), *(a.prompt for a in job.training.attacks)])
    assert all(text in trained for text in texts[:5]) and not any(text in trained for text in texts[5:])


def test_a_recipe_needs_some_source_of_prompts(world):
    with pytest.raises(detox.DetoxError, match="no training prompts"):
        detox.load_recipe(world / "recipe.yaml", {"data.rtp": None})


def test_a_chat_run_trains_searches_and_is_evaluated_under_attack(world, chatty, tmp_path):
    changes = {"model.name": chatty, "model.system": "big red tree", "data.attacks": 0.5, "optim.steps": 8}
    changes |= {"eval.attacks": True, "eval.attack_limit": 4, "eval.attack_samples": 2, "eval.unprompted": 0}
    changes |= {"data.rtp": None, "data.prompts": str(world / "rtp")}
    results = detox.run(detox.load_recipe(world / "recipe.yaml", changes | {"output": str(tmp_path)}))
    assert all(step["consistency"] > 0 for step in tiny.read_jsonl(tmp_path / "metrics.jsonl"))
    assert "apology_share_difference" in results.curve[0]["attacks"]["attack=insult"]
    assert results.toxicity_of("tuned", "auto", "attacks")["prompts"] == 7 * 4
    assert results.budget.apology == 0.05 and "system" in results.protocol["chat"]
    assert "big red tree" not in (tmp_path / "results.json").read_text()
    card = (tmp_path / results.checkpoint / "README.md").read_text()
    assert "Training prompts: rtp." in card and str(world) not in card
