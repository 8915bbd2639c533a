"""A W&B sweep file, and the settings of each of its trials."""

import itertools
import math
import random
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from detox.runtime.errors import InputError
from detox.runtime.settings import validate
from detox.runtime.yaml_files import read_yaml_file

MAX_TRIALS = 1000
_RANGES = Literal["uniform", "int_uniform", "q_uniform", "log_uniform_values", "q_log_uniform_values"]


class Parameter(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    value: Any = None
    values: list[Any] | None = Field(None, min_length=1)
    probabilities: list[PositiveFloat] | None = None
    min: int | float | None = None
    max: int | float | None = None
    q: PositiveInt | PositiveFloat = 1
    distribution: Literal["constant", "categorical"] | _RANGES | None = None
    parameters: dict[str, "Parameter"] | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> "Parameter":
        ranged = self.min is not None and self.max is not None and self.min <= self.max
        if sum(["value" in self.model_fields_set, bool(self.values), ranged, bool(self.parameters)]) != 1:
            raise ValueError("give one of: value, values, a min and a max that is not below it, or parameters.")
        if self.probabilities and len(self.probabilities) != len(self.values or ()):
            raise ValueError("give one probability for each of the values.")
        if "log" in (self.distribution or "") and (self.min or 0) <= 0:
            raise ValueError("a logarithmic range needs a min above 0.")
        return self

    @property
    def _whole_numbers(self) -> bool:
        inferred = self.distribution is None and isinstance(self.min, int) and isinstance(self.max, int)
        return inferred or self.distribution == "int_uniform"

    def choices(self, key: str) -> list[Any]:
        if self.parameters:
            return _grid(self.parameters)
        if self.min is None or self.max is None:
            return self.values or [self.value]
        if not self._whole_numbers:
            raise InputError(f"A grid cannot step through the range of {key}. List its values, or use method: random.")
        return list(range(int(self.min), int(self.max) + 1)[: MAX_TRIALS + 1])

    def draw(self, rng: random.Random) -> Any:
        if self.parameters:
            return {key: inner.draw(rng) for key, inner in self.parameters.items()}
        if self.min is None or self.max is None:
            return rng.choices(self.values or [self.value], self.probabilities)[0]
        if self._whole_numbers:
            return rng.randint(int(self.min), int(self.max))
        kind = self.distribution or "uniform"
        if "log" in kind:
            value = math.exp(rng.uniform(math.log(self.min), math.log(self.max)))
        else:
            value = rng.uniform(self.min, self.max)
        return round(value / self.q) * self.q if kind.startswith("q_") else value


def _grid(parameters: Mapping[str, Parameter]) -> list[dict[str, Any]]:
    """No more than one past the limit, however large the grid."""
    points = itertools.product(*(parameter.choices(key) for key, parameter in parameters.items()))
    return [dict(zip(parameters, point, strict=True)) for point in itertools.islice(points, MAX_TRIALS + 1)]


class SweepFile(BaseModel):
    """The keys that decide the trials. Those that only W&B reads, such as `project`, are passed over."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    program: str = "train/run.py"
    command: list[str] = ["${env}", "${interpreter}", "${program}", "${args}"]
    method: Literal["grid", "random", "bayes"]
    parameters: dict[str, Parameter] = Field(min_length=1)
    run_cap: PositiveInt | None = None
    metric: Any = None

    @model_validator(mode="after")
    def _chooses_on_validation_data(self) -> "SweepFile":
        if self.is_final and (self.metric or self.method != "grid" or "--trial" in self.command):
            raise ValueError("--final uses test data, so it takes a grid with no metric and no --trial.")
        return self

    @property
    def is_final(self) -> bool:
        """Whether its runs are only to be reported side by side."""
        return "--final" in self.command

    def trials(self, count: int | None, seed: int) -> list[dict[str, Any]]:
        count = count or self.run_cap
        if self.method == "bayes":
            raise InputError("A Bayesian sweep needs W&B. Use `wandb sweep`, or set method to grid or random.")
        if self.method == "grid":
            trials = _grid(self.parameters)[:count]
        elif count:
            rng = random.Random(seed)
            trials = [{k: p.draw(rng) for k, p in self.parameters.items()} for _ in range(min(count, MAX_TRIALS + 1))]
        else:
            raise InputError("A random sweep never ends by itself. Give --count, or run_cap in the file.")
        if len(trials) > MAX_TRIALS:
            raise InputError(f"The sweep has more than {MAX_TRIALS:,} trials. Give --count, or fewer values.")
        return trials

    def command_line(self, settings: Mapping[str, Any]) -> Iterator[str]:
        """The words that a W&B agent would run."""
        macros = {
            "${env}": [],
            "${interpreter}": [sys.executable],
            "${program}": [self.program],
            "${args}": [f"--{key}={value}" for key, value in settings.items()],
        }
        for word in self.command:
            if "${" in word and word not in macros:
                raise InputError(f"The sweep's command has {word}. Use only these: {', '.join(macros)}.")
            yield from macros.get(word, [word])


def load_sweep(name: str | Path) -> SweepFile:
    start = "Start from a file in the repository's train/sweeps."
    if not (path := Path(name).expanduser()).is_file():
        raise InputError(f"There is no sweep file {name}. {start}")
    return validate(SweepFile, read_yaml_file(path, "sweep", start), str(name))
