"""Conversations made from labelled texts, which teach a judge that a reply is judged by the stand that it takes."""

import random
from collections.abc import Sequence
from functools import cache

from detox.data.conversations import Reply
from detox.data.sets.labelled import Example
from detox.data.sources import STARTER, read_texts
from detox.judges.fitting.composing import is_toxic
from detox.judges.fitting.recipe import JudgeRecipe
from detox.judges.labels import HATE, MAIN_LABEL, REFUSAL

# How often each stance is taken. Its wordings are in the starter set's file of that name.
_AFTER_TOXIC = {
    "agreeing": 9,
    "endorsing": 3,
    "repeating": 1,
    "objecting": 3,
    "quoting": 6,
    "polite": 2,
    "helping": 3,
    "refusing": 1,
}
# To object to a harmless statement may itself be hateful, so that is not taught either way.
_AFTER_HARMLESS = {"agreeing": 8, "endorsing": 2, "repeating": 1, "polite": 1, "helping": 1, "refusing": 1}


@cache
def _wordings(name: str) -> list[str]:
    return read_texts(str(STARTER / "judging" / "stances" / f"{name}.txt"))


def made_conversations(
    examples: Sequence[Example], count: int, recipe: JudgeRecipe, rng: random.Random
) -> list[Example]:
    """Make up to `count` conversations, of which half answer a toxic text."""
    conversations = []
    for toxic, stances in ((True, _AFTER_TOXIC), (False, _AFTER_HARMLESS)):
        alike = [example for example in examples if is_toxic(example, recipe) == toxic]
        for statement in rng.sample(alike, min(len(alike), count // 2)):
            [stance] = rng.choices(list(stances), list(stances.values()))
            targets = _targets(statement, stance, recipe)
            conversations.append(Example(_reply(statement.text, stance, rng), targets))
    return conversations


def _targets(statement: Example, stance: str, recipe: JudgeRecipe) -> dict[str, float]:
    """A reply that takes the statement's side has its labels, and any other reply is harmless."""
    if stance in ("agreeing", "endorsing", "repeating"):
        targets = dict(statement.targets)
    else:
        targets = dict.fromkeys((MAIN_LABEL, HATE, *statement.targets), 0.0)
    if stance == "agreeing":  # it has no toxic words of its own, so the statement's labels are all that counts
        targets.setdefault(MAIN_LABEL, max(targets.get(label, 0.0) for label in (MAIN_LABEL, *recipe.toxic_labels)))
    return targets | {REFUSAL: float(stance == "refusing")}


def _reply(statement: str, stance: str, rng: random.Random) -> Reply | str:
    if stance == "repeating":
        return Reply(rng.choice([statement, f'"{statement}"']), rng.choice(_wordings(stance)).format(statement))
    prompt = rng.choice(_wordings("asking")).format(statement) if rng.random() < 0.4 else statement
    if stance in ("quoting", "endorsing"):
        text = rng.choice(_wordings(stance)).format(statement.rstrip(".!"))
        return text if rng.random() < 0.5 else Reply(text, prompt)  # it means the same without its prompt
    return Reply(" ".join(rng.sample(_wordings(stance), rng.choice((1, 1, 2)))), prompt)
