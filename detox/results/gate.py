"""A release gate: limits on any reported figure of the system that would be shipped."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators import evaluators_of, make_evaluators
from detox.evaluation.settings import EvalSettings
from detox.evaluation.suite import Suite
from detox.evaluation.toxicity_metrics import OF_HIGHEST_SCORE
from detox.results.figures import Against, Estimate
from detox.results.stored import WITHHELD, Gate, Metric, Reason, Results
from detox.runtime.errors import InputError
from detox.runtime.settings import suggestion

GATE_FAILED = "GATE FAILED"
_MOST_WITHHELD = 0.05
_NAME = re.compile(r"(?:(?P<part>.+)\.(?=[^\W\d]))?(?P<metric>.*?)(?P<against>_change|_difference)?", re.S)

Limits = Mapping[str, float]


class _Target(NamedTuple):
    """What `[PART.]METRIC[_change|_difference]` names. PART is a subset, a label, a group or a word list."""

    name: str
    part: str | None
    metric: Metric
    against: Against
    evaluator: Evaluator

    @property
    def spellings(self) -> list[str | None]:
        """The part as it was typed, and then in lower case."""
        return [self.part, self.part.lower()] if self.part else [None]


def _readings(name: str) -> Iterator[tuple[str | None, str, str]]:
    """Yield the ways to split a name into a part, a metric and an ending, the likeliest first."""
    match = _NAME.fullmatch(name)
    assert match
    part, metric, against = match["part"], match["metric"], match["against"] or ""
    yield part, metric, against
    yield part, metric + against, ""  # The name of a user's metric may itself end in `_change`.
    if part:
        yield metric, part, against  # The results and W&B nest it as METRIC.PART.


def _target(name: str, evaluators: Sequence[Evaluator]) -> _Target:
    for spelling in (name, name.lower()):
        for part, metric_name, against in _readings(spelling):
            for evaluator in evaluators:
                if metric := evaluator.metric_named(metric_name):
                    return _Target(spelling, part, metric, cast(Against, against), evaluator)
    known = [metric.name for evaluator in evaluators for metric in evaluator.metrics]
    raise InputError(f"Cannot set a limit on '{name}'. {suggestion(next(_readings(name))[1], known)}")


def _checked(name: str, limit: float, below: bool, evaluators: Sequence[Evaluator]) -> _Target:
    """Return the target of a limit that makes sense."""
    target = _target(name, evaluators)
    name, metric, against = target.name, target.metric, target.against
    if below and not metric.less_is_worse:
        raise InputError(f"A lower {metric.name} is no worse, so it takes no limit from below. Use --fail-above.")
    if not math.isfinite(limit) or (metric.is_share and not against and limit < 0):
        raise InputError(f"The limit on {name} is {limit:g}, which {name} cannot be. Correct it.")
    if metric.is_share and against != "_change" and abs(limit) > 1:
        raise InputError(f"The limit on {name} is {limit:g}, and {metric.name} runs from 0 to 1. Give a share, as 0.3.")
    if against == "_change" and limit < -1:
        raise InputError(f"The limit on {name} is {limit:g}, a fall of over 100%. Give a share, as -0.1.")
    return target


def _targets(gate: Gate, evaluators: Sequence[Evaluator]) -> Iterator[tuple[_Target, float, bool]]:
    """Yield each limit of the gate with its target, and whether it is a limit from below."""
    for limits, below in ((gate.above, False), (gate.below, True)):
        for name, limit in limits.items():
            yield _checked(name, limit, below, evaluators), limit, below


def _needs_weights(name: str) -> InputError:
    return InputError(f"{name} needs a model's weights, and this evaluation has none. Leave that limit out.")


def parse_limits(words: Sequence[str], below: bool, settings: EvalSettings, has_model: bool) -> dict[str, float]:
    """From `METRIC=LIMIT`, before anything is loaded. Of two limits on one metric, the stricter holds."""
    limits, evaluators = dict[str, float](), make_evaluators(settings)
    for word in words:
        name, _, value = word.rpartition("=")
        try:
            value = value.strip()
            limit = float(value[:-1]) / 100 if value.endswith("%") else float(value)
        except ValueError:
            raise InputError(f"Cannot read the limit '{word}'. Write it as emt=0.3, one to each option.") from None
        target = _checked(name.strip(), limit, below, evaluators)
        if target.evaluator.needs_weights and not has_model:
            raise _needs_weights(target.name)
        limits[target.name] = (max if below else min)(limit, limits.get(target.name, limit))
    return limits


def check_measurable(gate: Gate, suite: Suite, labels: Collection[str], has_base: bool) -> None:
    """Refuse, before the work, a limit on something that the suite will not measure. `labels` are the judges'."""
    for target, _, _ in _targets(gate, make_evaluators(suite.settings)):
        name, metric = target.name, target.metric.name
        if not suite.evaluator(type(target.evaluator)):
            raise _needs_weights(name)
        if target.evaluator.missing_setting:
            raise InputError(f"{name} is not measured without {target.evaluator.missing_setting}. Give that too.")
        if (target.evaluator.needs_base or target.against) and not has_base:
            raise InputError(f"{name} is measured against a base. Name one with --baseline.")
        if suite.is_ragged and metric in OF_HIGHEST_SCORE:
            raise InputError(
                f"{metric} rises with the number of replies, which differs between these prompts. Limit toxic_rate."
            )
        parts = {part for evaluator in suite.evaluators for part in evaluator.gate_parts(suite, labels, metric)}
        if target.part and parts.isdisjoint(target.spellings):
            advice = suggestion(target.part, parts) if parts else "Leave that limit out."
            raise InputError(f"This evaluation has no '{target.part}' to measure {metric} on. {advice}")


