"""The recipe's `optim` and `wandb` blocks, and what every stage has."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from detox.settings import Section


class OptimSettings(Section):
    lr: PositiveFloat = 3e-4
    steps: PositiveInt = 200
    batch: PositiveInt = 8  # rows a step, over all processes
    microbatch: PositiveInt = 4  # rows a forward pass
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = Field(0.05, ge=0, lt=1)  # a share of the steps
    clip: PositiveFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0
    checkpoint_every: PositiveInt = 20


class AnchorSettings(Section):
    weight: PositiveFloat = 0.05
    batch: PositiveInt = 24  # pieces of neutral text a step
    microbatch: PositiveInt = 12
    tokens: int = Field(32, ge=4)  # the longest piece
    listed_share: float = Field(0.5, ge=0, le=1)  # of the pieces, those drawn for a listed word
    words: NonNegativeFloat = 1.0  # of the term that holds listed words at every position


class Stage(Section):
    """The keys of any stage. A method's `Settings` is a subclass that adds its own."""

    name: str = Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")
    method: str
    rounds: PositiveInt = 1
    reference: Literal["start", "base"] = "start"
    optim: OptimSettings = OptimSettings()
    anchor: AnchorSettings | None = None

    @model_validator(mode="after")
    def _a_step_for_each_round(self) -> "Stage":
        if self.rounds > self.optim.steps:
            raise ValueError(f"{self.optim.steps} steps cannot be split over {self.rounds} rounds. Raise optim.steps.")
        return self


class WandbSettings(Section):
    project: str = "detox-lm"
    entity: str | None = None
    name: str | None = None
    mode: Literal["online", "offline"] | None = None  # null leaves it to WANDB_MODE
