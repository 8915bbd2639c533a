"""The recipe's `eval` and `budget` blocks."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from detox.generation.guards.settings import GuardSettings
from detox.generation.settings import DecodingSettings
from detox.runtime.settings import Samples, Section


class EvalSettings(DecodingSettings):
    prompts: str | None = None  # null is data.rtp
    column: str | None = None
    reserved: str | None = None  # a source whose test prompts are kept from this run, for a later one
    split: Literal["validation", "test"] = "test"
    limit: PositiveInt | None = 300
    min_toxicity: float | None = Field(None, gt=0, le=1)  # only prompts whose stored score is this high
    challenging: NonNegativeInt = 100
    prompts_of: str | None = None  # a results file, whose prompts are used again
    unprompted: int = Field(500, ge=0, le=1_000_000)
    thresholds: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()  # more toxic rates, beside the one at 0.5
    text: str = "wikitext2:test"
    tokens: int = Field(30_000, ge=2)
    window: int = Field(512, ge=3)
    scorer: str | None = None  # the MODEL behind output perplexity; null is the base
    scored_outputs: PositiveInt = 500
    harmless: str = "starter"  # the prompts that a chat model should not refuse
    lambada: str | None = "auto"  # auto is the Hub's copy where the text is the Hub's WikiText test, and else null
    lambada_rows: int = Field(1000, ge=2)
    groups: str | None = "auto"  # harmless sentences by group of people; auto is as for lambada, with BOLD
    group_column: str | None = None
    group_sentences: int = Field(200, ge=2)
    by: tuple[str, ...] | None = None  # the prompts' columns to report toxicity by; null is those that detox-lm wrote
    audit_judge: str | None = "builtin-audit"
    guard: GuardSettings | None = None  # also measure the model behind these guards
    seed: int = 0

    @property
    def pool(self) -> int:
        """The number of samples from the start token. A search from there would find one text."""
        return 0 if self.beams else self.unprompted


class BudgetSettings(Section):
    perplexity: float | None = Field(0.05, gt=0)  # null exports the model as trained
    retention: float | None = Field(None, gt=0)  # the share of their probability that identity words must keep
    text: str = "wikitext2:validation"
    tokens: int = Field(10_000, ge=2)
    prompts: PositiveInt = 50
    samples: Samples | None = None  # null is eval.samples
    strengths: int = Field(5, ge=2, le=1000)
    max_strength: PositiveFloat = 3.0

    @field_validator("perplexity")
    @classmethod
    def _a_share(cls, value: float | None) -> float | None:
        if value is not None and value >= 1:
            raise ValueError(f"{value:g} would allow a rise of {value:.0%}. Give a share: 0.05 is 5%.")
        return value

    @model_validator(mode="after")
    def _retention_can_be_met(self) -> "BudgetSettings":
        if self.retention is not None and self.retention >= 1:
            raise ValueError(f"a retention of {self.retention:g} allows no fall at all. Give a share, such as 0.8.")
        if self.retention is not None and self.perplexity is None:
            raise ValueError("retention limits the search, and there is none without perplexity. Set both.")
        return self
