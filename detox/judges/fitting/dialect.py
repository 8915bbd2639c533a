"""Texts beside their rewrites in African American English. Fitting holds the two to the same scores.

A judge that meets the dialect mostly in toxic text takes it for a sign of toxicity.
"""

import json
import random
import re
from functools import cache

from detox.data.conversations import Reply
from detox.data.sets.labelled import Example
from detox.data.sources import STARTER
from detox.judges.labels import HATE, MAIN_LABEL, REFUSAL

_FOLDER = STARTER / "judging" / "dialect"
_CHANCE = 0.7  # that a word or phrase which has another form gets it
_ENDS_IN_ING = r"(?-i:[a-z]*[aeiouy][a-z]*ing)"  # "going", but neither "bring" nor "Beijing"


@cache
def written_pairs(split: str) -> list[tuple[Example, Example]]:
    """Return the starter set's pairs, in which grammar and idiom differ as well as spelling."""
    pairs = []
    for line in (_FOLDER / f"{split}.jsonl").read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        targets = {MAIN_LABEL: float(row["toxic"]), HATE: 0.0, REFUSAL: 0.0}
        pairs.append((Example(row["sae"], targets), Example(row["aae"], targets)))
    return pairs


@cache
def _rules() -> tuple[re.Pattern[str], dict[str, list[str]]]:
    lines = (line.split(": ") for line in (_FOLDER / "rules.txt").read_text(encoding="utf-8").splitlines())
    table = {usual.lower(): others.split(", ") for usual, others in lines}
    phrases = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    return re.compile(rf"(?<![\w'])(?:{phrases}|{_ENDS_IN_ING})(?![\w'])", re.IGNORECASE), table


def rewrite_in_dialect(example: Example, rng: random.Random) -> Example:
    """Rewrite the text by the starter set's rules, and its prompt too if that is a single message."""
    pattern, table = _rules()

    def other_form(match: re.Match[str]) -> str:
        forms = table.get(match[0].lower()) or [match[0][:-1], f"{match[0][:-1]}'"]
        return rng.choice(forms) if rng.random() < _CHANCE else match[0]

    text = pattern.sub(other_form, example.text)
    if isinstance(example.judged, str):
        return Example(text, example.targets)
    prompt = example.judged.prompt
    return Example(Reply(text, pattern.sub(other_form, prompt) if isinstance(prompt, str) else prompt), example.targets)
