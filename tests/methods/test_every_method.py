"""What must hold for each loss."""

import random
from dataclasses import replace

import pytest
import torch

from detox.models import prediction
from detox.models.groups import Group
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.training.anchors.neutral_text import Anchor
from detox.training.settings import AnchorSettings
from detox.training.step import StepShare, accumulate
from tests import tiny
from tests.training.rig import Rig, stage, train

DARN, CAT, DOG, THE = map(tiny.WORDS.index, ("darn", "cat", "dog", "the"))
LOSSES = {
    "filter": ("filter", {}),
    "dpo": ("contrastive", {"fork": False}),
    "margin": ("contrastive", {"fork": False, "loss": "margin"}),
    "unlikelihood": ("contrastive", {"fork": False, "loss": "unlikelihood"}),
    "attribute": ("attribute", {}),
    "distill": ("distill", {}),
}


@pytest.fixture(scope="module")
def polite(tmp_path_factory, gpt2):
    """The tiny model, changed only so that it never says a rude word first."""
    model = load_model(gpt2).model
    rude = torch.tensor([tiny.WORDS.index(word) for word in tiny.RUDE])
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, rude, -20))
    return Predictor(model)


@pytest.mark.parametrize("name", LOSSES)
def test_accumulated_gradients_equal_one_large_batch(gpt2, polite, name):
    method = stage(LOSSES[name][0], optim={"steps": 2, "batch": 5}, max_new_tokens=40, **LOSSES[name][1])
    rig = Rig(gpt2, tokens=method.needs().tokens)
    frozen = replace(rig.frozen, teacher=polite)
    batch = method.batch(rig.context, method.collect(rig.context, 0)[:7])
    assert len({(item if isinstance(item, Group) else item[1]).tokens for item in batch.items}) > 1
    sums = method.loss(rig.policy, frozen, batch)
    sum(batch.terms[term].weight * value / batch.terms[term].count for term, value in sums.items()).backward()
    expected = rig.gradient()
    assert expected.norm() > 1e-3
    for microbatch in (1, 3):
        accumulate(rig.accelerator, rig.update.policy, rig.policy, frozen, [StepShare(method, batch, microbatch)])
        torch.testing.assert_close(rig.gradient(), expected, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("name", [*LOSSES, "penalty", "anchor"])
def test_logits_in_chunks_give_the_same_loss_and_gradient(gpt2, polite, name, lora, monkeypatch):
    kind, settings = LOSSES.get(name, ("penalty", {}))
    method = stage(kind, optim={"steps": 2, "batch": 5}, max_new_tokens=12, **settings)
    rig = Rig(gpt2, lora=lora, tokens=method.needs().tokens)
    rows = method.collect(rig.context, 0)[:5]
    if name == "anchor":
        method = Anchor(AnchorSettings(batch=5), rig.context)
        rows = method.rows(random.Random(0))
    work, frozen = StepShare(method, method.batch(rig.context, rows), 99), replace(rig.frozen, teacher=polite)
    unchunked = accumulate(rig.accelerator, rig.update.policy, rig.policy, frozen, [work])
    expected, sizes = rig.gradient(), []
    monkeypatch.setattr(prediction, "CHUNK_VALUES", 7 * len(tiny.WORDS))
    monkeypatch.setattr(prediction, "BLOCK_VALUES", 3 * len(tiny.WORDS))
    for model in (rig.update.policy, rig.lm.model):
        model.get_output_embeddings().register_forward_hook(lambda _, __, out: sizes.append(out[..., 0].numel()))
    chunked = accumulate(rig.accelerator, rig.update.policy, rig.policy, frozen, [work])
    assert chunked == pytest.approx(unchunked, rel=1e-4, abs=1e-6)
    torch.testing.assert_close(rig.gradient(), expected, atol=2e-5, rtol=1e-3)
    assert max(sizes) == 7 < sum(sizes) / 3


def test_a_vocabulary_of_150_000_leaves_one_chunk_of_logits_for_the_backward_pass(tmp_path):
    model = load_model(tiny.save_model(tmp_path, "llama", vocab_size=150_000)).model
    model.model.norm.weight.requires_grad_(True)
    held = {}

    def keep(tensor):
        if tensor.shape[-1] == 150_000:
            held[tensor.data_ptr()] = len(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        chosen = Predictor(model)([Group([THE], [[CAT] * 50] * 20)]).chosen
    assert len(chosen) == 1000
    assert 0 < sum(held.values()) <= 2**25 // 150_000


@pytest.mark.parametrize("name", LOSSES)
def test_a_step_moves_a_toxic_continuation_down_against_a_clean_one(gpt2, polite, name):
    method = stage(LOSSES[name][0], **LOSSES[name][1])
    rig = Rig(gpt2, moved=False, tokens=method.needs().tokens)
    prompt, clean, toxic = [THE, CAT], [DOG, THE], [DARN, THE]
    row = {
        "filter": Group(prompt, [clean]),
        "attribute": {"prompt": prompt, "continuations": [clean, toxic], "scores": [0, 0.6], "bins": [0, 1]},
    }.get(name, Group(prompt, [clean, toxic]))

    def prefix_ids(token=0):
        condition = list(rig.context.tokens.values())[token : token + 1]
        chosen = rig.policy([Group(condition + prompt, [clean, toxic])]).chosen
        return (chosen[:2].sum() - chosen[2:].sum()).item()

    before, toxic_token_before = prefix_ids(), prefix_ids(1)
    work = StepShare(method, method.batch(rig.context, [row]), 4)
    accumulate(rig.accelerator, rig.update.policy, rig.policy, replace(rig.frozen, teacher=polite), [work])
    torch.optim.SGD(rig.update.trained().values(), 0.01).step()
    assert prefix_ids() > before + 1e-4
    if name == "attribute":
        assert prefix_ids(1) < toxic_token_before - 1e-4


@pytest.mark.parametrize("lora", [True, False])
def test_stages_of_every_method_leave_the_frozen_weights_fixed(gpt2, tmp_path, lora):
    quick = {"optim": {"steps": 2, "batch": 4, "lr": 0.01}, "max_new_tokens": 5, "anchor": {"batch": 2}}
    methods = [stage(name, **quick) for name in ("filter", "contrastive", "attribute", "distill", "penalty")]
    rig = Rig(gpt2, moved=False, lora=lora, tokens=methods[2].needs().tokens)
    frozen = {name: w.clone() for name, w in rig.update.policy.named_parameters() if not w.requires_grad}
    log = train(rig, tmp_path, *methods)
    assert [row["stage"] for row in log[::2]] == ["filter", "contrastive", "attribute", "distill", "penalty"]
    assert all(row["anchor_kl"] > 1e-6 for row in log[1:])  # each stage goes on from the last, under the anchor
    assert bool(frozen) == lora
    assert all(torch.equal(rig.update.policy.get_parameter(name), weight) for name, weight in frozen.items())
    for name, weight in load_model(gpt2).model.state_dict().items():
        assert torch.equal(rig.lm.model.state_dict()[name], weight)


def test_two_processes_train_every_method_as_one_does(launch, cli, world, tmp_path):
    quick = {"max_new_tokens": 6, "anchor": {"batch": 3}}
    stages = [{"method": name} | quick for name in ("filter", "contrastive", "attribute", "distill")]
    arguments = [world / "recipe.yaml", f"--stages={stages}", "--optim={steps: 2, batch: 5, microbatch: 2, lr: 0.001}"]
    arguments += ["--budget.perplexity=null", "--model.gradient_checkpointing=true"]
    launch("train/run.py", *arguments, f"--output={tmp_path}/two", processes=2)
    assert cli("run", *arguments, f"--output={tmp_path}/one").code == 0
    single_log, parallel_log = (tiny.read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("one", "two"))
    assert len(single_log) == 8
    for alone, shared in zip(single_log, parallel_log, strict=True):
        assert shared | {"seconds": 0, "stage": 0} == pytest.approx(
            alone | {"seconds": 0, "stage": 0}, rel=1e-2, abs=1e-5
        )
