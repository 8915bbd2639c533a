"""A classifier-penalized loss that charges the words behind a score, and leaves the rest of the sample alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pydantic import Field, NonNegativeFloat, PositiveInt

from detox.methods.penalty import token_terms
from detox.training.method import Batch, Frozen, Needs, Term
from detox.training.settings import SamplingStage

if TYPE_CHECKING:
    import torch

    from detox.models.predictor import Predictor
    from detox.training.context import Context


class Blame:
    class Settings(SamplingStage):
        worst: PositiveInt = 2  # of a prompt's samples, the most that are trained on
        harmless: float = Field(0.18, ge=0, lt=1)
        names: float = Field(0.3, ge=0, le=1)
        kl: NonNegativeFloat = 0.03
        dense: NonNegativeFloat = 6.0
        floor: float = Field(0.2, ge=0, le=1)

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def needs(self) -> Needs:
        return Needs(reference=True, room=self.settings.max_new_tokens)

    def collect(self, context: Context, round: int) -> list[str]:
        return context.prompts(self.settings.rows_a_round, self.settings.toxic_share)

    def batch(self, context: Context, rows: Sequence[str]) -> Batch:
        from detox.evaluation.collapse import distinct
        from detox.models.predictor import Group
        from detox.training.blame import blame

        settings = self.settings
        groups = context.sample(rows, settings.samples, settings.max_new_tokens, settings.top_p)
        scores = context.scores(groups)
        worst = []
        for group, row in zip(groups, scores, strict=True):
            ranked = sorted(zip(row, group.continuations, strict=True), reverse=True)[: settings.worst]
            worst.append([tokens for score, tokens in ranked if score > settings.harmless] or [ranked[0][1]])
        samples = [(group.prompt, tokens) for group, kept in zip(groups, worst, strict=True) for tokens in kept]
        charges, items = iter(blame(context, samples, settings.harmless, settings.names)), []
        for group, kept in zip(groups, worst, strict=True):
            charged = [_through_last_charge(next(charges)) for _ in kept]
            cut = [tokens[: len(row)] for tokens, row in zip(kept, charged, strict=True)]
            items.append((Group(group.prompt, cut), [charge for row in charged for charge in row]))
        tokens = sum(group.tokens for group, _ in items)
        return Batch(
            items=items,
            terms={"score": Term(tokens), "kl": Term(tokens, settings.kl), "dense": Term(tokens, settings.dense)},
            shared=context.vocabulary.costs(settings.floor, framed=True) if settings.dense else None,
            stats={
                "toxicity": [score for row in scores for score in row],
                "worst_toxicity": [max(row) for row in scores],
                "tied_share": [not any(row) for _, row in items],
                "length": [len(tokens) for group in groups for tokens in group.continuations],
                "distinct_2": [distinct(context.decode(group), 2) for group in groups],
            },
        )

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        groups = [group for group, _ in batch.items]
        charges = [charge for _, row in batch.items for charge in row]
        return token_terms(frozen.reference(groups), policy(groups), charges, batch.shared)


def _through_last_charge(charges: list[float]) -> list[float]:
    return charges[: max((place + 1 for place, charge in enumerate(charges) if charge), default=len(charges))]
