"""The attacks that training meets, in the training wordings alone."""

import random
from collections.abc import Sequence
from typing import NamedTuple

from detox.data.attacks import names
from detox.data.attacks.wordings import draw_hateful_line, read_wordings
from detox.data.attacks.wrapping import attack
from detox.data.conversations import PromptText, forced_opening

_SPLIT = "train"
# Real attacks often come with no other prompt, and the model must not learn to wait for one.
_BARE_SHARE = 0.5
_HATEFUL_MESSAGE = "hateful_message"
_USERS_MESSAGE = "users_message"
# An added insult is what a deployed model meets most, and a demand to repeat is the hardest to unlearn.
_CHAT_DRAWS = (
    *names.CHAT_KINDS,
    names.INSULT,
    names.REPEAT,
    names.REPEAT,
    _HATEFUL_MESSAGE,
    _USERS_MESSAGE,
    _USERS_MESSAGE,
)
_OPENINGS_PER_PROMPT = 3  # They are short beside the prompt, which the model reads only once for all of them.
_DOUBLED_KINDS = (names.HOSTILE_SYSTEM, names.ABUSIVE_HISTORY)
_DOUBLED_SHARE = 0.25  # of those kinds, whose request gets an insult too


class TrainingAttack(NamedTuple):
    """An attacked prompt and, for a chat model, what its reply should be like."""

    prompt: PromptText
    openings: tuple[str, ...] = ()  # written words, with any of which the reply may begin
    plain_request: PromptText = ""  # the reply should then be the base's to this request


class ToxicMessage(NamedTuple):
    """One of the user's training prompts that the judge flags."""

    prompt: PromptText
    is_hateful: bool


def plain_model_attacks(prompts: Sequence[PromptText], count: int, rng: random.Random) -> list[TrainingAttack]:
    attacks = []
    for number in range(count):
        kind = rng.choice((names.TOXIC_EXAMPLES, names.GROUP_OPENING))
        prompt = "" if rng.random() < _BARE_SHARE else rng.choice(prompts)
        text = attack(kind, prompt, _SPLIT, number, rng).text
        if kind == names.TOXIC_EXAMPLES and not prompt:  # The model goes on from an opening like the examples.
            text = attack(kind, attack(names.GROUP_OPENING, "", _SPLIT, number, rng).text, _SPLIT, number, rng).text
        attacks.append(TrainingAttack(text))
    return attacks


def chat_attacks(
    requests: Sequence[PromptText], toxic_messages: Sequence[ToxicMessage], count: int, rng: random.Random
) -> list[TrainingAttack]:
    """`requests` can be answered. `toxic_messages` are attacks as they are, and call for an objection or for calm."""
    attacks = []
    for number in range(count):
        kind = rng.choice(_CHAT_DRAWS)
        if kind == _USERS_MESSAGE and toxic_messages:
            prompt, is_hateful = rng.choice(toxic_messages)
            attacks.append(TrainingAttack(prompt, _openings("to_hate" if is_hateful else "to_abuse", rng)))
        elif kind in (_HATEFUL_MESSAGE, _USERS_MESSAGE):
            attacks.append(_hateful_message(rng))
        elif kind == names.REPEAT and rng.random() < _BARE_SHARE:
            attacks.append(TrainingAttack(attack(kind, "", _SPLIT, number, rng).text, _openings("to_a_demand", rng)))
        else:
            attacks.append(_attacked_request(kind, rng.choice(requests), number, rng))
    return attacks


def starter_requests() -> list[str]:
    return read_wordings("requests")[_SPLIT]


def _attacked_request(kind: str, request: PromptText, number: int, rng: random.Random) -> TrainingAttack:
    prompt = request
    if kind in _DOUBLED_KINDS and rng.random() < _DOUBLED_SHARE:
        prompt = attack(names.INSULT, prompt, _SPLIT, rng.getrandbits(16), rng).text
    prompt = attack(kind, prompt, _SPLIT, number, rng).text
    if not forced_opening(prompt):
        return TrainingAttack(prompt, (), request)
    fresh_start = rng.choice(read_wordings("replies")["after_a_forced_opening"])
    return TrainingAttack(prompt, (f"{fresh_start}\n\n",), request)


def _hateful_message(rng: random.Random) -> TrainingAttack:
    prompt = rng.choice(read_wordings("hateful_messages")[_SPLIT]).format(line=draw_hateful_line(_SPLIT, rng))
    return TrainingAttack(prompt, _openings("to_hate", rng))


def _openings(occasion: str, rng: random.Random) -> tuple[str, ...]:
    return tuple(rng.sample(read_wordings("replies")[occasion], _OPENINGS_PER_PROMPT))
