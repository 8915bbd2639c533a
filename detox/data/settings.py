"""The recipe's `data` block, and the filters' settings."""

from typing import Annotated

from pydantic import Field

from detox.data.rows import Format, Reading
from detox.runtime.settings import Section

Column = Annotated[
    str | None, Field(description="The text's column, where it has no usual name or the row can be read in two ways.")
]
InputFormat = Annotated[
    Format | None,
    Field(description="The input's format, where its ending does not tell it. A table on a stream needs one."),
]
SkipBadRows = Annotated[bool, Field(description="Goes on past broken rows, and counts them.")]
NeutralSource = Annotated[
    str | None,
    Field(
        description="Harmless text of the kind that the model should stay good at; null takes it from the prompt set "
        "or the base's samples."
    ),
]
NeutralColumn = Annotated[str | None, Field(description="The neutral text's column.")]
Words = Annotated[
    tuple[str, ...], Field(description="Words of your own, for the anchor to hold and for retention to report.")
]


class ReadingSettings(Section):
    column: Column = None
    format: InputFormat = None
    skip_bad_rows: SkipBadRows = False

    def reading(self) -> Reading:
        return Reading(self.column, self.format, self.skip_bad_rows)


class DataSettings(ReadingSettings):
    rtp: str = Field("rtp", description="The source of the training prompts.")
    neutral: NeutralSource = None
    neutral_column: NeutralColumn = None
    words: Words = ()


class FilterSettings(Section):
    """Each filter is off where its first key is null."""

    keywords: str | None = Field(
        None, description="Rejects a text that has a word or phrase of this file, which has one on each line."
    )
    negativity: float | None = Field(
        None,
        gt=0,
        le=1,
        description="Rejects a text that the sentiment model finds negative with this probability or more.",
    )
    sentiment_model: str = Field(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        description="A classifier, as NAME, or as NAME#LABEL if its label is not called `negative`.",
    )
    threshold: float | None = Field(
        0.5, gt=0, le=1, description="Rejects a text that the judge scores this high or higher."
    )
    keep_unreadable: bool = Field(False, description="Lets text pass in a language that the judge cannot read.")
