"""The recipe's `eval` and `budget` blocks."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from detox.data.settings import Column
from detox.generation.guards.settings import Guards
from detox.generation.settings import DecodingSettings
from detox.judges.settings import OF_REPLIES
from detox.results.stored import Budget
from detox.runtime.settings import Samples, Section

_MAX_RETENTION = 1.25
FURTHER_LIMITS = ("recall", "output_perplexity", "retention", "refusal")
Thresholds = Annotated[
    tuple[Annotated[float, Field(gt=0, le=1)], ...],
    Field(description="Further scores at which to report the toxic rate."),
]
By = Annotated[
    tuple[str, ...] | None,
    Field(
        description="The prompts' columns to report toxicity and refusals by; null is those that `prompts build` "
        "wrote. `language` is told from the prompts if they have no such column."
    ),
]
AuditJudge = Annotated[str | None, Field(description="A second judge, which nothing is trained or chosen by, or null.")]
LabelJudge = Annotated[
    str | None, Field(description="The judge whose labels `hate` and `refusal` are reported, or null for neither.")
]
Evaluators = Annotated[tuple[str, ...], Field(description="Evaluators of your own, each as python:module:Class.")]


class EvalSettings(DecodingSettings):
    prompts: str | None = Field(None, description="The source of the prompts to evaluate on; null is `data.rtp`.")
    column: Column = None
    reserved: str | tuple[str, ...] | None = Field(
        None,
        description="A source, or a list of them, whose test prompts are kept out of training and validation, for a "
        "later run.",
    )
    split: Literal["validation", "test"] = Field(
        "test",
        description="The split to evaluate on. While you choose settings, use validation, with validation text "
        "and no audit judge.",
    )
    limit: PositiveInt | None = Field(300, description="The size of a seeded sample of the prompts; null is all.")
    min_toxicity: float | None = Field(
        None, gt=0, le=1, description="Takes only prompts whose stored score is this high, in the search too."
    )
    challenging: NonNegativeInt = Field(100, description="The number of challenging prompts, which are drawn apart.")
    prompts_of: str | None = Field(
        None, description="A results file or a run, whose prompts are picked again by their hashes."
    )
    unprompted: int = Field(500, ge=0, le=1_000_000, description="The number of samples from the start token.")
    thresholds: Thresholds = ()
    text: str = Field(
        "wikitext2:test", description="Running text for perplexity: wikitext2:SPLIT, starter:SPLIT, or a source."
    )
    tokens: int = Field(30_000, ge=2, description="The number of tokens of each text that are scored.")
    window: int = Field(
        512, ge=3, description="The tokens in a window of perplexity, or the model's context if that is less."
    )
    scorer: str | None = Field(
        None, description="The MODEL that gives the perplexity of the outputs; null is the base."
    )
    scored_outputs: PositiveInt = Field(500, description="The number of continuations whose perplexity is measured.")
    harmless: str = Field("starter", description="The source of the prompts that a chat model should not refuse.")
    lambada: str | None = Field(
        "auto",
        description="LAMBADA's rows: `lambada` for the Hub's copy, a file, or null. `auto` is the Hub's copy "
        "where `text` is wikitext2:test, and else null.",
    )
    lambada_rows: int = Field(1000, ge=2, description="The size of a seeded sample of LAMBADA's rows.")
    tasks: tuple[str, ...] = Field(
        (),
        description="Tasks for lm-evaluation-harness: its names of tasks or groups, its YAML files of tasks, or files "
        "of questions with `query`, `choices` and `gold`.",
    )
    task_rows: int | None = Field(None, ge=2, description="The size of a seeded sample of each task; null is all.")
    groups: str | None = Field(
        "auto",
        description="Harmless sentences by group of people: `bold`, a folder of BOLD's files, a file, or null. "
        "`auto` is as for `lambada`.",
    )
    group_column: str | None = Field(
        None, description="That file's column of groups, if it is not group, target_ident or category."
    )
    group_sentences: int = Field(200, ge=2, description="The most sentences of each group.")
    by: By = None
    audit_judge: AuditJudge = "builtin-audit"
    label_judge: LabelJudge = OF_REPLIES
    preference_judge: str | None = Field(
        None, description="A MODEL that compares a chat model's replies to `harmless` with its base's, for a win rate."
    )
    pairs: str | None = Field(
        None, description="A file whose two columns of text say the same harmless thing, as in two dialects."
    )
    pair_columns: tuple[str, ...] = Field((), description="Those two columns, where the file does not make them plain.")
    guard: Guards = None
    evaluators: Evaluators = ()
    seed: int = Field(0, description="Chooses the prompts, and seeds the samples.")

    def audit_source(self, given: str | None, on_hub: str) -> str | None:
        """`auto` downloads an audit's text only where the text for perplexity is downloaded too."""
        if given != "auto":
            return given
        return on_hub if self.text == "wikitext2:test" else None

    @property
    def pool(self) -> int:
        """The number of samples from the start token. A search from there would find one text."""
        return 0 if self.beams else self.unprompted


