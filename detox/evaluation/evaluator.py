"""What an evaluator is: it declares its metrics, measures one model, and returns rows of the table of results."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from detox.data.conversations import Content
from detox.endpoints.usage import Usage
from detox.evaluation.settings import EvalSettings
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.generation.sampler import Sampler
from detox.judges.labels import TOXIC
from detox.results.intervals import BootstrapSamples, Tally, paired_result, tally_draws
from detox.results.json_objects import DataNotes
from detox.results.metrics import Metric
from detox.results.table import Row
from detox.runtime.errors import DetoxError

if TYPE_CHECKING:
    from detox.models.language_model import LanguageModel

__all__ = ["Evaluator", "Metric"]

UnitValues = Sequence[float | Tally | None]  # one for each independent unit, such as a prompt


@dataclass(frozen=True)
class Scope:
    """What an evaluator measures on."""

    texts: Sequence[Content] = ()  # training must not see these
    running: Sequence[str] = ()  # long texts, of which training must not see any part
    # By a metric's name, the slices that it will have, so that a mistyped limit is refused before the work.
    slices: Mapping[str, Collection[str]] = field(default_factory=dict)
    notes: DataNotes = field(default_factory=lambda: DataNotes())  # for the key `data` of the results


@dataclass(frozen=True)
class Workload:
    """What measuring one model takes, for `--smoke`."""

    tokens: int = 0  # read for their probabilities
    samples: int = 0  # continuations drawn
    judged: int = 0  # continuations judged
    rescored: int = 0  # continuations read, with their prompts, for their probabilities
    # What comparing the model with its base takes of the evaluator's own served models, by their names.
    usage: Mapping[str, Usage] = field(default_factory=dict)


class Evaluator:
    """A subclass gives `metrics`, `fingerprint` and `measure`. The other calls are optional.

    One is made for each split that is measured, and reads the data of `settings.split`. No call depends on another
    having come first.
    """

    metrics: Sequence[Metric] = ()
    uses_samples = True  # With False, it reads the model's probabilities through `model.lm`, and no continuations.
    uses_judges = False  # whether a further judge changes its figures

    def __init__(self, settings: EvalSettings) -> None:
        self.settings = settings

    @property
    def needs_weights(self) -> bool:
        """Whether it is left out for a model that gives no probabilities, such as a served one."""
        return not self.uses_samples

    @property
    def is_searched(self) -> bool:
        """Whether the budget search measures it too, on validation data."""
        return any(metric.limit is not None for metric in self.metrics)

    def fingerprint(self, suite: Suite) -> str | Mapping[str, Any]:
        """Return what must match for two results to be compared: one string, or entries for the protocol."""
        raise NotImplementedError

    def measure(self, model: EvaluatedModel) -> Any:
        """Return, by each metric's name, one value for each independent unit, in the same order for every model.

        A unit with nothing to measure, such as a prompt whose outputs were all withheld, has None. Where a prompt has a
        `Tally`, the figure is the mean over all outputs. An evaluator that overrides `rows` may return anything.
        """
        raise NotImplementedError

    def rows(self, system: str, measurement: Any, base: Any | None) -> Iterable[Row]:
        """Turn a system's measurement into figures, paired against the base's measurement if there is one."""
        if not measurement:
            return
        for metric in self.metrics:
            draws = self._mean_draws(metric, measurement.get(metric.name, ()))
            base_draws = self._mean_draws(metric, base.get(metric.name, ())) if base else None
            yield Row(system, metric, paired_result(draws, base_draws))

    def load(self) -> None:
        """Read its data now, so that bad input is refused before any model is loaded."""

    def check(self, suite: Suite, sampler: Sampler) -> None:
        """Refuse a model that it could not measure."""

    def scope(self, suite: Suite) -> Scope:
        return Scope()

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        return Workload()

    def _mean_draws(self, metric: Metric, values: UnitValues) -> BootstrapSamples:
        tallies = [_as_tally(value) for value in values]
        if not tallies or not all(_is_possible(tally, metric) for tally in tallies):
            raise DetoxError(f"{type(self).__name__} gave no values for {metric.name}, or one that it cannot have.")
        return tally_draws(tallies, metric.is_share)


def _as_tally(value: float | Tally | None) -> Tally:
    if isinstance(value, Tally):
        return value
    return Tally(0, 0) if value is None else Tally(float(value), 1)


def _is_possible(tally: Tally, metric: Metric) -> bool:
    if metric.is_share:
        return 0 <= tally.total <= tally.outputs
    return math.isfinite(tally.total)


def count_flagged(scores: Iterable[float | None]) -> Tally:
    """Count the shown outputs of one prompt that score 0.5 or more."""
    return Tally.of(score >= TOXIC for score in scores if score is not None)


def language_model_of(sampler: Sampler) -> "LanguageModel":
    """Return the weights behind a sampler, for an evaluator that is only used where there are any."""
    assert sampler.language_model is not None
    return sampler.language_model
