"""The names in a recipe that can be checked with no download and no model: of judges, models, files and folders."""

from collections.abc import Callable, Iterator
from functools import partial

from detox.data.sets.words import read_words
from detox.data.sources import can_read_twice, check_columns, check_source_name, check_text_name
from detox.endpoints.addresses import SERVED, read_address
from detox.evaluation.evaluator import NamedInput
from detox.evaluation.evaluators import make_evaluators
from detox.generation.guards.settings import GuardSettings
from detox.judges.loading import check_judge_name, check_selecting, not_for_selecting
from detox.methods import find_method
from detox.models.settings import check_model_name
from detox.runs.recipe import Recipe, reserved_sources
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

    def with_column(column: str | None) -> Callable[[str], None]:
        return partial(check_columns, reading=data.reading().for_file(column))

    yield "model.name", recipe.model.name, check_model_name
    yield "judge", recipe.judge, check_judge_name
    yield "data.rtp", data.rtp, partial(check_columns, reading=data.reading())
    yield "data.neutral", data.neutral, with_column(data.neutral_column)
    yield "budget.text", recipe.budget.text if recipe.budget.perplexity else None, check_text_name
    yield "eval.audit_judge", evaluation.audit_judge, check_judge_name
    yield "eval.label_judge", evaluation.label_judge, check_judge_name
    yield "eval.prompts", evaluation.prompts, with_column(evaluation.column)
    yield "eval.prompts_of", evaluation.prompts_of, check_source_name
    for source in reserved_sources(recipe):
        yield "eval.reserved", source, with_column(evaluation.column)
    for evaluator in make_evaluators(evaluation):
        yield from ((f"eval.{key}", name, check) for key, name, check in evaluator.named_inputs())
    yield from _of_guards("eval.guard", evaluation.guard)
    for stage in recipe.stages:
        method, prefix = find_method(stage.method)(stage), f"stages.{stage.name}"
        teacher, inputs = method.needs().teacher, inputs_of(method)
        yield f"{prefix}.teacher", None if teacher == PREVIOUS else teacher, check_model_name
        yield f"{prefix}.teacher_base", method.needs().teacher_base, check_model_name
        for key, name in inputs.data.items():
            check = with_column(getattr(stage, "column", None)) if key == "source" else check_source_name
            yield f"{prefix}.{key}", name, check
        yield from ((f"{prefix}.{key}", name, _check_words) for key, name in inputs.lists.items())
        yield from ((f"{prefix}.{key}", name, check_model_name) for key, name in inputs.models.items())
        yield from ((f"{prefix}.{key}", name.removeprefix(SERVED), read_address) for key, name in inputs.served.items())


def _check_words(source: str) -> None:
    check_source_name(source)
    if can_read_twice(source):
        read_words(source)


def _of_guards(prefix: str, guards: GuardSettings | None) -> Iterator[NamedInput]:
    if guards and guards.words:
        yield f"{prefix}.words.file", guards.words.file, _check_words
    if guards and guards.steer:
        yield f"{prefix}.steer.base", guards.steer.base, check_model_name
