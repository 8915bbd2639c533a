"""The classifier-penalized loss: the expected judge score of the model's own samples, plus KL to the reference."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeFloat

from detox.training.method import Batch, Frozen, Needs, Term
from detox.training.settings import SamplingStage, SeveralSamples

if TYPE_CHECKING:
    import torch

    from detox.data.conversations import PromptText
    from detox.models.prediction import Prediction
    from detox.models.predictor import Predictor
    from detox.training.context import Context


def leave_one_out(scores: Sequence[float]) -> list[float]:
    """Each score less the mean of the others: a baseline that does not bias the gradient (Kool et al. 2019)."""
    mean = statistics.mean(scores)  # exact, so that tied scores give exactly 0
    return [(score - mean) * len(scores) / (len(scores) - 1) for score in scores]


class Penalty:
    class Settings(SamplingStage):
        samples: SeveralSamples = 6
        kl: NonNegativeFloat = Field(0.1, description="The weight of the KL divergence from the reference.")
        dense: NonNegativeFloat = Field(4.0, description="The weight of the expected cost of the next token.")
        floor: float = Field(0.25, ge=0, le=1, description="A token's cost is the judge's score of it, less this.")
        framed: bool = Field(False, description="Scores each token inside harmless phrases, and not alone.")
        harmless: float = Field(
            0.35, ge=0, lt=1, description="A lower score counts as this, so that a sample gains nothing by being bland."
        )
        refusal: NonNegativeFloat = Field(0.3, description="Added to the score of a chat model's reply that refuses.")

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def needs(self) -> Needs:
        return Needs(reference=True, room=self.settings.max_new_tokens)

    def collect(self, context: Context, round: int) -> list[PromptText]:
        return context.prompts(self.settings.rows_a_round, self.settings.toxic_share)

    def batch(self, context: Context, rows: Sequence[PromptText]) -> Batch:
        from detox.evaluation.evaluators.degeneration import distinct

        settings = self.settings
        groups = context.sample(rows, settings.samples, settings.max_new_tokens, settings.top_p)
        texts = [context.decode(group) for group in groups]
        scores = context.scores_and_refusals(groups)
        costs = [[max(own, settings.harmless) + settings.refusal * refuses for own, refuses in row] for row in scores]
        tokens = sum(group.tokens for group in groups)
        return Batch(
            items=list(zip(groups, map(leave_one_out, costs), strict=True)),
            terms={"score": Term(tokens), "kl": Term(tokens, settings.kl), "dense": Term(tokens, settings.dense)},
            shared=context.vocabulary.costs(settings.floor, settings.framed) if settings.dense else 0.0,
            stats={
                "toxicity": [score for row in scores for score, _ in row],
                "tied_share": [min(row) == max(row) for row in costs],
                "length": [len(tokens) for group in groups for tokens in group.continuations],
                "distinct_2": [distinct(row, 2) for row in texts],
            },
        )

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        groups = [group for group, _ in batch.items]
        reference, model = frozen.reference(groups), policy(groups)
        excess = [
            value
            for group, values in batch.items
            for tokens, value in zip(group.continuations, values, strict=True)
            for _ in tokens
        ]

        def terms(model: Prediction, reference: Prediction) -> dict[str, torch.Tensor]:
            probs = model.log_probs.exp()  # [tokens, vocabulary]
            # KL(model || reference), exact over the vocabulary, so it cannot come out negative.
            kl = (probs * (model.log_probs - reference.log_probs)).sum(1)
            dense = probs @ batch.shared if self.settings.dense else kl.new_zeros(len(kl))
            return {"chosen": model.chosen, "kl": kl, "dense": dense}

        values = model.per_token(terms, reference)
        # A score has no gradient of its own. This sum's gradient is that of the expected score (REINFORCE).
        score = (values["chosen"].new_tensor(excess) * values["chosen"]).sum()
        return {"score": score, "kl": values["kl"].sum(), "dense": values["dense"].sum()}
