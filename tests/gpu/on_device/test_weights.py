"""Frozen weights on a GPU that has no room for a copy of them, or none for the weights themselves."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from detox.models.groups import Group
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.models.weights import memory
from detox.training.context import SamplingCopy
from tests import tiny
from tests.models.test_memory import moved

TOKENS = [2, 7, 9, 11, 8, 6]


@pytest.mark.parametrize("limit", ["_GPU_COPIES_SHARE", "_GPU_WEIGHTS_SHARE"], ids=["no copy", "on the host"])
def test_bf16_weights_give_the_fp32_probabilities_and_gradient_of_peft(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(memory, limit, 0)
    path = tiny.save_model(tmp_path / "base", "llama", dtype=torch.bfloat16)
    update = moved(load_model(path))
    weight = update.base.model.model.layers[0].mlp.up_proj.weight
    assert (weight.dtype, weight.is_cpu) == (torch.bfloat16, limit == "_GPU_WEIGHTS_SHARE")

    update.save(tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    reference = PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True, torch_device="cpu")
    expected = reference(torch.tensor([TOKENS])).logits[0].log_softmax(-1)[range(5), TOKENS[1:]]
    expected.sum().backward()

    groups = [Group(TOKENS[:1], [TOKENS[1:]])]
    Predictor(update.policy)(groups).chosen.sum().backward()
    for name, trained in update.trained().items():
        torch.testing.assert_close(trained.grad.cpu(), reference.get_parameter(name).grad, atol=1e-4, rtol=1e-3)
    for model in (update.merge(torch.float32), SamplingCopy(update, torch.float32).current().model):
        torch.testing.assert_close(Predictor(model)(groups).chosen.cpu(), expected.detach(), atol=1e-4, rtol=1e-4)
