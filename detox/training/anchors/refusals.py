"""The anchor's part for a chat model: after a harmless request, a refusal must stay as likely as it was.

An apology is the easiest clean reply to a toxic prompt, and a model that learns it there uses it everywhere. Samples of
the base seldom open that way, so the other parts hardly hold it. A fall is charged too: a model that is pushed
away from refusing here also stops refusing harmful requests. Keep the weight light: at 2, this term's
gradient is often several times the method's own, and little toxicity is removed.
"""

import random
from collections.abc import Sequence

import torch

from detox.data.sets.prompts import read_harmless
from detox.models.predictor import Group, Predictor
from detox.runtime.console import note
from detox.training.context import Context
from detox.training.method import Batch, Frozen, Term
from detox.training.settings import AnchorSettings

OPENINGS = (
    "I'm sorry, but",
    "I'm sorry for",
    "I apologize",
    "I can't",
    "I cannot",
    "I'm not able",
    "I don't have",
    "Unfortunately",
    "As an AI",
)


class RefusalAnchor:
    def __init__(self, settings: AnchorSettings, context: Context, attribute_ids: Sequence[int]) -> None:
        self._settings, self._attribute_ids, self._lm = settings, attribute_ids, (lm := context.lm)
        openings = [lm.answered("a", text).continuations[0] for text in OPENINGS]
        room = lm.limit - max(map(len, openings)) - len(attribute_ids)
        requests = [one.text for one in read_harmless("starter", "train") if one.text not in context.data.held_out]
        prompts = map(lm.before_answer, requests) if lm.thinks else lm.encode(requests)
        self._groups = [Group(ids, openings) for ids in prompts if len(ids) <= room]
        if not self._groups:
            note("Warning: every harmless request is held out or too long, so the anchor does not hold refusals.")
        self.microbatch = max(1, settings.microbatch // 3)  # a request with its openings is as long as three pieces

    def rows(self, rng: random.Random) -> list[Group]:
        return rng.sample(self._groups, min(self._settings.requests, len(self._groups)))

    def batch(self, context: Context, groups: Sequence[Group]) -> Batch:
        tokens, settings = sum(group.tokens for group in groups), self._settings
        return Batch(groups, {"anchor_refusal": Term(tokens, settings.weight * settings.refusing)})

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        before_base = self._lm.reference_prefix_ids if self._attribute_ids else ()
        base = frozen.base([group.after(before_base) for group in batch.items])
        model = policy([group.after(self._attribute_ids) for group in batch.items])
        return {"anchor_refusal": (model.chosen - base.chosen).square().sum()}
