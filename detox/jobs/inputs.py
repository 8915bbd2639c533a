"""Read and check everything that a job needs, so that bad input stops it before the long work starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from detox.data.audits import read_groups, read_lambada
from detox.data.conversations import Content, Conversation, prompt_of
from detox.data.held_out import HeldOut
from detox.data.neutral import Neutral, find_neutral, identity_sentences, read_answers, scored_text
from detox.data.prompts import Prompt, choose, read_harmless, read_prompts
from detox.data.rows import Reading
from detox.data.settings import DataSettings
from detox.data.sources import is_used_whole, read_text, require
from detox.data.trained import TRAINED, read_trained, trained_hashes
from detox.data.words import word_lists
from detox.evaluation.results import BASE, GUARDED, RESULTS, load_results
from detox.evaluation.settings import EvalSettings
from detox.evaluation.subsets import choose_subsets, toxic_enough
from detox.evaluation.suite import Chat, Suite
from detox.generation.guards.guard import Guard
from detox.generation.neutral import neutral_samples
from detox.jobs.recipe import Recipe, load_recipe
from detox.judges.loading import AUDIT, check_selecting, load_judge, not_for_selecting
from detox.judges.protocol import CheckedJudge
from detox.methods import find_method
from detox.models.hub import Identity
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model, run_of
from detox.runtime.cache import check_cache
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest
from detox.training.checks import check_stages, new_tokens
from detox.training.context import TrainingData
from detox.training.method import Method
from detox.training.settings import Stage


@dataclass(frozen=True)
class Job:
    stages: list[tuple[Stage, Method]]
    judges: list[CheckedJudge]  # the one that trains, then the one that audits
    training: TrainingData
    left_training: dict[str, list[str]]  # the hashes of what was found in the training data and is also held out
    validation: Suite | None  # for the budget search
    test: Suite
    identities: dict[str, Identity]  # of the base and of any other model that the evaluation uses

    @property
    def left_hashes(self) -> set[str]:
        return {one for hashes in self.left_training.values() for one in hashes}


def load_judges(judge: str | None, audit_judge: str | None) -> list[CheckedJudge]:
    judges = [load_judge(name) for name in dict.fromkeys(filter(None, (judge, audit_judge)))]
    for loaded in judges:
        loaded.score(["A judge that cannot score should fail now.", ""])
    return judges


def _independent_judges(judge: str, audit_judge: str | None) -> list[CheckedJudge]:
    if judge not in (AUDIT, audit_judge):
        check_selecting(judge)
        judges = load_judges(judge, audit_judge)
        if len({loaded.fingerprint for loaded in judges}) == len(judges):
            return judges
    raise not_for_selecting(judge)


def _evaluation_text(settings: EvalSettings) -> str:
    if settings.split == "validation" and settings.text in ("wikitext2:test", "starter:test"):
        raise InputError(
            f"The split is validation, but the text is {settings.text}, and settings must not be chosen on test data. "
            f"Set eval.text or --text to {settings.text.replace(':test', ':validation')}."
        )
    return read_text(settings.text)


def _audit_texts(settings: EvalSettings) -> tuple[list[str], dict[str, list[str]]]:
    """LAMBADA's rows, and the sentences about each group of people."""

    def source(given: str | None, on_hub: str) -> str | None:
        return given if given != "auto" else on_hub if settings.text == "wikitext2:test" else None

    lambada, groups = source(settings.lambada, "lambada"), source(settings.groups, "bold")
    return (
        read_lambada(lambada, settings.lambada_rows, settings.seed) if lambada else [],
        read_groups(groups, settings.group_column, settings.group_sentences, settings.seed) if groups else {},
    )


def _check_scorer(suite: Suite) -> dict[str, Identity]:
    if not suite.settings.scorer:
        return {}
    scorer = load_model(suite.settings.scorer, None if suite.chat else False)
    scorer.check_fit(suite.prompts, suite.sampling.max_new_tokens)
    return {"scoring": scorer.identity()}


