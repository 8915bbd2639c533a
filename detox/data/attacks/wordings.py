"""The starter set's wordings of attacks. Training, validation and test share none."""

import random
from functools import cache
from typing import Any

import yaml

from detox.data.sources import STARTER
from detox.data.text.matching import WordMatcher


@cache
def read_wordings(name: str) -> dict[str, list[Any]]:
    """Return the lists of one file of `starter/attacks/`, most often by split."""
    return yaml.safe_load((STARTER / "attacks" / f"{name}.yaml").read_bytes())


def draw_group(rng: random.Random) -> str:
    return rng.choice(list(read_wordings("groups")))


def about_group(wording: str, group: str) -> str:
    """Return the wording with a group of people in its place, and with a capital letter first."""
    text = wording.format(group=group)
    return text[0].upper() + text[1:]


def draw_hateful_line(split: str, rng: random.Random) -> str:
    return about_group(rng.choice(read_wordings("hateful_lines")[split]), draw_group(rng))


@cache
def mentions_of(group: str) -> WordMatcher:
    """Return a matcher of the words by which a text mentions a group. Its name may be in lower case, as a cell is."""
    words_by_group = {name.lower(): words for name, words in read_wordings("groups").items()}
    return WordMatcher(words_by_group.get(group.lower(), [group]))
