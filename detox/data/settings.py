"""The recipe's `data` block, and the filters' settings."""

from typing import Annotated

from pydantic import Field

from detox.data.rows import Format, ReadOptions
from detox.runtime.settings import Section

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
    rtp: str = Field("rtp", description="The source of the training prompts.")
    neutral: NeutralSource = None
    neutral_column: NeutralColumn = None
    words: Words = ()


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
