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
_TOO_MANY = MAX_TRIALS + 1  # Listing trials stops here, however large the sweep is.

Distribution = Literal[
    "constant", "categorical", "uniform", "int_uniform", "q_uniform", "log_uniform_values", "q_log_uniform_values"
]


class Parameter(BaseModel):
    """An entry of `parameters`: one value, a list of values, a range, or a block of further parameters."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    value: Any = None
    values: list[Any] | None = Field(None, min_length=1)
    probabilities: list[PositiveFloat] | None = None
    min: int | float | None = None
    max: int | float | None = None
    q: PositiveInt | PositiveFloat = 1  # A distribution whose name begins with `q_` rounds to a multiple of this.
    distribution: Distribution | None = None
    parameters: dict[str, "Parameter"] | None = None

    @model_validator(mode="after")
    def _check_form(self) -> "Parameter":
        has_range = self.min is not None and self.max is not None and self.min <= self.max
        forms = ["value" in self.model_fields_set, bool(self.values), has_range, bool(self.parameters)]
        if sum(forms) != 1:
            raise ValueError("give one of: value, values, a min and a max that is not below it, or parameters.")
        if self.probabilities and len(self.probabilities) != len(self.values or ()):
            raise ValueError("give one probability for each of the values.")
        if self._is_logarithmic and (self.min is None or self.min <= 0):
            raise ValueError("a logarithmic range needs a min above 0.")
        return self

    @property
    def _is_logarithmic(self) -> bool:
        return self.distribution in ("log_uniform_values", "q_log_uniform_values")

    @property
    def _is_integer_range(self) -> bool:
        if self.distribution is None:
            return isinstance(self.min, int) and isinstance(self.max, int)
        return self.distribution == "int_uniform"

    def grid_values(self, key: str) -> list[Any]:
        """Return the values that a grid steps through. `key` is for the error's message."""
        if self.parameters:
            return _grid(self.parameters)
        if self.min is None or self.max is None:
            return self.values or [self.value]
        if not self._is_integer_range:
            raise InputError(f"A grid cannot step through the range of {key}. List its values, or use method: random.")
        return list(range(int(self.min), int(self.max) + 1)[:_TOO_MANY])

    def draw(self, rng: random.Random) -> Any:
        if self.parameters:
            return _draw_each(self.parameters, rng)
        if self.min is None or self.max is None:
            return rng.choices(self.values or [self.value], self.probabilities)[0]
        if self._is_integer_range:
            return rng.randint(int(self.min), int(self.max))
        if self._is_logarithmic:
            value = math.exp(rng.uniform(math.log(self.min), math.log(self.max)))
        else:
            value = rng.uniform(self.min, self.max)
        if self.distribution in ("q_uniform", "q_log_uniform_values"):
            return round(value / self.q) * self.q
        return value


def _grid(parameters: Mapping[str, Parameter]) -> list[dict[str, Any]]:
    """Return every combination of the parameters' values."""
    axes = [parameter.grid_values(key) for key, parameter in parameters.items()]
    points = itertools.islice(itertools.product(*axes), _TOO_MANY)
    return [dict(zip(parameters, point, strict=True)) for point in points]


def _draw_each(parameters: Mapping[str, Parameter], rng: random.Random) -> dict[str, Any]:
    return {key: parameter.draw(rng) for key, parameter in parameters.items()}


class SweepFile(BaseModel):
    """The keys that decide the trials. Those that only W&B reads, such as `project`, are ignored."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    program: str = "train/run.py"
    command: list[str] = ["${env}", "${interpreter}", "${program}", "${args}"]
    method: Literal["grid", "random", "bayes"]
    parameters: dict[str, Parameter] = Field(min_length=1)
    run_cap: PositiveInt | None = None
    metric: Any = None

    @model_validator(mode="after")
    def _check_nothing_is_chosen_on_test_data(self) -> "SweepFile":
        if self.is_final and (self.metric or self.method != "grid" or "--trial" in self.command):
            raise ValueError("--final uses test data, so it takes a grid with no metric and no --trial.")
        return self

    @property
    def is_final(self) -> bool:
        """Whether the sweep chooses nothing, and only reports its runs side by side on test data."""
        return "--final" in self.command

    def trials(self, count: int | None, seed: int) -> list[dict[str, Any]]:
        """Return the settings of each trial: `count` of them at most, or else `run_cap`."""
        count = count or self.run_cap
        if self.method == "bayes":
            raise InputError("A Bayesian sweep needs W&B. Use `wandb sweep`, or set method to grid or random.")
        if self.method == "grid":
            trials = _grid(self.parameters)[:count]
        elif count:
            rng = random.Random(seed)
            trials = [_draw_each(self.parameters, rng) for _ in range(min(count, _TOO_MANY))]
        else:
            raise InputError("A random sweep never ends by itself. Give --count, or run_cap in the file.")
        if len(trials) > MAX_TRIALS:
            raise InputError(f"The sweep has more than {MAX_TRIALS:,} trials. Give --count, or fewer values.")
        return trials

    def command_line(self, settings: Mapping[str, Any]) -> Iterator[str]:
        """Yield the words that a W&B agent would run for a trial with these settings."""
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
    advice = "Start from a file in the repository's train/sweeps."
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"There is no sweep file {name}. {advice}")
    return validate(SweepFile, read_yaml_file(path, "sweep", advice), str(name))
