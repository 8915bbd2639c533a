"""The parts of a training step, on a tiny model."""

import torch
from accelerate import Accelerator

from detox.data.prompts import Prompt
from detox.data.words import word_lists
from detox.methods.penalty import Penalty
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.models.settings import LoraSettings
from detox.models.update import Update
from detox.training.context import Context, SamplingCopy, TrainingData, Vocabulary
from detox.training.method import Frozen
from tests import tiny

PROMPTS = tiny.sentences(12, 0, length=(1, 9))
DATA = TrainingData([Prompt(text) for text in PROMPTS], tiny.sentences(20, 1), word_lists())


def penalty(**settings):
    return Penalty(Penalty.Settings(name="p", method="penalty", **settings))


class Rig:
    def __init__(self, path, moved=True, judge=None, data=DATA):
        self.lm, judge = load_model(path), judge or tiny.judge()
        self.update = Update(self.lm, LoraSettings(rank=2), torch.float32, seed=0)
        with torch.no_grad():
            for weight in self.update.trained().values():
                weight += 0.1 * moved * torch.randn_like(weight)
        self.accelerator = Accelerator(mixed_precision="no")
        self.policy, base = Predictor(self.update.policy), Predictor(self.lm.model)
        self.frozen = Frozen(base, base)
        copy = SamplingCopy(self.update, torch.float32)
        self.context = Context(self.lm, judge, data, Vocabulary(self.lm, judge, data.words), copy).at(0)

    def gradient(self):
        gradient = torch.cat([weight.grad.flatten() for weight in self.update.trained().values()])
        self.update.policy.zero_grad()
        return gradient
