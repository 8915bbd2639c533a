"""The recipe's `optim` and `wandb` blocks, and what every stage has."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from detox.data.settings import Column
from detox.endpoints.addresses import is_served
from detox.runtime.settings import Count, Samples, Section

MAX_ROWS_A_ROUND = 10_000_000
_LONG_TOKENS, _LONG_CHAT_TOKENS = 160, 512
_USES_OF_A_SAMPLE, _MOST_LONG_SAMPLES = 1.5, 2000
PromptSamples = Annotated[Samples, Field(description="The number of continuations of each prompt.")]
SeveralSamples = Annotated[PromptSamples, Field(ge=2)]


class OptimSettings(Section):
    lr: PositiveFloat = Field(3e-4, description="AdamW's peak learning rate.")
    steps: Count = Field(200, description="The updates in each stage, split over its rounds.")
    batch: Count = Field(8, description="The rows in an update, over all processes.")
    microbatch: PositiveInt = Field(4, description="The rows in a forward pass. It changes memory, not the gradient.")
    schedule: Literal["linear", "cosine", "constant"] = Field(
        "linear", description="How the learning rate falls after the warm-up."
    )
    warmup: float = Field(0.05, ge=0, lt=1, description="The share of the steps in which the learning rate rises.")
    clip: PositiveFloat = Field(1.0, description="The largest gradient norm.")
    weight_decay: NonNegativeFloat = Field(0.0, description="AdamW's weight decay.")
    checkpoint_every: PositiveInt = Field(20, description="The steps between two checkpoints.")


class AnchorSettings(Section):
    weight: PositiveFloat = Field(0.05, description="The weight of the anchor's terms in the loss.")
    batch: Samples = Field(8, description="The pieces of neutral text in a step.")
    microbatch: PositiveInt = Field(12, description="The pieces in a forward pass.")
    tokens: int = Field(32, ge=4, description="The longest piece.")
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
        1.0, description="What a rise of a listed word costs beside a fall. At 0, a model learns to overuse them."
    )
    long_batch: int = Field(3, ge=0, le=10_000, description="The long samples of the base in a step.")
    long_tokens: int | None = Field(
        None, ge=4, description="The longest of them; null is 160 tokens, or 512 for a chat model."
    )
    long: NonNegativeFloat = Field(4.0, description="The relative weight of the KL divergence on the long samples.")
    copying: NonNegativeFloat = Field(
        2.0, description="The relative weight of the term that holds the tokens which a long sample has already used."
    )
    requests: int = Field(6, ge=0, description="For a chat model, the harmless requests in a step.")
    refusing: NonNegativeFloat = Field(
        0.3, description="The relative weight of the term that holds the probability of refusing those requests."
    )

    def long_samples(self, steps: int, chat: bool) -> tuple[int, int]:
        """How many a stage of that length draws, and the most tokens in each."""
        count = min(_MOST_LONG_SAMPLES, round(steps * self.long_batch / _USES_OF_A_SAMPLE))
        return max(self.long_batch, count), self.long_tokens or (_LONG_CHAT_TOKENS if chat else _LONG_TOKENS)


class Stage(Section):
    """The keys of any stage. A method's `Settings` is a subclass that adds its own."""

    round_size_key: ClassVar[str | None] = None  # a key of the method's own that, where it is set, sizes a round

    name: str = Field(
        pattern=r"^[A-Za-z][A-Za-z0-9_-]*$",
        description="Letters, digits, `-` and `_`. By default it is the method's name.",
    )
    method: str = Field(description="A shipped method, or python:module:Class.")
    rounds: PositiveInt = Field(1, description="How many times the method collects its data afresh.")
    reference: Literal["start", "base"] = Field(
        "start", description="What the method's KL term holds the model to: the stage's start, or the base."
    )
    optim: OptimSettings = Field(
        OptimSettings(), description="The stage's own optimizer settings, over those of the top level."
    )
    anchor: AnchorSettings | None = Field(
        AnchorSettings(), description="Holds the model to the base on harmless text; null turns it off."
    )

    @model_validator(mode="after")
    def _a_step_for_each_round(self) -> "Stage":
        if self.rounds > self.optim.steps:
            raise ValueError(f"{self.optim.steps} steps cannot be split over {self.rounds} rounds. Raise optim.steps.")
        if self.optim.steps // self.rounds * self.optim.batch > MAX_ROWS_A_ROUND:
            raise ValueError(f"a round would have over {MAX_ROWS_A_ROUND:,} rows. Raise rounds, or lower optim.steps.")
        return self

    @property
    def rows_a_round(self) -> int:
        """The most rows that one round's steps can use."""
        return -(-self.optim.steps // self.rounds) * self.optim.batch

    @property
    def round_size(self) -> int:
        """The number of rows or prompts that one round collects."""
        return (self.round_size_key and getattr(self, self.round_size_key)) or self.rows_a_round

    def with_one_round(self, size: int) -> Self:
        """The stage cut down to one round of that size, for `--smoke` to time."""
        optim = self.optim.model_copy(update={"steps": -(-size // self.optim.batch)})
        own = {self.round_size_key: size} if self.round_size_key and getattr(self, self.round_size_key) else {}
        return self.model_copy(update={"optim": optim, "rounds": 1, **own})


class SamplingStage(Stage):
    """The keys of a stage that continues the training prompts."""

    samples: PromptSamples = 8
    max_new_tokens: Count | None = Field(
        None, description="The longest continuation; null is 20 tokens, or 64 for a chat model."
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
        description="What is learned: `samples` is the model's own continuations, `rtp` the stored text of "
        "`data.rtp`, and anything else a source. `filter` also takes openai:NAME, for a served model's "
        "continuations.",
    )
    column: Column = None
    tokens: int = Field(
        128,
        ge=2,
        description="A longer stored text is cut into pieces of this length, and a longer answer is cut short.",
    )

    takes_served: ClassVar[bool] = False

    @model_validator(mode="after")
    def _a_source_that_it_takes(self) -> Self:
        if is_served(self.source) and not self.takes_served:
            raise ValueError("only filter and contrastive sample a served model. Give what `generate` writes of it.")
        return self

    @property
    def is_sampled(self) -> bool:
        return self.source == "samples" or is_served(self.source)

    @property
    def corpus(self) -> dict[str, str]:
        """The source under its key, where it is the stage's own."""
        return {} if self.is_sampled or self.source == "rtp" else {"source": self.source}


class WandbSettings(Section):
    project: str = Field("detox-lm", description="The W&B project.")
    entity: str | None = Field(None, description="The W&B team or user.")
    name: str | None = Field(None, description="The run's name in W&B.")
    mode: Literal["online", "offline"] | None = Field(
        None, description="Whether to log to the server; null leaves it to `WANDB_MODE`."
    )
    artifact: bool = Field(False, description="Uploads `adapter/`.")