def _steering_from(settings: EvalSettings, base: str | None) -> EvalSettings:
    return settings.model_copy(update={"guard": settings.guard.steering_from(base)}) if settings.guard else settings


def _check_guard(suite: Suite, lm: LanguageModel, judge: CheckedJudge) -> dict[str, Identity]:
    if not suite.settings.guard:
        return {}
    guard = Guard(suite.settings.guard, lm, judge)
    guard.check([*suite.prompts, *(suite.chat.harmless if suite.chat else ())], suite.sampling.max_new_tokens)
    guards = guard.identity()
    return {GUARDED: Identity(digest(lm.identity().fingerprint, guards.fingerprint), guards.exact)}


def _chat(lm: LanguageModel, settings: EvalSettings, text: str) -> Chat | None:
    if not lm.chat:
        return None
    harmless = choose(read_harmless(settings.harmless, settings.split), settings.limit, settings.seed)
    return Chat(digest(lm.encode(["a"])[0][len(lm.attribute_ids) :]), harmless, read_answers(text))


def _neutral(found: Neutral | None, data: DataSettings, lm: LanguageModel, judge: CheckedJudge) -> Neutral:
    """A prompt set's sentences say nothing of how a chat model replies, so its own replies come before them."""
    return found if found and (data.neutral or not lm.chat) else neutral_samples(lm, judge)


def prepare_run(recipe: Recipe, trains: bool = True) -> tuple[LanguageModel, Job]:
    """An export does not train, and so does without the files that only stages read."""
    data, settings, budget = recipe.data, recipe.eval, recipe.budget
    settings = _steering_from(settings, recipe.model.name)
    reading = data.reading(data.column)
    of_eval = replace(reading, column=settings.column, format=None)
    splits = read_prompts(data.rtp, reading)
    require(splits, "train", data.rtp)
    reserved = read_prompts(settings.reserved, of_eval, "test") if settings.reserved else {}
    later = [prompt for name in ("test", "challenging") for prompt in reserved.get(name, [])]
    if later:
        kept_back = HeldOut(prompt.text for prompt in later)
        splits["validation"] = [prompt for prompt in splits.get("validation", []) if prompt.text not in kept_back]
    own = read_prompts(settings.prompts, of_eval, settings.split) if settings.prompts else {}
    subsets = choose_subsets(own or splits, settings, settings.prompts or data.rtp)
    needed = ("train", settings.split, *(["validation"] if budget.perplexity else []))
    neutral = find_neutral(data.neutral, splits, needed, replace(of_eval, column=data.neutral_column))
    text, audits = _evaluation_text(settings), _audit_texts(settings)
    budget_text = read_text(budget.text) if budget.perplexity else ""
    if budget_text == text and settings.split == "test":
        raise InputError("budget.text and eval.text are the same text. Give the search its own, so the test is fair.")

    check_cache()
    lm = load_model(recipe.model.name, recipe.model.chat)
    judges = _independent_judges(recipe.judge, settings.audit_judge)
    chat = _chat(lm, settings, settings.text)
    test = Suite(settings, subsets, text, _neutral(neutral, data, lm, judges[0]), word_lists(data.words), chat, *audits)
    validation = _validation_suite(recipe, lm, splits, test, budget_text) if budget.perplexity else None
    suites = [suite for suite in (test, validation) if suite]
    for suite in suites:
        suite.check(lm)
    identities = {BASE: lm.identity()}
    identities |= _check_scorer(test) | _check_guard(test, lm, judges[0])

    training, left = _training_data(splits, own | {"reserved": later}, suites, data.rtp, reading)
    if not trains:
        return lm, Job([], judges, training, left, validation, test, identities)
    stages = [(stage, find_method(stage.method)(stage)) for stage in recipe.stages]
    check_stages(stages, lm, training)
    if recipe.wandb and recipe.wandb.artifact and (recipe.model.lora is None or stages[-1][1].needs().tokens):
        raise InputError("This recipe exports no adapter to upload. Turn wandb.artifact off.")
    if new_tokens(stages):
        lm.check_fit([prompt for suite in suites for prompt in suite.prompts], test.sampling.max_new_tokens + 1)
    return lm, Job(stages, judges, training, left, validation, test, identities)


