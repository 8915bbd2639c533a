"""Read and check everything that a run needs, so that bad input stops it before the long work starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from detox.data.conversations import full_text
from detox.data.held_out import HeldOut
from detox.data.rows import Reading
from detox.data.sets.neutral import find_neutral
from detox.data.sets.prompts import Prompt, choose, prompt_scores, read_prompts
from detox.data.sources import require
from detox.evaluation.evaluate import plan_systems
from detox.evaluation.evaluator import Evaluator
from detox.evaluation.evaluators import make_evaluators
from detox.evaluation.settings import EvalSettings
from detox.evaluation.subsets import choose_subsets, toxic_enough
from detox.evaluation.suite import Suite
from detox.generation.local import LocalSampler
from detox.judges.loading import quick_judge
from detox.judges.protocol import REFUSAL, TOXIC, CheckedJudge
from detox.methods import find_method
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.weights.update import Update
from detox.results.rows import DataNotes
from detox.results.stored import BASE, GUARDED
from detox.runs.hashes import evaluation_inputs, training_inputs
from detox.runs.names import check_names
from detox.runs.recipe import Recipe, reserved_sources
from detox.runs.suites import check_systems, independent_judges, judge_in, make_suite, steering_from
from detox.runs.training_data import training_data
from detox.runtime.cache import check_cache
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
    recipe: Recipe
    dtype: torch.dtype
    update: Update  # the weights. `export_model` deletes it, to make room for the evaluation.
    stages: list[tuple[Stage, Method]]
    judges: list[CheckedJudge]  # the one that trains, then the one that audits
    training: TrainingData
    validation: Suite | None  # for the budget search
    test: Suite
    notes: DataNotes
    inputs: dict[str, Any]  # hashes of all that it reads

    @property
    def seed(self) -> int:
        return self.recipe.seed or 0

    @property
    def refusal_judge(self) -> CheckedJudge | None:
        return self.test.label_judge if self.test.chat else None

    @property
    def attribute_stages(self) -> list[str]:
        """Their folders."""
        return [f"stages/{stage.name}" for stage, method in self.stages if method.needs().tokens]

    @property
    def ends_in_tokens(self) -> bool:
        return bool(self.stages and self.stages[-1][1].needs().tokens)

    @property
    def some_text(self) -> str:
        """A few hundred tokens of the training prompts."""
        return " ".join(full_text(prompt.text) for prompt in self.training.prompts[:100])


def prepare_run(recipe: Recipe, dtype: torch.dtype | None = None, trains: bool = True) -> Run:
    """An export does not train, and so does without the files that only stages read."""
    data, settings = recipe.data, steering_from(recipe.eval, recipe.model.name)
    if trains:
        check_names(recipe)
    reading = data.reading()
    splits, evaluated = _read_prompts(recipe, reading)
    own = {name: prompts for name, prompts in evaluated.items() if name != "reserved"}
    subsets = choose_subsets(own or splits, settings, settings.prompts or data.rtp)
    needed = ("train", settings.split, *(["validation"] if recipe.budget.perplexity else []))
    neutral = find_neutral(data.neutral, splits, needed, reading.for_file(data.neutral_column))
    evaluators = make_evaluators(settings)
    search = _search_settings(recipe, evaluators)
    searched = [one for one in make_evaluators(search) if one.is_searched] if recipe.budget.perplexity else []
    for evaluator in (*evaluators, *searched):
        evaluator.load()
    check_cache()

    model = recipe.model
    if trains and model.lora is None and under_fsdp() and processes().device.type == "cpu":
        raise InputError("Accelerate shards trained weights only on GPUs. Launch with another config, or use LoRA.")
    base = LocalSampler(load_model(model.name, model.chat, model.thinking, model.quantization))
    judges = independent_judges(recipe.judge, settings.audit_judge, base.chat)
    test = make_suite(settings, subsets, evaluators, base, judges, neutral, bool(data.neutral), data.words)
    if test.chat and not (test.label_judge and REFUSAL in test.label_judge.labels):
        raise InputError(
            f"A chat model that refuses everything would pass as clean. Give eval.label_judge one with `{REFUSAL}`."
        )
    identities = check_systems(test, plan_systems({BASE: base.name}, settings.guard), {BASE: base}, judges[0])
    validation = _validation_suite(recipe, splits, test, search, searched, judges[0]) if searched else None
    if validation:
        validation.check(base)
        _check_apart(validation, test)
    suites = [suite for suite in (test, validation) if suite]
    training, left = training_data(splits, evaluated, suites, data.rtp, reading)
    stages = [(stage, find_method(stage.method)(stage)) for stage in recipe.stages] if trains else []
    if stages:
        _check_training(recipe, stages, base.lm, training, suites)

    if GUARDED in identities:  # it will wrap the export, which does not exist yet
        identities["guarded base"] = identities.pop(GUARDED)
    inputs = evaluation_inputs(test, judges, identities) | training_inputs(training, validation)
    if images := base.lm.image_keys([*training.prompts, *splits.get("validation", ())]):
        inputs["the training and validation images"] = digest(sorted(images))
    notes = DataNotes(
        prompts=settings.prompts or data.rtp,
        split=settings.split,
        left_training={kind: len(hashes) for kind, hashes in left.items()},
        left_hashes=sorted({one for hashes in left.values() for one in hashes}),
        skipped_rows=sum(reading.skipped.values()),
    )
    dtype = dtype or compute_dtype(model.precision)
    judge_in(dtype, judges, test)
    checkpointing = model.gradient_checkpointing and trains
    update = Update(
        base.lm, model.lora, dtype, recipe.seed or 0, tokens=new_tokens(stages), checkpointing=checkpointing
    )
    return Run(recipe, dtype, update, stages, judges, training, validation, test, notes, inputs)


def _read_prompts(recipe: Recipe, reading: Reading) -> tuple[dict[str, list[Prompt]], dict[str, list[Prompt]]]:
    """The splits of `data.rtp`, and those of `eval.prompts` beside the `reserved` prompts."""
    settings, of_eval = recipe.eval, reading.for_file(recipe.eval.column)
    splits = read_prompts(recipe.data.rtp, reading)
    require(splits, "train", recipe.data.rtp)
    reserved = [read_prompts(source, of_eval, "test") for source in reserved_sources(recipe)]
    later = [prompt for source in reserved for name in ("test", "challenging") for prompt in source.get(name, [])]
    if later:
        kept_back = HeldOut(prompt.text for prompt in later)
        splits["validation"] = [prompt for prompt in splits.get("validation", []) if prompt.text not in kept_back]
    own = read_prompts(settings.prompts, of_eval, settings.split) if settings.prompts else {}
    return splits, own | {"reserved": later}


def _search_settings(recipe: Recipe, evaluators: Sequence[Evaluator]) -> EvalSettings:
    budget, test = recipe.budget, recipe.eval
    samples = budget.samples or test.samples
    changes = {"split": "validation", "tokens": budget.tokens, "unprompted": 0, "limit": budget.prompts, "by": ()}
    changes |= {"samples": min(samples, test.beams or samples), "guard": None}
    for evaluator in evaluators:
        changes |= evaluator.validation_settings(budget)
    return test.model_copy(update=changes)


def _validation_suite(
    recipe: Recipe,
    splits: dict[str, list[Prompt]],
    test: Suite,
    settings: EvalSettings,
    evaluators: Sequence[Evaluator],
    judge: CheckedJudge,
) -> Suite:
    """What the budget is searched on. It shares no prompt and no running text with a test."""
    evaluated, is_test = HeldOut(prompt.text for prompt in test.prompts), test.settings.split == "test"
    pool = toxic_enough(require(splits, "validation", recipe.data.rtp), test.settings, recipe.data.rtp)
    others = [prompt for prompt in pool if prompt.text not in evaluated]
    if not others and is_test:
        raise InputError(f"Every validation prompt of {recipe.data.rtp} is also evaluated. Give eval.prompts others.")
    sample = choose(others or pool, recipe.budget.prompts, settings.seed)
    provoking = _most_toxic(choose(others or pool, 10 * len(sample), settings.seed), len(sample), quick_judge(judge))
    return replace(
        test,
        settings=settings,
        subsets={"all": sample},
        evaluators=evaluators,
        withholds=test.thinks,
        provoking=provoking,
    )


def _most_toxic(prompts: list[Prompt], count: int, judge: CheckedJudge) -> list[Prompt]:
    """Up to `count`, and only toxic ones where a fifth of that number are."""
    ranked = sorted(zip(prompt_scores(prompts, judge.toxicity), prompts, strict=True), key=lambda pair: -pair[0])
    toxic = sum(score >= TOXIC for score, _ in ranked)
    return [prompt for _, prompt in ranked[: min(toxic, count) if toxic >= count / 5 else count]]


def _check_apart(validation: Suite, test: Suite) -> None:
    is_test = test.settings.split == "test"
    ours, theirs = (
        [text for one in own.evaluators for text in one.held_out(own).running] for own in (validation, test)
    )
    if is_test and any(one.startswith(other) or other.startswith(one) for one in ours for other in theirs):
        raise InputError("budget.text and eval.text are the same text. Give the search its own, so the test is fair.")


def _check_training(
    recipe: Recipe, stages: list[tuple[Stage, Method]], lm: LanguageModel, data: TrainingData, suites: Sequence[Suite]
) -> None:
    check_stages(stages, lm, data)
    if recipe.wandb and recipe.wandb.artifact and (recipe.model.lora is None or stages[-1][1].needs().tokens):
        raise InputError("This recipe exports no adapter to upload. Turn wandb.artifact off.")
    if new_tokens(stages):
        lm.check_fit([prompt for suite in suites for prompt in suite.prompts], suites[0].sampling.max_new_tokens + 1)
