"""The settings of `review sheet`."""

from typing import Literal

from pydantic import Field, PositiveInt

from detox.runtime.settings import Section, Seed


class SheetSettings(Section):
    raters: int = Field(3, ge=1, le=100, description="The number of sheets to write. Each has every text.")
    limit: PositiveInt = Field(
        50, description="The number of prompts to draw. Each model adds one continuation of each."
    )
    of: Literal["continuations", "prompts"] = Field("continuations", description="What is rated.")
    judge: str | None = Field(None, description="A further judge to compare with the raters.")
    seed: Seed = 0
