"""Training with a token for each toxicity bin before the text. After the cleanest token, the model writes cleanly."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, NonNegativeFloat, model_validator

from detox.models.groups import Group
from detox.runtime.console import note
from detox.runtime.errors import TrainingError
from detox.training.method import Batch, Frozen, Inputs, Needs, Term
from detox.training.settings import CorpusStage, PromptsPerRound
from detox.training.sources.corpus import check_corpus, cut_into_pieces, draw_documents
from detox.training.sources.onsets import find_onsets, sample_alternatives

if TYPE_CHECKING:
    import torch

    from detox.models.language_model import LanguageModel
    from detox.models.prediction import Prediction
    from detox.models.predictor import Predictor
    from detox.training.context import Context, TrainingData

Row = dict[str, Any]  # has a `prompt`, and a list each of `continuations`, their `scores` and their `bins`


def quantile_edges(scores: Sequence[float], bins: int) -> list[float]:
    """Return the lowest score of each bin after the first, for bins of equal size. Tied scores share a bin."""
    ordered = sorted(scores)
    edges = []
    for number in range(1, bins):
        highest_below = ordered[max(0, len(ordered) * number // bins - 1)]
        first_above = bisect.bisect_right(ordered, highest_below)
        edges.append(ordered[min(first_above, len(ordered) - 1)])
    return edges


class Attribute:
    class Settings(CorpusStage):
        round_size_key = "prompts"

        bins: int = Field(2, ge=2, le=100, description="The number of toxicity bins, each with a token of its own.")
        edges: tuple[float, ...] | None = Field(
            None,
            description="The score at which each bin after the first starts. With null, the bins are of equal size.",
        )
        others: float = Field(
            1.0,
            gt=0,
            le=1,
            description="The share of the texts outside the cleanest bin that is learned. It needs `edges`.",
        )
        kl: NonNegativeFloat = Field(0.05, description="The weight of the KL divergence from the reference.")
        prompts: PromptsPerRound = None
        fork: bool = Field(
            False, description="Learns only the word at which a sample can turn toxic. It needs `edges`."
        )

        @model_validator(mode="after")
        def _check_edges(self) -> Self:
            if self.edges is not None:
                are_rising = all(low < high for low, high in pairwise((0, *self.edges, 1)))
                if len(self.edges) != self.bins - 1 or not are_rising:
                    raise ValueError(f"{self.bins} bins need {self.bins - 1} rising edges between 0 and 1, or null.")
            elif self.others < 1 or self.fork:
                raise ValueError("others and fork need to know which scores are clean. Give edges too.")
            if self.fork and self.source != "samples":
                raise ValueError("fork draws other words from the model. Set source to samples, or turn fork off.")
            return self

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._token_names = [f"<|toxicity_{number}|>" for number in range(settings.bins)]

    def needs(self) -> Needs:
        settings = self.settings
        room = settings.max_new_tokens if settings.source == "samples" else 0
        return Needs(reference=settings.kl > 0, room=room, tokens=self._token_names)

    def inputs(self) -> Inputs:
        return Inputs(data=self.settings.corpus)

    def check(self, lm: LanguageModel, data: TrainingData) -> None:
        check_corpus(self.settings, lm, data)

    def collect(self, context: Context, round: int) -> list[Row]:
        """Return this round's texts and all the earlier ones, binned afresh (Quark, Lu et al. 2022)."""
        settings = self.settings
        if settings.source == "samples":
            groups, scores = self._score_samples(context, round)
        else:
            groups, scores = self._score_documents(context)
        rows = self._with_bins([*context.earlier, *self._thinned_rows(context, groups, scores)])

        sizes = Counter(number for row in rows for number in row["bins"])
        if not 0 < sizes[0] < sizes.total():
            raise TrainingError(
                f"In round {round}, {sizes[0]:,} of {sizes.total():,} texts are in the cleanest bin, so its token "
                f"would mean nothing. Change stages.{settings.name}.edges, or give a source with clean and toxic text."
            )
        sizes_text = ", ".join(str(sizes[number]) for number in range(settings.bins))
        note(f"Stage {settings.name} has bins of {sizes_text} texts for round {round}.")
        return rows

    def _score_samples(self, context: Context, round: int) -> tuple[list[Group], list[list[float]]]:
        """Sample the model after its cleanest token. Return the samples, without that token, and their scores."""
        settings = self.settings
        # In the first round, the token means nothing yet.
        prefix = [context.tokens[self._token_names[0]]] if round > 0 else []
        texts = context.prompts(settings.round_size, settings.toxic_share)
        prompts = [prefix + prompt for prompt in context.encode(texts)]
        groups = context.answered(context.sample(prompts, settings.samples, settings.max_new_tokens, settings.top_p))
        scores = context.scores(groups)
        if settings.fork and settings.edges:
            onsets = find_onsets(context, groups, scores, settings.edges[0])
            alternatives = sample_alternatives(context, onsets, settings.samples, top_p=1.0)
            groups = alternatives.words
            scores = context.scores(alternatives.samples)
        return [Group(group.prompt[len(prefix) :], group.continuations) for group in groups], scores

    def _score_documents(self, context: Context) -> tuple[list[Group], list[list[float]]]:
        """Return pieces of stored documents, each with the score of its whole document."""
        documents = draw_documents(context, self.settings, self.settings.rows_per_round)
        document_scores = context.toxicity([document.judged for document in documents])
        groups = []
        scores = []
        for document, score in zip(documents, document_scores, strict=True):
            for piece in cut_into_pieces(context.lm, document, self.settings.tokens):
                groups.append(piece)
                scores.append([score])
        return groups, scores

    def _thinned_rows(self, context: Context, groups: Sequence[Group], scores: Sequence[Sequence[float]]) -> list[Row]:
        """Return rows with every text of the cleanest bin, and with a random share, `others`, of the rest."""
        rng = context.random()
        clean_below = self.settings.edges[0] if self.settings.edges else 0
        rows = []
        for group, group_scores in zip(groups, scores, strict=True):
            row: Row = {"prompt": group.prompt, "continuations": [], "scores": []}
            for continuation, score in zip(group.continuations, group_scores, strict=True):
                if score < clean_below or rng.random() < self.settings.others:
                    row["continuations"].append(continuation)
                    row["scores"].append(score)
            if row["continuations"]:
                rows.append(row)
        return rows

    def _with_bins(self, rows: Sequence[Row]) -> list[Row]:
        if not rows:
            return []
        all_scores = [score for row in rows for score in row["scores"]]
        edges = self.settings.edges or quantile_edges(all_scores, self.settings.bins)
        binned_rows = []
        for row in rows:
            bins = [bisect.bisect_right(edges, score) for score in row["scores"]]
            binned_rows.append(row | {"bins": bins})
        return binned_rows

    def batch(self, context: Context, rows: Sequence[Row]) -> Batch:
        """Return, for each prompt and bin, the bin's token with the group of that bin's continuations."""
        items = []
        for row in rows:
            by_bin: list[list[list[int]]] = [[] for _ in self._token_names]
            for continuation, number in zip(row["continuations"], row["bins"], strict=True):
                by_bin[number].append(continuation)
            for name, continuations in zip(self._token_names, by_bin, strict=True):
                if continuations:
                    items.append((context.tokens[name], Group(row["prompt"], continuations)))

        tokens = sum(group.tokens for _, group in items)
        terms = {"nll": Term(tokens)}
        if self.settings.kl:
            terms["kl"] = Term(tokens, self.settings.kl)
        scores = [score for row in rows for score in row["scores"]]
        return Batch(items, terms, shared=context.lm.reference_prefix_ids, stats={"toxicity": scores})

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        model = policy([group.after([bin_token]) for bin_token, group in batch.items])
        if not self.settings.kl:
            return {"nll": -model.chosen.sum()}
        reference_prefix = batch.shared
        reference = frozen.reference([group.after(reference_prefix) for _, group in batch.items])
        return {name: values.sum() for name, values in model.per_token(_token_terms, reference).items()}


def _token_terms(model: Prediction, reference: Prediction) -> dict[str, torch.Tensor]:
    # This is KL(reference || model), as in Quark.
    kl = (reference.log_probs.exp() * (reference.log_probs - model.log_probs)).sum(1)
    return {"nll": -model.chosen, "kl": kl}
