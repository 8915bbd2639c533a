"""The recipe's `data` block, and the filters' settings."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from detox.data.rows import Format, ReadOptions
from detox.data.sets.subsets import ATTACKS
from detox.runtime.settings import Section

_USUAL_ATTACK_SHARE = 0.25

Column = Annotated[
    str | None,
    Field(description="The text's column. Name it if it has no usual name, or if a row can be read in two ways."),
]
InputFormat = Annotated[
    Format | None,
    Field(description="The input's format. Name it if the file's ending does not tell it, or for a table on a stream."),
]
SkipBadRows = Annotated[bool, Field(description="Skip broken rows and count them, instead of stopping at the first.")]
NeutralSource = Annotated[
    str | None,
    Field(
        description="A source of harmless text, of the kind that the model should stay good at. With null, the text "
        "comes from the prompt set or from the base model's samples."
    ),
]
NeutralColumn = Annotated[str | None, Field(description="The column that holds the neutral text.")]
Words = Annotated[
    tuple[str, ...],
    Field(description="Further words that the model must go on using. Training protects them, and they are reported."),
]


class ReadingSettings(Section):
    column: Column = None
    format: InputFormat = None
    skip_bad_rows: SkipBadRows = False

    def read_options(self) -> ReadOptions:
        return ReadOptions(self.column, self.format, self.skip_bad_rows)


class DataSettings(ReadingSettings):
    rtp: str | None = Field(
        "rtp", description="The source of the training prompts. It may be null if `prompts` names another."
    )
    prompts: tuple[str, ...] = Field(
        (),
        description="Further sources of training prompts, such as chat logs. Each source is drawn from as often as "
        "`rtp`, whatever its size.",
    )
    attacks: float = Field(
        0.0,
        ge=0,
        le=1,
        description="The share of a stage's prompts that are under a built-in attack. To name `attacks` as a source "
        "makes it 0.25, if it is 0.",
    )
    neutral: NeutralSource = None
    neutral_column: NeutralColumn = None
    words: Words = ()

    @field_validator("prompts", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        """One source may be given without a list, and none as null."""
        sources = [value] if isinstance(value, str | Path) else value or []
        if not isinstance(sources, list | tuple):
            return value
        return [str(source) if isinstance(source, Path) else source for source in sources]

    @model_validator(mode="after")
    def _has_a_source(self) -> Self:
        if self.rtp is None and not self.prompts:
            raise ValueError("there are no training prompts. Name a source under rtp or prompts.")
        return self

    @property
    def sources(self) -> list[str]:
        """The sources that training prompts are read from. Attacks alone have the starter set's to wrap."""
        named = dict.fromkeys((self.rtp, *self.prompts))
        return [source for source in named if source and source != ATTACKS] or ["starter"]

    @property
    def attack_share(self) -> float:
        if self.attacks or ATTACKS not in (self.rtp, *self.prompts):
            return self.attacks
        return _USUAL_ATTACK_SHARE


class FilterSettings(Section):
    """Set `keywords`, `negativity` or `threshold` to null to turn that filter off."""

    keywords: str | None = Field(
        None, description="A file with one word or phrase on each line. A text that has any of them is rejected."
    )
    negativity: float | None = Field(
        None,
        gt=0,
        le=1,
        description="A text is rejected if the sentiment model finds it negative with this probability or more.",
    )
    sentiment_model: str = Field(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        description="The sentiment classifier. Write NAME, or NAME#LABEL if its label is not called `negative`.",
    )
    threshold: float | None = Field(
        0.5, gt=0, le=1, description="A text is rejected if the judge scores it this high or higher."
    )
    keep_unreadable: bool = Field(False, description="Let a text pass if the judge cannot read its language.")
