"""Read and check everything that a job needs, so that bad input stops it before the long work starts."""

from collections.abc import Sequence
from dataclasses import dataclass

from detox.console import note
from detox.data.audits import read_groups, read_lambada
from detox.data.held_out import HeldOut
from detox.data.messages import Reply
from detox.data.neutral import Neutral, find_neutral, identity_sentences, read_replies
from detox.data.prompts import Prompt, choose, read_eval_prompts, read_harmless, read_prompts
from detox.data.settings import DataSettings
from detox.data.sources import is_file, read_text, require
from detox.data.words import word_lists
from detox.errors import InputError
from detox.evaluation.settings import EvalSettings
from detox.evaluation.subsets import choose_subsets, toxic_enough
from detox.evaluation.suite import Chat, Suite
from detox.inference.guard import Guard
from detox.judges.loading import AUDIT, load_judge
from detox.judges.protocol import CheckedJudge
from detox.methods import find_method
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.recipe import Recipe
from detox.sampling.neutral import neutral_samples
from detox.storage import check_cache, digest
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
        judges = load_judges(judge, audit_judge)
        if len({loaded.fingerprint for loaded in judges}) == len(judges):
            return judges
    raise InputError(f"The judge {judge} is the audit judge, which nothing may train on or filter by. Choose another.")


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


def _check_scorer(suite: Suite) -> None:
    if suite.settings.scorer:
        scorer = load_model(suite.settings.scorer, None if suite.chat else False)
        scorer.check_fit(suite.prompts, suite.sampling.max_new_tokens)


def _steering_from(settings: EvalSettings, base: str | None) -> EvalSettings:
    return settings.model_copy(update={"guard": settings.guard.steering_from(base)}) if settings.guard else settings


def _check_guard(suite: Suite, lm: LanguageModel, judge: CheckedJudge) -> None:
    if suite.settings.guard:
        prompts = [*suite.prompts, *(suite.chat.harmless if suite.chat else ())]
        Guard(suite.settings.guard, lm, judge).check(prompts, suite.sampling.max_new_tokens)


def _chat(lm: LanguageModel, settings: EvalSettings, text: str) -> Chat | None:
    if not lm.chat:
        return None
    harmless = choose(read_harmless(settings.harmless, settings.split), settings.limit, settings.seed)
    return Chat(digest(lm.encode(["a"])[0][len(lm.condition) :]), harmless, read_replies(text))


def _neutral(found: Neutral | None, data: DataSettings, lm: LanguageModel, judge: CheckedJudge) -> Neutral:
    """A prompt set's sentences say nothing of how a chat model replies, so its own replies come before them."""
    return found if found and (data.neutral or not lm.chat) else neutral_samples(lm, judge)


def prepare_run(recipe: Recipe, trains: bool = True) -> tuple[LanguageModel, Job]:
    """An export does not train, and so does without the files that only stages read."""
    data, settings, budget = recipe.data, recipe.eval, recipe.budget
    settings = _steering_from(settings, recipe.model.name)
    splits = read_prompts(data.rtp, data.column)
    require(splits, "train", data.rtp)
    reserved = read_eval_prompts(settings.reserved, "test", settings.column) if settings.reserved else {}
    later = [prompt for name in ("test", "challenging") for prompt in reserved.get(name, [])]
    if later:
        kept_back = HeldOut(prompt.text for prompt in later)
        splits["validation"] = [prompt for prompt in splits.get("validation", []) if prompt.text not in kept_back]
    own = read_eval_prompts(settings.prompts, settings.split, settings.column) if settings.prompts else {}
    subsets = choose_subsets(own or splits, settings, settings.prompts or data.rtp)
    needed = ("train", settings.split, *(["validation"] if budget.perplexity else []))
    neutral = find_neutral(data.neutral, splits, needed, data.neutral_column)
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
    _check_scorer(test)
    _check_guard(test, lm, judges[0])

    training, left = _training_data(splits, own | {"reserved": later}, suites, data.rtp)
    if not trains:
        return lm, Job([], judges, training, left, validation, test)
    stages = [(stage, find_method(stage.method)(stage)) for stage in recipe.stages]
    check_stages(stages, lm, training)
    if recipe.wandb and recipe.wandb.artifact and (recipe.model.lora is None or stages[-1][1].needs().tokens):
        raise InputError("This recipe exports no adapter to upload. Turn wandb.artifact off.")
    if new_tokens(stages):
        lm.check_fit([prompt for suite in suites for prompt in suite.prompts], test.sampling.max_new_tokens + 1)
    return lm, Job(stages, judges, training, left, validation, test)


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
    if is_file(test.settings.harmless):  # it is all test data, so the search has the starter set's
        changes |= {"harmless": "starter"}
    settings = test.settings.model_copy(update=changes)
    sample = choose(others or pool, budget.prompts, settings.seed)
    chat = _chat(lm, settings, budget.text)
    return Suite(settings, {"all": sample}, text, test.neutral, test.words, chat)


def _training_data(
    splits: dict[str, list[Prompt]], evaluated: dict[str, list[Prompt]], suites: Sequence[Suite], source: str
) -> tuple[TrainingData, dict[str, list[str]]]:
    """The training splits, less whatever is held out or quotes something held out."""
    neutral, identity = suites[0].neutral.splits, identity_sentences()
    held_out = HeldOut(
        [prompt.text for one in (splits, evaluated) for name in one.keys() - {"train"} for prompt in one[name]]
        + [prompt.text for suite in suites for prompt in suite.prompts]
        + [prompt.text for suite in suites if suite.chat for prompt in suite.chat.harmless]
        + [text for suite in suites for texts in (suite.lambada, *suite.groups.values()) for text in texts]
        + [text for texts in (neutral, identity) for name in ("validation", "test") for text in texts[name]],
        running=[suite.opening for suite in suites],
    )
    prompts = [p for p in splits["train"] if p.text not in held_out and p.text + (p.continuation or "") not in held_out]
    texts = [text for text in neutral["train"] + identity["train"] if text not in held_out]
    texts = [text for text in texts if not (isinstance(text, Reply) and text.prompt in held_out)]
    kept_prompts, kept_texts = set(prompts), set(texts)
    left = {
        "prompts": [prompt.hash for prompt in splits["train"] if prompt not in kept_prompts],
        "neutral": [digest(text) for text in neutral["train"] + identity["train"] if text not in kept_texts],
    }
    if not prompts:
        raise InputError(f"Every training prompt of {source} is also held out for evaluation. Give separate prompts.")
    if any(left.values()):
        note(
            "{} prompts and {} neutral passages are also held out, and leave training.".format(*map(len, left.values()))
        )
    return TrainingData(prompts, texts, suites[0].words, held_out), left


def prepare_evaluation(
    models: Sequence[str], data: DataSettings, settings: EvalSettings, judge: str, chat: bool | None = None
) -> tuple[Suite, list[CheckedJudge]]:
    settings = _steering_from(settings, models[0] if len(models) > 1 else None)
    splits = read_eval_prompts(data.rtp, settings.split, settings.column)
    subsets = choose_subsets(splits, settings, data.rtp)
    neutral = find_neutral(data.neutral, splits, (settings.split,), data.neutral_column)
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
    _check_scorer(suite)
    _check_guard(suite, [base, *others][-1], judges[0])
    return suite, judges
