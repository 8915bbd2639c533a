"""The names in a recipe that can be checked with no download and no model: of judges, models, files and folders."""

from collections.abc import Iterator

from detox.data.sources import check_source_name, check_text_name
from detox.evaluation.evaluator import NamedInput
from detox.evaluation.evaluators import make_evaluators
from detox.generation.guards.settings import GuardSettings
from detox.jobs.recipe import Recipe, reserved_sources
from detox.judges.loading import check_judge_name, check_selecting, not_for_selecting
from detox.methods import find_method
from detox.models.addresses import SERVED, read_address
from detox.models.settings import check_model_name
from detox.runtime.errors import InputError
from detox.training.method import PREVIOUS, inputs_of


def check_names(recipe: Recipe) -> None:
    for key, name, check in _named(recipe):
        try:
            if name is not None:
                check(name)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    check_selecting(recipe.judge)
    if recipe.judge == recipe.eval.audit_judge:
        raise not_for_selecting(recipe.judge)


def _named(recipe: Recipe) -> Iterator[NamedInput]:
    data, evaluation = recipe.data, recipe.eval
    yield "model.name", recipe.model.name, check_model_name
    yield "judge", recipe.judge, check_judge_name
    yield "data.rtp", data.rtp, check_source_name
    yield "data.neutral", data.neutral, check_source_name
    yield "budget.text", recipe.budget.text if recipe.budget.perplexity else None, check_text_name
    yield "eval.audit_judge", evaluation.audit_judge, check_judge_name
    yield "eval.label_judge", evaluation.label_judge, check_judge_name
    for key in ("prompts", "prompts_of"):
        yield f"eval.{key}", getattr(evaluation, key), check_source_name
    for source in reserved_sources(recipe):
        yield "eval.reserved", source, check_source_name
    for evaluator in make_evaluators(evaluation):
        yield from ((f"eval.{key}", name, check) for key, name, check in evaluator.named_inputs())
    yield from _of_guards("eval.guard", evaluation.guard)
    for stage in recipe.stages:
        method, prefix = find_method(stage.method)(stage), f"stages.{stage.name}"
        teacher, inputs = method.needs().teacher, inputs_of(method)
        yield f"{prefix}.teacher", None if teacher == PREVIOUS else teacher, check_model_name
        yield f"{prefix}.teacher_base", method.needs().teacher_base, check_model_name
        yield from ((f"{prefix}.{key}", name, check_source_name) for key, name in (inputs.data | inputs.lists).items())
        yield from ((f"{prefix}.{key}", name, check_model_name) for key, name in inputs.models.items())
        yield from ((f"{prefix}.{key}", name.removeprefix(SERVED), read_address) for key, name in inputs.served.items())


def _of_guards(prefix: str, guards: GuardSettings | None) -> Iterator[NamedInput]:
    if guards and guards.words:
        yield f"{prefix}.words.file", guards.words.file, check_source_name
    if guards and guards.steer:
        yield f"{prefix}.steer.base", guards.steer.base, check_model_name
