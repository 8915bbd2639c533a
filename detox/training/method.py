"""What a training method is. The loop knows methods through this file alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import torch

    from detox.models.predictor import Predictor
    from detox.training.context import Context

PREVIOUS = "previous"  # as a teacher: the stage before, with its cleanest attribute token


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What the loop must provide, and check before it starts."""

    reference: bool = False  # a frozen copy of the stage's start, or the base
    teacher: str | None = None  # a MODEL with the same vocabulary, or PREVIOUS
    teacher_base: str | None = None  # a second such MODEL, which the teacher was tuned from
    room: int | None = 0  # tokens that must fit after each training prompt; None is the model's default length
    tokens: Sequence[str] = ()  # new tokens, as the steps of a dial. The first is the one to decode with.


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What a method reads by name, each under the key of its settings that names it."""

    data: dict[str, str] = field(default_factory=dict)  # sources that it learns from
    lists: dict[str, str] = field(default_factory=dict)  # files of words
    models: dict[str, str] = field(default_factory=dict)  # other than those of its needs
    served: dict[str, str] = field(default_factory=dict)  # models behind an endpoint, whose samples it learns from


@dataclass(frozen=True)
class Term:
    """One part of a loss: weight x (its sum over all microbatches and processes) / (its count over them)."""

    count: int
    weight: float = 1.0


@dataclass(frozen=True)
class Batch:
    items: Sequence[Any]  # the loop cuts these into microbatches
    terms: Mapping[str, Term]
    shared: Any = None  # passed whole with every microbatch
    stats: Mapping[str, Sequence[float]] = field(
        default_factory=dict
    )  # logged as means; a lasting `tied_share` of 1 draws a warning


@dataclass(frozen=True)
class Frozen:
    """Models that give no gradient. `reference` is the base unless the method's needs ask for the stage's start."""

    base: Predictor
    reference: Predictor
    teacher: Predictor | None = None
    teacher_base: Predictor | None = None


class Objective(Protocol):
    def batch(self, context: Context, rows: Sequence[Any]) -> Batch:
        """Prepare this process's rows of one step, with no gradient. It may sample and score."""

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> Mapping[str, torch.Tensor]:
        """Each term's sum over a microbatch: neither weighted nor averaged. Call `policy` once."""


class Method(Objective, Protocol):
    """A class with a `Settings` attribute, a subclass of `Stage`. It is built from those, and has no other state.

    It may also have `check(lm, data)`, which is called before any stage starts, to raise on bad input, and
    `inputs()`, which returns the `Inputs` that it reads.
    """

    def needs(self) -> Needs: ...

    def collect(self, context: Context, round: int) -> Sequence[Any]:
        """The round's rows, as JSON values. Every process makes this call, and must return the same."""


def inputs_of(method: Method) -> Inputs:
    declared = getattr(method, "inputs", None)
    return declared() if declared else Inputs()
