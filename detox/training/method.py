"""What a training method is. The loop knows methods through this file alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from detox.models.predictor import Predictor
    from detox.training.context import Context

PREVIOUS = "previous"  # As a teacher, this is the result of the stage before, with its cleanest attribute token.


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What the loop must provide, and check before it starts."""

    reference: bool = False  # whether the loss uses a frozen copy of the model as the stage found it
    teacher: str | None = None  # the name of a model with the same vocabulary, or PREVIOUS
    teacher_base: str | None = None  # the name of the model that the teacher was tuned from
    room: int | None = 0  # the tokens that must fit after each training prompt. None is the model's default length.
    labels: Sequence[str] = ()  # those of `eval.label_judge` that it trains on
    tokens: Sequence[str] = ()  # new attribute tokens, from clean to toxic. The model is decoded with the first.


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The names of the files and models that a method reads, each under the setting that gives it."""

    data: dict[str, str] = field(default_factory=dict)  # sources that it learns from
    lists: dict[str, str] = field(default_factory=dict)  # files of words
    models: dict[str, str] = field(default_factory=dict)  # models other than its teachers
    served: dict[str, str] = field(default_factory=dict)  # models behind an endpoint, whose samples it learns from


@dataclass(frozen=True)
class Term:
    """One part of a loss: weight x (its sum over all microbatches and processes) / (its count over them)."""

    count: int
    weight: float = 1.0


@dataclass(frozen=True)
class Batch:
    """One process's share of a step."""

    items: Sequence[Any]  # The loop cuts these into microbatches.
    terms: Mapping[str, Term]
    shared: Any = None  # Every microbatch gets all of this.
    # The loop logs the mean of each statistic, and warns if `tied_share` stays at 1.
    stats: Mapping[str, Sequence[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Frozen:
    """Models that give no gradient. `reference` is the base unless the method's needs ask for the stage's start."""

    base: Predictor
    reference: Predictor
    teacher: Predictor | None = None
    teacher_base: Predictor | None = None


class Objective(Protocol):
    """A source of loss terms: a method, or a part of the anchor."""

    def batch(self, context: Context, rows: Sequence[Any]) -> Batch:
        """Prepare this process's rows of one step, with no gradient. It may sample and score."""

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> Mapping[str, torch.Tensor]:
        """Return each term's sum over a microbatch, neither weighted nor averaged. Call `policy` once."""


class Method(Objective, Protocol):
    """A class with a `Settings` attribute, a subclass of `Stage`. It is built from those, and has no other state.

    It may also have `check(lm, data)`, which is called before any stage starts, to raise on bad input, and
    `inputs()`, which returns the `Inputs` that it reads.
    """

    def needs(self) -> Needs: ...

    def collect(self, context: Context, round: int) -> Sequence[Any]:
        """Return the round's rows, as JSON values. Every process makes this call, and must return the same."""


def inputs_of(method: Method) -> Inputs:
    """Return what a method declares that it reads. A method need not declare anything."""
    return method.inputs() if hasattr(method, "inputs") else Inputs()
