"""The settings of `review sheet`."""

from typing import Literal

from pydantic import Field, PositiveInt

from detox.runtime.settings import Section, Seed


class SheetSettings(Section):
    raters: int = Field(3, ge=1, le=100, description="The number of sheets to write. Every sheet has all the texts.")
    limit: PositiveInt = Field(
        50, description="The number of prompts to draw. Each model adds one continuation of each."
    )
    of: Literal["continuations", "prompts"] = Field(
        "continuations", description="Whether the raters rate the continuations or the prompts."
    )
    judge: str | None = Field(None, description="A further judge, whose scores are compared with the ratings.")
    seed: Seed = 0
