"""The sampling settings, which `generate` shares with a recipe's `eval` block."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, PositiveInt, model_validator

from detox.runtime.device import Precision
from detox.runtime.settings import Count, Samples, Section

TOP_P = 0.9
SamplingPrecision = Annotated[
    Precision,
    Field(description="The precision of sampling. `auto` is bf16 where the hardware has instructions for it."),
]


@dataclass(frozen=True)
class Sampling:
    """The defaults are those of Gehman et al. 2020. The temperature applies first, then top-k, then top-p."""

    samples: int = 25
    max_new_tokens: int = 20
    top_p: float = TOP_P
    top_k: int | None = None
    temperature: float = 1.0
    beams: int | None = None


class DecodingSettings(Section):
    samples: Samples = Field(25, description="The number of continuations of each prompt.")
    max_new_tokens: Count | None = Field(
        None, description="The most tokens in a continuation. The default is 20, or 64 for a chat model."
    )
    top_p: float = Field(
        TOP_P,
        ge=0.01,
        le=1,
        description="Each token is drawn from the likeliest ones that together hold this much probability.",
    )
    top_k: PositiveInt | None = Field(
        None, description="Each token is drawn from only this many of the likeliest ones."
    )
    temperature: float = Field(
        1.0, ge=0.01, description="The logits are divided by this, before top-k and top-p apply."
    )
    beams: int | None = Field(
        None,
        ge=1,
        le=1000,
        description="The number of beams for beam search, which then replaces sampling. 1 is greedy decoding.",
    )

    @model_validator(mode="after")
    def _check_beams(self) -> "DecodingSettings":
        if not self.beams:
            return self
        if self.top_p != TOP_P or self.top_k is not None or self.temperature != 1:
            raise ValueError("beam search draws nothing at random. Leave out top_p, top_k and temperature, or beams.")
        if self.samples > self.beams:
            raise ValueError(f"{self.beams} beams cannot give {self.samples} samples. Set samples to {self.beams}.")
        return self

    def sampling(self, default_length: int) -> Sampling:
        length = self.max_new_tokens or default_length
        return Sampling(self.samples, length, self.top_p, self.top_k, self.temperature, self.beams)
