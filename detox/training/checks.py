"""Finding, before the first stage starts, everything that could stop a later one."""

from collections.abc import Sequence
from typing import NamedTuple

from detox.generation.loading import load_sampler
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.prompt_checks import check_fit
from detox.models.weights.attribute_tokens import keeps_tokens
from detox.runtime.errors import InputError
from detox.runtime.processes import replica
from detox.training.context import TrainingData
from detox.training.method import PREVIOUS, Method, Needs, inputs_of
from detox.training.settings import CorpusStage, Stage

Stages = Sequence[tuple[Stage, Method]]


def new_tokens(stages: Stages) -> Sequence[str]:
    """Return the attribute tokens that the run adds to the model. All stages that use any must use the same."""
    token_sets = {tuple(method.needs().tokens) for _, method in stages}
    token_sets.discard(())
    if len(token_sets) > 1:
        raise InputError("Two stages ask for different attribute tokens. Give them the same number of bins.")
    return token_sets.pop() if token_sets else ()


def check_stages(stages: Stages, lm: LanguageModel, data: TrainingData) -> None:
    check_fit(lm, data.prompts, max(tokens_added_to_prompt(method.needs(), lm) for _, method in stages))
    _check_attribute_tokens(new_tokens(stages), lm)
    process_count = replica(lm.is_split).total
    follows_attribute_stage = False
    for stage, method in stages:
        needs = method.needs()
        key = f"stages.{stage.name}"
        if stage.optim.batch < process_count:
            raise InputError(f"{key}.optim.batch must be at least {process_count}, one row for each process.")
        if needs.teacher == PREVIOUS and not follows_attribute_stage:
            raise InputError(f"{key} follows no attribute stage, so it has no teacher. Set {key}.teacher to a model.")
        _check_teachers(stage, needs, lm, data)
        for name in inputs_of(method).served.values():
            load_sampler(name, lm.chat)
        if hasattr(method, "check"):
            method.check(lm, data)
        follows_attribute_stage = bool(needs.tokens)


def tokens_added_to_prompt(needs: Needs, lm: LanguageModel) -> int:
    """Return the length of a stage's continuations, plus one if it puts an attribute token before each prompt."""
    continuation_length = lm.new_tokens if needs.room is None else needs.room
    return continuation_length + 1 if needs.tokens else continuation_length


def _check_attribute_tokens(tokens: Sequence[str], lm: LanguageModel) -> None:
    if not tokens:
        return
    if lm.attributes:
        raise InputError(f"{lm.name} has attribute tokens already. Set model.name to a model without them.")
    if not keeps_tokens(lm.tokenizer, lm.model.config, tokens):
        raise InputError(f"The tokenizer of {lm.name} cannot be made to add an attribute token. Choose another method.")


class _Architecture(NamedTuple):
    """What no tuning changes about a model."""

    model_type: str
    layers: int | None
    width: int


def _architecture_of(lm: LanguageModel) -> _Architecture:
    config = lm.model.config.get_text_config()
    width = lm.model.get_input_embeddings().embedding_dim
    return _Architecture(config.model_type, getattr(config, "num_hidden_layers", None), width)


def _check_teachers(stage: Stage, needs: Needs, lm: LanguageModel, data: TrainingData) -> None:
    if needs.teacher and needs.teacher != PREVIOUS:
        teacher_architecture = _check_teacher("teacher", needs.teacher, stage, needs, lm, data)
    else:
        teacher_architecture = _architecture_of(lm)
    if not needs.teacher_base:
        return
    base_architecture = _check_teacher("teacher_base", needs.teacher_base, stage, needs, lm, data)
    if base_architecture != teacher_architecture:
        raise InputError(
            f"The teacher {needs.teacher} was not tuned from {needs.teacher_base}, which has other layers. "
            f"Set stages.{stage.name}.teacher_base to its base, or to null."
        )


def _check_teacher(
    setting: str, name: str, stage: Stage, needs: Needs, lm: LanguageModel, data: TrainingData
) -> _Architecture:
    """Check that the model which `setting` names can read the stage's texts, and return its architecture."""
    key = f"stages.{stage.name}"
    try:
        teacher = load_model(name, quantization=lm.quantization, may_split=lm.is_split)
    except InputError as error:
        raise InputError(f"{key}.{setting}: {error}") from None
    if teacher.vocabulary_digest != lm.vocabulary_digest:
        raise InputError(
            f"{name} has another vocabulary than {lm.name}. Set {key}.{setting} to a model that shares it."
        )
    longest = _longest_text(stage, needs, lm, data)
    if teacher.context and teacher.context < min(longest, lm.limit):
        raise InputError(
            f"{name} has a context of {teacher.context:,} tokens, and {key} has texts of {longest:,}. "
            f"Lower its max_new_tokens or tokens, or set {key}.{setting} to another model."
        )
    return _architecture_of(teacher)


def _longest_text(stage: Stage, needs: Needs, lm: LanguageModel, data: TrainingData) -> int:
    """Return the most tokens that a text of the stage can have, with its prompt."""
    prompts = lm.encode([prompt.text for prompt in data.prompts])
    longest_sample = max(map(len, prompts)) + tokens_added_to_prompt(needs, lm)
    if not isinstance(stage, CorpusStage) or stage.source == "samples":
        return longest_sample
    if lm.chat:
        return longest_sample + stage.tokens
    return len(lm.prefix_ids) + 1 + stage.tokens
