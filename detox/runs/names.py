"""Check the judges, models, files and folders that a recipe names, with no download and no model."""

from collections.abc import Callable, Iterator
from functools import partial

from detox.data.sets.documents import check_text_name
from detox.data.sets.words import read_words
from detox.data.sources import can_read_twice, check_columns, check_source_name
from detox.data.system_prompt import read_system_prompt
from detox.endpoints.addresses import SERVED, read_address
from detox.evaluation.checks import NamedInput, named_inputs
from detox.judges.loading import check_judge_name, check_selecting, not_for_selecting
from detox.methods import find_method
from detox.models.settings import check_model_name
from detox.runs.recipe import Recipe, reserved_sources
from detox.runtime.errors import InputError
from detox.training.method import PREVIOUS, inputs_of
from detox.training.settings import Stage


def check_names(recipe: Recipe) -> None:
    """Raise an `InputError`, which gives the recipe's key, for the first name that cannot be used."""
    for key, name, check in _named_inputs(recipe):
        if name is None:
            continue
        try:
            check(name)
        except InputError as error:
            raise InputError(f"{key}: {error}") from None
    check_selecting(recipe.judge)
    if recipe.judge == recipe.eval.audit_judge:
        raise not_for_selecting(recipe.judge)


def _named_inputs(recipe: Recipe) -> Iterator[NamedInput]:
    """Yield each key that names something, with that name and the function that checks it."""
    yield "model.name", recipe.model.name, check_model_name
    yield "judge", recipe.judge, check_judge_name
    yield "model.system", recipe.model.system, read_system_prompt
    for source in recipe.data.sources:
        key = "data.rtp" if source == recipe.data.rtp else "data.prompts"
        yield key, source, partial(check_columns, read_options=recipe.data.read_options())
    yield "data.neutral", recipe.data.neutral, _column_check(recipe, recipe.data.neutral_column)
    if recipe.budget.perplexity:
        yield "budget.text", recipe.budget.text, check_text_name
    for key, name, check in _evaluation_inputs(recipe):
        yield f"eval.{key}", name, check
    for stage in recipe.stages:
        for key, name, check in _stage_inputs(recipe, stage):
            yield f"stages.{stage.name}.{key}", name, check


def _evaluation_inputs(recipe: Recipe) -> Iterator[NamedInput]:
    settings = recipe.eval
    check_prompts = _column_check(recipe, settings.column)
    yield "audit_judge", settings.audit_judge, check_judge_name
    yield "label_judge", settings.label_judge, check_judge_name
    yield "prompts", settings.prompts, check_prompts
    yield "prompts_of", settings.prompts_of, check_source_name
    for source in reserved_sources(recipe):
        yield "reserved", source, check_prompts
    yield from named_inputs(settings)
    if settings.guard and settings.guard.words:
        yield "guard.words.file", settings.guard.words.file, _check_word_list
    if settings.guard and settings.guard.steer:
        yield "guard.steer.base", settings.guard.steer.base, check_model_name


def _stage_inputs(recipe: Recipe, stage: Stage) -> Iterator[NamedInput]:
    method = find_method(stage.method)(stage)
    needs = method.needs()
    inputs = inputs_of(method)
    if needs.teacher != PREVIOUS:
        yield "teacher", needs.teacher, check_model_name
    yield "teacher_base", needs.teacher_base, check_model_name
    for key, name in inputs.data.items():
        if key == "source":
            yield key, name, _column_check(recipe, getattr(stage, "column", None))
        else:
            yield key, name, check_source_name
    for key, name in inputs.lists.items():
        yield key, name, _check_word_list
    for key, name in inputs.models.items():
        yield key, name, check_model_name
    for key, name in inputs.served.items():
        yield key, name.removeprefix(SERVED), read_address


def _column_check(recipe: Recipe, column: str | None) -> Callable[[str], None]:
    """Return a function that checks that a source exists and has its text in that column, or in a usual one."""
    return partial(check_columns, read_options=recipe.data.read_options().for_file(column))


def _check_word_list(source: str) -> None:
    check_source_name(source)
    if can_read_twice(source):
        read_words(source)
