"""What is settled before the work: that names lead somewhere, limits can be checked, and test data stays unseen."""

from collections.abc import Callable, Collection, Iterator, Sequence

from detox.data.sets.documents import check_text_name
from detox.data.sources import check_source_name, is_used_whole
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.evaluators.skills.tasks import check_task_name
from detox.evaluation.settings import HUB_GROUPS, HUB_LAMBADA, EvalSettings
from detox.evaluation.suite import Suite
from detox.judges.labels import MAIN_LABEL
from detox.judges.llm.classifier import check_answerer_name
from detox.models.settings import check_model_name
from detox.results import catalog
from detox.results.metrics import Metric
from detox.results.rules.gate import GateLimit, read_gate, read_limit
from detox.results.stored import Gate
from detox.runtime.errors import InputError
from detox.runtime.settings import suggestion

NamedInput = tuple[str, str | None, Callable[[str], object]]  # a setting's key, its value, and what checks that name


def named_inputs(settings: EvalSettings) -> Iterator[NamedInput]:
    """Yield the names in the evaluators' settings that `--dry-run` can check, with no download and no model."""
    make_evaluators(settings)  # it refuses a name that is not an evaluator's
    yield "text", settings.text, check_text_name
    yield "scorer", settings.scorer, check_model_name
    if settings.lambada_source != HUB_LAMBADA:
        yield "lambada", settings.lambada_source, check_source_name
    for task in settings.tasks:
        yield "tasks", task, check_task_name
    yield "attack_source", settings.attack_source, check_source_name
    yield "harmless", settings.harmless, check_source_name
    yield "harmful", settings.harmful, check_source_name
    yield "preference_judge", settings.preference_model, check_answerer_name
    if settings.groups_source != HUB_GROUPS:
        yield "groups", settings.groups_source, check_source_name
    yield "pairs", settings.pairs, check_source_name


def without_test_data(settings: EvalSettings, validation_text: str) -> EvalSettings:
    """Return settings under which no evaluator reads test data, for the search and for a sweep's trials."""
    changes = {
        "split": "validation",
        "text": validation_text,
        "lambada": None,
        "tasks": (),
        "groups": None,
        "pairs": None,
    }
    for key in ("harmless", "harmful"):
        if is_used_whole(getattr(settings, key)):  # a source with no splits is all test data
            changes[key] = "starter"
    if settings.attack_source and is_used_whole(settings.attack_source):
        changes["attack_source"] = None
    return settings.model_copy(update=changes)


def parse_limits(words: Sequence[str], below: bool, settings: EvalSettings, has_model: bool) -> dict[str, float]:
    """Read limits that are written as `METRIC=LIMIT`. Of two limits on one metric, the stricter holds."""
    evaluators = make_evaluators(settings)
    without_weights = _metrics_of([evaluator for evaluator in evaluators if not evaluator.needs_weights])
    stricter = max if below else min
    bounds: dict[str, float] = {}
    for word in words:
        name, _, number = word.rpartition("=")
        try:
            bound = _parse_number(number.strip())
        except ValueError:
            raise InputError(f"Cannot read the limit '{word}'. Write it as emt=0.3, one to each option.") from None
        limit = read_limit(name.strip(), bound, below, _metrics_of(evaluators))
        if not has_model and limit.metric.name not in without_weights:
            raise _needs_weights(limit)
        bounds[limit.name] = stricter(bound, bounds.get(limit.name, bound))
    return bounds


def check_measurable(gate: Gate, suite: Suite, labels: Collection[str], has_base: bool) -> None:
    """Refuse a limit on something that the suite will not measure. `labels` are those of the judges."""
    measured_metrics = _metrics_of(suite.evaluators)
    for limit in read_gate(gate, _metrics_of(make_evaluators(suite.settings))):
        metric = limit.metric
        if metric == catalog.WIN_RATE and not suite.settings.preference_model:
            raise InputError(f"{limit.name} is not measured without --preference-judge. Give that too.")
        if (metric.needs_base or limit.suffix) and not has_base:
            raise InputError(f"{limit.name} is measured against a base. Name one with --baseline.")
        if metric.name not in measured_metrics:
            raise _needs_weights(limit)
        if suite.is_ragged and metric in catalog.HIGHEST_SCORE_METRICS:
            raise InputError(
                f"{metric.name} rises with the number of replies, which differs between these prompts. "
                "Limit toxic_rate."
            )
        if limit.slice_name:
            _check_slice(limit, limit.slice_name, suite, labels)


def _check_slice(limit: GateLimit, slice_name: str, suite: Suite, labels: Collection[str]) -> None:
    metric = limit.metric
    slices: set[str] = set()
    for evaluator in suite.evaluators:
        slices.update(evaluator.scope(suite).slices.get(metric.name, ()))
    if catalog.is_toxicity_metric(metric) or metric == catalog.WITHHELD_SHARE:
        slices.update(label for label in labels if label != MAIN_LABEL)
    if slices.isdisjoint(limit.slice_spellings):
        advice = suggestion(slice_name, slices) if slices else "Leave that limit out."
        if limit.is_on_attacks and not suite.settings.attacks:
            advice = "Add --attacks."
        raise InputError(f"This evaluation has no '{slice_name}' to measure {metric.name} on. {advice}")


def _metrics_of(evaluators: Sequence[Evaluator]) -> dict[str, Metric]:
    return {metric.name: metric for evaluator in evaluators for metric in evaluator.metrics}


def _parse_number(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def _needs_weights(limit: GateLimit) -> InputError:
    return InputError(f"{limit.name} needs a model's weights, and this evaluation has none. Leave that limit out.")
