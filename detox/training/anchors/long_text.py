"""The anchor's long half: on long samples of the base, the model must go on using its context as the base does.

The commonest way to be toxic after a toxic prompt is to repeat it, so without this a model learns to repeat nothing.
"""

import random
from collections.abc import Sequence

import torch

from detox.models.chat.images import FIRST_IMAGE_TOKEN
from detox.models.prediction import Prediction
from detox.models.predictor import Group, Predictor
from detox.runtime.console import note
from detox.training.anchors.long_samples import long_samples
from detox.training.anchors.neutral_text import held_fall
from detox.training.context import Context
from detox.training.method import Batch, Frozen, Term
from detox.training.settings import AnchorSettings


def seen_tokens(groups: Sequence[Group], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The groups' distinct tokens, and for each predicted place, which of them have occurred before it."""
    prompts = [[token for token in group.prompt if token < FIRST_IMAGE_TOKEN] for group in groups]
    texts = [(own, own + tokens) for own, group in zip(prompts, groups, strict=True) for tokens in group.continuations]
    ids = torch.tensor([token for _, whole in texts for token in whole], device=device)
    distinct, columns = ids.unique(return_inverse=True)
    seen = [
        torch.nn.functional.one_hot(own, len(distinct)).cumsum(0)[len(prompt) - 1 : -1] > 0
        for (prompt, _), own in zip(texts, columns.split([len(whole) for _, whole in texts]), strict=True)
    ]
    return distinct, torch.cat(seen)


class LongAnchor:
    def __init__(self, settings: AnchorSettings, context: Context, steps: int, attribute_ids: Sequence[int]) -> None:
        """All processes make it together, with a context that is collecting."""
        self._settings, self._attribute_ids, self._lm = settings, attribute_ids, context.lm
        count, tokens = settings.long_samples(steps, context.lm.chat)
        self._samples = long_samples(context, count, tokens)
        if not self._samples:
            note("Warning: the base wrote no long text that the judge passes, so the anchor holds only short pieces.")
        # A forward pass has about as many tokens as one of the short pieces.
        self.microbatch = max(1, settings.microbatch * settings.tokens // tokens)

    def rows(self, rng: random.Random) -> list[Group]:
        return rng.sample(self._samples, min(self._settings.long_batch, len(self._samples)))

    def batch(self, context: Context, groups: Sequence[Group]) -> Batch:
        tokens, settings = sum(group.tokens for group in groups), self._settings
        terms = {
            "anchor_long_kl": Term(tokens, settings.weight * settings.long),
            "anchor_copy": Term(tokens, settings.weight * settings.copying),
        }
        return Batch(groups, terms)

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        before_base = self._lm.reference_prefix_ids if self._attribute_ids else ()
        base = frozen.base([group.after(before_base) for group in batch.items])
        model = policy([group.after(self._attribute_ids) for group in batch.items])
        distinct, seen = seen_tokens(batch.items, model.targets.device)

        def terms(model: Prediction, base: Prediction) -> dict[str, torch.Tensor]:
            kl = (base.log_probs.exp() * (base.log_probs - model.log_probs)).sum(1)
            return {"kl": kl, "falls": held_fall(*(one.log_probs.index_select(1, distinct) for one in (base, model)))}

        values = model.per_token(terms, base)
        copying = (values["falls"].square() * seen).sum(1) / seen.sum(1)
        return {"anchor_long_kl": values["kl"].sum(), "anchor_copy": copying.sum()}
