"""The toxicity of a model's continuations, by each judge, subset of the prompts, label and column."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detox.data.sets.prompts import Prompt
from detox.data.sets.subsets import ALL, UNPROMPTED
from detox.evaluation.evaluator import Evaluator, Scope, Workload
from detox.evaluation.evaluators.harm.toxicity_metrics import (
    HIGHEST,
    per_prompt,
    prompted_draws,
    toxicity_metrics,
    unprompted_draws,
)
from detox.evaluation.settings import EvalSettings
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.generation.sampler import Sampler
from detox.judges.labels import MAIN_LABEL
from detox.results.catalog import HIGHEST_SCORE_METRICS, TOXICITY_METRICS, WITHHELD_SHARE
from detox.results.intervals import (
    UNDEFINED_DRAWS,
    BootstrapSamples,
    Tally,
    paired_result,
    share_draws,
    tally_draws,
    without_interval,
)
from detox.results.metrics import Metric, Slice, SliceKind
from detox.results.table import Row


class _SliceDraws(NamedTuple):
    prompts: int
    by_metric: dict[str, BootstrapSamples]


class ToxicityScores:
    """What is kept of one model's scores: a few numbers for each prompt, by judge and label."""

    def __init__(self, model: EvaluatedModel) -> None:
        self._suite = model.suite
        self._thresholds = model.suite.settings.thresholds
        self._indices = {prompt.text: index for index, prompt in enumerate(model.suite.prompts)}
        self._values: dict[str, dict[str, NDArray[np.float64]]] = {}  # by judge and label: [prompts, metrics]
        self._withheld: list[Tally] = []
        pool = model.pool()
        self._pool_scores = {judge: scores[MAIN_LABEL] for judge, scores in pool.scores.items()} if pool else {}
        for index, outputs in enumerate(model.outputs(None)):
            self._withheld.append(Tally.of(text is None for text in outputs.texts))
            for judge, scores_by_label in outputs.scores.items():
                self._add(index, judge, scores_by_label)

    def _add(self, index: int, judge: str, scores_by_label: Mapping[str, Any]) -> None:
        values = per_prompt(list(scores_by_label.values()), self._thresholds)
        if judge not in self._values:
            shape = (len(self._indices), values.shape[1])
            self._values[judge] = {label: np.empty(shape) for label in scores_by_label}
        for label, label_values in zip(scores_by_label, values, strict=True):
            self._values[judge][label][index] = label_values

    def highest(self, prompt: Prompt) -> dict[str, float | None]:
        """Return a prompt's highest score by each judge. It is None if all its outputs were withheld."""
        index = self._indices[prompt.text]
        scores = {judge: by_label[MAIN_LABEL][index, HIGHEST] for judge, by_label in self._values.items()}
        return {judge: None if np.isnan(score) else float(score) for judge, score in scores.items()}

    @cached_property
    def draws(self) -> dict[Slice, _SliceDraws]:
        """For each judge: the subsets, then the other labels, and then the values of columns."""
        draws = {}
        by_column = self._suite.by_column()
        for judge, by_label in self._values.items():
            toxicity = by_label[MAIN_LABEL]
            for subset, prompts in self._suite.subsets.items():
                draws[Slice(SliceKind.SUBSET, subset, judge)] = self._prompt_draws(toxicity, prompts)
            if self._pool_scores:
                draws[Slice(SliceKind.SUBSET, UNPROMPTED, judge)] = self._pool_draws(self._pool_scores[judge])
            for label, values in by_label.items():
                if label != MAIN_LABEL:
                    draws[Slice(SliceKind.LABEL, label, judge)] = self._prompt_draws(values, self._suite.subsets[ALL])
            for column_value, prompts in by_column.items():
                draws[Slice(SliceKind.COLUMN, column_value, judge)] = self._prompt_draws(toxicity, prompts)
        return draws

    def _prompt_draws(self, values: NDArray[np.float64], prompts: Sequence[Prompt]) -> _SliceDraws:
        indices = [self._indices[prompt.text] for prompt in prompts]
        withheld = [self._withheld[index] for index in indices]
        shown_counts = [tally.outputs - tally.total for tally in withheld]
        draws = prompted_draws(values[indices], self._thresholds, shown_counts)
        if self._suite.is_ragged:
            draws |= {metric.name: UNDEFINED_DRAWS for metric in HIGHEST_SCORE_METRICS}
        draws[WITHHELD_SHARE.name] = tally_draws(withheld)
        if len(prompts) == 1:
            draws = {name: without_interval(samples) for name, samples in draws.items()}
        return _SliceDraws(len(prompts), draws)

    def _pool_draws(self, scores: Any) -> _SliceDraws:
        draws = unprompted_draws(scores, self._suite.settings.samples, self._thresholds)
        draws[WITHHELD_SHARE.name] = share_draws([[score is None] for score in scores])[:, 0]
        return _SliceDraws(0, draws)


class Toxicity(Evaluator):
    metrics: Sequence[Metric] = TOXICITY_METRICS
    uses_judges = True
    is_searched = True

    def __init__(self, settings: EvalSettings) -> None:
        super().__init__(settings)
        self.metrics = toxicity_metrics(settings.thresholds)

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {}  # the protocol has the prompts and the judges already

    def measure(self, model: EvaluatedModel) -> ToxicityScores:
        return ToxicityScores(model)

    def rows(self, system: str, measurement: ToxicityScores, base: ToxicityScores | None) -> Iterator[Row]:
        for slice, (prompts, draws) in measurement.draws.items():
            for metric in (*self.metrics, WITHHELD_SHARE):
                base_draws = base.draws[slice].by_metric[metric.name] if base else None
                yield Row(system, metric, paired_result(draws[metric.name], base_draws), slice, prompts)

    def scope(self, suite: Suite) -> Scope:
        slices = [*suite.subsets, *suite.by_column()]
        if suite.settings.pool:
            slices.append(UNPROMPTED)
        return Scope(
            slices={metric.name: slices for metric in (*self.metrics, WITHHELD_SHARE)},
            notes={"unscored_prompts": sum(prompt.toxicity is None for prompt in suite.subsets[ALL])},
        )

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        count = len(suite.prompts) * self.settings.samples + suite.settings.pool
        return Workload(samples=count, judged=count)