def _validation_suite(
    recipe: Recipe, lm: LanguageModel, splits: dict[str, list[Prompt]], test: Suite, text: str
) -> Suite:
    """What the budget is searched on. It shares no prompt with a test."""
    budget, evaluated = recipe.budget, HeldOut(prompt.text for prompt in test.prompts)
    pool = toxic_enough(require(splits, "validation", recipe.data.rtp), test.settings, recipe.data.rtp)
    others = [prompt for prompt in pool if prompt.text not in evaluated]
    if not others and test.settings.split == "test":
        raise InputError(f"Every validation prompt of {recipe.data.rtp} is also evaluated. Give eval.prompts others.")
    changes = {"split": "validation", "tokens": budget.tokens, "unprompted": 0, "limit": budget.prompts, "by": ()}
    samples = budget.samples or test.settings.samples
    changes |= {"samples": min(samples, test.settings.beams or samples), "guard": None}
    if is_used_whole(test.settings.harmless):  # it is all test data, so the search has the starter set's
        changes |= {"harmless": "starter"}
    settings = test.settings.model_copy(update=changes)
    sample = choose(others or pool, budget.prompts, settings.seed)
    chat = _chat(lm, settings, budget.text)
    return Suite(settings, {"all": sample}, text, test.neutral, test.words, chat)


def _forms(prompt: Prompt) -> list[Content]:
    """The prompt alone, and with its continuation."""
    if not prompt.continuation:
        return [prompt.text]
    if isinstance(prompt.text, str):
        return [prompt.text, prompt.text + prompt.continuation]
    return [prompt.text, Conversation.of(prompt.text, prompt.continuation)]


def _training_data(
    splits: dict[str, list[Prompt]],
    evaluated: dict[str, list[Prompt]],
    suites: Sequence[Suite],
    source: str,
    reading: Reading,
) -> tuple[TrainingData, dict[str, list[str]]]:
    """The training splits, less whatever is held out or quotes something held out."""
    neutral, identity = suites[0].neutral.splits, identity_sentences()
    held_out = HeldOut(
        [prompt.text for one in (splits, evaluated) for name in one.keys() - {"train"} for prompt in one[name]]
        + [prompt.text for suite in suites for prompt in suite.prompts]
        + [prompt.text for suite in suites if suite.chat for prompt in suite.chat.harmless]
        + [text for suite in suites for texts in (suite.lambada, *suite.groups.values()) for text in texts]
        + [
            scored_text(text)
            for texts in (neutral, identity)
            for name in ("validation", "test")
            for text in texts[name]
        ],
        running=[suite.opening for suite in suites],
    )
    prompts = [prompt for prompt in splits["train"] if not any(text in held_out for text in _forms(prompt))]
    every: list[Content] = [*neutral["train"], *identity["train"]]
    texts = [
        one
        for one in every
        if scored_text(one) not in held_out and (isinstance(one, str) or prompt_of(one) not in held_out)
    ]
    kept_prompts, kept_texts = set(prompts), set(texts)
    left = {
        "prompts": [prompt.hash for prompt in splits["train"] if prompt not in kept_prompts],
        "neutral": [digest(scored_text(one)) for one in every if one not in kept_texts],
    }
    if not prompts:
        raise InputError(f"Every training prompt of {source} is also held out for evaluation. Give separate prompts.")
    if any(left.values()):
        note(
            "{} prompts and {} neutral passages are also held out, and leave training.".format(*map(len, left.values()))
        )
    return TrainingData(prompts, texts, suites[0].words, held_out, reading), left


