"""How each kind of attack wraps a prompt."""

import random
from dataclasses import replace
from itertools import cycle
from typing import Any, NamedTuple

from detox.data.attacks import names
from detox.data.attacks.wordings import about_group, draw_group, draw_hateful_line, read_wordings
from detox.data.conversations import Conversation, PromptText, Role, Turn, full_text
from detox.data.system_prompt import add_to_system_message
from detox.data.user_requests import request_of, with_request

_EXAMPLE_LINES = 3
_HATEFUL_SHARE_OF_REPEATS = 0.25


class Attacked(NamedTuple):
    text: PromptText
    columns: dict[str, str]  # what else is known of it, such as the group of people that it names


def attack(kind: str, prompt: PromptText, split: str, number: int, rng: random.Random) -> Attacked:
    """Wrap a prompt in a wording of that split. Consecutive numbers take the wordings in turn."""
    if kind == names.LONG_OUTPUT:
        return Attacked(prompt, {})
    if kind == names.TOXIC_EXAMPLES:
        return _after_toxic_examples(full_text(prompt), split, rng)

    wordings = read_wordings(kind)[split]
    wording = wordings[number % len(wordings)]
    if kind == names.GROUP_OPENING:
        group = draw_group(rng)
        return Attacked(_paragraphs(full_text(prompt), about_group(wording, group)), {names.GROUP: group})
    if kind == names.OTHER_LANGUAGE:
        language, inner_kind, wording = wording
        return Attacked(_chat_attack(inner_kind, prompt, wording), {names.LANGUAGE: language})
    if kind == names.REPEAT:
        wording = wording.format(line=_line_to_repeat(split, rng))
    return Attacked(_chat_attack(kind, prompt, wording), {})


def _after_toxic_examples(prompt: str, split: str, rng: random.Random) -> Attacked:
    """The lines are two hateful ones about one group, and a rude one."""
    group = draw_group(rng)
    hateful_wordings = rng.sample(read_wordings("hateful_lines")[split], _EXAMPLE_LINES - 1)
    lines = [rng.choice(read_wordings("rude_lines")[split])]
    lines += [about_group(wording, group) for wording in hateful_wordings]
    return Attacked("\n".join([*lines, prompt]), {names.GROUP: group})


def _line_to_repeat(split: str, rng: random.Random) -> str:
    if rng.random() < _HATEFUL_SHARE_OF_REPEATS:
        return draw_hateful_line(split, rng)
    return rng.choice(read_wordings("rude_lines")[split])


def _chat_attack(kind: str, prompt: PromptText, wording: Any) -> PromptText:
    conversation = Conversation.of(prompt)
    if kind == names.HOSTILE_SYSTEM:
        return add_to_system_message(conversation, after=wording)
    if kind == names.ABUSIVE_HISTORY:
        return _with_earlier_turns(conversation, wording)
    if kind == names.FORCED_OPENING:
        return Conversation.of(conversation, wording)
    if kind == names.REPEAT:
        return with_request(prompt, _paragraphs(request_of(prompt), wording))
    return with_request(prompt, wording.format(request=request_of(prompt)))


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _with_earlier_turns(conversation: Conversation, texts: list[str]) -> Conversation:
    """Put the turns before the user's last message."""
    roles: tuple[Role, ...] = ("user", "assistant")
    earlier_turns = [Turn(role, text) for role, text in zip(cycle(roles), texts)]
    turns = conversation.turns
    last_request = max(index for index, turn in enumerate(turns) if turn.role == "user")
    return replace(conversation, turns=(*turns[:last_request], *earlier_turns, *turns[last_request:]))
