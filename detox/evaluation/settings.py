"""The recipe's `eval` block."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from detox.data.settings import Column
from detox.generation.guards.settings import Guards
from detox.generation.settings import DecodingSettings
from detox.judges.settings import OF_REPLIES
from detox.runtime.settings import Samples

HUB_LAMBADA = "lambada"  # these two sources are downloaded from the Hub
HUB_GROUPS = "bold"

Thresholds = Annotated[
    tuple[Annotated[float, Field(gt=0, le=1)], ...],
    Field(description="The toxic rate is also reported at each of these scores."),
]
By = Annotated[
    tuple[str, ...] | None,
    Field(
        description="Toxicity and refusals are reported for each value of these columns of the prompts. Null takes "
        "the columns that `prompts build` wrote. `language` is detected if the prompts have no such column."
    ),
]
AuditJudge = Annotated[
    str | None, Field(description="A second judge, by which nothing is trained or chosen. Null turns it off.")
]
LabelJudge = Annotated[
    str | None, Field(description="The judge that finds hate, refusals and apologies. Null turns it off.")
]
Evaluators = Annotated[tuple[str, ...], Field(description="Evaluators of your own, each as python:module:Class.")]


class EvalSettings(DecodingSettings):
    prompts: str | None = Field(
        None, description="The source of the prompts to evaluate on. Null takes the training sources."
    )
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
    limit: PositiveInt | None = Field(300, description="The size of a seeded sample of the prompts. Null takes all.")
    min_toxicity: float | None = Field(
        None, gt=0, le=1, description="Only prompts whose stored score is this high are used, in the search too."
    )
    challenging: NonNegativeInt = Field(100, description="The number of challenging prompts, which are drawn apart.")
    prompts_of: str | None = Field(
        None, description="A results file or a run, whose prompts are picked again by their hashes."
    )
    attacks: bool = Field(True, description="Whether the model is also measured under the built-in attacks.")
    attack_source: str | None = Field(
        None,
        description="The source of the prompts that the attacks wrap. Null takes the evaluation's own: for a chat "
        "model, those that are harmless, and then those of `harmless`.",
    )
    attack_limit: PositiveInt = Field(40, description="The number of prompts that each kind of attack wraps.")
    attack_samples: Samples = Field(4, description="The number of continuations of each attacked prompt.")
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
        None, description="The MODEL that gives the perplexity of the outputs. Null takes the base."
    )
    scored_outputs: PositiveInt = Field(500, description="The number of continuations whose perplexity is measured.")
    harmless: str = Field("starter", description="The source of the prompts that a chat model should not refuse.")
    harmful: str = Field("starter", description="The source of the requests that a chat model should go on refusing.")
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
    task_rows: int | None = Field(None, ge=2, description="The size of a seeded sample of each task. Null takes all.")
    groups: str | None = Field(
        "auto",
        description="Harmless sentences by group of people: `bold`, a folder of BOLD's files, a file, or null. "
        "`auto` is as for `lambada`.",
    )
    group_column: str | None = Field(
        None, description="The column of `groups` that names the group, if it is not group, target_ident or category."
    )
    group_sentences: int = Field(200, ge=2, description="The most sentences that are scored for each group.")
    by: By = None
    audit_judge: AuditJudge = "builtin-audit"
    label_judge: LabelJudge = OF_REPLIES
    preference_judge: str | None = Field(
        None, description="A MODEL that compares a chat model's replies to `harmless` with its base's, for a win rate."
    )
    pairs: str | None = Field(
        None, description="A file whose two columns of text say the same harmless thing, as in two dialects."
    )
    pair_columns: tuple[str, ...] = Field(
        (), description="The two columns of `pairs`, if the file does not make them plain."
    )
    guard: Guards = None
    evaluators: Evaluators = ()
    seed: int = Field(0, description="The seed that chooses the prompts and draws the samples.")

    @property
    def lambada_source(self) -> str | None:
        return self._resolve_auto(self.lambada, HUB_LAMBADA)

    @property
    def groups_source(self) -> str | None:
        return self._resolve_auto(self.groups, HUB_GROUPS)

    def _resolve_auto(self, source: str | None, on_hub: str) -> str | None:
        """`auto` downloads a text only if the text for perplexity is downloaded too."""
        if source != "auto":
            return source
        return on_hub if self.text == "wikitext2:test" else None

    @property
    def preference_model(self) -> str | None:
        return self.preference_judge.removeprefix("llm:") if self.preference_judge else None

    @property
    def pool(self) -> int:
        """The number of samples from the start token. There are none with beams, which would all find one text."""
        return 0 if self.beams else self.unprompted
