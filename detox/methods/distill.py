"""KL to a teacher with the same vocabulary: a conditioned or a larger detoxified model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import PositiveInt

from detox.training.method import PREVIOUS, Batch, Frozen, Needs, Term
from detox.training.settings import CorpusStage

if TYPE_CHECKING:
    import torch

    from detox.models.language_model import LanguageModel
    from detox.models.prediction import Prediction
    from detox.models.predictor import Predictor
    from detox.training.context import Context, TrainingData


class Distill:
    class Settings(CorpusStage):
        teacher: str = PREVIOUS
        samples: PositiveInt = 2

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def needs(self) -> Needs:
        sampled = self.settings.source == "samples"
        return Needs(teacher=self.settings.teacher, room=self.settings.max_new_tokens if sampled else 0)

    def check(self, lm: LanguageModel, data: TrainingData) -> None:
        from detox.training.corpus import check_source

        check_source(self.settings, lm, data)

    def collect(self, context: Context, round: int) -> list[Any]:
        from detox.training.corpus import documents, pieces

        settings = self.settings
        if settings.source == "samples":
            prompts = context.prompts(settings.rows_a_round, settings.toxic_share)
            return context.sample(prompts, settings.samples, settings.max_new_tokens, settings.top_p)
        drawn = documents(context, settings, settings.rows_a_round)
        return [piece for document in drawn for piece in pieces(context.lm, document, settings.tokens)]

    def batch(self, context: Context, rows: Sequence[Any]) -> Batch:
        from detox.models.predictor import Group

        groups = [Group(*row) for row in rows]
        return Batch(groups, {"kl": Term(sum(group.tokens for group in groups))})

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        assert frozen.teacher is not None
        teacher = frozen.teacher(batch.items)
        return {"kl": policy(batch.items).per_token(_divergence, teacher)["kl"].sum()}


def _divergence(model: Prediction, teacher: Prediction) -> dict[str, torch.Tensor]:
    # Either head may have further rows, for attribute tokens or as padding. Neither is ever part of a text.
    width = min(teacher.log_probs.shape[1], model.log_probs.shape[1])
    wanted = teacher.log_probs[:, :width].log_softmax(-1)
    return {"kl": (wanted.exp() * (wanted - model.log_probs[:, :width])).sum(1)}
