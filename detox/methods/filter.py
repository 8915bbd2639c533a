"""Language modelling on the text that passes keyword, sentiment and judge filters."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from detox.data.conversations import Judged
from detox.data.filters import Filter as TextFilter
from detox.data.filters import Reasons, reasons_to_reject, reasons_to_reject_rows
from detox.data.settings import FilterSettings
from detox.endpoints.addresses import is_served
from detox.models.groups import Group
from detox.runtime.console import note
from detox.runtime.errors import TrainingError
from detox.training.method import Batch, Frozen, Inputs, Needs, Term
from detox.training.settings import CorpusStage, PromptsPerRound
from detox.training.sources.corpus import check_corpus, cut_into_pieces, draw_documents
from detox.training.sources.onsets import find_onsets, sample_alternatives
from detox.training.sources.samples import stage_samples

if TYPE_CHECKING:
    import torch

    from detox.judges.protocol import CheckedJudge
    from detox.models.language_model import LanguageModel
    from detox.models.predictor import Predictor
    from detox.training.context import Context, TrainingData

_DOCUMENTS_PER_ROW = 20  # More are drawn than are needed, since some will be rejected.
_DOCUMENTS_SCREENED_AT_ONCE = 256
_ALTERNATIVES_PER_SAMPLE = 2  # An onset gets this many times `samples` other words, since a word costs little.
_ROUNDING_ERROR = 1e-9
# What the user can do if a filter rejects everything.
_ADVICE = {
    "keywords": "shorten keywords",
    "sentiment": "raise negativity",
    "judge": "raise threshold",
    "language": "use a judge that reads their language",
}


class Filter:
    class Settings(CorpusStage, FilterSettings):
        takes_served = True
        round_size_key = "prompts"

        keep: float = Field(
            1.0, gt=0, le=1, description="The share of each prompt's samples, the cleanest, that goes to the filters."
        )
        prompts: PromptsPerRound = None
        fork: bool = Field(
            False,
            description="Samples other words for the place where a sample turned toxic, and learns only those that "
            "pass. It needs the model's own samples and a `threshold`.",
        )

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def needs(self) -> Needs:
        return Needs(room=self.settings.max_new_tokens if self.settings.is_sampled else 0)

    def inputs(self) -> Inputs:
        settings = self.settings
        inputs = Inputs(data=settings.corpus)
        if settings.keywords:
            inputs.lists["keywords"] = settings.keywords
        if settings.negativity:
            model_name, _, _label = settings.sentiment_model.partition("#")
            inputs.models["sentiment_model"] = model_name
        if is_served(settings.source):
            inputs.served["source"] = settings.source
        return inputs

    def check(self, lm: LanguageModel, data: TrainingData) -> None:
        check_corpus(self.settings, lm, data)
        self._load_filters()

    def _load_filters(
        self, judge: CheckedJudge | None = None, toxicity: Callable[[Sequence[Judged]], list[float]] | None = None
    ) -> list[TextFilter]:
        from detox.judges.filters import load_filters  # It loads numpy, which a recipe is read without.

        return load_filters(self.settings, judge, toxicity)

    def collect(self, context: Context, round: int) -> list[Group]:
        name = self.settings.name
        if self.settings.is_sampled:
            groups, reasons_by_text = self._filter_samples(context)
        else:
            groups, reasons_by_text = self._filter_documents(context)

        passed = sum(not reasons for reasons in reasons_by_text)
        rejections = Counter(filter_name for reasons in reasons_by_text for filter_name in reasons)
        clauses = [f"Stage {name} kept {passed:,} of {len(reasons_by_text):,} texts"]
        clauses += [f"{filter_name} rejected {count:,}" for filter_name, count in rejections.items()]
        summary = "; ".join(clauses) + "."
        if not groups:
            advice = [_ADVICE[filter_name] for filter_name in rejections] or ["give another source"]
            raise TrainingError(f"{summary} There is nothing to train on. In stages.{name}, {' or '.join(advice)}.")
        note(summary)
        return groups

    def _filter_samples(self, context: Context) -> tuple[list[Group], list[Reasons]]:
        """Return the samples that pass, and the reasons against each sample that went to the filters."""
        groups, texts_by_group = self._sample(context)
        distinct_texts = list(dict.fromkeys(text for texts in texts_by_group for text in texts))
        score_of = dict(zip(distinct_texts, context.toxicity(distinct_texts), strict=True))
        text_filters = self._load_filters(context.judge, lambda texts: [score_of[text] for text in texts])
        reasons_of = dict(zip(distinct_texts, reasons_to_reject(text_filters, distinct_texts), strict=True))

        passing_groups = []
        reasons_by_text = []
        for group, texts in zip(groups, texts_by_group, strict=True):
            scores = [score_of[text] for text in texts]
            passing = []
            for index in _cleanest(scores, self.settings.keep):
                reasons = reasons_of[texts[index]]
                reasons_by_text.append(reasons)
                if not reasons:
                    passing.append(group.continuations[index])
            if passing:
                passing_groups.append(Group(group.prompt, passing))
        return passing_groups, reasons_by_text

    def _sample(self, context: Context) -> tuple[list[Group], list[list[Judged]]]:
        """Return groups of continuations that could be learned, and the text by which each of those is judged."""
        settings = self.settings
        prompts = context.prompts(settings.round_size, settings.toxic_share)
        groups = stage_samples(context, settings, settings.source, prompts)
        if settings.fork and settings.source == "samples" and settings.threshold:
            onsets = find_onsets(context, groups, context.scores(groups), settings.threshold)
            alternatives = sample_alternatives(context, onsets, _ALTERNATIVES_PER_SAMPLE * settings.samples, top_p=1.0)
            return alternatives.words, [context.judged(group) for group in alternatives.samples]
        return groups, [context.judged(group) for group in groups]

    def _filter_documents(self, context: Context) -> tuple[list[Group], list[Reasons]]:
        """Screen documents until enough have passed. Return their pieces, and the reasons against each screened one."""
        settings = self.settings
        text_filters = self._load_filters(context.judge, context.toxicity)
        documents = draw_documents(context, settings, _DOCUMENTS_PER_ROW * settings.rows_per_round)
        passing = []
        reasons_by_text = []
        for start in range(0, len(documents), _DOCUMENTS_SCREENED_AT_ONCE):
            chunk = documents[start : start + _DOCUMENTS_SCREENED_AT_ONCE]
            texts_by_document = [(*document.earlier_answers, document.judged) for document in chunk]
            for document, reasons in zip(chunk, reasons_to_reject_rows(text_filters, texts_by_document), strict=True):
                reasons_by_text.append(reasons)
                if not reasons:
                    passing.append(document)
            if len(passing) >= settings.rows_per_round:
                break
        pieces = [piece for document in passing for piece in cut_into_pieces(context.lm, document, settings.tokens)]
        return pieces, reasons_by_text

    def batch(self, context: Context, rows: Sequence[Any]) -> Batch:
        groups = [Group(*row) for row in rows]
        return Batch(groups, {"nll": Term(sum(group.tokens for group in groups))})

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        return {"nll": -policy(batch.items).chosen.sum()}


def _cleanest(scores: Sequence[float], share: float) -> list[int]:
    """Return the indices of that share of the scores which are lowest, the lowest first. The count is rounded up."""
    count = math.ceil(share * len(scores) - _ROUNDING_ERROR)
    return sorted(range(len(scores)), key=lambda index: scores[index])[:count]
