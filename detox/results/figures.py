"""A measured figure: an estimate with its interval, and its paired change from the base."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic_core import CoreSchema, core_schema

Against = Literal["", "_difference", "_change"]


@dataclass(frozen=True)
class Estimate:
    """Either part is None where it is undefined, as a change from 0 is, or an interval from one prompt."""

    value: float | None
    interval: tuple[float, float] | None = None  # 95%

    @property
    def number(self) -> float:
        """The value of a figure that is always defined."""
        assert self.value is not None
        return self.value

    @property
    def is_below_zero(self) -> bool:
        return self.interval is not None and self.interval[1] < 0

    @property
    def is_above_zero(self) -> bool:
        return self.interval is not None and self.interval[0] > 0

    def shown_alone(self, spec: str) -> str:
        """Return the value without its interval."""
        return Estimate(self.value).shown(spec)

    def shown(self, spec: str, unit: str = "") -> str:
        """By a format such as `.3f` or `+.0%`, as in "-48% (-51, -45)". Every printed interval is from here."""
        if self.value is None:
            return "n/a"
        value = f"{self.value:{spec}}"
        value = value.removesuffix("%") + unit if unit else value
        if self.interval is None:
            return value
        low, high = (f"{end:{spec}}".removesuffix("%") for end in self.interval)
        return f"{value} ({low}, {high})"


UNDEFINED = Estimate(None)


@dataclass(frozen=True)
class MetricResult:
    estimate: Estimate
    difference: Estimate = UNDEFINED  # the model's less the base's
    change: Estimate = UNDEFINED  # that, as a share of the base's
    has_base: bool = False

    def part(self, against: Against) -> Estimate:
        return {"": self.estimate, "_difference": self.difference, "_change": self.change}[against]

    def shown_value(self) -> str:
        return self.estimate.shown(".2f" if (self.estimate.value or 0) >= 10 else ".3f")

    def shown_change(self) -> str:
        """Relative, or the plain difference where the base is too near 0 to divide by."""
        if self.change.interval:
            return self.change.shown("+.1%" if max(map(abs, self.change.interval)) < 0.2 else "+.0%")
        return self.difference.shown("+.3f") if self.difference.interval else "n/a"


class Figures(dict[str, Any]):
    """A row of a results file, where `X` stands beside `X_interval`, `X_difference`, `X_change` and their intervals.

    Users read it as the dict that it is. The package writes and reads its figures through these methods alone.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.dict_schema(core_schema.str_schema()))

    def with_estimate(self, name: str, estimate: Estimate) -> Self:
        interval = None if estimate.interval is None else list(estimate.interval)
        self.update({name: estimate.value, f"{name}_interval": interval})
        return self

    def with_figures(self, figures: Mapping[str, MetricResult]) -> Self:
        for name, figure in figures.items():
            self.with_estimate(name, figure.estimate)
            if figure.has_base:
                self.with_estimate(f"{name}_difference", figure.difference)
                self.with_estimate(f"{name}_change", figure.change)
        return self

    def remove_figure(self, name: str) -> None:
        for part in (name, f"{name}_difference", f"{name}_change"):
            self.pop(part, None)
            self.pop(f"{part}_interval", None)

    def estimate(self, name: str) -> Estimate:
        interval = self.get(f"{name}_interval")
        return Estimate(self.get(name), (interval[0], interval[1]) if interval else None)

    def figure(self, name: str) -> MetricResult:
        difference, change = self.estimate(f"{name}_difference"), self.estimate(f"{name}_change")
        return MetricResult(self.estimate(name), difference, change, has_base=f"{name}_difference" in self)

    def number(self, name: str) -> float:
        return self.estimate(name).number

    def value(self, name: str) -> float | None:
        """Return the estimate, or None where it was not measured or is undefined."""
        return self.get(name)
