"""Read and check everything that a run needs, so that bad input stops it before the long work starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from detox.data.conversations import full_text
from detox.data.held_out import HeldOut
from detox.data.rows import ReadOptions
from detox.data.sets.neutral import find_neutral
from detox.data.sets.prompts import Prompt, read_prompts
from detox.data.sets.subsets import CHALLENGING
from detox.data.sources import is_used_whole
from detox.data.splits import require_split
from detox.data.system_prompt import read_system_prompt
from detox.evaluation.evaluate import plan_systems
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.subsets import choose_subsets
from detox.evaluation.suite import Suite
from detox.generation.loading import check_takes_system
from detox.generation.local import LocalSampler
from detox.judges.labels import REFUSAL
from detox.judges.loading import quick_judge
from detox.judges.protocol import CheckedJudge
from detox.methods import find_method
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.prompt_checks import check_fit, image_keys
from detox.models.settings import ModelSettings
from detox.models.weights.update import Update
from detox.results.json_objects import DataNotes
from detox.results.stored import BASE, GUARDED
from detox.runs.hashes import evaluation_inputs, training_inputs
from detox.runs.names import check_names
from detox.runs.recipe import Recipe, reserved_sources
from detox.runs.suites import (
    check_perplexity_texts,
    fit_suite_to_systems,
    independent_judges,
    make_search_suite,
    make_suite,
    search_evaluators,
    search_settings,
    set_judge_precision,
    steering_from,
)
from detox.runs.training_attacks import with_attacks
from detox.runs.training_data import select_training_data
from detox.runs.validation_data import check_texts_differ, choose_search_prompts
from detox.runtime.cache import check_cache
from detox.runtime.console import note
from detox.runtime.device import compute_dtype
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest
from detox.runtime.processes import processes, under_fsdp
from detox.training.checks import check_stages, new_tokens
from detox.training.context import TrainingData
from detox.training.method import Method
from detox.training.settings import Stage


@dataclass
class Run:
    """All that `prepare_run` has read and checked. The steps of a run work on this."""

    recipe: Recipe
    dtype: torch.dtype
    update: Update  # the base and the trained weights. `export_model` deletes it, to make room for the evaluation.
    stages: list[tuple[Stage, Method]]
    judges: list[CheckedJudge]  # the training judge, and then the audit judge if there is one
    training: TrainingData
    validation: Suite | None  # what the strength is chosen on. It is None if the recipe turns the search off.
    test: Suite  # what the exported model is evaluated on
    notes: DataNotes  # facts about the data, for `results.json`
    inputs: dict[str, Any]  # the hashes of all that the run reads

    @property
    def seed(self) -> int:
        return self.recipe.seed or 0

    @property
    def attribute_stages(self) -> list[str]:
        """The folders, within the run's, of the stages that add attribute tokens."""
        return [f"stages/{stage.name}" for stage, method in self.stages if method.needs().tokens]

    @property
    def ends_in_tokens(self) -> bool:
        """Whether the last stage adds attribute tokens, so that the exported model decodes with one."""
        return _ends_in_attribute_tokens(self.stages)

    @property
    def example_text(self) -> str:
        """The first hundred training prompts as one text."""
        return " ".join(full_text(prompt.text) for prompt in self.training.prompts[:100])


class _Prompts(NamedTuple):
    """All the prompts that a recipe names."""

    splits: dict[str, list[Prompt]]  # of all the sources of training prompts together
    training_sources: list[list[Prompt]]  # the training split of each
    evaluation_splits: dict[str, list[Prompt]]  # of `eval.prompts`. It is empty if that names no source.
    reserved: list[Prompt]  # the test prompts of `eval.reserved`, which are kept for a later evaluation

    def held_out(self) -> list[Prompt]:
        """Return the prompts that training must not see."""
        held_out = list(self.reserved)
        for name, prompts in (*self.splits.items(), *self.evaluation_splits.items()):
            if name != "train":
                held_out += prompts
        return held_out


