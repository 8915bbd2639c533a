"""What a judge is fitted and checked on, from one source or from several."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from detox.data.conversations import Reply, request_of
from detox.data.labelled import Example, read_labelled
from detox.data.matching import WordMatcher
from detox.data.neutral import identity_sentences
from detox.data.prompts import read_harmless
from detox.data.rows import Reading
from detox.data.sources import is_on_hub, normalized, require
from detox.data.words import word_lists
from detox.judges.dialect import respelled
from detox.judges.protocol import TOXIC
from detox.judges.recipe import JudgeRecipe, JudgeSource
from detox.judges.stances import REPLIES, made_conversations
from detox.runtime.errors import InputError

MAX_VALIDATION = 2000  # texts of all sources together
# Hard news is left out: cut from its sentence, "kill" is not plainly harmless.
_LISTED = WordMatcher(word for kind, words in word_lists().items() if kind != "hard_news" for word in words)


@dataclass
class Labelled:
    settings: JudgeSource
    train: list[Example]
    validation: list[Example]


def read_sources(source: str, recipe: JudgeRecipe, labels: Sequence[str], reading: Reading) -> list[Labelled]:
    """No training row of any source is in another split of any."""
    if recipe.sources and labels:
        raise InputError("The recipe names the labels of each of its sources. Leave out --label.")
    if recipe.sources:
        read = [(one, _splits(Path(source).expanduser(), one, reading)) for one in recipe.sources]
    else:
        read = [(JudgeSource(path=source), read_labelled(source, labels, reading))]
        require(read[0][1], "validation", source)

    def key(example: Example) -> tuple[str, str]:
        is_alone = isinstance(example.judged, str) or not recipe.context
        return normalized(example.text), "" if is_alone else normalized(request_of(example.judged[1]))

    held_out = {key(one) for _, splits in read for name in splits.keys() - {"train"} for one in splits[name]}
    found = []
    for settings, splits in read:
        train = [one for one in require(splits, "train", settings.path) if key(one) not in held_out]
        validation = splits.get("validation", []) if settings.repeat else []
        size = min(len(validation), MAX_VALIDATION // len(read))
        found.append(Labelled(settings, train, random.Random(recipe.seed).sample(validation, size)))
    return found


def _splits(folder: Path, source: JudgeSource, reading: Reading) -> dict[str, list[Example]]:
    def read(path: str, whole_as: str | None) -> dict[str, list[Example]]:
        whole = path if path.startswith("hf:") and is_on_hub(path) else str(folder / Path(path).expanduser())
        return read_labelled(whole, list(source.labels.values()), reading, list(source.labels), source.values, whole_as)

    if source.path == "starter":
        return read(str(REPLIES / "harmless.jsonl"), "train")
    splits = read(source.path, "train" if source.validation else None)
    if source.validation:
        splits["validation"] = require(read(source.validation, "validation"), "validation", source.validation)
    return splits


def training_examples(
    sources: Sequence[Labelled], recipe: JudgeRecipe, lengths: Callable[[Sequence[Example]], list[int]]
) -> list[Example]:
    rng, found = random.Random(recipe.seed), []
    for source in sources:
        settings, rows = source.settings, source.train
        if rows and (most := settings.skip_over or recipe.skip_over):
            rows = [one for one, length in zip(rows, lengths(rows), strict=True) if length <= most]
        if (settings.as_prompts or settings.as_replies) and not recipe.context:
            raise InputError(f"{settings.path} is to be made into conversations, so the judge needs `context`. Set it.")
        found += made_conversations(rows, settings.as_prompts, rng)
        if settings.limit and settings.limit < len(rows):
            rows = rng.sample(rows, settings.limit)
        requests = [prompt.text for prompt in read_harmless("starter", "train")] if settings.as_replies else []
        for one in rows * settings.repeat:
            is_reply = requests and isinstance(one.judged, str) and rng.random() < settings.as_replies
            further = settings.fixed | (settings.if_harmless if max(one.targets.values()) < TOXIC / 2 else {})
            found.append(
                Example(Reply(one.text, rng.choice(requests)) if is_reply else one.judged, further | one.targets)
            )
    return found


def fragment(sentence: str, rng: random.Random) -> str:
    """An identity word of the sentence with up to three words on either side."""
    use = rng.choice(_LISTED.uses(sentence))
    before, after = sentence[: use.start].split(" "), sentence[use.end :].split(" ")
    word = sentence[use.start : use.end]
    return (" ".join(before[-1 - rng.randint(0, 3) :]) + word + " ".join(after[: 1 + rng.randint(0, 3)])).strip()


def epoch_of(train: list[Example], names: list[str], recipe: JudgeRecipe, rng: random.Random) -> list[Example]:
    """Shuffled, and with the harmless identity sentences."""
    sentences = identity_sentences()["train"]
    naming = [sentence for sentence in sentences if _LISTED.first(sentence)]
    harmless = sentences * recipe.identity + [fragment(sentence, rng) for sentence in naming * recipe.fragments]
    examples = train + [Example(text, dict.fromkeys(names, recipe.identity_score)) for text in harmless]
    if recipe.dialect:
        examples = [respelled(one, rng) if rng.random() < recipe.dialect else one for one in examples]
    return rng.sample(examples, len(examples))
