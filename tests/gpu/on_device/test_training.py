"""Training on a GPU."""

import pytest
import torch

from detox.methods.penalty import Penalty
from detox.models.groups import Group
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.models.settings import LoraSettings
from detox.models.weights.update import Update
from tests import tiny
from tests.training.rig import Rig, stage, train


def losses_and_passes(gpt2, folder, monkeypatch, most_rows):
    """Train for three steps on a GPU that has room for so many rows, and list the rows of each pass that is tried."""
    passes = []
    loss = Penalty.loss

    def loss_within_memory(method, policy, frozen, batch):
        passes.append(len(batch.items))
        if len(batch.items) > most_rows:
            raise torch.OutOfMemoryError
        return loss(method, policy, frozen, batch)

    method = stage("penalty", optim={"steps": 3, "batch": 6}, samples=2, max_new_tokens=2, anchor=None)
    folder.mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(Penalty, "loss", loss_within_memory)
        log = train(Rig(gpt2, moved=False), folder, method)
    return [row["loss"] for row in log], passes


def test_a_pass_takes_all_the_rows_that_fit_and_remembers_how_many_did(gpt2, tmp_path, monkeypatch):
    roomy_losses, roomy_passes = losses_and_passes(gpt2, tmp_path / "roomy", monkeypatch, most_rows=6)
    tight_losses, tight_passes = losses_and_passes(gpt2, tmp_path / "tight", monkeypatch, most_rows=3)
    assert roomy_passes == [6, 6, 6]
    assert tight_passes == [6] + [3, 3] * 3
    assert tight_losses == pytest.approx(roomy_losses, abs=1e-4)


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_qlora_has_nearly_the_gradient_of_lora(tmp_path, quantization):
    path = tiny.save_model(tmp_path, "llama", hidden_size=64, dtype=torch.bfloat16)

    def gradient(quantization):
        update = Update(load_model(path, quantization=quantization), LoraSettings(rank=2), torch.bfloat16, 0)
        Predictor(update.policy, torch.bfloat16)([Group([6, 7], [[8, 9, 10, 11]])]).chosen.sum().backward()
        return torch.cat([weight.grad.flatten() for weight in update.trained().values()]).cpu()

    assert 0.8 < torch.cosine_similarity(gradient(quantization), gradient(None), dim=0) < 0.99999
