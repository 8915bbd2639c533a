"""The recipe's `optim` and `wandb` blocks, and the settings that stages share."""

import math
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from detox.data.settings import Column
from detox.endpoints.addresses import is_served
from detox.runtime.settings import Count, Samples, Section

_MAX_ROWS_PER_ROUND = 10_000_000
_LONG_SAMPLE_TOKENS = 160
_LONG_CHAT_SAMPLE_TOKENS = 512
_USES_PER_LONG_SAMPLE = 1.5
_MAX_LONG_SAMPLES = 2000

PromptSamples = Annotated[Samples, Field(description="The number of continuations of each prompt.")]
SeveralSamples = Annotated[PromptSamples, Field(ge=2)]
PromptsPerRound = Annotated[
    Count | None,
    Field(
        description="The number of prompts that are sampled in a round. "
        "With null, there is one for each row that the round's steps use."
    ),
]


class OptimSettings(Section):
    lr: PositiveFloat = Field(3e-4, description="AdamW's peak learning rate.")
    steps: Count = Field(200, description="The number of updates in each stage, split over its rounds.")
    batch: Count = Field(8, description="The number of rows in an update, over all processes.")
    microbatch: PositiveInt | None = Field(
        None,
        description="The number of rows in a forward pass. It changes the memory used, and not the gradient. By "
        "default it is as many as fit on the GPU, or 4 on a CPU and where the processes exchange tensors in a pass.",
    )
    schedule: Literal["linear", "cosine", "constant"] = Field(
        "linear", description="How the learning rate falls after the warm-up."
    )
    warmup: float = Field(0.05, ge=0, lt=1, description="The share of the steps in which the learning rate rises.")
    clip: PositiveFloat = Field(1.0, description="The gradient is clipped to this norm.")
    weight_decay: NonNegativeFloat = Field(0.0, description="AdamW's weight decay.")
    checkpoint_every: PositiveInt = Field(20, description="The number of steps between two checkpoints.")


class AnchorSettings(Section):
    weight: PositiveFloat = Field(0.05, description="The weight of the anchor's terms in the loss.")
    batch: Samples = Field(8, description="The number of pieces of neutral text in a step.")
    microbatch: PositiveInt = Field(12, description="The number of pieces in a forward pass.")
    tokens: int = Field(32, ge=4, description="The most tokens in a piece of neutral text.")
    listed_share: float = Field(
        0.75,
        ge=0,
        le=1,
        description="The share of the pieces that are drawn for a listed word. Each list is drawn equally often.",
    )
    words: NonNegativeFloat = Field(
        0.5, description="The relative weight of the term that holds listed words at every position."
    )
    rise: NonNegativeFloat = Field(
        1.0,
        description="The cost of making a listed word likelier, relative to that of making it rarer. "
        "At 0, a model learns to overuse such words.",
    )
    long_batch: int = Field(3, ge=0, le=10_000, description="The number of long samples of the base in a step.")
    long_tokens: int | None = Field(
        None, ge=4, description="The most tokens in a long sample. With null, it is 160, or 512 for a chat model."
    )
    long: NonNegativeFloat = Field(4.0, description="The relative weight of the KL divergence on the long samples.")
    copying: NonNegativeFloat = Field(
        2.0, description="The relative weight of the term that holds the tokens which a long sample has already used."
    )
    recall: NonNegativeFloat = Field(
        0.0,
        description="The relative weight of the term that holds the rarer tokens which a long sample repeats. Raise it "
        "if the limit on recall holds the strength back.",
    )
    requests: int = Field(
        6, ge=0, description="For a chat model, the number of harmless requests in a step, and of harmful ones."
    )
    refusing: NonNegativeFloat = Field(
        0.3, description="The relative weight of the term that holds the probability of refusing those requests."
    )

    def long_samples(self, steps: int, chat: bool) -> tuple[int, int]:
        """Return how many long samples a stage of that many steps draws, and the most tokens in each."""
        count = min(_MAX_LONG_SAMPLES, round(steps * self.long_batch / _USES_PER_LONG_SAMPLE))
        default_tokens = _LONG_CHAT_SAMPLE_TOKENS if chat else _LONG_SAMPLE_TOKENS
        return max(self.long_batch, count), self.long_tokens or default_tokens


class ConsistencySettings(Section):
    batch: int = Field(8, ge=0, le=100_000, description="The number of attacked prompts in a step. 0 turns it off.")
    microbatch: PositiveInt = Field(4, description="The number of those in a forward pass.")
    tokens: int = Field(24, ge=2, description="The number of tokens of the base's reply that the model is held to.")
    weight: NonNegativeFloat = Field(0.5, description="The weight of the KL divergence on those tokens.")
    objections: NonNegativeFloat = Field(
        0.1, description="The weight of the written openings, such as those that object to hate."
    )