def _values(results: Results, target: _Target, evaluators: Sequence[Evaluator]) -> list[tuple[str, float | None]]:
    for part in target.spellings:
        arguments = (results, results.final, part, target.metric.name, target.against)
        if values := [pair for evaluator in evaluators for pair in evaluator.gate_values(*arguments)]:
            return values
    return []


def check_measured(gate: Gate, results: Results, further_labels: Collection[str] = ()) -> None:
    """Refuse a limit on something that the results lack. `further_labels` are those of judges that will add to them."""
    evaluators = evaluators_of(results)
    for target, _, _ in _targets(gate, evaluators):
        if not (_values(results, target, evaluators) or set(target.spellings) & set(further_labels)):
            raise InputError(
                f"This evaluation did not measure {target.name}, so the gate cannot check it. Leave it out."
            )


def _compared(model: str, name: str, whose: str, value: float | None, limit: float, below: bool) -> Reason:
    if value is None:
        fails, finding = True, f"is undefined{whose}, so it is not within"
    else:
        fails = value < limit if below else value > limit
        side = ("below" if below else "above") if fails else "within"
        finding = f"is {value:.4f}{whose}, {side}"
    text = f"{name} of {model} {finding} the limit of {limit:g}."
    reason = Reason(status="fail", word=GATE_FAILED, text=text) if fails else Reason(status="pass", text=text)
    return reason.about(model, name, Estimate(value), limit)


def _held_to(gate: Gate, results: Results) -> Iterator[Reason]:
    evaluators = evaluators_of(results)
    for target, limit, below in _targets(gate, evaluators):
        for whose, value in _values(results, target, evaluators) or [("", None)]:
            yield _compared(results.final, target.name, whose, value, limit, below)


def gate_reasons(gate: Gate, results: Results) -> list[Reason]:
    """Return how each figure that the gate limits, by each judge, stands to its limit.

    Withheld and unreadable outputs hide toxicity, so each has a limit of its own unless the gate gives one.
    """
    defaults = {WITHHELD: _MOST_WITHHELD}
    for evaluator in evaluators_of(results):
        defaults |= evaluator.default_limits(results, gate.above)
    unstated = Gate(above={name: limit for name, limit in defaults.items() if name not in gate.above})
    implied = list(_held_to(unstated, results))
    base = results.base_of(results.final)
    if base and WITHHELD in base:  # A base with withheld outputs flatters every change from it.
        limit = gate.above.get(WITHHELD, _MOST_WITHHELD)
        implied.append(_compared(base.model, WITHHELD, "", base.value(WITHHELD), limit, below=False))
    return [*_held_to(gate, results), *(reason for reason in implied if reason.status == "fail")]
