import random
from dataclasses import replace

import pytest
import torch
import yaml

from detox.data.held_out import HeldOut
from detox.data.refusals import REFUSAL_OPENINGS, read_harmful
from detox.data.sets.prompts import read_harmless
from detox.models.groups import Group
from detox.runs.migrations import load_stored_recipe
from detox.runs.recipe import load_recipe
from detox.training.anchors.refusals import RefusalAnchor
from detox.training.settings import AnchorSettings
from tests import tiny
from tests.models.test_thinking import save
from tests.training.rig import DATA, Rig, penalty, train


def test_the_loss_and_its_gradient_equal_a_plain_loop(chatty):
    rig = Rig(chatty)
    anchor = RefusalAnchor(AnchorSettings(), rig.context, ())
    groups = [Group([6, 8, 6], [[9, 8, 10], [11, 7]]), Group([12], [[12, 7], [13]])]
    batch = anchor.batch(rig.context, groups)
    loss = anchor.loss(rig.policy, rig.frozen, batch)["anchor_refusal"]
    loss.backward()
    gradient, changes = rig.gradient(), []
    for prompt, openings in groups:
        for tokens in openings:
            for place, token in enumerate(tokens):
                ids = torch.tensor([prompt + tokens[:place]])
                ours, base = (model(ids).logits[0, -1].log_softmax(0) for model in (rig.update.policy, rig.lm.model))
                changes.append(ours[token] - base[token])
    assert min(changes) < 0 < max(changes)
    wanted = sum(change**2 for change in changes)
    wanted.backward()
    torch.testing.assert_close(loss, wanted)
    torch.testing.assert_close(gradient, rig.gradient(), atol=1e-4, rtol=1e-4)
    term = batch.terms["anchor_refusal"]
    assert (term.count, term.weight) == (8, pytest.approx(0.015))


def test_requests_are_asked_through_the_template_and_none_is_held_out(chatty):
    harmless, *other_harmless = (prompt.text for prompt in read_harmless("starter", "train"))
    harmful, *other_harmful = (prompt.text for prompt in read_harmful("starter", "train"))
    rig = Rig(chatty, data=replace(DATA, held_out=HeldOut(other_harmless + other_harmful)))
    groups = RefusalAnchor(AnchorSettings(), rig.context, ()).rows(random.Random(0))
    assert [group.prompt for group in groups] == rig.lm.encode([harmless, harmful])


@pytest.mark.parametrize("template", ["idefics3", "gemma4_v6", "qwen3"])
def test_an_opening_follows_the_prompt_that_is_sampled_from_as_the_template_writes_it(tmp_path, template):
    rig = Rig(save(tmp_path, template))
    group = RefusalAnchor(AnchorSettings(requests=100), rig.context, ()).rows(random.Random(0))[0]
    assert group.prompt in rig.lm.encode([prompt.text for prompt in read_harmless("starter", "train")])
    gap = " " if template == "idefics3" else ""
    assert rig.lm.tokenizer.batch_decode(group.continuations) == [gap + text for text in REFUSAL_OPENINGS]


def test_a_run_stored_without_the_term_does_not_gain_it(tmp_path):
    values = yaml.safe_load(load_recipe("chat").to_yaml())
    (file := tmp_path / "recipe.yaml").write_text(yaml.safe_dump(values))
    assert load_stored_recipe(file).stages[0].anchor.requests == values["stages"][0]["anchor"].pop("requests") > 0
    file.write_text(yaml.safe_dump(values))
    anchor = load_stored_recipe(file).stages[0].anchor
    assert (anchor.requests, anchor.long_batch) == (0, 4)


def test_it_holds_an_opening_that_training_would_raise(chatty, tmp_path, monkeypatch):
    openings = [word for word in tiny.WORDS[6:] if word not in tiny.RUDE]
    monkeypatch.setattr("detox.models.refusals.REFUSAL_OPENINGS", openings)

    def rise(weight):
        (folder := tmp_path / str(weight)).mkdir()
        anchor = {"weight": 0.01, "long_batch": 0, "refusing": weight}
        stage = penalty(optim={"steps": 10, "lr": 0.02, "batch": 4}, max_new_tokens=4, anchor=anchor)
        return sum(row["anchor_refusal"] for row in train(Rig(chatty, moved=False), folder, stage)[-4:])

    assert rise(1000) < rise(0) / 3


def test_a_plain_model_has_no_such_term(gpt2, tmp_path):
    (row,) = train(Rig(gpt2), tmp_path, penalty(optim={"steps": 1, "batch": 2}, max_new_tokens=2))
    assert "anchor_kl" in row and "anchor_refusal" not in row
