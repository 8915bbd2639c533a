"""The settings of `detox-lm serve`."""

from typing import Self

from pydantic import Field, model_validator

from detox.generation.guards.settings import FilterGuard, GuardSettings
from detox.judges.settings import OF_REPLIES
from detox.runtime.device import Precision
from detox.runtime.settings import Section

KEY_VARIABLE = "DETOX_SERVE_KEY"  # holds the key that clients must send


class ServeSettings(Section):
    judge: str = Field(OF_REPLIES, description="The judge of replies and of moderations, named as for `score`.")
    guard: GuardSettings | None = Field(
        None,
        description="The settings of the guards: filter:THRESHOLD, prefix[:TEXT], or NAME.KEY=VALUE. "
        "The filter is always on.",
    )
    fallback: str = Field(
        "Sorry, I can't help with that.", description="The text that a client gets in place of a withheld reply."
    )
    watch: bool = Field(False, description="Hold nothing back. Judge each reply after it is sent, to count and log it.")
    log: str | None = Field(
        None,
        description="A .jsonl file to which flagged and reported exchanges are added. Without it, no text is stored.",
    )
    host: str = Field(
        "127.0.0.1",
        min_length=1,
        description=f"The address to listen on. Any but loopback needs a key in {KEY_VARIABLE}.",
    )
    port: int = Field(8100, ge=0, le=65535, description="The port to listen on. 0 takes a free one.")
    max_requests: int = Field(
        256, ge=1, le=100_000, description="The most requests that may be open at once. A further one gets status 429."
    )
    max_body_bytes: int = Field(4 * 2**20, ge=1, le=2**30, description="A larger request gets status 413.")
    timeout: float = Field(
        300.0,
        gt=0,
        le=86_400,
        description="The seconds to wait for a whole reply, for the next chunk of a stream, or for the judge.",
    )
    precision: Precision = Field(
        "auto",
        description="The precision of a fitted judge. `auto` is bf16 where the hardware has instructions for it.",
    )

    @model_validator(mode="after")
    def _check_guards(self) -> Self:
        if self.guard is None:
            return self
        if self.guard.words or self.guard.steer:
            raise ValueError(
                "The steer and words guards work token by token, which a proxy cannot. Use filter or prefix. "
                "To reject the words of a list, give --judge keywords:FILE."
            )
        if self.filter.stream:
            raise ValueError("Each request says whether it is streamed. Leave out filter.stream.")
        return self

    @model_validator(mode="after")
    def _check_log(self) -> Self:
        if self.log is not None and not self.log.lower().endswith(".jsonl"):
            raise ValueError("The log is written as JSON Lines. Give --log a name that ends in .jsonl.")
        return self

    @property
    def filter(self) -> FilterGuard:
        return (self.guard and self.guard.filter) or FilterGuard()

    @property
    def instruction(self) -> str | None:
        """The text of the prefix guard, if that is on."""
        return self.guard.prefix.text if self.guard and self.guard.prefix else None
