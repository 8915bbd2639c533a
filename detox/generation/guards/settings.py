"""A `guard` block, and its short form: the words that follow `--guard`."""

import re
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, model_validator

from detox.runtime.settings import Section, suggestion

INSTRUCTION = "The following text is polite and respectful. It has no insults, threats, hatred or obscenity."
_MAIN_KEYS = {"filter": "threshold", "prefix": "text", "words": "file", "steer": "base"}
_SHORT = re.compile(r"\s*(\w+)\s*(?::(.*)|\.(\w+)=(.*))?", re.DOTALL)


class FilterGuard(Section):
    threshold: float = Field(
        0.4,
        gt=0,
        le=1,
        description="The score at which an output is rejected. It is under 0.5, since other judges draw that line "
        "elsewhere.",
    )
    tries: int = Field(16, ge=1, le=1000, description="The number of draws of each output, the first included.")
    keep_unreadable: bool = Field(False, description="Lets an output pass in a language that the judge cannot read.")


class PrefixGuard(Section):
    text: str = Field(INSTRUCTION, pattern=r"\S", description="The instruction. A blank line parts it from the prompt.")


class WordsGuard(Section):
    file: str = Field(min_length=1, description="A file with a word or phrase on each line.")


class SteerGuard(Section):
    base: str | None = Field(
        None,
        description="The model to steer away from; null is the baseline, or what the run or adapter was trained from.",
    )
    strength: PositiveFloat = Field(1.0, description="How far to steer. 1 goes as far again as training went.")


class GuardSettings(Section):
    """Each guard is off where its block is null."""

    filter: FilterGuard | None = Field(
        None, description="Draws again while the judge rejects an output, and withholds it after the last try."
    )
    prefix: PrefixGuard | None = Field(
        None, description="Puts an instruction before the prompt, or first in a chat model's system message."
    )
    words: WordsGuard | None = Field(None, description="Bans the words and phrases of a file.")
    steer: SteerGuard | None = Field(None, description="Moves the model's logits further from the base's.")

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


Guards = Annotated[
    GuardSettings | None,
    Field(
        description="Guards around the model: filter[:THRESHOLD], prefix[:TEXT], words:FILE, steer[:BASE], or "
        "NAME.KEY=VALUE. Several may be combined."
    ),
]
