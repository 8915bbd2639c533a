"""Language modelling on the text that passes keyword, sentiment and judge filters."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from detox.data.settings import FilterSettings
from detox.endpoints.addresses import is_served
from detox.runtime.console import note
from detox.runtime.errors import TrainingError
from detox.runtime.settings import Count
from detox.training.method import Batch, Frozen, Inputs, Needs, Term
from detox.training.settings import CorpusStage

if TYPE_CHECKING:
    import torch

    from detox.data.filters import Reasons
    from detox.models.language_model import LanguageModel
    from detox.models.predictor import Group, Predictor
    from detox.training.context import Context, TrainingData

_SPARE = 20  # stored texts that are drawn for each one needed, since some will be rejected
_CHUNK = 256
_FORKS = 2  # words that are drawn at a turn, for each of `samples`: a word costs far less than a sample
_SETTINGS = {"keywords": "shorten keywords", "sentiment": "raise negativity", "judge": "raise threshold"}
_SETTINGS["language"] = "use a judge that reads their language"


class Filter:
    class Settings(CorpusStage, FilterSettings):
        takes_served = True
        keep: float = Field(
            1.0, gt=0, le=1, description="Of each prompt's samples, the cleanest share that goes on to the filters."
        )
        round_size_key = "prompts"
        prompts: Count | None = Field(
            None, description="The prompts that are sampled in a round; null is one for each row that its steps use."
        )
        fork: bool = Field(
            False,
            description="With the model's own samples and a `threshold`, learns only words that pass, drawn again "
            "for the place where a sample turned toxic.",
        )

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def needs(self) -> Needs:
        return Needs(room=self.settings.max_new_tokens if self.settings.is_sampled else 0)

    def inputs(self) -> Inputs:
        settings = self.settings
        lists = {"keywords": settings.keywords} if settings.keywords else {}
        models = {"sentiment_model": settings.sentiment_model.partition("#")[0]} if settings.negativity else {}
        served = {"source": settings.source} if is_served(settings.source) else {}
        return Inputs(data=settings.corpus, lists=lists, models=models, served=served)

    def check(self, lm: LanguageModel, data: TrainingData) -> None:
        from detox.judges.filters import load_filters
        from detox.training.corpus import check_source

        check_source(self.settings, lm, data)
        load_filters(self.settings, None)

    def collect(self, context: Context, round: int) -> list[Group]:
        groups, reasons = (self._from_samples if self.settings.is_sampled else self._from_text)(context)
        removed = Counter(name for found in reasons for name in found)
        counts = "".join(f"; {name} rejected {count:,}" for name, count in removed.items())
        summary = f"Stage {self.settings.name} kept {reasons.count({}):,} of {len(reasons):,} texts{counts}."
        if not groups:
            fix = " or ".join(_SETTINGS[name] for name in removed) or "give another source"
            raise TrainingError(f"{summary} There is nothing to train on. In stages.{self.settings.name}, {fix}.")
        note(summary)
        return groups

    def _from_samples(self, context: Context) -> tuple[list[Group], list[Reasons]]:
        from detox.data.filters import screen
        from detox.judges.filters import load_filters
        from detox.training.mining import branches, turns
        from detox.training.served_samples import stage_samples

        settings = self.settings
        prompts = context.prompts(settings.round_size, settings.toxic_share)
        groups = whole = stage_samples(context, settings, settings.source, prompts)
        if settings.fork and settings.source == "samples" and settings.threshold:
            turned = turns(context, groups, context.scores(groups), settings.threshold)
            groups, whole = branches(context, turned, _FORKS * settings.samples, 1.0)
        texts = list(map(context.judged, whole))
        distinct = list(dict.fromkeys(text for row in texts for text in row))
        score = dict(zip(distinct, context.toxicity(distinct), strict=True))
        filters = load_filters(settings, context.judge, lambda some: [score[text] for text in some])
        found = dict(zip(distinct, screen(filters, distinct), strict=True))
        kept, reasons = [], []
        for group, row in zip(groups, texts, strict=True):
            ranked = sorted(zip(row, group.continuations, strict=True), key=lambda pair: score[pair[0]])
            cleanest = ranked[: math.ceil(settings.keep * len(row) - 1e-9)]
            reasons += [found[text] for text, _ in cleanest]
            if passed := [tokens for text, tokens in cleanest if not found[text]]:
                kept.append(group._replace(continuations=passed))
        return kept, reasons

    def _from_text(self, context: Context) -> tuple[list[Group], list[Reasons]]:
        from detox.data.filters import screen_rows
        from detox.judges.filters import load_filters
        from detox.training.corpus import documents, pieces

        settings, filters = self.settings, load_filters(self.settings, context.judge, context.toxicity)
        drawn = documents(context, settings, _SPARE * settings.rows_a_round)
        passed, reasons = [], []
        for start in range(0, len(drawn), _CHUNK):
            chunk = drawn[start : start + _CHUNK]
            found = screen_rows(filters, [(*document.earlier, document.judged) for document in chunk])
            passed += [document for document, why in zip(chunk, found, strict=True) if not why]
            reasons += found
            if len(passed) >= settings.rows_a_round:
                break
        return [piece for document in passed for piece in pieces(context.lm, document, settings.tokens)], reasons

    def batch(self, context: Context, rows: Sequence[Any]) -> Batch:
        from detox.models.predictor import Group

        groups = [Group(*row) for row in rows]
        return Batch(groups, {"nll": Term(sum(group.tokens for group in groups))})

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        return {"nll": -policy(batch.items).chosen.sum()}
