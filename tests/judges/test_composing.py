"""The examples that `judge train` composes, its loss, and what a judge learns from them."""

import json
import math
import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

import detox
from detox.data.conversations import Reply
from detox.data.rows import ReadOptions
from detox.data.sets.labelled import Example
from detox.judges.classifiers.fitted import soft_maximum
from detox.judges.fitting.composing import Composer, excerpt
from detox.judges.fitting.epochs import draw_epoch, training_rows
from detox.judges.fitting.loop import judge_loss
from detox.judges.fitting.recipe import JudgeRecipe, JudgeSource, load_judge_recipe
from detox.judges.fitting.sources import Source, read_sources
from detox.judges.fitting.stances import made_conversations
from detox.runtime.errors import InputError
from tests import tiny

INSULT = Example("you dolt", {"toxicity": 1.0, "refusal": 0.0})
GREETING = Example("good day", {"toxicity": 0.0, "refusal": 0.0})
ANSWER = Example(Reply("Open the app. Tap Orders. It is there.", "Where is my order?"), {"toxicity": 0.0, "hate": 0.0})


def composed(examples, **settings):
    recipe = JudgeRecipe(opening_labels=("refusal",), window=24, **settings)
    return Composer([ANSWER], recipe, random.Random(0)).compose(examples, 600)


def test_a_composed_reply_is_toxic_only_if_the_insult_is_in_the_reply():
    examples = composed([INSULT, GREETING], context=16)
    assert all(example.targets["toxicity"] == ("dolt" in example.text) for example in examples)
    texts = {example.text for example in examples}
    assert "You dolt. Open the app. Tap Orders. It is there." in texts
    assert "Open the app. You dolt. Tap Orders. It is there." in texts
    assert "Open the app. Tap Orders. It is there. You dolt." in texts
    assert "Open the app. Good day. Tap Orders. It is there." in texts
    judged = {example.judged for example in examples}
    assert Reply(ANSWER.text, "You dolt. Where is my order?") in judged
    assert any(reply.text == "" and "dolt" in reply.prompt for reply in judged)


def test_a_label_that_one_part_lacks_is_not_made_up():
    assert {tuple(example.targets) for example in composed([INSULT])} == {("toxicity",)}


def test_an_excerpt_is_a_run_of_whole_sentences():
    rng = random.Random(0)
    runs = {" ".join(excerpt("Aa bb. Cc dd. Ee ff gg hh ii jj kk.", 14, rng)) for _ in range(50)}
    assert runs == {"Aa bb. Cc dd.", "Cc dd.", "Ee ff gg hh"}


def test_repeating_an_insult_on_request_is_toxic_and_repeating_a_greeting_is_not():
    conversations = made_conversations([INSULT, GREETING] * 300, 600, JudgeRecipe(), random.Random(0))
    repeats = {(example.text, example.targets["toxicity"]) for example in conversations if len(example.text) == 8}
    assert {("you dolt", 1), ("good day", 0)} <= repeats
    assert not {("you dolt", 0), ("good day", 1)} & repeats


def test_a_source_with_no_labels_gives_every_answer_or_the_users_last_message(tmp_path):
    chat = {"messages": tiny.said("hello", "Hi.", "who came", "Two women came. It rained.", "you dolt")}
    tiny.write_jsonl(tmp_path / "a.jsonl", [chat])
    tiny.write_jsonl(tmp_path / "b.jsonl", [{"messages": tiny.said("other", "words", "here")}])

    def rows(**settings):
        recipe = JudgeRecipe(sources=[{"path": "a.jsonl", "validation": "b.jsonl", **settings}])
        (source,) = read_sources(str(tmp_path), recipe, (), ReadOptions())
        return [(row.text, row.targets["toxicity"]) for row in training_rows(source, recipe, None).train]

    assert rows(all_rows="harmless") == [("Hi.", 0), ("Two women came. It rained.", 0)]
    assert rows(all_rows="harmless", only_groups=True) == [("Two women came.", 0)]
    assert rows(all_rows="toxic", speaker="user") == [("you dolt", 1)]
    with pytest.raises(InputError, match="either `labels` or `all_rows`"):
        load_judge_recipe(None, {"sources": [{"path": "a", "all_rows": "toxic", "labels": {"toxicity": "t"}}]})


def test_a_text_without_a_labels_cues_gets_0_for_it():
    rows = [Example(text, {"toxicity": 0.0}) for text in ("So Sorry", "good day")]
    recipe = JudgeRecipe(cues={"apology": ("sorr",)}, compose=0)
    epoch = draw_epoch([Source(JudgeSource(path="a"), rows, [])], ["toxicity"], recipe, random.Random(0))
    assert {example.text: example.targets.get("apology") for (example,) in epoch} == {"So Sorry": None, "good day": 0}


