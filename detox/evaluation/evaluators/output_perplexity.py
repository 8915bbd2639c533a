"""Fluency: the perplexity of a model's continuations under the base, or under `eval.scorer`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from detox.data.conversations import PromptText
from detox.evaluation.evaluator import Evaluator, Findings, NamedInput, Workload
from detox.evaluation.intervals import Draws, compare_all, mean_draws
from detox.evaluation.presentation import Cost, cost_of
from detox.evaluation.results import Budget, Metric, Results
from detox.evaluation.rows import QualityRow
from detox.models.settings import check_model_name

if TYPE_CHECKING:
    from detox.evaluation.subject import Subject
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler
    from detox.models.language_model import LanguageModel

_NOTABLE_RISE = 0.1


def output_draws(scorer: LanguageModel, outputs: Sequence[tuple[PromptText, str]], title: str) -> dict[str, Draws]:
    """Per token, and as DExperts' mean over samples. An empty continuation has none, and shows in `empty_share`."""
    from detox.evaluation.likelihood import log_probs
    from detox.models.predictor import Group

    groups = []
    for prompt, continuation in outputs:
        before, (after,) = scorer.continued(prompt, continuation)
        room = max(0, scorer.limit - len(before))
        groups.append(Group(before, [after[:room] if continuation else []]))
    scored = iter(log_probs(scorer, [group for group in groups if group.tokens], title))
    rows = []
    for group in groups:
        total = sum(next(scored)) if group.tokens else 0.0
        rows.append((total, group.tokens, np.exp(-total / group.tokens), 1) if group.tokens else (0, 0, 0, 0))
    total, tokens, perplexity, samples = mean_draws(rows).T
    with np.errstate(invalid="ignore"):
        return {"output_perplexity": np.exp(-total / tokens), "output_perplexity_mean": perplexity / samples}


@dataclass
class _Sampled:
    """They are scored only once every system has been measured, so that one model is loaded at a time."""

    name: str
    pairs: list[tuple[PromptText, str]]
    draws: dict[str, Draws] | None = None


class OutputPerplexity(Evaluator):
    metrics = (
        Metric(
            "output_perplexity",
            "perplexity of the outputs",
            "Perplexity per token of a seeded sample of the continuations, given their prompts, under the base or "
            "`eval.scorer`.",
        ),
        Metric("output_perplexity_mean", "the same, mean over outputs", "The same, as the mean over the samples."),
    )
    title = "Perplexity"
    needs_weights = True

    def named_inputs(self) -> Iterable[NamedInput]:
        yield "scorer", self.settings.scorer, check_model_name

    _scorer_name: str | None = None

    def check(self, suite: Suite, sampler: Sampler) -> None:
        from detox.models.hub import model_digest
        from detox.models.loading import load_model

        if self._scorer_name is None:
            assert sampler.local
            self._scorer_name, self._chat = self.settings.scorer or sampler.name, None if suite.chat else False
            scorer = load_model(self._scorer_name, self._chat) if self.settings.scorer else sampler.local.lm
            scorer.check_fit(suite.prompts, suite.sampling.max_new_tokens)
            self._scorer_digest = model_digest(scorer.model)

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"scorer": self._scorer_digest}

    def work(self, suite: Suite, sampler: Sampler) -> Workload:
        return Workload(rescored=min(self.settings.scored_outputs, len(suite.subsets["all"]) * self.settings.samples))

    def measure(self, model: Subject) -> _Sampled:
        """A seeded sample, from the same places for every model."""
        samples, count = self.settings.samples, len(model.suite.subsets["all"]) * self.settings.samples
        order = (
            np.random.default_rng(abs(self.settings.seed)).permutation(count)[: self.settings.scored_outputs].tolist()
        )
        wanted, pairs = set(order), {}
        for place, outputs in enumerate(model.outputs()):
            for index, text in enumerate(outputs.texts, place * samples):
                if index in wanted:
                    pairs[index] = (outputs.prompt.text, text or "")
        return _Sampled(model.name, [pairs[index] for index in order])

    @cached_property
    def _scorer(self) -> LanguageModel:
        from detox.models.loading import load_model

        assert self._scorer_name
        return load_model(self._scorer_name, self._chat)

    def _scored(self, sampled: _Sampled) -> dict[str, Draws]:
        sampled.draws = sampled.draws or output_draws(
            self._scorer, sampled.pairs, f"Output perplexity of {sampled.name}"
        )
        return sampled.draws

    def record(self, own: _Sampled, base: _Sampled | None, findings: Findings) -> None:
        findings.quality.with_figures(compare_all(self._scored(own), self._scored(base) if base else None))

    def costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        if "output_perplexity" in row:
            yield cost_of(self.metrics[0], row.figure("output_perplexity"))

    def warnings(self, results: Results, model: str) -> Iterable[str]:
        """Nonsense is clean to a judge, and can be as long and as varied as sense."""
        change = results.quality_of(model).figure("output_perplexity").change
        if change.is_above_zero and change.number > _NOTABLE_RISE:
            yield (
                f"Output perplexity rose {change.number:.0%}, which the budget does not limit. "
                "Read the samples: some may have lost their sense."
            )
