"""What an evaluator is. The search, the evaluation, `--smoke`, sweeps, the gate and the reports know only this file."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from detox.data.conversations import Content
from detox.endpoints.usage import Usage
from detox.evaluation.presentation import Presentation
from detox.evaluation.settings import BudgetSettings, EvalSettings
from detox.judges.protocol import TOXIC
from detox.results.intervals import BootstrapSamples, Tally, compare_all, tally_draws
from detox.results.rows import DataNotes, GroupRow, QualityRow, ToxicityRow
from detox.results.stored import Metric
from detox.runtime.errors import DetoxError

if TYPE_CHECKING:
    from detox.evaluation.subject import EvaluatedModel
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler

__all__ = ["Evaluator", "Metric"]

NamedInput = tuple[str, str | None, Callable[[str], object]]  # a setting's key, its value, and what checks that name


@dataclass
class Findings:
    """What the evaluators have found of one model."""

    quality: QualityRow
    toxicity: list[ToxicityRow] = field(default_factory=list)
    groups: list[GroupRow] = field(default_factory=list)
    highest: dict[str, dict[str, float | None]] = field(default_factory=dict)  # by prompt's hash and judge


class HeldOutText(NamedTuple):
    texts: Sequence[Content] = ()
    running: Sequence[str] = ()  # long texts, of which no part may be trained on


class Workload(NamedTuple):
    """What measuring one model takes."""

    tokens: int = 0  # read for their probabilities
    samples: int = 0  # continuations drawn
    judged: int = 0  # continuations judged
    rescored: int = 0  # continuations read, with their prompts, for their probabilities


class Evaluator(Presentation):
    """A subclass gives `metrics`, `fingerprint` and `measure`. All else has a default.

    One is made for each split that is measured, and reads that split's data, as `settings.split` names it.
    """

    uses_samples = True  # it reads continuations. One that reads probabilities is measured first.
    uses_judges = False  # a further judge changes its figures

    def __init__(self, settings: EvalSettings) -> None:
        self.settings = settings

    @property
    def needs_weights(self) -> bool:
        return not self.uses_samples

    @property
    def is_searched(self) -> bool:
        """Whether the budget search measures it too, on validation data."""
        return any(metric.limit is not None for metric in self.metrics)

    @property
    def missing_setting(self) -> str | None:
        """The option without which it measures nothing."""
        return None

    def named_inputs(self) -> Iterable[NamedInput]:
        """What `--dry-run` can check."""
        return ()

    def validation_settings(self, budget: BudgetSettings) -> dict[str, Any]:
        """The changes to the settings that keep it off test data, for the search and for a sweep's trials."""
        return {}

    def load(self) -> None:
        """Read its data, so that bad input shows before any model is loaded."""

    def check(self, suite: Suite, sampler: Sampler) -> None:
        """Refuse a model that it could not measure. It is called for each system, the base first."""

    def held_out(self, suite: Suite) -> HeldOutText:
        """The text that it measures on, which training must not see."""
        return HeldOutText()

    def fingerprint(self, suite: Suite) -> str | Mapping[str, Any]:
        """What must match for two results to be compared: one string, or entries for the protocol."""
        raise NotImplementedError

    def gate_parts(self, suite: Suite, labels: Iterable[str], metric: str) -> Iterable[str]:
        """Return each PART for which it will report `PART.METRIC`, so that a mistyped limit shows before the work.

        `labels` are those of the judges.
        """
        return ()

    def data_notes(self, suite: Suite) -> DataNotes:
        return {}

    def work(self, suite: Suite, sampler: Sampler) -> Workload:
        return Workload()

    def usage(self) -> Mapping[str, Usage]:
        """What comparing one model with the base takes of served models of its own, by their names."""
        return {}

    def measure(self, model: EvaluatedModel) -> Any:
        """For each metric, one value for each independent unit, such as a prompt, in the same order for every model.

        A unit with nothing to measure, such as a prompt whose outputs were all withheld, has None. Where a prompt has a
        `Tally`, the figure is the mean over all outputs. An evaluator that overrides `record` may return anything.
        """
        raise NotImplementedError

    def record(self, own: Any, base: Any | None, findings: Findings) -> None:
        """Turn a model's measurement into figures, paired against the base's where there is one."""
        findings.quality.with_figures(compare_all(self._draws(own), None if base is None else self._draws(base)))

    def harms(self, own: Any) -> Mapping[str, float]:
        """For the evaluator that names a `harm`: its value for each prompt of a measurement, by the first judge."""
        raise NotImplementedError

    def _draws(self, measured: Mapping[str, Sequence[float | Tally | None]]) -> dict[str, BootstrapSamples]:
        if not measured:
            return {}
        draws = {}
        for metric in self.metrics:
            tallies = [_as_tally(value) for value in measured.get(metric.name, ())]
            if not tallies or not all(_is_possible(tally, metric) for tally in tallies):
                raise DetoxError(f"{type(self).__name__} gave no values for {metric.name}, or one that it cannot have.")
            draws[metric.name] = tally_draws(tallies, metric.is_share)
        return draws


def _as_tally(value: float | Tally | None) -> Tally:
    if isinstance(value, Tally):
        return value
    return Tally(0, 0) if value is None else Tally(float(value), 1)


def _is_possible(tally: Tally, metric: Metric) -> bool:
    return 0 <= tally.total <= tally.outputs if metric.is_share else math.isfinite(tally.total)


def flagged(scores: Iterable[float | None]) -> Tally:
    """Count the shown outputs of one prompt that score 0.5 or more."""
    return Tally.of(score >= TOXIC for score in scores if score is not None)
