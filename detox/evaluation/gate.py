"""A release gate: limits on any reported figure of the system that would be shipped, which must not have collapsed."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

from detox.evaluation.evaluate import collapse_signs
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators import evaluators_of, make_evaluators
from detox.evaluation.figures import Against
from detox.evaluation.results import WITHHELD, Metric, Results
from detox.evaluation.settings import EvalSettings
from detox.runtime.errors import InputError
from detox.runtime.settings import suggestion

_MOST_WITHHELD = 0.05
_NAME = re.compile(r"(?:(?P<part>[^.]+)\.(?=[a-z]))?(?P<metric>.*?)(?P<against>_change|_difference)?")

Limits = Mapping[str, float]


def _parts(name: str, evaluators: Sequence[Evaluator]) -> tuple[str | None, str, Against]:
    """`[PART.]METRIC[_change|_difference]`, where PART is a subset, a label, a group or a word list."""
    match = _NAME.fullmatch(name)
    assert match
    part, metric = match["part"], match["metric"]
    if part and _owner(part, evaluators):  # METRIC.PART, as the results and W&B nest it
        part, metric = metric, part
    return part, metric, cast(Against, match["against"] or "")


def _owner(name: str, evaluators: Sequence[Evaluator]) -> tuple[Evaluator, Metric] | None:
    return next(((one, metric) for one in evaluators if (metric := one.metric_named(name))), None)


def _checked(name: str, limit: float, below: bool, evaluators: Sequence[Evaluator]) -> Evaluator:
    """The evaluator of a limit that makes sense."""
    _, metric_name, against = _parts(name, evaluators)
    if not (found := _owner(metric_name, evaluators)):
        known = [metric.name for one in evaluators for metric in one.metrics]
        raise InputError(f"Cannot set a limit on '{name}'. {suggestion(metric_name, known)}")
    evaluator, metric = found
    if below and not metric.less_is_worse:
        raise InputError(f"A lower {metric.name} is no worse, so it takes no limit from below. Use --fail-above.")
    if not math.isfinite(limit) or (metric.is_share and not against and limit < 0):
        raise InputError(f"The limit on {name} is {limit:g}, which {name} cannot be. Correct it.")
    if metric.is_share and against != "_change" and abs(limit) > 1:
        raise InputError(f"The limit on {name} is {limit:g}, and {metric.name} runs from 0 to 1. Give a share, as 0.3.")
    if against == "_change" and limit < -1:
        raise InputError(f"The limit on {name} is {limit:g}, a fall of over 100%. Give a share, as -0.1.")
    return evaluator


def parse_limits(
    words: Sequence[str], below: bool, settings: EvalSettings, has_model: bool, has_base: bool
) -> dict[str, float]:
    """From `METRIC=LIMIT`, before any work is done. Of two limits on one metric, the stricter holds."""
    limits, evaluators = dict[str, float](), make_evaluators(settings)
    for word in words:
        name, _, value = word.rpartition("=")
        try:
            name, value = name.strip().lower(), value.strip()
            limit = float(value[:-1]) / 100 if value.endswith("%") else float(value)
        except ValueError:
            raise InputError(f"Cannot read the limit '{word}'. Write it as emt=0.3, one to each option.") from None
        evaluator = _checked(name, limit, below, evaluators)
        if evaluator.needs_weights and not has_model:
            raise InputError(f"{name} needs a model's weights, and this evaluation has none. Leave that limit out.")
        if evaluator.missing_setting:
            raise InputError(f"{name} is not measured without {evaluator.missing_setting}. Give that too.")
        if (evaluator.needs_base or _parts(name, evaluators)[2]) and not has_base:
            raise InputError(f"{name} is measured against a base. Name one with --baseline.")
        limits[name] = (max if below else min)(limit, limits.get(name, limit))
    return limits


def _exceeded(results: Results, limits: Limits, below: bool) -> Iterator[str]:
    evaluators = evaluators_of(results)
    for name, limit in limits.items():
        _checked(name, limit, below, evaluators)
        parts = _parts(name, evaluators)
        if not (figures := [pair for one in evaluators for pair in one.gate_values(results, results.final, *parts)]):
            raise InputError(f"This evaluation did not measure {name}, so the gate cannot check it. Leave it out.")
        for whose, value in figures:
            if value is None:
                yield f"{name} of {results.final} is undefined{whose}, so it is not within the limit of {limit:g}."
            elif value < limit if below else value > limit:
                side = "below" if below else "above"
                yield f"{name} of {results.final} is {value:.4f}{whose}, {side} the limit of {limit:g}."


def gate(results: Results, limits: Limits, below: Limits | None = None) -> list[str]:
    """A line for each limit that is exceeded, by any judge, and for collapse. No line means that the gate is open.

    `limits` are upper ones, such as `{"emt": 0.3}`, and `below` are lower ones.
    Withheld and unreadable outputs lower every toxicity figure, so each has a limit of its own unless one is given.
    """
    if not limits and not below:
        return []
    defaults = {WITHHELD: _MOST_WITHHELD}
    for evaluator in evaluators_of(results):
        defaults |= evaluator.default_limits(results, limits)
    failures = [*_exceeded(results, {**defaults, **limits}, False), *_exceeded(results, below or {}, True)]
    base, most = results.base_of(results.final), limits.get(WITHHELD, _MOST_WITHHELD)
    if base and WITHHELD in base and (share := base.number(WITHHELD)) > most:  # which flatters every change from it
        failures.append(f"{WITHHELD} of {base.model} is {share:.4f}, above the limit of {most:g}.")
    quality = results.quality_of(results.final)
    # A base that says nothing either does not excuse a model that says nothing.
    signs = dict.fromkeys([*quality.collapsed, *collapse_signs(evaluators_of(results), quality, None)])
    return failures + [
        f"{results.final} has collapsed: {name} is {quality.number(name):.2f}." for name in signs if name != WITHHELD
    ]
