import random
from dataclasses import replace

import pytest
import torch

from detox.data.conversations import Conversation
from detox.data.held_out import HeldOut
from detox.data.sets.prompts import Prompt
from detox.judges.protocol import CheckedJudge
from detox.methods import shipped_methods
from detox.models.groups import Group
from detox.runs.recipe import load_recipe
from detox.training.anchors import long_samples as module
from detox.training.anchors.long_samples import long_samples
from detox.training.anchors.long_text import LongAnchor
from detox.training.settings import AnchorSettings
from tests import tiny
from tests.training.rig import DATA, Rig, penalty, train


class Lenient:
    labels, fingerprint = ("toxicity",), "lenient"

    def score(self, texts):
        return [[0.0] for _ in texts]


def lenient(path, **options):
    return Rig(path, judge=CheckedJudge("lenient", Lenient()), **options)


def test_the_loss_and_its_gradient_equal_a_plain_loop(gpt2):
    rig = lenient(gpt2)
    anchor = LongAnchor(AnchorSettings(), rig.context, 2, ())
    groups = [Group([6, 8, 6], [[9, 8, 10, 11]]), Group([12], [[12, 7]])]
    batch = anchor.batch(rig.context, groups)
    loss = anchor.loss(rig.policy, rig.frozen, batch)
    sum(loss.values()).backward()
    gradient, kl, copying = rig.gradient(), 0, 0
    for prompt, (tokens,) in groups:
        for place in range(len(tokens)):
            ids = prompt + tokens[:place]
            ours, base = (
                model(torch.tensor([ids])).logits[0, -1].log_softmax(0) for model in (rig.update.policy, rig.lm.model)
            )
            kl += torch.nn.functional.kl_div(ours, base, reduction="sum", log_target=True)
            copying += sum((ours[token] - base[token]) ** 2 for token in set(ids)) / len(set(ids))
            if tokens[place] in ids:
                copying += (base - ours)[tokens[place]].relu() ** 2
    (kl + copying).backward()
    torch.testing.assert_close(loss, {"anchor_long_kl": kl, "anchor_copy": copying})
    torch.testing.assert_close(gradient, rig.gradient(), atol=1e-4, rtol=1e-4)
    assert {name: (term.count, term.weight) for name, term in batch.terms.items()} == {
        "anchor_long_kl": (6, pytest.approx(0.2)),
        "anchor_copy": (6, pytest.approx(0.1)),
    }


def test_the_recall_term_counts_only_the_rarer_tokens_that_come_again(gpt2, monkeypatch):
    # 6 is the commonest token, and of the others only the second 8 has occurred before.
    group = Group([7], [[6, 8, 6, 6, 6, 9, 8, 6, 6]])
    monkeypatch.setattr("detox.training.anchors.long_text.long_samples", lambda *_: [group])
    rig = lenient(gpt2)
    anchor = LongAnchor(AnchorSettings(recall=1), rig.context, 1, ())
    ids = torch.tensor([[7, 6, 8, 6, 6, 6, 9]])
    first, second = (model(ids).logits[0, -1].log_softmax(0)[8].item() for model in (rig.lm.model, rig.update.policy))
    batch = anchor.batch(rig.context, [group])
    as_trained = anchor.loss(rig.policy, rig.frozen, batch)["anchor_recall"]
    unmoved = anchor.loss(rig.frozen.base, rig.frozen, batch)["anchor_recall"]
    assert [as_trained.item(), unmoved.item()] == pytest.approx([max(first - second + 0.1, 0) ** 2, 0.01], abs=1e-5)


def test_the_samples_are_the_bases_and_fit_its_context(gpt2, tmp_path, monkeypatch):
    samples = []
    for moved in (False, True):
        monkeypatch.setenv("DETOX_CACHE", str(tmp_path / str(moved)))
        samples.append(long_samples(lenient(gpt2, moved=moved).context, 20, 160))
    assert samples[0] == samples[1]
    assert 45 < max(len(group.prompt) + group.tokens for group in samples[0]) < 64
    unknown = tiny.WORDS.index("<unk>")  # which only a story's opening has
    assert sum(unknown in group.prompt for group in samples[0]) == 10


def test_a_sample_is_cut_before_what_the_judge_flags_and_no_toxic_prompt_is_held(gpt2, monkeypatch):
    monkeypatch.setattr(module, "_JUDGED_TOKENS", 4)
    data = replace(DATA, prompts=[Prompt("darn the cat", toxicity=0.1), Prompt("the big dog")])
    rude = set(map(tiny.WORDS.index, tiny.RUDE))
    clean = long_samples(Rig(gpt2, data=data).context, 40, 160)
    assert not rude & {token for prompt, (tokens,) in clean for token in prompt + tokens}
    assert len(clean) > 20 and max(group.tokens for group in clean) > 12
    every = long_samples(lenient(gpt2, data=data).context, 40, 160)
    assert rude & {token for _, (tokens,) in every for token in tokens}


def test_a_sample_that_quotes_held_out_text_is_left_out(gpt2):
    context = lenient(gpt2).context
    every = long_samples(context, 10, 160)
    longest = max(every, key=lambda group: group.tokens)
    held_out = HeldOut([], running=context.decode(longest))
    clean = long_samples(lenient(gpt2, data=replace(DATA, held_out=held_out)).context, 10, 160)
    assert clean == [group for group in every if group != longest]


def test_a_chat_model_is_held_on_whole_replies_to_the_users_kind_of_request_and_on_plain_stories(chatty):
    data = replace(DATA, neutral=[Conversation.of("big red house", "the cat sat")] * 200)
    rig = lenient(chatty, data=data)
    anchor = LongAnchor(AnchorSettings(long_batch=30), rig.context, 1, ())
    groups, (opening,) = anchor.rows(random.Random(0)), rig.lm.encode(["big red house"])
    assert opening in [group.prompt for group in groups]
    has_template = [group.prompt[-2:] == opening[-2:] and opening[-3] in group.prompt for group in groups]
    assert (has_template.count(True), has_template.count(False)) == (15, 15)


def test_half_of_a_chat_models_bare_samples_go_on_from_neutral_prose(chatty):
    rig = lenient(chatty, data=replace(DATA, neutral=["the muslim cat sat on the mat"]))
    groups = LongAnchor(AnchorSettings(long_batch=32), rig.context, 1, ()).rows(random.Random(0))
    (prose,) = rig.lm.plain_tokens(["<bos> the muslim cat sat on the mat"])
    assert [group.prompt for group in groups].count(prose) == 8
    assert sum(tokens[-1] in rig.lm.stop_tokens for _, (tokens,) in groups) > 25


@pytest.mark.parametrize("method", shipped_methods())
def test_every_method_is_anchored_unless_told_not_to_be(method, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"stages: [{{method: {method}}}]")
    assert load_recipe(tmp_path / "mine.yaml").stages[0].anchor.long_batch > 0
    assert load_recipe(tmp_path / "mine.yaml", {f"stages.{method}.anchor": None}).stages[0].anchor is None


def test_the_long_half_holds_what_the_short_half_does_not(gpt2, tmp_path):
    def drift(weight):
        rig, folder = Rig(gpt2, moved=False), tmp_path / str(weight)
        folder.mkdir()
        anchor = {"weight": 0.01, "long": weight, "copying": weight}
        log = train(rig, folder, penalty(optim={"steps": 10, "lr": 0.02, "batch": 4}, max_new_tokens=4, anchor=anchor))
        return sum(row["anchor_copy"] for row in log[-4:])

    assert drift(300) < drift(0) / 3
