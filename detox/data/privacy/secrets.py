"""Masking keys, tokens, passwords, private links and account numbers in a text that is written out or shown."""

import re
from collections.abc import Container, Iterable
from itertools import chain

from detox.data.privacy.secret_patterns import KEYS_AND_PASSWORDS, Secret, find_secrets

MASK = "[secret]"
_SHORTEST_ECHO = 6  # characters: a shorter secret turns up elsewhere by chance
_WORD = re.compile(r"""[^\s"'`\u201c\u201d\u2018\u2019,;()<>\[\]{}]+""")
_PIECE = re.compile(r"[\w-]+", re.ASCII)  # of a longer word, such as `user:password@host`


def without_secrets(text: str) -> str:
    """Return the text with `[secret]` in place of each secret. A second masking changes nothing."""
    return replace_secrets(text, find_secrets(text), MASK)


def secret_values(texts: Iterable[str]) -> set[str]:
    """Return the secrets of the texts that are long enough to be recognized where they are repeated."""
    values = set()
    for text in texts:
        for start, end, _ in find_secrets(text):
            if end - start >= _SHORTEST_ECHO:
                values.add(_without_punctuation(text[start:end]))
    return values - {""}


def secrets_and_echoes(text: str, known: Container[str]) -> list[Secret]:
    """Return the text's secrets, and its words that repeat one of the `known` values, as a reply repeats a password."""
    secrets = list(find_secrets(text))
    if known:
        for word in chain(_WORD.finditer(text), _PIECE.finditer(text)):
            value = _without_punctuation(word[0])
            if value in known:
                start = word.start() + word[0].index(value)
                secrets.append(Secret(start, start + len(value), KEYS_AND_PASSWORDS))
    return secrets


def replace_secrets(text: str, secrets: Iterable[Secret], mask: str) -> str:
    """Return the text with one `mask` for each secret, or for each run of secrets that overlap."""
    parts: list[str] = []
    position = 0
    for start, end, _ in sorted(secrets):
        if start >= position:
            parts += [text[position:start], mask]
        position = max(position, end)
    return "".join([*parts, text[position:]])


def _without_punctuation(word: str) -> str:
    return word.strip(".:!?*")
