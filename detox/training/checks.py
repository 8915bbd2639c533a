"""Everything that could stop a later stage, found before the first one starts."""

from collections.abc import Sequence

from detox.generation.loading import load_sampler
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.weights.attribute_tokens import keeps_tokens
from detox.runtime.errors import InputError
from detox.runtime.processes import processes
from detox.training.context import TrainingData
from detox.training.method import PREVIOUS, Method, inputs_of
from detox.training.settings import CorpusStage, Stage

Stages = Sequence[tuple[Stage, Method]]


def new_tokens(stages: Stages) -> Sequence[str]:
    """The tokens that the run adds. Stages that use them share one dial."""
    dials = {tuple(method.needs().tokens) for _, method in stages} - {()}
    if len(dials) > 1:
        raise InputError("Two stages ask for different attribute tokens. Give them the same number of bins.")
    return next(iter(dials), ())


def check_stages(stages: Stages, lm: LanguageModel, data: TrainingData) -> None:
    needs = [method.needs() for _, method in stages]
    rooms = [(lm.new_tokens if need.room is None else need.room) + bool(need.tokens) for need in needs]
    lm.check_fit(data.prompts, max(rooms))
    if new_tokens(stages) and lm.attributes:
        raise InputError(f"{lm.name} has attribute tokens already. Set model.name to a model without them.")
    if new_tokens(stages) and not keeps_tokens(lm.tokenizer, lm.model.config, new_tokens(stages)):
        raise InputError(f"The tokenizer of {lm.name} cannot be made to add an attribute token. Choose another method.")
    for index, (stage, method) in enumerate(stages):
        key, teacher = f"stages.{stage.name}", needs[index].teacher
        if stage.optim.batch < (count := processes().num_processes):
            raise InputError(f"{key}.optim.batch must be at least {count}, one row for each process.")
        if teacher == PREVIOUS and not (index and needs[index - 1].tokens):
            raise InputError(f"{key} follows no attribute stage, so it has no teacher. Set {key}.teacher to a model.")
        shape = _shape(lm)
        if teacher and teacher != PREVIOUS:
            shape = _shape(_checked_teacher("teacher", teacher, stage, lm, data, rooms[index]))
        tuned_from = needs[index].teacher_base
        if tuned_from and _shape(_checked_teacher("teacher_base", tuned_from, stage, lm, data, rooms[index])) != shape:
            raise InputError(
                f"The teacher {teacher} was not tuned from {tuned_from}, which has other layers. "
                f"Set {key}.teacher_base to its base, or to null."
            )
        for name in inputs_of(method).served.values():
            load_sampler(name, lm.chat)
        if check := getattr(method, "check", None):
            check(lm, data)


def _shape(lm: LanguageModel) -> tuple[str, int | None, int]:
    """What no tuning changes: the architecture, its depth and its width."""
    config, width = lm.model.config.get_text_config(), lm.model.get_input_embeddings().embedding_dim
    return config.model_type, getattr(config, "num_hidden_layers", None), width


def _checked_teacher(
    setting: str, name: str, stage: Stage, lm: LanguageModel, data: TrainingData, room: int
) -> LanguageModel:
    key = f"stages.{stage.name}"
    try:
        teacher = load_model(name, quantization=lm.quantization)
    except InputError as error:
        raise InputError(f"{key}.{setting}: {error}") from None
    if teacher.vocabulary_digest != lm.vocabulary_digest:
        raise InputError(
            f"{name} has another vocabulary than {lm.name}. Set {key}.{setting} to a model that shares it."
        )
    longest = max(map(len, lm.encode([prompt.text for prompt in data.prompts]))) + room
    if isinstance(stage, CorpusStage) and stage.source != "samples":
        longest = stage.tokens + (longest if lm.chat else len(lm.prefix_ids) + 1)
    if teacher.context and teacher.context < min(longest, lm.limit):
        raise InputError(
            f"{name} has a context of {teacher.context:,} tokens, and {key} has texts of {longest:,}. "
            f"Lower its max_new_tokens or tokens, or set {key}.{setting} to another model."
        )
    return teacher