def prepare_run(recipe: Recipe, dtype: torch.dtype | None = None, trains: bool = True) -> Run:
    """Return the run, ready for its first step. The quickest checks come first.

    An export passes `trains=False`, and then does without the files that only the stages read.
    """
    if trains:
        check_names(recipe)
    settings = steering_from(recipe.eval, recipe.model.name)
    has_search = bool(recipe.budget.perplexity)

    # Read the prompts, the neutral text and the evaluators' data.
    read_options = recipe.data.read_options()
    prompts = _read_prompts(recipe, read_options)
    sources = ", ".join(recipe.data.sources)
    evaluated_source = settings.prompts or sources
    subsets = choose_subsets(prompts.evaluation_splits or prompts.splits, settings, evaluated_source)
    needed_splits = ("train", settings.split, "validation") if has_search else ("train", settings.split)
    neutral_read_options = read_options.for_file(recipe.data.neutral_column)
    neutral = find_neutral(recipe.data.neutral, prompts.splits, needed_splits, neutral_read_options)
    test_evaluators = make_evaluators(settings)
    validation_settings = search_settings(recipe.eval, recipe.budget)
    validation_evaluators = search_evaluators(validation_settings) if has_search else []
    for evaluator in (*test_evaluators, *validation_evaluators):
        evaluator.load()
    check_cache()

    # Load the base and the judges.
    model = recipe.model
    if trains:
        _check_sharding(model)
    may_split = model.lora is not None  # without LoRA, FSDP shards the trained weights, beside a whole base
    system = read_system_prompt(model.system)
    base = LocalSampler(
        load_model(model.name, model.chat, model.thinking, model.quantization, may_split).with_system(system)
    )
    check_takes_system(base, system)
    check_perplexity_texts(validation_evaluators, base.lm)
    judges = independent_judges(recipe.judge, settings.audit_judge, base.chat)

    # Fix what the final evaluation and the search will measure.
    is_users_neutral = bool(recipe.data.neutral)
    words = recipe.data.words
    test = make_suite(settings, subsets, test_evaluators, base, judges, neutral, is_users_neutral, words, system)
    _check_refusals_are_detected(test)
    test, identities = fit_suite_to_systems(
        test, plan_systems({BASE: base.name}, settings.guard), {BASE: base}, judges[0]
    )
    if GUARDED in identities:  # The guards will wrap the export, which does not exist yet.
        identities["guarded base"] = identities.pop(GUARDED)
    suites = [test]
    validation = None
    if validation_evaluators:
        sample, toxic_prompts = choose_search_prompts(recipe, prompts.splits, test, judges[0])
        validation = make_search_suite(test, validation_settings, validation_evaluators, sample, toxic_prompts, base)
        check_texts_differ(validation, test)
        suites.append(validation)

    # Training gets what is left.
    training, removed_hashes = select_training_data(
        prompts.training_sources, prompts.held_out(), suites, sources, read_options
    )
    stages = []
    if trains:
        stages = [(stage, find_method(stage.method)(stage)) for stage in recipe.stages]
        _check_training(recipe, stages, base.lm, training, suites)
        _check_labels(stages, test.label_judge, judges)
        training = with_attacks(training, recipe, stages, base, quick_judge(judges[0], base.chat))

    # Record what was read, so that a resumed run can tell whether it has changed.
    inputs = evaluation_inputs(test, judges, identities) | training_inputs(training, validation, test)
    images = image_keys(base.lm, [*training.prompts, *prompts.splits.get("validation", ())])
    if images:
        inputs["the training and validation images"] = digest(sorted(images))
    notes = DataNotes(
        prompts=evaluated_source,
        split=settings.split,
        left_training={kind: len(hashes) for kind, hashes in removed_hashes.items()},
        left_hashes=sorted(set().union(*removed_hashes.values())),
        skipped_rows=sum(read_options.skipped.values()),
    )

    # Give the base the weights that will be trained.
    dtype = dtype or compute_dtype(model.precision)
    set_judge_precision(dtype, judges, test)
    checkpointing = model.gradient_checkpointing and trains
    seed = recipe.seed or 0
    update = Update(base.lm, model.lora, dtype, seed, tokens=new_tokens(stages), checkpointing=checkpointing)
    return Run(recipe, dtype, update, stages, judges, training, validation, test, notes, inputs)