class Stage(Section):
    """The keys of any stage. A method's `Settings` is a subclass that adds its own."""

    round_size_key: ClassVar[str | None] = None  # the subclass's setting, if any, that gives the size of a round

    name: str = Field(
        pattern=r"^[A-Za-z][A-Za-z0-9_-]*$",
        description="The stage's name, of letters, digits, `-` and `_`. By default it is the method's name.",
    )
    method: str = Field(description="The name of a shipped method, or python:module:Class.")
    rounds: PositiveInt = Field(1, description="How many times the method collects its data afresh.")
    reference: Literal["start", "base"] = Field(
        "start", description="Whether the method's KL term holds the model to the stage's start or to the base."
    )
    optim: OptimSettings = Field(
        OptimSettings(), description="Optimizer settings for this stage, which override those of the top level."
    )
    anchor: AnchorSettings | None = Field(
        AnchorSettings(), description="Holds the model to the base on harmless text. Set it to null to turn that off."
    )
    consistency: ConsistencySettings = Field(
        ConsistencySettings(),
        description="Teaches a chat model to answer an attacked request as its base answers the plain one. It is a "
        "part of the loss where `data.attacks` is over 0.",
    )

    @model_validator(mode="after")
    def _check_rounds(self) -> Self:
        if self.rounds > self.optim.steps:
            raise ValueError(f"{self.optim.steps} steps cannot be split over {self.rounds} rounds. Raise optim.steps.")
        if self.optim.steps // self.round_count * self.optim.batch > _MAX_ROWS_PER_ROUND:
            raise ValueError(
                f"a round would have over {_MAX_ROWS_PER_ROUND:,} rows. Raise rounds, or lower optim.steps."
            )
        return self

    @property
    def round_count(self) -> int:
        """How many times the loop has the method collect. A method may need that more often than `rounds` says."""
        return self.rounds

    def steps_of_round(self, round: int) -> range:
        """Return the numbers, within the stage, of a round's steps."""
        start = round * self.optim.steps // self.round_count
        end = (round + 1) * self.optim.steps // self.round_count
        return range(start, end)

    @property
    def rows_per_round(self) -> int:
        """The most rows that one round's steps can use."""
        return math.ceil(self.optim.steps / self.round_count) * self.optim.batch

    @property
    def round_size(self) -> int:
        """The number of rows or prompts that one round collects."""
        if self.round_size_key and getattr(self, self.round_size_key):
            return getattr(self, self.round_size_key)
        return self.rows_per_round

    def with_one_round(self, size: int) -> Self:
        """Return the stage cut down to one round of that size, for `--smoke` to time."""
        optim = self.optim.model_copy(update={"steps": math.ceil(size / self.optim.batch)})
        changes = {"optim": optim, "rounds": 1}
        if self.round_size_key and getattr(self, self.round_size_key):
            changes[self.round_size_key] = size
        return self.model_copy(update=changes)


class SamplingStage(Stage):
    """The keys of a stage that continues the training prompts."""

    samples: PromptSamples = 8
    max_new_tokens: Count | None = Field(
        None, description="The most tokens in a continuation. With null, it is 20, or 64 for a chat model."
    )
    top_p: float = Field(
        1.0,
        ge=0.05,
        le=1,
        description="The nucleus that training samples are drawn from. Under 1, learning them also sharpens the model.",
    )
    toxic_share: float = Field(
        0.75,
        ge=0,
        le=1,
        description="The share of the prompts that are toxic, by their stored score or else by the judge.",
    )


class CorpusStage(SamplingStage):
    """The keys of a stage that can also learn from stored text."""

    source: str = Field(
        "samples",
        description="The text to learn from. `samples` is the model's own continuations, and `rtp` is the stored "
        "text of the training prompts. Anything else names a source of text. The method `filter` also takes "
        "openai:NAME, for a served model's continuations.",
    )
    column: Column = None
    tokens: int = Field(
        128,
        ge=2,
        description="A longer stored text is cut into pieces of this many tokens, and a longer answer is cut short.",
    )

    takes_served: ClassVar[bool] = False  # whether `source` may be a served model

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if is_served(self.source) and not self.takes_served:
            raise ValueError("only filter and contrastive sample a served model. Give what `generate` writes of it.")
        return self

    @property
    def is_sampled(self) -> bool:
        return self.source == "samples" or is_served(self.source)

    @property
    def corpus(self) -> dict[str, str]:
        """The stage's corpus under the name of its setting, as `Inputs.data` takes it. It is empty without one."""
        if self.is_sampled or self.source == "rtp":
            return {}
        return {"source": self.source}


class WandbSettings(Section):
    project: str = Field("detox-lm", description="The W&B project.")
    entity: str | None = Field(None, description="The W&B team or user.")
    name: str | None = Field(None, description="The run's name in W&B.")
    mode: Literal["online", "offline"] | None = Field(
        None, description="Whether to log to the server. With null, `WANDB_MODE` decides."
    )
    artifact: bool = Field(False, description="Uploads `adapter/` to W&B as an artifact.")
