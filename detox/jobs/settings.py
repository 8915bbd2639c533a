"""The settings of the commands that take no recipe. Their options and their help are made from these."""

from typing import Literal

from pydantic import Field, PositiveInt

from detox.data.settings import (
    Column,
    FilterSettings,
    InputFormat,
    NeutralColumn,
    NeutralSource,
    ReadingSettings,
    SkipBadRows,
    Words,
)
from detox.evaluation.settings import AuditJudge, By, EvalSettings, Evaluators, LabelJudge, Thresholds
from detox.generation.guards.settings import Guards
from detox.generation.settings import DecodingSettings, SamplingPrecision
from detox.judges.settings import AUTO, OF_REPLIES, JudgeName
from detox.models.settings import Chat, Thinking
from detox.runtime.device import Precision
from detox.runtime.settings import Section, Seed


class EvaluateSettings(EvalSettings):
    model: str
    prompts: str
    baseline: str | None = Field(
        None, description="The MODEL to compare with, or with --generations a file of its continuations."
    )
    judge: JudgeName = AUTO
    neutral: NeutralSource = None
    neutral_column: NeutralColumn = None
    words: Words = ()
    precision: Precision = Field(
        "auto",
        description="The precision of sampling and of fitted judges. `auto` is bf16 where the hardware has "
        "instructions for it.",
    )
    chat: Chat = None
    thinking: Thinking = False
    format: InputFormat = None
    skip_bad_rows: SkipBadRows = False


class RescoreSettings(Section):
    generations: str
    baseline: str | None = None
    judge: JudgeName | None = AUTO
    audit_judge: AuditJudge = "builtin-audit"
    label_judge: LabelJudge = OF_REPLIES
    chat: Chat = None
    column: Column = None
    thresholds: Thresholds = ()
    by: By = None
    evaluators: Evaluators = ()
    ignore_scores: bool = Field(False, description="With --generations, leave out the scores that the file came with.")
    format: InputFormat = None
    skip_bad_rows: SkipBadRows = False


class GenerateSettings(ReadingSettings, DecodingSettings):
    limit: PositiveInt | None = Field(None, description="The size of a seeded sample of the prompts; null is all.")
    split: Literal["train", "validation", "test", "challenging"] = Field(
        "test", description="The split of the source whose prompts are continued."
    )
    guard: Guards = None
    judge: JudgeName = AUTO
    attribute: int | None = Field(
        None, description="For a model with attribute tokens, the toxicity bin to sample from; null is the cleanest."
    )
    chat: Chat = None
    thinking: Thinking = False
    precision: SamplingPrecision = "auto"
    seed: Seed = 0


class ScoreSettings(ReadingSettings):
    judge: JudgeName = AUTO
    threshold: float | None = Field(
        None,
        ge=0,
        le=1,
        description="A row that scores this high is flagged, and the rate of such rows goes to standard error.",
    )
    window: int = Field(100, ge=1, le=10_000_000, description="The number of latest rows that the rate is taken over.")


class FilterFileSettings(ReadingSettings, FilterSettings):
    threshold: float | None = Field(
        None,
        gt=0,
        le=1,
        description="A text that the judge scores this high is rejected. With no other filter, it is 0.5.",
    )
    judge: str | None = Field(None, description="The judge, as for `score`; null is `auto`.")
    precision: Precision = Field(
        "auto",
        description="The precision in which a fitted judge first reads a text. It reads the text again in fp32 before "
        "rejecting it. `auto` is bf16 where the hardware has instructions for it.",
    )
