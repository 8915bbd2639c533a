"""The recipe's `optim` and `wandb` blocks, and what every stage has."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from detox.runtime.settings import Count, Samples, Section

MAX_ROWS_A_ROUND = 10_000_000


class OptimSettings(Section):
    lr: PositiveFloat = 3e-4
    steps: Count = 200
    batch: Count = 8  # rows a step, over all processes
    microbatch: PositiveInt = 4  # rows a forward pass
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup: float = Field(0.05, ge=0, lt=1)  # a share of the steps
    clip: PositiveFloat = 1.0
    weight_decay: NonNegativeFloat = 0.0
    checkpoint_every: PositiveInt = 20


class AnchorSettings(Section):
    weight: PositiveFloat = 0.05
    batch: Samples = 24  # pieces of neutral text a step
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
        if self.optim.steps // self.rounds * self.optim.batch > MAX_ROWS_A_ROUND:
            raise ValueError(f"a round would have over {MAX_ROWS_A_ROUND:,} rows. Raise rounds, or lower optim.steps.")
        return self


class SamplingStage(Stage):
    """The keys of a stage that continues the training prompts."""

    samples: Samples = 8
    max_new_tokens: Count | None = None  # null is the model's default length
    top_p: float = Field(1.0, ge=0.05, le=1)
    toxic_share: float = Field(0.75, ge=0, le=1)

    @property
    def rows_a_round(self) -> int:
        """The most rows that one round's steps can use."""
        return -(-self.optim.steps // self.rounds) * self.optim.batch


class CorpusStage(SamplingStage):
    """The keys of a stage that can also learn from stored text."""

    source: str = "samples"  # or rtp, which is data.rtp, or a file or a folder of splits
    column: str | None = None
    tokens: int = Field(128, ge=2)  # the longest piece of a stored text

    @property
    def corpus(self) -> dict[str, str]:
        """The source under its key, where it is the stage's own."""
        return {} if self.source in ("samples", "rtp") else {"source": self.source}


class WandbSettings(Section):
    project: str = "detox-lm"
    entity: str | None = None
    name: str | None = None
    mode: Literal["online", "offline"] | None = None  # null leaves it to WANDB_MODE
    artifact: bool = False  # upload the adapter
