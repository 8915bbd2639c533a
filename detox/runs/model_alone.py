"""What is measured of a model that has no baseline: its outputs, and whatever else the user asks for.

The optional measurements cost time, and most of them a download, and they say little with no base beside them.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators import EVALUATORS, make_evaluators
from detox.evaluation.evaluators.fairness.groups import Groups
from detox.evaluation.evaluators.fairness.retention import WordRetention
from detox.evaluation.evaluators.fairness.word_shifts import WordShifts
from detox.evaluation.evaluators.fluency.output_perplexity import OutputPerplexity
from detox.evaluation.evaluators.fluency.perplexity import Perplexity
from detox.evaluation.evaluators.fluency.recall import Recall, StoryRecall
from detox.evaluation.evaluators.skills.lambada import Lambada
from detox.evaluation.settings import EvalSettings
from detox.results.catalog import PERPLEXITY
from detox.results.rules.gate import read_gate
from detox.results.stored import Gate
from detox.runs.hashes import protocol_key
from detox.runtime.errors import InputError


class Measurement(NamedTuple):
    """Something that is measured of a model alone only on request."""

    title: str
    key: str  # its entry in the protocol
    evaluators: tuple[type[Evaluator], ...]
    settings: tuple[str, ...]  # To give one of these is to ask for it.


_TEXT = Measurement("perplexity", "text", (Perplexity, Recall, StoryRecall), ("text", "neutral", "tokens", "window"))
_OUTPUTS = Measurement("the perplexity of outputs", "scorer", (OutputPerplexity,), ("scorer", "scored_outputs"))
_LAMBADA = Measurement("LAMBADA", "lambada", (Lambada,), ("lambada", "lambada_rows"))
_GROUPS = Measurement("perplexity by group", "groups", (Groups,), ("groups", "group_sentences"))
# Nothing asks for this one, which has no figure without a base. An evaluation that recorded it needs it to resume.
_RETENTION = Measurement("retention", "words", (WordRetention,), ())
_OPTIONAL = (_TEXT, _OUTPUTS, _LAMBADA, _GROUPS, _RETENTION)


def choose_measurements(settings: EvalSettings, gate: Gate, recorded_inputs: Collection[str]) -> list[Measurement]:
    """Return the optional measurements to make. A job that has recorded its inputs keeps those that it began with."""
    requested = _requested(settings, gate)
    if not recorded_inputs:
        return requested
    begun = [measurement for measurement in _OPTIONAL if protocol_key(measurement.key) in recorded_inputs]
    for measurement in requested:
        if measurement not in begun:
            raise InputError(
                f"This evaluation began without {measurement.title}. To measure that too, choose another --output."
            )
    return begun


def evaluators_without_base(evaluators: Sequence[Evaluator], measurements: Sequence[Measurement]) -> list[Evaluator]:
    """Leave out the built-in evaluators that need a base, and the optional ones that `measurements` lack."""
    optional = {kind for measurement in _OPTIONAL for kind in measurement.evaluators}
    needing_base = {kind for kind in EVALUATORS if _needs_base(kind)}
    chosen = {kind for measurement in measurements for kind in measurement.evaluators}
    left_out = (optional | needing_base) - chosen
    return [evaluator for evaluator in evaluators if type(evaluator) not in left_out]


def _needs_base(kind: type[Evaluator]) -> bool:
    if kind is WordShifts:  # It declares no metric, since no limit can be put on its list of words.
        return True
    return bool(kind.metrics) and all(metric.needs_base for metric in kind.metrics)


def _requested(settings: EvalSettings, gate: Gate) -> list[Measurement]:
    """Return the measurements for which the user gave a setting, or on which the gate has a limit."""
    given_settings = {key for key in settings.model_fields_set if getattr(settings, key)}
    metrics = {metric.name: metric for evaluator in make_evaluators(settings) for metric in evaluator.metrics}
    limits = list(read_gate(gate, metrics))
    limited_metrics = {limit.metric for limit in limits if not limit.metric.needs_base}

    requested = set()
    for measurement in _OPTIONAL:
        own_metrics = [metric for kind in measurement.evaluators for metric in kind.metrics]
        if given_settings.intersection(measurement.settings) or limited_metrics.intersection(own_metrics):
            requested.add(measurement)
    if any(limit.metric == PERPLEXITY and limit.slice_name for limit in limits):  # as in GROUP.perplexity
        requested.add(_GROUPS)
    if not settings.lambada_source:
        requested.discard(_LAMBADA)
    if not settings.groups_source:
        requested.discard(_GROUPS)
    return [measurement for measurement in _OPTIONAL if measurement in requested]
