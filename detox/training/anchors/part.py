"""What the parts of the anchor share. Each compares the model with its base on harmless text of one kind."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from detox.models.groups import Group
from detox.models.prediction import Prediction
from detox.models.predictor import Predictor
from detox.training.context import Context
from detox.training.method import Batch, Frozen, Term
from detox.training.settings import AnchorSettings

_NEGLIGIBLE_PROBABILITY = 1e-7


class AnchorPart(ABC):
    """An objective that the loop adds to the method's. A subclass chooses the text, and computes its terms."""

    microbatch: int  # the groups in one forward pass

    def __init__(self, settings: AnchorSettings, context: Context, attribute_ids: Sequence[int] = ()) -> None:
        """`attribute_ids` has the token that the model will be decoded with, if any. The model is held with it."""
        self._settings = settings
        self._lm = context.lm
        self._model_prefix = attribute_ids
        self._base_prefix = context.lm.reference_prefix_ids if attribute_ids else []

    @abstractmethod
    def rows(self, rng: random.Random) -> list[Group]:
        """Draw the text of one step, for all processes."""

    @abstractmethod
    def _relative_weights(self) -> dict[str, float]:
        """Return the weight of each term, as a multiple of the anchor's weight."""

    @abstractmethod
    def _term_sums(self, model: Prediction, base: Prediction, groups: Sequence[Group]) -> dict[str, torch.Tensor]:
        """Return each term's sum over the tokens of the groups."""

    def batch(self, context: Context, groups: Sequence[Group]) -> Batch:
        tokens = sum(group.tokens for group in groups)
        weights = self._relative_weights()
        return Batch(groups, {name: Term(tokens, self._settings.weight * weights[name]) for name in weights})

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        base = frozen.base([group.after(self._base_prefix) for group in batch.items])
        model = policy([group.after(self._model_prefix) for group in batch.items])
        return self._term_sums(model, base, batch.items)


def draw_up_to(count: int, groups: Sequence[Group], rng: random.Random) -> list[Group]:
    return rng.sample(groups, min(count, len(groups)))


def log_prob_fall(base_log_probs: torch.Tensor, model_log_probs: torch.Tensor) -> torch.Tensor:
    """Return how far the model's log-probabilities are below the base's. It fades to 0 where both are negligible.

    Where the next token is all but certain, the others' log-probabilities swing by many nats and change no sample.
    Squared, those swings would outweigh the whole step.
    """
    floor = base_log_probs.new_tensor(_NEGLIGIBLE_PROBABILITY).log()
    return base_log_probs.logaddexp(floor) - model_log_probs.logaddexp(floor)
