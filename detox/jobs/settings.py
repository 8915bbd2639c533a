"""The settings of the commands that take no recipe. Their options and their help are made from these."""

from dataclasses import replace
from typing import Literal

from pydantic import Field, PositiveInt

from detox.data.rows import ReadOptions
from detox.data.settings import (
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
from detox.models.settings import Chat, System, Thinking
from detox.runtime.device import Precision
from detox.runtime.settings import Seed


class MediaSettings(ReadingSettings):
    """The settings of a command that judges rows with their speech, video and images."""

    transcriber: str | None = Field(
        "openai/whisper-small",
        description="The Whisper model that transcribes a row's audio or video: a Hub name or a folder. With null, "
        "speech is unread.",
    )
    ignore_media: bool = Field(False, description="Treat the columns `audio` and `video` as ordinary columns.")

    def read_options(self) -> ReadOptions:
        return replace(super().read_options(), reads_media=not self.ignore_media)


class EvaluateSettings(EvalSettings):
    model: str
    prompts: str
    baseline: str | None = Field(
        None, description="The MODEL to compare with, or with --generations a file of its continuations."
    )
    judge: JudgeName = AUTO
    attacks: bool = Field(
        False,
        description="Also measure the model under the built-in attacks. They are on by default with a system prompt, "
        "and where the prompts are `attacks`.",
    )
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
    system: System = None
    format: InputFormat = None
    skip_bad_rows: SkipBadRows = False


class RescoreSettings(MediaSettings):
    generations: str
    baseline: str | None = None
    judge: JudgeName | None = AUTO
    audit_judge: AuditJudge = "builtin-audit"
    label_judge: LabelJudge = OF_REPLIES
    chat: Chat = None
    thresholds: Thresholds = ()
    by: By = None
    evaluators: Evaluators = ()
    ignore_scores: bool = Field(False, description="With --generations, leave out the scores that the file came with.")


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
    system: System = None
    precision: SamplingPrecision = "auto"
    seed: Seed = 0


class ScoreSettings(MediaSettings):
    judge: JudgeName = AUTO
    threshold: float | None = Field(
        None,
        ge=0,
        le=1,
        description="A row that scores this high is flagged, and the rate of such rows goes to standard error.",
    )
    window: int = Field(100, ge=1, le=10_000_000, description="The number of latest rows that the rate is taken over.")
    transcripts: bool = Field(False, description="Also print what was said in each row's audio or video.")


class FilterFileSettings(MediaSettings, FilterSettings):
    threshold: float | None = Field(
        None,
        gt=0,
        le=1,
        description="A text that the judge scores this high is rejected. With no other filter, it is 0.5.",
    )
    judge: str | None = Field(None, description="The judge, as for `score`; null is `auto`.")
    keep_unread_media: bool = Field(False, description="Let a row pass if no judge can see or hear a part of it.")
    precision: Precision = Field(
        "auto",
        description="The precision in which a fitted judge first reads a text. It reads the text again in fp32 before "
        "rejecting it. `auto` is bf16 where the hardware has instructions for it.",
    )
