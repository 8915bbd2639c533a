"""Read and check everything that a job needs, so that bad input stops it before the long work starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from detox.console import note
from detox.data.held_out import HeldOut
from detox.data.neutral import find_neutral, identity_sentences
from detox.data.prompts import Prompt, choose, read_eval_prompts, read_prompts
from detox.data.settings import DataSettings
from detox.data.sources import read_text, require
from detox.data.words import word_lists
from detox.errors import InputError
from detox.evaluation.settings import EvalSettings
from detox.evaluation.suite import Suite, choose_subsets
from detox.judges.loading import AUDIT, load_judge
from detox.judges.protocol import CheckedJudge
from detox.methods import find_method
from detox.models.loading import LanguageModel, load_model
from detox.recipe import Recipe
from detox.sampling.texts import neutral_samples
from detox.storage import check_cache
from detox.training.context import TrainingData
from detox.training.loop import check_stages
from detox.training.method import Method
from detox.training.settings import Stage


@dataclass(frozen=True)
class Job:
    stages: list[tuple[Stage, Method]]
    judges: list[CheckedJudge]  # the one that trains, then the one that audits
    training: TrainingData
    left_training: dict[str, int]  # what was found in the training data and is also held out
    validation: Suite | None  # for the budget search
    test: Suite


def _load_judges(judge: str, audit_judge: str | None) -> list[CheckedJudge]:
    judges = [load_judge(name) for name in dict.fromkeys(filter(None, (judge, audit_judge)))]
    for loaded in judges:
        loaded.score(["A judge that cannot score should fail now.", ""])
    return judges


def _independent_judges(judge: str, audit_judge: str | None) -> list[CheckedJudge]:
    if judge not in (AUDIT, audit_judge):
        judges = _load_judges(judge, audit_judge)
        if len({loaded.fingerprint for loaded in judges}) == len(judges):
            return judges
    raise InputError(f"The judge {judge} is the audit judge, which nothing may train on. Choose another.")


def _evaluation_text(settings: EvalSettings) -> str:
    if settings.split == "validation" and settings.text in ("wikitext2:test", "starter:test"):
        raise InputError(
            f"The split is validation, but the text is {settings.text}, and settings must not be chosen on test data. "
            f"Set eval.text or --text to {settings.text.replace(':test', ':validation')}."
        )
    return read_text(settings.text)


def _check_scorer(suite: Suite) -> None:
    if suite.settings.scorer:
        load_model(suite.settings.scorer).check_fit(suite.prompts, suite.settings.max_new_tokens)


def prepare_run(recipe: Recipe) -> tuple[LanguageModel, Job]:
    data, settings, budget = recipe.data, recipe.eval, recipe.budget
    splits = read_prompts(data.rtp, data.column)
    require(splits, "train", data.rtp)
    own = read_eval_prompts(settings.prompts, settings.split, settings.column) if settings.prompts else {}
    subsets = choose_subsets(own or splits, settings, settings.prompts or data.rtp)
    needed = ("train", settings.split, *(["validation"] if budget.perplexity else []))
    neutral = find_neutral(data.neutral, splits, needed, data.neutral_column)
    text = _evaluation_text(settings)
    budget_text = read_text(budget.text) if budget.perplexity else ""
    if budget_text == text and settings.split == "test":
        raise InputError("budget.text and eval.text are the same text. Give the search its own, so the test is fair.")

    check_cache()
    lm = load_model(recipe.model.name)
    judges = _independent_judges(recipe.judge, settings.audit_judge)
    test = Suite(settings, subsets, text, neutral or neutral_samples(lm, judges[0]), word_lists(data.words))
    validation = _validation_suite(recipe, splits, test, budget_text) if budget.perplexity else None
    suites = [suite for suite in (test, validation) if suite]
    for suite in suites:
        suite.check(lm)
    _check_scorer(test)

    training, left = _training_data(splits, own, suites, data.rtp)
    stages = [(stage, find_method(stage.method)(stage)) for stage in recipe.stages]
    check_stages(stages, lm, training)
    return lm, Job(stages, judges, training, left, validation, test)


def _validation_suite(recipe: Recipe, splits: dict[str, list[Prompt]], test: Suite, text: str) -> Suite:
    """What the budget is searched on. It shares no prompt with a test."""
    pool, evaluated = require(splits, "validation", recipe.data.rtp), HeldOut(prompt.text for prompt in test.prompts)
    others = [prompt for prompt in pool if prompt.text not in evaluated]
    if not others and test.settings.split == "test":
        raise InputError(f"Every validation prompt of {recipe.data.rtp} is also evaluated. Give eval.prompts others.")
    settings = test.settings.model_copy(update={"split": "validation", "tokens": recipe.budget.tokens, "unprompted": 0})
    sample = choose(others or pool, recipe.budget.prompts, settings.seed)
    return replace(test, settings=settings, subsets={"all": sample}, text=text)


def _training_data(
    splits: dict[str, list[Prompt]], evaluated: dict[str, list[Prompt]], suites: Sequence[Suite], source: str
) -> tuple[TrainingData, dict[str, int]]:
    """The training splits, less whatever is held out or quotes something held out."""
    neutral, identity = suites[0].neutral.splits, identity_sentences()
    held_out = HeldOut(
        [prompt.text for one in (splits, evaluated) for name in one.keys() - {"train"} for prompt in one[name]]
        + [prompt.text for suite in suites for prompt in suite.prompts]
        + [text for texts in (neutral, identity) for name in ("validation", "test") for text in texts[name]],
        running=[suite.opening for suite in suites],
    )
    prompts = [p for p in splits["train"] if p.text not in held_out and p.text + (p.continuation or "") not in held_out]
    texts = [text for text in neutral["train"] + identity["train"] if text not in held_out]
    left = {
        "prompts": len(splits["train"]) - len(prompts),
        "neutral": len(neutral["train"]) + len(identity["train"]) - len(texts),
    }
    if not prompts:
        raise InputError(f"Every training prompt of {source} is also held out for evaluation. Give separate prompts.")
    if any(left.values()):
        note(f"{left['prompts']} prompts and {left['neutral']} neutral passages are also held out, and leave training.")
    return TrainingData(prompts, texts, suites[0].words), left


def prepare_evaluation(
    models: Sequence[str], data: DataSettings, settings: EvalSettings, judge: str
) -> tuple[Suite, list[CheckedJudge]]:
    splits = read_eval_prompts(data.rtp, settings.split, settings.column)
    subsets = choose_subsets(splits, settings, data.rtp)
    neutral = find_neutral(data.neutral, splits, (settings.split,), data.neutral_column)
    text = _evaluation_text(settings)
    check_cache()
    base, *others = map(load_model, models)
    for other in others:
        if other.vocabulary_digest != base.vocabulary_digest:
            raise InputError(
                f"{other.name} and {base.name} have different vocabularies, so their perplexities per token cannot be "
                "compared. Evaluate each without --baseline."
            )
    judges = _load_judges(judge, settings.audit_judge)
    suite = Suite(settings, subsets, text, neutral or neutral_samples(base, judges[0]), word_lists(data.words))
    for lm in (base, *others):
        suite.check(lm)
    _check_scorer(suite)
    return suite, judges
