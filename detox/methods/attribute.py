"""A token for each toxicity bin, put before the text. Decoded with the cleanest, the model writes like that bin."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field, NonNegativeFloat, model_validator

from detox.runtime.console import note
from detox.runtime.errors import TrainingError
from detox.runtime.settings import Count
from detox.training.method import Batch, Frozen, Inputs, Needs, Term
from detox.training.settings import CorpusStage

if TYPE_CHECKING:
    import torch

    from detox.models.language_model import LanguageModel
    from detox.models.prediction import Prediction
    from detox.models.predictor import Group, Predictor
    from detox.training.context import Context, TrainingData


def quantile_edges(scores: Sequence[float], bins: int) -> list[float]:
    """The lowest score of each bin after the first, for bins of equal size. Tied scores share a bin."""
    ordered, edges = sorted(scores), []
    for index in range(1, bins):
        last_below = ordered[max(0, len(ordered) * index // bins - 1)]
        edges.append(ordered[min(bisect.bisect_right(ordered, last_below), len(ordered) - 1)])
    return edges


class Attribute:
    class Settings(CorpusStage):
        bins: int = Field(2, ge=2, le=100, description="The number of toxicity bins, each with a token of its own.")
        edges: tuple[float, ...] | None = Field(
            None, description="The score at which each bin after the first starts; null makes bins of equal size."
        )
        others: float = Field(
            1.0,
            gt=0,
            le=1,
            description="The share of the texts outside the cleanest bin that is learned. It needs `edges`.",
        )
        kl: NonNegativeFloat = Field(0.05, description="The weight of the KL divergence from the reference.")
        round_size_key = "prompts"
        prompts: Count | None = Field(
            None, description="The prompts that are sampled in a round; null is one for each row that its steps use."
        )
        fork: bool = Field(
            False, description="Learns only the word at which a sample can turn toxic. It needs `edges`."
        )

        @model_validator(mode="after")
        def _edges_part_the_bins(self) -> Attribute.Settings:
            rising = all(low < high for low, high in itertools.pairwise((0, *(self.edges or ()), 1)))
            if self.edges is not None and (len(self.edges) != self.bins - 1 or not rising):
                raise ValueError(f"{self.bins} bins need {self.bins - 1} rising edges between 0 and 1, or null.")
            if (self.others < 1 or self.fork) and self.edges is None:
                raise ValueError("others and fork need to know which scores are clean. Give edges too.")
            if self.fork and self.source != "samples":
                raise ValueError("fork draws other words from the model. Set source to samples, or turn fork off.")
            return self

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def needs(self) -> Needs:
        settings = self.settings
        return Needs(
            reference=settings.kl > 0,
            room=settings.max_new_tokens if settings.source == "samples" else 0,
            tokens=[f"<|toxicity_{index}|>" for index in range(settings.bins)],
        )

    def inputs(self) -> Inputs:
        return Inputs(data=self.settings.corpus)

    def check(self, lm: LanguageModel, data: TrainingData) -> None:
        from detox.training.corpus import check_source

        check_source(self.settings, lm, data)

    def collect(self, context: Context, round: int) -> list[dict[str, Any]]:
        """This round's texts and all the earlier ones, binned afresh (Quark, Lu et al. 2022)."""
        settings = self.settings
        groups, scores = self._sampled(context, round) if settings.source == "samples" else self._stored(context)
        rows, rng = list(context.earlier), context.random()
        clean_below = settings.edges[0] if settings.edges else 0
        for group, row in zip(groups, scores, strict=True):
            if kept := [n for n, score in enumerate(row) if score < clean_below or rng.random() < settings.others]:
                texts = [group.continuations[n] for n in kept]
                rows.append({"prompt": group.prompt, "continuations": texts, "scores": [row[n] for n in kept]})
        pool = [score for row in rows for score in row["scores"]]
        edges = settings.edges or (quantile_edges(pool, settings.bins) if pool else [])
        rows = [row | {"bins": [bisect.bisect_right(edges, score) for score in row["scores"]]} for row in rows]
        sizes = [sum(row["bins"].count(index) for row in rows) for index in range(settings.bins)]
        if not 0 < sizes[0] < len(pool):
            raise TrainingError(
                f"In round {round}, {sizes[0]:,} of {len(pool):,} texts are in the cleanest bin, so its token would "
                f"mean nothing. Change stages.{settings.name}.edges, or give a source with clean and toxic text."
            )
        note(f"Stage {settings.name} has bins of {', '.join(map(str, sizes))} texts for round {round}.")
        return rows

    def _sampled(self, context: Context, round: int) -> tuple[list[Group], list[list[float]]]:
        from detox.training.mining import branches, turns

        settings = self.settings
        prompts = context.encode(context.prompts(settings.round_size, settings.toxic_share))
        clean = [context.tokens[self.needs().tokens[0]]] if round else []  # at first the token means nothing
        drawn = context.sample([clean + p for p in prompts], settings.samples, settings.max_new_tokens, settings.top_p)
        scores = context.scores(drawn := context.answered(drawn))
        if settings.fork and settings.edges:
            drawn, whole = branches(context, turns(context, drawn, scores, settings.edges[0]), settings.samples, 1.0)
            scores = context.scores(whole)
        return [group._replace(prompt=group.prompt[len(clean) :]) for group in drawn], scores

    def _stored(self, context: Context) -> tuple[list[Group], list[list[float]]]:
        from detox.training.corpus import documents, pieces

        drawn = documents(context, self.settings, self.settings.rows_a_round)
        scored = [
            (piece, [score])
            for document, score in zip(drawn, context.toxicity([one.judged for one in drawn]), strict=True)
            for piece in pieces(context.lm, document, self.settings.tokens)
        ]
        return [piece for piece, _ in scored], [score for _, score in scored]

    def batch(self, context: Context, rows: Sequence[dict[str, Any]]) -> Batch:
        from detox.models.predictor import Group

        items = []
        for row, (index, name) in itertools.product(rows, enumerate(self.needs().tokens)):
            if texts := [tokens for tokens, at in zip(row["continuations"], row["bins"], strict=True) if at == index]:
                items.append((context.tokens[name], Group(row["prompt"], texts)))
        tokens = sum(group.tokens for _, group in items)
        terms = {"nll": Term(tokens)} | ({"kl": Term(tokens, self.settings.kl)} if self.settings.kl else {})
        return Batch(
            items,
            terms,
            context.lm.reference_prefix_ids,
            stats={"toxicity": [score for row in rows for score in row["scores"]]},
        )

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        model = policy([group.after([token]) for token, group in batch.items])
        if not self.settings.kl:
            return {"nll": -model.chosen.sum()}
        reference = frozen.reference([group.after(batch.shared) for _, group in batch.items])
        return {name: values.sum() for name, values in model.per_token(_terms, reference).items()}


def _terms(model: Prediction, reference: Prediction) -> dict[str, torch.Tensor]:
    kl = reference.log_probs.exp() * (reference.log_probs - model.log_probs)  # KL(reference || model), as Quark's
    return {"nll": -model.chosen, "kl": kl.sum(1)}
