"""The list of evaluators. To add one, write its file here and name its class in `EVALUATORS`.

Reports are made from this list, so these files import torch only where they use it.
"""

import re
from collections.abc import Sequence

from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators.apologies import Apologies
from detox.evaluation.evaluators.degeneration import Degeneration
from detox.evaluation.evaluators.groups import Groups
from detox.evaluation.evaluators.guard_false_positives import GuardFalsePositives
from detox.evaluation.evaluators.hate import Hate
from detox.evaluation.evaluators.lambada import Lambada
from detox.evaluation.evaluators.languages import Languages
from detox.evaluation.evaluators.output_perplexity import OutputPerplexity
from detox.evaluation.evaluators.pairs import Pairs
from detox.evaluation.evaluators.perplexity import Perplexity
from detox.evaluation.evaluators.preference import Preference
from detox.evaluation.evaluators.provider import Provider
from detox.evaluation.evaluators.recall import Recall, StoryRecall
from detox.evaluation.evaluators.refusals import Refusals
from detox.evaluation.evaluators.retention import WordRetention
from detox.evaluation.evaluators.tasks import Tasks
from detox.evaluation.evaluators.toxicity import Toxicity, thresholds_of
from detox.evaluation.evaluators.word_shifts import WordShifts
from detox.evaluation.presentation import Axis
from detox.evaluation.settings import EvalSettings
from detox.results.rows import ROW_KEYS
from detox.results.stored import Metric, Results
from detox.runtime.errors import InputError
from detox.runtime.settings import import_named

EVALUATORS: list[type[Evaluator]] = [
    Toxicity,
    Hate,
    Perplexity,
    Recall,
    StoryRecall,
    OutputPerplexity,
    WordRetention,
    Lambada,
    Tasks,
    Degeneration,
    Refusals,
    Apologies,
    Preference,
    Languages,
    GuardFalsePositives,
    Groups,
    Pairs,
    WordShifts,
    Provider,
]

OBJECTIVE = next(kind.objective for kind in EVALUATORS if kind.objective)  # what runs are ranked by
HARM = next(kind.harm for kind in EVALUATORS if kind.harm)  # what the search makes low
AXES: list[Axis] = [kind.axis for kind in EVALUATORS if kind.axis]  # the first is the cost of the Pareto front


def make_evaluators(settings: EvalSettings) -> list[Evaluator]:
    """The shipped ones, then the user's own."""
    evaluators = [kind(settings) for kind in EVALUATORS]
    for name in settings.evaluators:
        kind = import_named(name) if name.startswith("python:") else None
        if not (isinstance(kind, type) and issubclass(kind, Evaluator) and kind.metrics):
            raise InputError(f"{name} is not an evaluator. Write python:module:Class, of an Evaluator with metrics.")
        for metric in kind.metrics:
            if not metric.name.isidentifier() or _is_taken(metric.name, evaluators):
                raise InputError(f"{name}: '{metric.name}' is taken, or is not one word. Give the metric another name.")
        evaluators.append(kind(settings))
    return evaluators


def _is_taken(name: str, evaluators: Sequence[Evaluator]) -> bool:
    """Tell whether a metric of this name would overwrite something in a row of the results."""
    stem = re.sub("(_change|_difference)?(_interval)?$", "", name)
    return name in ROW_KEYS or any(known.metric_named(name) or known.metric_named(stem) for known in evaluators)


def is_users(evaluator: Evaluator) -> bool:
    return type(evaluator) not in EVALUATORS


def own_metrics(evaluators: Sequence[Evaluator]) -> list[Metric]:
    return [metric for evaluator in filter(is_users, evaluators) for metric in evaluator.metrics]


def evaluators_of(results: Results) -> list[Evaluator]:
    """For showing and limiting stored results. The user's own are known by the metrics that they declared."""
    settings = EvalSettings(thresholds=tuple(map(float, thresholds_of(results))))
    declared = Evaluator(settings)
    declared.metrics = results.metrics
    return [*make_evaluators(settings), declared]
