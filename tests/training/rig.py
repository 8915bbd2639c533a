"""The parts of a training step, on a tiny model."""

import torch
from accelerate import Accelerator

from detox.data.sets.prompts import Prompt
from detox.data.sets.words import word_lists
from detox.methods import find_method
from detox.methods.penalty import Penalty
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.models.settings import LoraSettings
from detox.models.weights.shards import placed_like
from detox.models.weights.update import Update
from detox.training.context import Context, SamplingCopy, TrainingData
from detox.training.loop import Trainer
from detox.training.method import Frozen
from detox.training.tracking import Tracker
from detox.training.vocabulary import Vocabulary
from tests import tiny

PROMPTS = tiny.sentences(12, 0, length=(1, 9))
DATA = TrainingData([Prompt(text) for text in PROMPTS], tiny.sentences(20, 1), word_lists())


def penalty(**settings):
    return Penalty(Penalty.Settings(name="p", method="penalty", **settings))


def stage(method, **settings):
    kind = find_method(method)
    return kind(kind.Settings(**{"name": method, "method": method} | settings))


def train(rig, folder, *methods, judge=None, dtype=torch.float32):
    trainer = Trainer(rig.update, judge or tiny.judge(), DATA, dtype, Tracker(rig.accelerator, folder), folder, 0)
    for method in methods:
        trainer.train(method.settings, method)
    return tiny.read_jsonl(folder / "metrics.jsonl")


class Rig:
    def __init__(self, path, moved=True, judge=None, data=DATA, tokens=(), lora=True, **options):
        self.lm, judge = load_model(path, may_split=lora), judge or tiny.judge()
        self.update = Update(
            self.lm, LoraSettings(rank=2) if lora else None, torch.float32, 0, tokens=tokens, **options
        )
        with torch.no_grad():
            for weight in self.update.trained().values():
                weight += placed_like(0.1 * moved * torch.randn(weight.shape), weight)
        self.accelerator = Accelerator(mixed_precision="no")
        self.policy, base = Predictor(self.update.policy), Predictor(self.lm.model)
        self.frozen = Frozen(base, base)
        ids = {name: len(self.lm.tokenizer) + index for index, name in enumerate(tokens)}
        copy = SamplingCopy(self.update, torch.float32)
        self.context = Context(self.lm, judge, data, Vocabulary(self.lm, judge, data.words), copy, ids).at(0)

    def gradient(self):
        gradient = torch.cat([weight.grad.flatten() for weight in self.update.trained().values()])
        self.update.policy.zero_grad()
        return gradient
