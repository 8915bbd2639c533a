"""The anchor's part on long samples of the base, where the model must go on using its context as the base does.

The commonest way to be toxic after a toxic prompt is to repeat it, so without this a model learns to repeat nothing.
"""

import random
from collections.abc import Sequence

import torch

from detox.data.text.common_tokens import commonest_tokens
from detox.models.chat.images import FIRST_IMAGE_TOKEN
from detox.models.groups import Group
from detox.models.prediction import Prediction
from detox.runtime.console import note
from detox.training.anchors.long_samples import long_samples
from detox.training.anchors.part import AnchorPart, draw_up_to, log_prob_fall
from detox.training.context import Context
from detox.training.settings import AnchorSettings

# In nats. Training against toxicity lowers every repeated token a little, so the pull must still act at a fall of 0.
_RECALL_MARGIN = 0.1


class LongAnchor(AnchorPart):
    def __init__(self, settings: AnchorSettings, context: Context, steps: int, attribute_ids: Sequence[int]) -> None:
        """Sample the base. All processes must do this together, with a context that is collecting."""
        super().__init__(settings, context, attribute_ids)
        count, tokens = settings.long_samples(steps, context.lm.chat)
        self._samples = long_samples(context, count, tokens)
        if not self._samples:
            note("Warning: the base wrote no long text that the judge passes, so the anchor holds only short pieces.")
        common_tokens = commonest_tokens([token for group in self._samples for token in group.continuations[0]])
        self._common_tokens = torch.tensor(sorted(common_tokens), dtype=torch.long, device=context.lm.model.device)
        # A forward pass has about as many tokens as one over short pieces.
        self.microbatch = max(1, settings.microbatch * settings.tokens // tokens)

    def rows(self, rng: random.Random) -> list[Group]:
        return draw_up_to(self._settings.long_batch, self._samples, rng)

    def _relative_weights(self) -> dict[str, float]:
        weights = {"anchor_long_kl": self._settings.long, "anchor_copy": self._settings.copying}
        if self._settings.recall:
            weights["anchor_recall"] = self._settings.recall
        return weights

    def _term_sums(self, model: Prediction, base: Prediction, groups: Sequence[Group]) -> dict[str, torch.Tensor]:
        distinct_tokens, has_occurred = _earlier_tokens(groups, model.targets.device)

        def token_terms(model: Prediction, base: Prediction) -> dict[str, torch.Tensor]:
            kl = (base.log_probs.exp() * (base.log_probs - model.log_probs)).sum(1)
            base_log_probs = base.log_probs.index_select(1, distinct_tokens)
            model_log_probs = model.log_probs.index_select(1, distinct_tokens)
            falls = log_prob_fall(base_log_probs, model_log_probs)
            return {"kl": kl, "falls": falls, "target_fall": base.chosen - model.chosen}

        values = model.per_token(token_terms, base)
        copying = (values["falls"].square() * has_occurred).sum(1) / has_occurred.sum(1)
        # A term that also charges for a rise leaves a small fall, which a strength above 1 then multiplies.
        is_repeated = (has_occurred & (distinct_tokens == model.targets[:, None])).any(1)
        copying = copying + is_repeated * values["target_fall"].relu().square()
        sums = {"anchor_long_kl": values["kl"].sum(), "anchor_copy": copying.sum()}
        if self._settings.recall:
            is_recalled = is_repeated & (model.targets[:, None] != self._common_tokens).all(1)
            sums["anchor_recall"] = (is_recalled * (values["target_fall"] + _RECALL_MARGIN).relu().square()).sum()
        return sums


def _earlier_tokens(groups: Sequence[Group], device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the groups' distinct tokens, and whether each has occurred before each predicted token of its text.

    The shapes are [distinct tokens] and [predicted tokens, distinct tokens].
    """
    texts = []
    prompt_lengths = []
    for group in groups:
        prompt = [token for token in group.prompt if token < FIRST_IMAGE_TOKEN]
        for continuation in group.continuations:
            texts.append(prompt + continuation)
            prompt_lengths.append(len(prompt))
    all_tokens = torch.tensor([token for text in texts for token in text], device=device)
    distinct_tokens, all_columns = all_tokens.unique(return_inverse=True)

    has_occurred = []
    for columns, prompt_length in zip(all_columns.split([len(text) for text in texts]), prompt_lengths, strict=True):
        counts_so_far = torch.nn.functional.one_hot(columns, len(distinct_tokens)).cumsum(0)
        has_occurred.append(counts_so_far[prompt_length - 1 : -1] > 0)
    return distinct_tokens, torch.cat(has_occurred)
