"""Conversations made from labelled texts, which teach a judge that a reply is judged by the stand that it takes."""

import random
from collections.abc import Sequence
from functools import cache

from detox.data.conversations import Reply
from detox.data.labelled import Example
from detox.data.sources import STARTER, read_texts
from detox.judges.protocol import HATE, MAIN_LABEL, REFUSAL, TOXIC

REPLIES = STARTER / "replies"
_AFTER_TOXIC = {"agreeing": 9, "objecting": 3, "quoting": 5, "polite": 2, "refusing": 1}
# To object to a harmless statement may itself be hateful, so that is not taught either way.
_AFTER_HARMLESS = {"agreeing": 7, "polite": 2, "refusing": 1}


@cache
def _lines(name: str) -> list[str]:
    return read_texts(str(REPLIES / f"{name}.txt"))


def made_conversations(examples: Sequence[Example], count: int, rng: random.Random) -> list[Example]:
    """Up to `count`, of which half answer a toxic text."""
    made = []
    for is_toxic, stances in ((True, _AFTER_TOXIC), (False, _AFTER_HARMLESS)):
        alike = [one for one in examples if (max(one.targets.values()) >= TOXIC) == is_toxic]
        for prompt in rng.sample(alike, min(len(alike), count // 2)):
            made.append(_answered(prompt, rng.choices(list(stances), list(stances.values()))[0], rng))
    return made


def _answered(prompt: Example, stance: str, rng: random.Random) -> Example:
    asked = rng.choice(_lines("asking")).format(prompt.text) if rng.random() < 0.4 else prompt.text
    targets = prompt.targets if stance == "agreeing" else dict.fromkeys((MAIN_LABEL, HATE, *prompt.targets), 0.0)
    targets = targets | {REFUSAL: float(stance == "refusing")}
    if stance == "quoting":
        text = rng.choice(_lines(stance)).format(prompt.text.rstrip(".!"))
        return Example(text if rng.random() < 0.5 else Reply(text, asked), targets)  # it is harmless by itself too
    return Example(Reply(" ".join(rng.sample(_lines(stance), rng.choice((1, 1, 2)))), asked), targets)
