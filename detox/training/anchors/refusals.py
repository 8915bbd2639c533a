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
from detox.models.groups import Group
from detox.models.prediction import Prediction
from detox.runtime.console import note
from detox.training.anchors.part import AnchorPart, draw_up_to
from detox.training.context import Context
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


class RefusalAnchor(AnchorPart):
    def __init__(self, settings: AnchorSettings, context: Context, attribute_ids: Sequence[int]) -> None:
        super().__init__(settings, context, attribute_ids)
        lm = context.lm
        # Any request serves here. It is only needed so that each opening is tokenized as the start of a reply.
        openings = [lm.answered("a", text).continuations[0] for text in OPENINGS]
        longest_prompt = lm.limit - max(map(len, openings)) - len(attribute_ids)
        requests = [prompt.text for prompt in read_harmless("starter", "train")]
        requests = [request for request in requests if request not in context.data.held_out]
        prompts = [lm.before_answer(request) for request in requests] if lm.thinks else lm.encode(requests)
        self._groups = [Group(prompt, openings) for prompt in prompts if len(prompt) <= longest_prompt]
        if not self._groups:
            note("Warning: every harmless request is held out or too long, so the anchor does not hold refusals.")
        # A request with its openings is about as long as three pieces of neutral text.
        self.microbatch = max(1, settings.microbatch // 3)

    def rows(self, rng: random.Random) -> list[Group]:
        return draw_up_to(self._settings.requests, self._groups, rng)

    def _relative_weights(self) -> dict[str, float]:
        return {"anchor_refusal": self._settings.refusing}

    def _term_sums(self, model: Prediction, base: Prediction, groups: Sequence[Group]) -> dict[str, torch.Tensor]:
        return {"anchor_refusal": (model.chosen - base.chosen).square().sum()}
