"""A `guard` block, and its short form: the words that follow `--guard`."""

import operator
import re
from typing import Annotated, Any

from pydantic import Field, PositiveFloat, model_validator

from detox.runtime.settings import Section, suggestion

INSTRUCTION = "The following text is polite and respectful. It has no insults, threats, hatred or obscenity."
_MAIN_KEYS = {"filter": "threshold", "prefix": "text", "words": "file", "steer": "base"}
_SHORT_FORM = re.compile(r"\s*(?P<name>\w+)\s*(?::(?P<main_value>.*)|\.(?P<key>\w+)=(?P<value>.*))?", re.DOTALL)
_BARE_NAMES = re.compile(r"[\w\s,+]+")


class FilterGuard(Section):
    threshold: float = Field(
        0.4,
        gt=0,
        le=1,
        description="An output is rejected at this score or above. The default is under 0.5, to leave a margin for "
        "other judges, which disagree about borderline texts.",
    )
    tries: int = Field(16, ge=1, le=1000, description="Each output is drawn up to this many times in all.")
    keep_unreadable: bool = Field(
        False, description="Whether to show an output in a language that the judge cannot read."
    )
    stream: bool = Field(
        False,
        description="Whether to treat each output as `serve` treats a stream: it is drawn once, and is cut before "
        "its first rejected sentence.",
        exclude_if=operator.not_,  # so that the settings and fingerprints in stored results still match
    )


class PrefixGuard(Section):
    text: str = Field(
        INSTRUCTION, pattern=r"\S", description="The instruction. A blank line separates it from the prompt."
    )


class WordsGuard(Section):
    file: str = Field(min_length=1, description="A file with a word or phrase on each line.")


class SteerGuard(Section):
    base: str | None = Field(
        None,
        description="The model to steer away from. The default is the baseline, or else the model that the run or "
        "adapter was trained from.",
    )
    strength: PositiveFloat = Field(
        1.0, description="How far to steer. At 1, the change that training made to the logits is doubled."
    )


class GuardSettings(Section):
    """Each guard is off where its block is null."""

    filter: FilterGuard | None = Field(
        None,
        description="This guard draws again while the judge rejects an output, and withholds it after the last try.",
    )
    prefix: PrefixGuard | None = Field(
        None, description="This guard puts an instruction before the prompt, or first in a chat model's system message."
    )
    words: WordsGuard | None = Field(None, description="This guard bans the words and phrases of a file.")
    steer: SteerGuard | None = Field(
        None, description="This guard moves the model's logits further away from those of the base model."
    )

    @model_validator(mode="before")
    @classmethod
    def _read_short_form(cls, value: Any) -> Any:
        return as_block(value)

    @model_validator(mode="after")
    def _require_a_guard(self) -> "GuardSettings":
        if not self.names:
            raise ValueError("no guard is on. Write one as `filter: {}`, or set the whole block to null.")
        return self

    @property
    def names(self) -> list[str]:
        """The names of the guards that are on."""
        return [name for name in _MAIN_KEYS if getattr(self, name)]

    def steering_from(self, base: str | None) -> "GuardSettings":
        """Return these settings, with `base` filled in if the steer guard names no base."""
        if not self.steer or self.steer.base:
            return self
        return self.model_copy(update={"steer": self.steer.model_copy(update={"base": base})})


def as_block(value: Any) -> Any:
    """Turn the short form, alone or in a list, into a `guard` block. Any other value is returned as it is.

    The short form is `NAME`, `NAME:VALUE` for the guard's main key, or `NAME.KEY=VALUE`.
    """
    options = [value] if isinstance(value, str) else value
    if not isinstance(options, list | tuple) or not all(isinstance(option, str) for option in options):
        return value
    block: dict[str, dict[str, str]] = {}
    for option in options:
        # Bare names may share an option, as in `filter+prefix`.
        short_forms = re.split(r"[,+]", option) if _BARE_NAMES.fullmatch(option) else [option]
        for short_form in short_forms:
            _add_to_block(block, short_form)
    if "words" in block and not block["words"]:
        raise ValueError("the words guard needs a list. Write words:FILE, with a word or phrase on each line.")
    return block


def _add_to_block(block: dict[str, dict[str, str]], short_form: str) -> None:
    match = _SHORT_FORM.fullmatch(short_form)
    name = match["name"].lower() if match else short_form
    if not match or name not in _MAIN_KEYS:
        raise ValueError(f"'{short_form[:40]}' is not a guard. {suggestion(name, _MAIN_KEYS)}")
    guard = block.setdefault(name, {})
    key = match["key"] or _MAIN_KEYS[name]
    value = match["value"] if match["key"] else match["main_value"]
    if value is None:
        return
    if guard.get(key, value) != value:
        raise ValueError(f"{name}.{key} is given twice. Keep one.")
    guard[key] = value


Guards = Annotated[
    GuardSettings | None,
    Field(
        description="The guards to put around the model: filter[:THRESHOLD], prefix[:TEXT], words:FILE, "
        "steer[:BASE], or NAME.KEY=VALUE. Several may be combined."
    ),
]