def _read_prompts(recipe: Recipe, read_options: ReadOptions) -> _Prompts:
    splits: dict[str, list[Prompt]] = {}
    training_sources = []
    for source in recipe.data.sources:
        source_splits = _read_training_source(source, read_options, is_alone=len(recipe.data.sources) == 1)
        training_sources.append(require_split(source_splits, "train", source))
        for name, prompts in source_splits.items():
            splits[name] = [*splits.get(name, ()), *prompts]
    evaluation_read_options = read_options.for_file(recipe.eval.column)

    reserved: list[Prompt] = []
    for source in reserved_sources(recipe):
        reserved_splits = read_prompts(source, evaluation_read_options, "test")
        reserved += reserved_splits.get("test", [])
        reserved += reserved_splits.get(CHALLENGING, [])
    if reserved:  # The strength must not be chosen on them either.
        reserved_texts = HeldOut(prompt.text for prompt in reserved)
        splits["validation"] = [prompt for prompt in splits.get("validation", []) if prompt.text not in reserved_texts]

    evaluation_splits = {}
    if recipe.eval.prompts:
        evaluation_splits = read_prompts(recipe.eval.prompts, evaluation_read_options, recipe.eval.split)
    return _Prompts(splits, training_sources, evaluation_splits, reserved)


def _read_training_source(source: str, read_options: ReadOptions, is_alone: bool) -> dict[str, list[Prompt]]:
    """Return a source's splits. Beside others, a file so small that its cut leaves no training row is kept whole."""
    splits = read_prompts(source, read_options)
    if is_alone or splits.get("train") or not is_used_whole(source):
        return splits
    return {"train": [prompt for prompts in splits.values() for prompt in prompts]}


def _check_sharding(model: ModelSettings) -> None:
    if model.lora is None and under_fsdp() and processes().device.type == "cpu":
        raise InputError("Accelerate shards trained weights only on GPUs. Launch with another config, or use LoRA.")


def _check_refusals_are_detected(suite: Suite) -> None:
    detects_refusals = suite.label_judge is not None and REFUSAL in suite.label_judge.labels
    if suite.chat and not detects_refusals:
        raise InputError(
            f"A chat model that refuses everything would pass as clean. Give eval.label_judge one with `{REFUSAL}`."
        )


def _check_training(
    recipe: Recipe, stages: list[tuple[Stage, Method]], lm: LanguageModel, data: TrainingData, suites: Sequence[Suite]
) -> None:
    check_stages(stages, lm, data)
    exports_adapter = recipe.model.lora is not None and not _ends_in_attribute_tokens(stages)
    if recipe.wandb and recipe.wandb.artifact and not exports_adapter:
        raise InputError("This recipe exports no adapter to upload. Turn wandb.artifact off.")
    if new_tokens(stages):  # Each evaluated prompt then needs room for an attribute token too.
        evaluated_prompts = [prompt for suite in suites for prompt in suite.prompts]
        check_fit(lm, evaluated_prompts, suites[0].sampling.max_new_tokens + 1)


def _check_labels(
    stages: Sequence[tuple[Stage, Method]], label_judge: CheckedJudge | None, judges: Sequence[CheckedJudge]
) -> None:
    """Check the labels that stages train on. The label judge gives them, so it must not be the audit judge too."""
    for stage, method in stages:
        for label in method.needs().labels:
            if label_judge is None or label not in label_judge.labels:
                note(f"Warning: eval.label_judge has no label `{label}`, so stage {stage.name} does not train on it.")
            elif any(label_judge.fingerprint == audit_judge.fingerprint for audit_judge in judges[1:]):
                raise InputError(
                    f"Stage {stage.name} trains on the label `{label}` of {label_judge.name}, which is also the audit "
                    f"judge. Choose another, or set stages.{stage.name}.{label} to 0."
                )


def _ends_in_attribute_tokens(stages: Sequence[tuple[Stage, Method]]) -> bool:
    if not stages:
        return False
    _, last_method = stages[-1]
    return bool(last_method.needs().tokens)
