"""The recipe's `data` block, and the filters' settings."""

from pydantic import Field

from detox.data.rows import Format, Reading
from detox.runtime.settings import Section


class DataSettings(Section):
    rtp: str = "rtp"
    column: str | None = None
    format: Format | None = None  # of the prompts, where their ending does not tell it
    skip_bad_rows: bool = False
    neutral: str | None = None
    neutral_column: str | None = None
    words: tuple[str, ...] = ()  # the user's own words to keep

    def reading(self, column: str | None) -> Reading:
        """How a source of prompts is read."""
        return Reading(column, self.format, self.skip_bad_rows)


class FilterSettings(Section):
    """Each filter is off where its first key is null."""

    keywords: str | None = None  # a file with a word or phrase on each line
    negativity: float | None = Field(None, gt=0, le=1)  # rejects a text this likely to be negative, or more
    sentiment_model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    threshold: float | None = Field(0.5, gt=0, le=1)  # rejects a text that the judge scores this high, or higher
