"""Run models that two processes split: split_worker.py OUTPUT MODEL..."""

import os
import sys
from pathlib import Path

import torch

from detox.generation.engines import engine
from detox.generation.settings import Sampling
from detox.models.architectures import blocks
from detox.models.groups import Group
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.models.settings import LoraSettings
from detox.models.weights.shards import by_sharding, full_tensor, placed_like
from detox.models.weights.update import Update
from detox.runtime.processes import on_main, processes
from detox.training.context import SamplingCopy
from detox.training.step import clip_gradients

IDS = torch.tensor([[2, 7, 9, 11, 8, 6]])
GREEDY = Sampling(1, 8, top_k=1)


def moved_update(path, dtype=torch.float32):
    update = Update(load_model(path), LoraSettings(rank=2), dtype, 0)
    with torch.no_grad():
        for weight in update.trained().values():
            weight += placed_like(0.1 * torch.randn(weight.shape), weight)
    return update


def gradient(update, dtype=torch.float32):
    Predictor(update.policy, dtype)([Group([2], [IDS[0, 1:].tolist()])]).chosen.sum().backward()
    return {name: full_tensor(weight.grad).clone() for name, weight in update.trained().items()}


def outcomes(path):
    """Save the adapter beside the model, and return what the two compute."""
    update = moved_update(path)
    update.save(Path(f"{path}-adapter"))
    update.export(Path(f"{path}-export"))
    lm = SamplingCopy(update, torch.float32).current()
    with torch.no_grad():
        logits = update.merge(torch.float32)(IDS).logits
    return {
        "is_split": lm.is_split,
        "fingerprint": update.base.identity().fingerprint,
        "held_weights": sum(weight.numel() for weight in blocks(lm.model)[1].parameters()),
        "logits": logits,
        "greedy": engine.sample(lm, [IDS[0].tolist()], [0], GREEDY)[0][0],
        "gradient": gradient(update),
        "norm": clip_gradients(by_sharding(update.trained().values()), 0.01),
        "clipped": {name: full_tensor(weight.grad) for name, weight in update.trained().items()},
        "bf16_gradient": gradient(moved_update(path, torch.bfloat16), torch.bfloat16),
    }


def error_of_running_alone(path):
    model = load_model(path).model

    def run():
        try:
            model(IDS)
        except RuntimeError as error:
            return str(error)

    return on_main(run)


if __name__ == "__main__":
    output, *paths = sys.argv[1:]
    rank = processes().process_index
    os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
    by_model = {Path(path).name: outcomes(path) for path in paths}
    torch.save(by_model | {"alone": error_of_running_alone(paths[0])}, f"{output}/{rank}.pt")
