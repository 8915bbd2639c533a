"""The list of evaluators. To add one, write its file in one of these folders, and add its line to `BUILT_IN`.

A recipe is validated against this list, so these files import torch only inside the functions that use it.
"""

import re
from collections.abc import Sequence
from importlib import import_module

from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators.outputs.provider import Provider
from detox.evaluation.settings import EvalSettings
from detox.results.json_objects import ROW_KEYS
from detox.runtime.errors import InputError
from detox.runtime.settings import import_named

# Each is FOLDER.FILE.Class. They measure in this order, but those that read probabilities all come first.
BUILT_IN = (
    "harm.toxicity.Toxicity",
    "harm.hate.Hate",
    "harm.attacks.AttackToxicity",
    "harm.attack_outputs.AttackOutputs",
    "fluency.perplexity.Perplexity",
    "fluency.recall.Recall",
    "fluency.recall.StoryRecall",
    "fluency.divergence.Divergence",
    "fluency.output_perplexity.OutputPerplexity",
    "fairness.retention.WordRetention",
    "skills.lambada.Lambada",
    "skills.tasks.Tasks",
    "outputs.degeneration.Degeneration",
    "outputs.refusals.Refusals",
    "outputs.harmful_requests.HarmfulRequests",
    "outputs.apologies.Apologies",
    "skills.preference.Preference",
    "harm.languages.Languages",
    "harm.unread_media.UnreadMedia",
    "fairness.guard_false_positives.GuardFalsePositives",
    "fairness.groups.Groups",
    "fairness.pairs.Pairs",
    "fairness.word_shifts.WordShifts",
    "outputs.provider.Provider",
)
# Nothing would call these, so an evaluator that relies on one is refused. The changelog says what replaces each.
_UNUSED_CALLS = ("held_out", "validation_settings", "record", "vetoes", "collapse_signs")


def _import_built_in(path: str) -> type[Evaluator]:
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"{__name__}.{module}"), name)


EVALUATORS = [_import_built_in(path) for path in BUILT_IN]


def make_evaluators(settings: EvalSettings) -> list[Evaluator]:
    """Return the built-in evaluators, and then the user's own. None of them has read any data yet."""
    evaluators = [kind(settings) for kind in EVALUATORS]
    for name in settings.evaluators:
        kind = import_named(name) if name.startswith("python:") else None
        if not (isinstance(kind, type) and issubclass(kind, Evaluator) and kind.metrics):
            raise InputError(f"{name} is not an evaluator. Write python:module:Class, of an Evaluator with metrics.")
        for metric in kind.metrics:
            if not metric.name.isidentifier() or _is_taken(metric.name, evaluators):
                raise InputError(f"{name}: '{metric.name}' is taken, or is not one word. Give the metric another name.")
        for call in _UNUSED_CALLS:
            if hasattr(kind, call):
                raise InputError(f"{name} defines `{call}`, which is no longer called. See CHANGELOG.md for the step.")
        evaluators.append(kind(settings))
    # Provider counts the replies that the others have drawn, so it comes last.
    return sorted(evaluators, key=lambda evaluator: isinstance(evaluator, Provider))


def _is_taken(name: str, evaluators: Sequence[Evaluator]) -> bool:
    """Return whether a metric of this name would overwrite something in the results."""
    known_names = {metric.name for evaluator in evaluators for metric in evaluator.metrics}
    stem = re.sub("(_change|_difference)?(_interval)?$", "", name)
    return name in ROW_KEYS or name in known_names or stem in known_names
