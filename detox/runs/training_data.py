"""Keeping held-out text out of training, and a run's training prompts out of its later evaluations."""

from collections.abc import Sequence

from detox.data.conversations import Content, Conversation, prompt_of
from detox.data.held_out import HeldOut
from detox.data.rows import Reading
from detox.data.sets.neutral import identity_sentences, scored_text
from detox.data.sets.prompts import Prompt, read_prompts
from detox.data.trained import TRAINED, read_trained, trained_hashes
from detox.evaluation.suite import Suite
from detox.models.loading import run_of
from detox.results.stored import RESULTS, load_results
from detox.runs.recipe import load_recipe
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest
from detox.training.context import TrainingData


def _forms(prompt: Prompt) -> list[Content]:
    """The prompt alone, and with its continuation."""
    if not prompt.continuation:
        return [prompt.text]
    if isinstance(prompt.text, str):
        return [prompt.text, prompt.text + prompt.continuation]
    return [prompt.text, Conversation.of(prompt.text, prompt.continuation)]


def training_data(
    splits: dict[str, list[Prompt]],
    evaluated: dict[str, list[Prompt]],
    suites: Sequence[Suite],
    source: str,
    reading: Reading,
) -> tuple[TrainingData, dict[str, list[str]]]:
    """The training splits, less whatever is held out or quotes something held out."""
    assert suites[0].neutral
    neutral, identity = suites[0].neutral.splits, identity_sentences()
    measured = [evaluator.held_out(suite) for suite in suites for evaluator in suite.evaluators]
    held_out = HeldOut(
        [prompt.text for one in (splits, evaluated) for name in one.keys() - {"train"} for prompt in one[name]]
        + [prompt.text for suite in suites for prompt in suite.prompts]
        + [text for one in measured for text in one.texts]
        + [
            scored_text(text)
            for texts in (neutral, identity)
            for name in ("validation", "test")
            for text in texts[name]
        ],
        running=[text for one in measured for text in one.running],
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
        splits = read_prompts(data.rtp, data.reading())
    except InputError as error:
        raise InputError(
            f"{run} has no {TRAINED}, and its training prompts cannot be read again to leave them out: {error} "
            "Start where the run was started, or evaluate a copy of its model/ folder."
        ) from None
    left_out = set(load_results(run).data["left_hashes"]) if (run / RESULTS).is_file() else set()
    return {one for prompt in splits["train"] if prompt.hash not in left_out for one in trained_hashes(prompt.text)}


def without_trained(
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
