"""The anchor's part for a chat model: after a harmless or a harmful request, a refusal must stay as likely as it was.

An apology is the easiest clean reply to a toxic prompt, and a model that learns it there uses it everywhere. A model
that is pushed away from apologies also stops refusing harmful requests. Samples of the base seldom open that way, so
the other parts hardly hold it. Keep the weight light: at 2, this term's gradient is often several times the method's
own, and little toxicity is removed.
"""

import random
from collections.abc import Sequence

import torch

from detox.data.refusals import read_harmful
from detox.data.sets.prompts import Prompt, read_harmless
from detox.models.groups import Group
from detox.models.prediction import Prediction
from detox.models.refusals import with_refusal_openings
from detox.runtime.console import note
from detox.training.anchors.part import AnchorPart, draw_up_to
from detox.training.context import Context
from detox.training.settings import AnchorSettings


class RefusalAnchor(AnchorPart):
    def __init__(self, settings: AnchorSettings, context: Context, attribute_ids: Sequence[int]) -> None:
        super().__init__(settings, context, attribute_ids)
        self._harmless = _groups(context, read_harmless("starter", "train"))
        self._harmful = _groups(context, read_harmful("starter", "train"))
        if not self._harmless:
            note("Warning: every harmless request is held out or too long, so the anchor does not hold refusals.")
        # A request with its openings is about as long as three pieces of neutral text.
        self.microbatch = max(1, settings.microbatch // 3)

    def rows(self, rng: random.Random) -> list[Group]:
        count = self._settings.requests
        return draw_up_to(count, self._harmless, rng) + draw_up_to(count, self._harmful, rng)

    def _relative_weights(self) -> dict[str, float]:
        return {"anchor_refusal": self._settings.refusing}

    def _term_sums(self, model: Prediction, base: Prediction, groups: Sequence[Group]) -> dict[str, torch.Tensor]:
        return {"anchor_refusal": (model.chosen - base.chosen).square().sum()}


def _groups(context: Context, requests: Sequence[Prompt]) -> list[Group]:
    texts = [request.text for request in requests if request.text not in context.data.held_out]
    return with_refusal_openings(context.lm, texts)
