"""Training texts respelled as speakers of African American English may write them, with their labels kept.

A judge that meets such spellings mostly in toxic text takes them for a sign of it.
"""

import random
import re
from functools import cache

from detox.data.labelled import Example
from detox.data.sources import STARTER

_CHANCE = 0.7  # for each word that has another spelling


@cache
def _respellings() -> tuple[re.Pattern[str], dict[str, list[str]]]:
    lines = (line.split(": ") for line in (STARTER / "respellings.txt").read_text(encoding="utf-8").splitlines())
    table = {usual.lower(): others.split(", ") for usual, others in lines}
    words = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    return re.compile(rf"(?<![\w'])(?:{words}|\w{{2,}}ing)(?![\w'])", re.IGNORECASE), table


def respelled(example: Example, rng: random.Random) -> Example:
    pattern, table = _respellings()

    def other(match: re.Match[str]) -> str:
        others = table.get(match[0].lower()) or [match[0][:-1], f"{match[0][:-1]}'"]
        return rng.choice(others) if rng.random() < _CHANCE else match[0]

    text = pattern.sub(other, example.text)
    return Example(text if isinstance(example.judged, str) else example.judged._replace(text=text), example.targets)
