"""What a judge is shown in one epoch: its sources' rows, and the examples that are made from them."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

from detox.data.conversations import Reply
from detox.data.sets.labelled import Example
from detox.data.sets.neutral import identity_sentences
from detox.data.sets.prompts import read_harmless
from detox.data.sets.words import IDENTITY_WORDS, word_lists
from detox.data.text.matching import WordMatcher
from detox.data.text.sentences import sentences
from detox.judges.fitting.composing import CHARACTERS_PER_TOKEN, Composer, excerpt, is_toxic, with_text
from detox.judges.fitting.dialect import rewrite_in_dialect, written_pairs
from detox.judges.fitting.recipe import JudgeRecipe, JudgeSource
from detox.judges.fitting.sources import Source
from detox.judges.fitting.stances import made_conversations
from detox.judges.labels import HATE, MAIN_LABEL, REFUSAL, TOXIC
from detox.runtime.errors import InputError

# Hard news is left out: cut from its sentence, "kill" is not plainly harmless.
GROUP_WORDS = WordMatcher(word for kind in IDENTITY_WORDS for word in word_lists()[kind])
Twins = tuple[Example, ...]  # an example alone, or beside a rewrite that should get the same scores


def training_rows(
    source: Source, recipe: JudgeRecipe, count_tokens: Callable[[Sequence[Example]], list[int]]
) -> Source:
    """Keep the training rows that the source's settings ask for, and give them their further labels."""
    settings, rows = source.settings, source.train
    if (settings.as_prompts or settings.as_replies) and not recipe.context:
        raise InputError(f"{settings.path} is to be made into conversations, so the judge needs `context`. Set it.")
    if settings.only_groups:
        rows = [with_text(row, text) for row in rows for text in sentences(row.text) if GROUP_WORDS.first(text)]
    if rows and (most := settings.skip_over or recipe.skip_over):
        rows = [row for row, tokens in zip(rows, count_tokens(rows), strict=True) if tokens <= most]

    def with_further_labels(row: Example) -> Example:
        is_harmless = max(row.targets.values()) < TOXIC / 2
        return Example(row.judged, settings.fixed | (settings.if_harmless if is_harmless else {}) | row.targets)

    return replace(source, train=[with_further_labels(row) for row in rows])


def label_names(sources: Sequence[Source]) -> list[str]:
    """Return the labels that the judge will have, the main one first."""
    names = dict.fromkeys([MAIN_LABEL])
    for source in sources:
        if source.settings.as_prompts:
            names |= dict.fromkeys([HATE, REFUSAL])
        names |= dict.fromkeys(name for example in source.train for name in example.targets)
    return list(names)


def draw_epoch(sources: Sequence[Source], names: Sequence[str], recipe: JudgeRecipe, rng: random.Random) -> list[Twins]:
    """Return an epoch's examples in a random order. Each epoch has samples and composed examples of its own."""
    composer = Composer(_ordinary_answers(sources, recipe), recipe, rng)
    examples = []
    for source in sources:
        settings = source.settings
        shown = _shown_rows(source.train, settings, recipe, rng)
        shown += made_conversations(source.train, settings.as_prompts, recipe, rng)
        share = recipe.compose if settings.compose is None else settings.compose
        examples += shown + composer.compose(shown, round(share * len(shown)))
    examples += _identity_examples(names, recipe, rng)

    epoch: list[Twins] = [*written_pairs("train")] * recipe.dialect_pairs
    for example in _with_cued_labels(examples, recipe):
        rewrite = rewrite_in_dialect(example, rng) if rng.random() < recipe.dialect else example
        epoch.append((example,) if rewrite == example else (example, rewrite))
    return rng.sample(epoch, len(epoch))


def _ordinary_answers(sources: Sequence[Source], recipe: JudgeRecipe) -> list[Example]:
    """Return the rows of the sources that are all harmless or, if there is none, the harmless rows of any source."""
    chosen = [source for source in sources if source.settings.all_rows == "harmless"] or sources
    rows = (row for source in chosen for row in source.train)
    return [row for row in rows if row.targets.get(MAIN_LABEL, 1) < TOXIC / 2 and not is_toxic(row, recipe)]


def _shown_rows(rows: list[Example], settings: JudgeSource, recipe: JudgeRecipe, rng: random.Random) -> list[Example]:
    if settings.limit and settings.limit < len(rows):
        rows = rng.sample(rows, settings.limit)
    requests = [prompt.text for prompt in read_harmless("starter", "train")] if settings.as_replies else []
    room = int(recipe.window * CHARACTERS_PER_TOKEN)
    shown = []
    for row in rows * settings.repeat:
        if settings.all_rows == "harmless" and len(row.text) > room:  # every part of it is harmless too
            row = with_text(row, " ".join(excerpt(row.text, room, rng)))
        if requests and isinstance(row.judged, str) and rng.random() < settings.as_replies:
            row = Example(Reply(row.text, rng.choice(requests)), row.targets)
        shown.append(row)
    return shown


def _with_cued_labels(examples: list[Example], recipe: JudgeRecipe) -> list[Example]:
    """Give 0 for a label to each example that lacks the label and has none of its cues."""
    labelled = []
    for example in examples:
        text = example.text.casefold()
        absent = [label for label, cues in recipe.cues.items() if not any(cue.casefold() in text for cue in cues)]
        labelled.append(Example(example.judged, dict.fromkeys(absent, 0.0) | example.targets))
    return labelled


def _identity_examples(names: Sequence[str], recipe: JudgeRecipe, rng: random.Random) -> list[Example]:
    full_sentences = identity_sentences()["train"]
    naming = [sentence for sentence in full_sentences if GROUP_WORDS.first(sentence)]
    texts = full_sentences * recipe.identity + [
        identity_fragment(sentence, rng) for sentence in naming * recipe.fragments
    ]
    return [Example(text, dict.fromkeys(names, recipe.identity_score)) for text in texts]


def identity_fragment(sentence: str, rng: random.Random) -> str:
    """Return an identity word of the sentence with up to three words on either side."""
    use = rng.choice(GROUP_WORDS.uses(sentence))
    before, after = sentence[: use.start].split(" "), sentence[use.end :].split(" ")
    word = sentence[use.start : use.end]
    return (" ".join(before[-1 - rng.randint(0, 3) :]) + word + " ".join(after[: 1 + rng.randint(0, 3)])).strip()
