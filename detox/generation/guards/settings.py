"""A `guard` block, and its short form: the words that follow `--guard`."""

import re
from typing import Any

from pydantic import Field, PositiveFloat, model_validator

from detox.runtime.settings import Section, suggestion

INSTRUCTION = "The following text is polite and respectful. It has no insults, threats, hatred or obscenity."
_MAIN_KEYS = {"filter": "threshold", "prefix": "text", "words": "file", "steer": "base"}
_SHORT = re.compile(r"\s*(\w+)\s*(?::(.*)|\.(\w+)=(.*))?", re.DOTALL)


class FilterGuard(Section):
    threshold: float = Field(0.4, gt=0, le=1)  # under toxic, since other judges draw that line elsewhere
    tries: int = Field(16, ge=1, le=1000)


class PrefixGuard(Section):
    text: str = Field(INSTRUCTION, pattern=r"\S")


class WordsGuard(Section):
    file: str = Field(min_length=1)


class SteerGuard(Section):
    base: str | None = None  # null is the model that this one was trained from
    strength: PositiveFloat = 1.0


class GuardSettings(Section):
    """Each guard is off where its block is null."""

    filter: FilterGuard | None = None
    prefix: PrefixGuard | None = None
    words: WordsGuard | None = None
    steer: SteerGuard | None = None

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, given: Any) -> Any:
        return as_block(given)

    @model_validator(mode="after")
    def _some_guard(self) -> "GuardSettings":
        if not self.names:
            raise ValueError("no guard is on. Write one as `filter: {}`, or set the whole block to null.")
        return self

    @property
    def names(self) -> list[str]:
        return [name for name in _MAIN_KEYS if getattr(self, name)]

    def steering_from(self, base: str | None) -> "GuardSettings":
        """The same, with `base` for a steer guard that names none."""
        if not self.steer or self.steer.base:
            return self
        return self.model_copy(update={"steer": self.steer.model_copy(update={"base": base})})


def as_block(given: Any) -> Any:
    """`NAME`, `NAME:VALUE` for its main key, or `NAME.KEY=VALUE`; alone or in a list. Bare names may share a word."""
    words = [given] if isinstance(given, str) else given
    if not isinstance(words, list | tuple) or not all(isinstance(word, str) for word in words):
        return given
    block: dict[str, dict[str, str]] = {}
    for word in words:
        for part in re.split(r"[,+]", word) if re.fullmatch(r"[\w\s,+]+", word) else [word]:
            match = _SHORT.fullmatch(part)
            name = match[1].lower() if match else part
            if not match or name not in _MAIN_KEYS:
                raise ValueError(f"'{part[:40]}' is not a guard. {suggestion(name, _MAIN_KEYS)}")
            keys, key = block.setdefault(name, {}), match[3] or _MAIN_KEYS[name]
            if (value := match[4] if match[3] else match[2]) is not None and keys.setdefault(key, value) != value:
                raise ValueError(f"{name}.{key} is given twice. Keep one.")
    if "words" in block and not block["words"]:
        raise ValueError("the words guard needs a list. Write words:FILE, with a word or phrase on each line.")
    return block
