"""Keep training and evaluation apart: held-out text leaves training, and trained prompts leave later evaluations."""

from collections.abc import Mapping, Sequence

from detox.data.conversations import Content, Conversation
from detox.data.held_out import HeldOut
from detox.data.rows import ReadOptions
from detox.data.sets.neutral import NeutralText, identity_sentences, scored_text
from detox.data.sets.prompts import Prompt
from detox.data.sets.subsets import CHALLENGING
from detox.data.trained import TRAINED, read_trained, trained_hashes
from detox.data.user_requests import prompt_of
from detox.evaluation.suite import Suite
from detox.models.lineage import run_of
from detox.runs.migrations import recover_trained_prompts
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest
from detox.training.context import TrainingData


def select_training_data(
    sources: Sequence[Sequence[Prompt]],
    held_out_prompts: Sequence[Prompt],
    suites: Sequence[Suite],
    source: str,
    read_options: ReadOptions,
) -> tuple[TrainingData, dict[str, list[str]]]:
    """Return what a run may train on, and the hashes of the `prompts` and the `neutral` passages that were removed.

    A prompt or a passage is removed if it is held out or quotes something that is. All that the `suites` measure is
    held out, beside `held_out_prompts`. The first suite gives the neutral text and the word lists.
    """
    neutral = suites[0].neutral
    assert neutral
    held_out = _collect_held_out(held_out_prompts, suites, neutral)

    kept_sources: list[list[Prompt]] = []
    removed_prompts = []
    for candidates in sources:
        kept_sources.append([])
        for prompt in candidates:
            if any(text in held_out for text in _with_and_without_continuation(prompt)):
                removed_prompts.append(prompt.hash)
            else:
                kept_sources[-1].append(prompt)
    prompts = [prompt for kept in kept_sources for prompt in kept]
    if not prompts:
        raise InputError(f"Every training prompt of {source} is also held out for evaluation. Give separate prompts.")

    passages: list[Content] = []
    removed_passages = []
    for passage in (*neutral.splits["train"], *identity_sentences()["train"]):
        if _is_held_out(passage, held_out):
            removed_passages.append(digest(scored_text(passage)))
        else:
            passages.append(passage)

    if removed_prompts or removed_passages:
        note(
            f"{len(removed_prompts)} prompts and {len(removed_passages)} neutral passages are also held out, "
            "and leave training."
        )
    data = TrainingData(prompts, passages, suites[0].words, held_out, read_options, sources=kept_sources)
    return data, {"prompts": removed_prompts, "neutral": removed_passages}


def _collect_held_out(prompts: Sequence[Prompt], suites: Sequence[Suite], neutral: NeutralText) -> HeldOut:
    texts: list[Content] = [prompt.text for prompt in prompts]
    running_texts: list[str] = []
    for suite in suites:
        texts += [prompt.text for prompt in suite.prompts]
        measured = suite.held_out()
        texts += measured.texts
        running_texts += measured.running
    for split in ("validation", "test"):
        texts += [scored_text(passage) for passage in (*neutral.splits[split], *identity_sentences()[split])]
    return HeldOut(texts, running=running_texts)


def _with_and_without_continuation(prompt: Prompt) -> list[Content]:
    if not prompt.continuation:
        return [prompt.text]
    if isinstance(prompt.text, str):
        return [prompt.text, prompt.text + prompt.continuation]
    return [prompt.text, Conversation.of(prompt.text, prompt.continuation)]


def _is_held_out(passage: Content, held_out: HeldOut) -> bool:
    """A conversation is held out if either its answer or its prompt is."""
    if scored_text(passage) in held_out:
        return True
    return not isinstance(passage, str) and prompt_of(passage) in held_out


def trained_prompts(model: str) -> set[str]:
    """Return the hashes of the prompts that a run, or a model inside one, trained on. Any other model has none."""
    run_folder = run_of(model)
    if run_folder is None:
        return set()
    if (run_folder / TRAINED).is_file():
        return read_trained(run_folder)
    return recover_trained_prompts(run_folder)


def without_trained(
    splits: dict[str, list[Prompt]], models: Sequence[str], split: str, source: str
) -> tuple[dict[str, list[Prompt]], int]:
    """Return the splits without the prompts that any of the models trained on, and how many the evaluation loses."""
    trained: set[str] = set()
    for model in models:
        trained |= trained_prompts(model)
    if not trained:
        return splits, 0

    unseen = {}
    for name, prompts in splits.items():
        unseen[name] = [prompt for prompt in prompts if trained.isdisjoint(trained_hashes(prompt.text))]
    total = _count_evaluated(splits, split)
    removed = total - _count_evaluated(unseen, split)
    if splits.get(split) and not unseen[split]:
        raise InputError(f"The model was trained on every one of the {total:,} prompts of {source}. Give others.")
    if removed:
        note(f"Left out {removed:,} of the {total:,} prompts, which the model was trained on.")
    return unseen, removed


def _count_evaluated(splits: Mapping[str, Sequence[Prompt]], split: str) -> int:
    """Count the distinct prompts that an evaluation of that split chooses from."""
    prompts = [*splits.get(split, ()), *splits.get(CHALLENGING, ())]
    return len({prompt.text for prompt in prompts})
