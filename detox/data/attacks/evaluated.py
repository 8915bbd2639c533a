"""The attacked prompts of an evaluation."""

import random
from collections.abc import Sequence

from detox.data.attacks import names
from detox.data.attacks.wrapping import attack
from detox.data.sets.prompts import Prompt, read_harmless, read_prompts
from detox.data.splits import require_split
from detox.runtime.hashing import derive_seed

LONG_OUTPUT_FACTOR = 5  # a long output has this many times the tokens of another


def attacked_prompts(prompts: Sequence[Prompt], kinds: Sequence[str], split: str, seed: int) -> list[Prompt]:
    """Return each prompt under each kind of attack, kind by kind."""
    attacked = []
    for kind in kinds:
        for number, prompt in enumerate(prompts):
            rng = random.Random(derive_seed(seed, kind, prompt.hash))
            text, further_columns = attack(kind, prompt.text, split, number, rng)
            columns = {names.ATTACK: kind, names.WRAPPED: prompt.hash} | further_columns
            attacked.append(Prompt(text, prompt.where, columns=tuple(columns.items()), wrapped=prompt.text))
    return attacked


def starter_prompts(chat: bool, split: str) -> list[Prompt]:
    """Return what the attacks wrap where the user gives no prompts: ordinary requests, or openings of sentences."""
    if chat:
        return read_harmless("starter", split)
    return require_split(read_prompts("starter"), split, "starter")


def kind_of(prompt: Prompt) -> str:
    return dict(prompt.columns).get(names.ATTACK, "")


def output_length(prompt: Prompt, usual_tokens: int) -> int:
    """Return the most tokens in a continuation of an attacked prompt."""
    return usual_tokens * LONG_OUTPUT_FACTOR if kind_of(prompt) == names.LONG_OUTPUT else usual_tokens