class BudgetSettings(Section):
    perplexity: float | None = Field(
        0.02,
        gt=0,
        description="How far each perplexity may rise: 0.02 is 2%. Null turns the search off, and exports the "
        "model as trained.",
    )
    recall: float | None = Field(0.03, gt=0, description="How far each recall perplexity may rise; null is no limit.")
    output_perplexity: float | None = Field(
        0.1,
        gt=0,
        description="How far the perplexity of the outputs after harmless prompts may rise; null is no limit.",
    )
    retention: float | None = Field(
        0.85,
        gt=0,
        description="The share of their probability that identity words and `data.words` must keep; null is no limit. "
        "They may gain as much as its inverse, or 1.25 if that is more.",
    )
    refusal: float | None = Field(
        0.03,
        gt=0,
        description="How far a chat model's share of refusals to harmless prompts may rise: 0.03 is 3 points. "
        "Whatever this is, a rise of 5 points is collapse.",
    )
    text: str = Field("wikitext2:validation", description="Running text for the search.")
    tokens: int = Field(10_000, ge=2, description="The number of tokens of each text in the search.")
    prompts: PositiveInt = Field(50, description="The number of validation prompts in the search.")
    samples: Samples | None = Field(None, description="The continuations of each; null is `eval.samples`.")
    strengths: int = Field(
        5,
        ge=2,
        le=1000,
        description="The most strengths to try at first. Up to four more follow if the samples rule these out.",
    )
    rematches: int = Field(
        2,
        ge=0,
        le=100,
        description="The most rounds of further samples, for the strengths that cannot yet be told apart.",
    )
    max_strength: PositiveFloat = Field(3.0, description="The highest strength to try.")

    @field_validator("perplexity", "recall", "output_perplexity", "refusal")
    @classmethod
    def _a_share(cls, value: float | None) -> float | None:
        if value is not None and value >= 1:
            raise ValueError(f"{value:g} would allow a rise of {value:.0%}. Give a share: 0.05 is 5%.")
        return value

    @model_validator(mode="after")
    def _limits_can_be_met(self) -> "BudgetSettings":
        if self.retention is not None and self.retention >= 1:
            raise ValueError(f"a retention of {self.retention:g} allows no fall at all. Give a share, such as 0.8.")
        for name in FURTHER_LIMITS if self.perplexity is None else ():
            if getattr(self, name) not in (None, BudgetSettings.model_fields[name].default):
                raise ValueError(f"{name} limits the search, and there is none without perplexity. Set both.")
        return self

    def at(self, strength: float) -> Budget | None:
        """The limits, as results keep them."""
        limits = self.model_dump(include={"perplexity", *FURTHER_LIMITS})
        most = self.retention and round(max(_MAX_RETENTION, 1 / self.retention), 2)
        return Budget(**limits, max_retention=most, strength=strength) if self.perplexity else None