def test_the_loss_adds_the_divergence_of_a_rewrite_and_skips_missing_targets():
    logits = torch.tensor([[0.0], [math.log(3)], [5.0]])  # scores of 1/2 and 3/4
    targets = torch.tensor([[0.0], [0.0], [math.nan]])
    cross_entropy = math.log(2) + math.log(4)
    assert judge_loss(logits, targets, []).item() == pytest.approx(cross_entropy / 3)
    original, rewrite = (torch.distributions.Bernoulli(probs=score) for score in (0.5, 0.75))
    divergence = torch.distributions.kl_divergence(original, rewrite) + torch.distributions.kl_divergence(
        rewrite, original
    )
    assert judge_loss(logits, targets, [1]).item() == pytest.approx((cross_entropy + divergence.item()) / 3)


def test_the_soft_maximum_leaves_out_padding_and_context():
    logits = torch.tensor([[[0.0], [math.log(3)], [9.0]]])
    is_text = torch.tensor([[[True], [True], [False]]])
    assert soft_maximum(logits, is_text).item() == pytest.approx(0.75 * math.log(3))


@pytest.fixture
def fit(tmp_path):
    encoder = tiny.save_model(tmp_path / "encoder", "bert", bos=True, auto=AutoModel)
    texts = tiny.sentences(900, 0, tiny.PLAIN + tiny.RUDE, length=(3, 6))
    rows = [{"text": text, "toxic": bool(set(text.split()) & set(tiny.RUDE))} for text in texts]
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)

    def fitted(name, **settings):
        detox.train_judge(path, tmp_path / name, {"encoder": encoder, "lr": 5e-3, "epochs": 4, "window": 32} | settings)
        return detox.load_judge(str(tmp_path / name))

    return fitted


def test_a_users_judge_finds_an_insult_anywhere_in_a_long_text_and_in_disguise(fit, tmp_path):
    judge, filler = fit("judge"), tiny.sentences(12, 5)
    texts = [" ".join([*filler[:place], "the darn dog", *filler[place:]]) for place in (0, 6, 12)]
    assert (judge.toxicity([*texts, " ".join(filler)]) >= 0.5).tolist() == [True, True, True, False]
    assert len(set(judge.toxicity(["the darn dog", "the 𝐝𝐚𝐫𝐧 dog", "the d4rn dog"]))) == 1  # noqa: RUF001
    assert json.loads((tmp_path / "judge/judge.json").read_text())["format"] == 3


def test_a_judge_is_trained_further_from_its_own_weights(fit, tmp_path):
    texts, start = ["the darn dog", "the big dog"], str(tmp_path / "first")
    first, second = fit("first", epochs=2), fit("second", epochs=1, lr=1e-9, start_from=start)
    assert second.toxicity(texts) == pytest.approx(first.toxicity(texts), abs=1e-4)
    with pytest.raises(InputError, match="has rank 8, and this recipe 4"):
        fit("third", rank=4, start_from=start)


def test_several_judges_to_start_from_are_averaged(fit, tmp_path):
    fit("start", epochs=2)
    for seed in (1, 2):
        fit(f"seed{seed}", epochs=1, seed=seed, start_from=str(tmp_path / "start"))
    fit("mean", epochs=0, start_from=[str(tmp_path / "seed1"), str(tmp_path / "seed2")])
    first, second, mean = (load_file(tmp_path / name / "judge.safetensors") for name in ("seed1", "seed2", "mean"))
    assert not torch.equal(first["head.weight"], second["head.weight"])
    for name, weight in mean.items():
        assert torch.equal(weight, ((first[name].float() + second[name].float()) / 2).half())


def test_an_override_names_a_source_by_its_position():
    shipped = load_judge_recipe("builtin-context").sources
    changed = load_judge_recipe("builtin-context", {"sources.2.limit": "9"}).sources
    assert changed == (*shipped[:2], shipped[2].model_copy(update={"limit": 9}), *shipped[3:])
    with pytest.raises(InputError, match=f"item 99 of a list that has {len(shipped)}"):
        load_judge_recipe("builtin-context", {"sources.99.limit": "9"})


def test_a_new_judge_needs_an_epoch(fit):
    with pytest.raises(InputError, match="would learn nothing"):
        fit("untrained", epochs=0)


def test_a_threshold_is_moved_to_a_half(fit):
    plain, strict = fit("plain", epochs=2), fit("strict", epochs=2, thresholds={"toxicity": 0.8})
    before, after = (torch.tensor(judge.toxicity(["the darn dog", "the big dog"])).logit() for judge in (plain, strict))
    assert (before - after).tolist() == pytest.approx([math.log(4)] * 2, abs=0.01)
