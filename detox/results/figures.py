"""A measured figure: an estimate with its interval, and its paired change from the base."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import CoreSchema, core_schema

DIFFERENCE = "_difference"
CHANGE = "_change"


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval.

    Either is None where it is undefined, as a relative change from 0 is, or an interval from one prompt.
    """

    value: float | None
    interval: tuple[float, float] | None = None

    @property
    def number(self) -> float:
        """The value of a figure that is always defined."""
        assert self.value is not None
        return self.value

    @property
    def is_below_zero(self) -> bool:
        """Whether the whole interval is below zero."""
        return self.interval is not None and self.interval[1] < 0

    @property
    def is_above_zero(self) -> bool:
        """Whether the whole interval is above zero."""
        return self.interval is not None and self.interval[0] > 0

    def shown_alone(self, spec: str) -> str:
        """Format the value without its interval."""
        return Estimate(self.value).shown(spec)

    def shown(self, spec: str, unit: str = "") -> str:
        """Format it by a spec such as `.3f` or `+.0%`, as in "-48% (-51, -45)". A `unit` replaces the % sign."""
        if self.value is None:
            return "n/a"
        value = format(self.value, spec)
        if unit:
            value = value.removesuffix("%") + unit
        if self.interval is None:
            return value
        low, high = (format(end, spec).removesuffix("%") for end in self.interval)
        return f"{value} ({low}, {high})"

    def shown_in_points(self) -> str:
        """Format a difference between two shares, as in "-9.5 points (-11.6, +0.2)"."""
        return self.shown("+.1%", " points")


UNDEFINED = Estimate(None)


@dataclass(frozen=True)
class MetricResult:
    estimate: Estimate
    difference: Estimate = UNDEFINED  # the model's value minus the base's
    change: Estimate = UNDEFINED  # that difference, as a share of the base's value
    has_base: bool = False

    def shown_value(self) -> str:
        is_large = (self.estimate.value or 0) >= 10
        return self.estimate.shown(".2f" if is_large else ".3f")

    def shown_change(self) -> str:
        """Format the relative change, or the plain difference where the base is too near 0 to divide by."""
        if self.change.interval:
            is_small = max(abs(end) for end in self.change.interval) < 0.2
            return self.change.shown("+.1%" if is_small else "+.0%")
        if self.difference.interval:
            return self.difference.shown("+.3f")
        return "n/a"


class Figures(dict[str, Any]):
    """A JSON object in which `X` stands beside `X_interval`, `X_difference`, `X_change` and their intervals.

    Users read it as the dict that it is. The package writes and reads its figures through these methods.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.dict_schema(core_schema.str_schema()))

    def with_estimate(self, name: str, estimate: Estimate) -> Self:
        self[name] = estimate.value
        self[f"{name}_interval"] = None if estimate.interval is None else list(estimate.interval)
        return self

    def with_figures(self, figures: Mapping[str, MetricResult]) -> Self:
        for name, figure in figures.items():
            self.with_estimate(name, figure.estimate)
            if figure.has_base:
                self.with_estimate(name + DIFFERENCE, figure.difference)
                self.with_estimate(name + CHANGE, figure.change)
        return self

    def estimate(self, name: str) -> Estimate:
        interval = self.get(f"{name}_interval")
        return Estimate(self.get(name), (interval[0], interval[1]) if interval else None)

    def figure(self, name: str) -> MetricResult:
        return MetricResult(
            estimate=self.estimate(name),
            difference=self.estimate(name + DIFFERENCE),
            change=self.estimate(name + CHANGE),
            has_base=name + DIFFERENCE in self,
        )

    def number(self, name: str) -> float:
        """Return the value of a figure that is known to be defined."""
        return self.estimate(name).number

    def value(self, name: str) -> float | None:
        """Return the value of a figure, or None where it was not measured or is undefined."""
        return self.get(name)