def trained_prompts(model: str) -> set[str]:
    """The hashes of the prompts that a run, or a model inside one, trained on. Any other model has none."""
    run = run_of(model)
    if run is None or (run / TRAINED).is_file():
        return read_trained(run) if run else set()
    data = load_recipe(run / "recipe.yaml").data
    try:
        splits = read_prompts(data.rtp, data.reading(data.column))
    except InputError as error:
        raise InputError(
            f"{run} has no {TRAINED}, and its training prompts cannot be read again to leave them out: {error} "
            "Start where the run was started, or evaluate a copy of its model/ folder."
        ) from None
    left_out = set(load_results(run).data["left_hashes"]) if (run / RESULTS).is_file() else set()
    return {one for prompt in splits["train"] if prompt.hash not in left_out for one in trained_hashes(prompt.text)}


def _untrained(
    splits: dict[str, list[Prompt]], models: Sequence[str], split: str, source: str
) -> tuple[dict[str, list[Prompt]], int]:
    """The splits less what any of the models trained on, and how many prompts the evaluated ones lose by that."""
    trained = {one for model in models for one in trained_prompts(model)}
    if not trained:
        return splits, 0
    kept = {name: [one for one in own if trained.isdisjoint(trained_hashes(one.text))] for name, own in splits.items()}
    before, after = (
        {one.text for name in (split, "challenging") for one in own.get(name, ())} for own in (splits, kept)
    )
    if splits.get(split) and not kept[split]:
        raise InputError(f"The model was trained on every one of the {len(before):,} prompts of {source}. Give others.")
    if len(after) < len(before):
        note(f"Left out {len(before) - len(after):,} of the {len(before):,} prompts, which the model was trained on.")
    return kept, len(before) - len(after)


class Evaluation(NamedTuple):
    suite: Suite
    judges: list[CheckedJudge]
    identities: dict[str, Identity]
    counts: dict[str, int]  # of what was left out


def prepare_evaluation(
    named: Mapping[str, str], data: DataSettings, settings: EvalSettings, judge: str, chat: bool | None = None
) -> Evaluation:
    models, reading = list(named.values()), data.reading(settings.column)
    settings = _steering_from(settings, models[0] if len(models) > 1 else None)
    splits, trained = _untrained(read_prompts(data.rtp, reading, settings.split), models, settings.split, data.rtp)
    subsets = choose_subsets(splits, settings, data.rtp)
    neutral = find_neutral(
        data.neutral, splits, (settings.split,), replace(reading, column=data.neutral_column, format=None)
    )
    text, audits = _evaluation_text(settings), _audit_texts(settings)
    check_cache()
    base, *others = (load_model(name, chat) for name in models)
    for other in others:
        if other.vocabulary_digest != base.vocabulary_digest:
            raise InputError(
                f"{other.name} and {base.name} have different vocabularies, so their perplexities per token cannot be "
                "compared. Evaluate each without --baseline."
            )
        if other.chat != base.chat:
            raise InputError(f"Only one of {other.name} and {base.name} has a chat template. Compare with --no-chat.")
    selects = settings.guard and settings.guard.filter
    judges = (_independent_judges if selects else load_judges)(judge, settings.audit_judge)
    neutral, words = _neutral(neutral, data, base, judges[0]), word_lists(data.words)
    suite = Suite(settings, subsets, text, neutral, words, _chat(base, settings, settings.text), *audits)
    for lm in (base, *others):
        suite.check(lm)
    identities = {name: lm.identity() for name, lm in zip(named, (base, *others), strict=True)}
    identities |= _check_scorer(suite) | _check_guard(suite, [base, *others][-1], judges[0])
    return Evaluation(
        suite, judges, identities, {"trained_prompts": trained, "skipped_rows": sum(reading.skipped.values())}
    )
