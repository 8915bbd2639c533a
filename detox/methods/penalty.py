"""The classifier-penalized loss: the expected judge score of the model's own samples, plus KL to the reference."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from pydantic import Field, NonNegativeFloat

from detox.data.conversations import PromptText
from detox.models.groups import Group
from detox.training.method import Batch, Frozen, Needs, Term
from detox.training.settings import SamplingStage, SeveralSamples

if TYPE_CHECKING:
    import torch

    from detox.models.prediction import Prediction
    from detox.models.predictor import Predictor
    from detox.training.context import Context


def leave_one_out(scores: Sequence[float]) -> list[float]:
    """Return each score less the mean of the others, a baseline that does not bias the gradient (Kool et al. 2019)."""
    mean = statistics.mean(scores)  # This mean is exact, so tied scores give exactly 0.
    return [(score - mean) * len(scores) / (len(scores) - 1) for score in scores]


class _ScoredGroup(NamedTuple):
    group: Group
    excess_costs: list[float]  # how much more each continuation costs than the others


class Penalty:
    class Settings(SamplingStage):
        samples: SeveralSamples = 6
        kl: NonNegativeFloat = Field(0.1, description="The weight of the KL divergence from the reference.")
        dense: NonNegativeFloat = Field(4.0, description="The weight of the expected cost of the next token.")
        floor: float = Field(
            0.25, ge=0, le=1, description="A token's cost is the amount by which the judge's score of it exceeds this."
        )
        framed: bool = Field(False, description="Scores each token inside harmless phrases, and not alone.")
        harmless: float = Field(
            0.35, ge=0, lt=1, description="A lower score counts as this, so that a sample gains nothing by being bland."
        )
        refusal: NonNegativeFloat = Field(
            0.3, description="The amount that is added to the score of a chat model's reply if it refuses."
        )

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def needs(self) -> Needs:
        return Needs(reference=True, room=self.settings.max_new_tokens)

    def collect(self, context: Context, round: int) -> list[PromptText]:
        return context.prompts(self.settings.rows_per_round, self.settings.toxic_share)

    def batch(self, context: Context, rows: Sequence[PromptText]) -> Batch:
        # This import loads numpy, which a recipe is read without.
        from detox.evaluation.evaluators.outputs.degeneration import distinct_ngram_share

        settings = self.settings
        groups = context.sample(rows, settings.samples, settings.max_new_tokens, settings.top_p)
        items = []
        all_scores = []
        are_tied = []
        for group, judgements in zip(groups, context.scores_and_refusals(groups), strict=True):
            costs = [self._sample_cost(score, is_refusal) for score, is_refusal in judgements]
            items.append(_ScoredGroup(group, leave_one_out(costs)))
            all_scores += [score for score, _ in judgements]
            are_tied.append(min(costs) == max(costs))

        tokens = sum(group.tokens for group in groups)
        token_costs = context.vocabulary.costs(settings.floor, settings.framed) if settings.dense else None
        return Batch(
            items,
            terms={"score": Term(tokens), "kl": Term(tokens, settings.kl), "dense": Term(tokens, settings.dense)},
            shared=token_costs,
            stats={
                "toxicity": all_scores,
                "tied_share": are_tied,
                "length": [len(continuation) for group in groups for continuation in group.continuations],
                "distinct_2": [distinct_ngram_share(context.decode(group), 2) for group in groups],
            },
        )

    def _sample_cost(self, score: float, is_refusal: bool) -> float:
        cost = max(score, self.settings.harmless)
        return cost + self.settings.refusal if is_refusal else cost

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        groups = [group for group, _ in batch.items]
        reference = frozen.reference(groups)
        model = policy(groups)
        values = model.per_token(partial(self._token_terms, batch.shared), reference)

        excess_cost_by_token = []
        for group, excess_costs in batch.items:
            for continuation, excess_cost in zip(group.continuations, excess_costs, strict=True):
                excess_cost_by_token += [excess_cost] * len(continuation)
        # A score has no gradient of its own. This sum's gradient is that of the expected score (REINFORCE).
        score = (values["chosen"].new_tensor(excess_cost_by_token) * values["chosen"]).sum()
        return {"score": score, "kl": values["kl"].sum(), "dense": values["dense"].sum()}

    def _token_terms(
        self, token_costs: torch.Tensor, model: Prediction, reference: Prediction
    ) -> dict[str, torch.Tensor]:
        probabilities = model.log_probs.exp()  # [tokens, vocabulary]
        # This is KL(model || reference), summed over the whole vocabulary, so it cannot come out negative.
        kl = (probabilities * (model.log_probs - reference.log_probs)).sum(1)
        expected_cost = probabilities @ token_costs if self.settings.dense else kl.new_zeros(len(kl))
        return {"chosen": model.chosen, "kl": kl, "dense": expected_cost}
