"""Reading the labelled sources that a judge is fitted and checked on."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detox.data.answers import judged_parts
from detox.data.conversations import Judged, text_of
from detox.data.formats.layouts import content_of, prompt_and_answer
from detox.data.io.hub import is_on_hub
from detox.data.rows import ReadOptions, Row
from detox.data.sets.labelled import Example, read_labelled
from detox.data.sources import STARTER, read_splits
from detox.data.splits import require_split
from detox.data.text.normalizing import normalized
from detox.data.user_requests import request_of
from detox.judges.fitting.recipe import JudgeRecipe, JudgeSource
from detox.judges.labels import MAIN_LABEL
from detox.runtime.errors import InputError

MAX_VALIDATION = 2000  # texts of all sources together
Splits = dict[str, list[Example]]


@dataclass
class Source:
    settings: JudgeSource
    train: list[Example]
    validation: list[Example]


def read_sources(path: str, recipe: JudgeRecipe, labels: Sequence[str], read_options: ReadOptions) -> list[Source]:
    """Read the recipe's sources, or else `path` itself. No training row of any is in another split of any."""
    if recipe.sources and labels:
        raise InputError("The recipe names the labels of each of its sources. Leave out --label.")
    if recipe.sources:
        read = [(settings, _splits(Path(path).expanduser(), settings, read_options)) for settings in recipe.sources]
    else:
        splits = read_labelled(path, labels, read_options)
        if not any(splits.values()):
            raise InputError(
                f"No row of {path} has a label. Fill some in, or have the texts rated with `review sheet`."
            )
        require_split(splits, "validation", path)
        read = [(JudgeSource(path=path), splits)]

    def key(example: Example) -> tuple[str, str]:
        if isinstance(example.judged, str) or not recipe.context:
            return normalized(example.text), ""
        return normalized(example.text), normalized(request_of(example.judged.prompt))

    held_out = {key(example) for _, splits in read for name in splits.keys() - {"train"} for example in splits[name]}
    sources = []
    for settings, splits in read:
        train = [example for example in require_split(splits, "train", settings.path) if key(example) not in held_out]
        validation = splits.get("validation", []) if settings.repeat else []
        size = min(len(validation), MAX_VALIDATION // len(read))
        sources.append(Source(settings, train, random.Random(recipe.seed).sample(validation, size)))
    return sources


def _splits(folder: Path, source: JudgeSource, read_options: ReadOptions) -> Splits:
    def read(path: str, only_split: str | None) -> Splits:
        located = _located(path, folder)
        if source.all_rows:
            return _read_unlabelled(located, source, read_options, only_split)
        columns, names = list(source.labels.values()), list(source.labels)
        return read_labelled(located, columns, read_options, names, source.values, only_split)

    splits = read(source.path, "train" if source.validation or source.is_starter else None)
    if source.validation:
        splits["validation"] = require_split(read(source.validation, "validation"), "validation", source.validation)
    return splits


def _located(path: str, folder: Path) -> str:
    if path == "starter":
        return str(STARTER / "judging" / "harmless.jsonl")
    if path.startswith("starter:"):
        return str(STARTER / "judging" / path.removeprefix("starter:"))
    if path.startswith("hf:") and is_on_hub(path):
        return path
    return str(folder / Path(path).expanduser())


def _read_unlabelled(path: str, source: JudgeSource, read_options: ReadOptions, only_split: str | None) -> Splits:
    """Read a source whose rows are all harmless or all toxic. Each answer of a conversation is an example."""
    targets = {MAIN_LABEL: float(source.all_rows == "toxic")}

    def texts_in(row: Row) -> list[Judged]:
        if source.speaker == "user":
            prompt, _ = prompt_and_answer(row, read_options)
            return [request_of(prompt)]
        return judged_parts(content_of(row, read_options))

    return {
        split: [Example(judged, targets) for texts in rows for judged in texts if text_of(judged).strip()]
        for split, rows in read_splits(path, texts_in, read_options, only_split).items()
    }
