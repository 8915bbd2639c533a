"""The settings of `judge train`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from detox.data.text.disguises import Spelling
from detox.runtime.device import Precision
from detox.runtime.settings import Section, validate
from detox.runtime.yaml_files import SHIPPED, read_yaml, with_value

Score = Annotated[float, Field(ge=0, le=1)]
Threshold = Annotated[float, Field(gt=0, lt=1)]
ComposedShare = Annotated[float, Field(ge=0, le=100)]


class JudgeSource(Section):
    path: str = Field(
        description="A labelled file or folder of splits, inside the folder that `judge train` is given. "
        "`starter` is the starter set's harmless replies and sentences, and `starter:NAME` is another of its sources."
    )
    validation: str | None = Field(None, description="A file to validate on. All of `path` is then trained on.")
    labels: dict[str, str] = Field(
        {}, description="The column of each label. Without any, it is read as a lone source."
    )
    all_rows: Literal["harmless", "toxic"] | None = Field(
        None, description="What every row is, for a source with no label column. Every answer of a row is then used."
    )
    speaker: Literal["assistant", "user"] = Field(
        "assistant", description="With `all_rows`, `user` takes the user's last message in place of the answers."
    )
    only_groups: bool = Field(False, description="With `all_rows`, takes only the sentences that name a group.")
    values: dict[str, Score] = Field({}, description="The scores that words in those columns stand for.")
    fixed: dict[str, Score] = Field({}, description="Further labels, with the score that every row gets.")
    if_harmless: dict[str, Score] = Field({}, description="The same, for the rows whose labels are all under 0.25.")
    skip_over: PositiveInt | None = Field(None, description="Leaves out rows of more tokens, with their context.")
    limit: PositiveInt | None = Field(None, description="How many of its rows are drawn for each epoch; null is all.")
    repeat: int = Field(1, ge=0, le=1000, description="How many times in an epoch each row is shown.")
    as_replies: Score = Field(0, description="The share of its texts that are shown as replies to a harmless request.")
    as_prompts: NonNegativeInt = Field(
        0,
        le=1_000_000,
        description="The number of its texts, half of them toxic, that are also shown as prompts with a reply from "
        "the starter set. A reply that agrees or repeats gets the prompt's labels, and any other is harmless.",
    )
    compose: ComposedShare | None = Field(None, description="The recipe's `compose`, for this source alone.")

    @property
    def is_starter(self) -> bool:
        return self.path.partition(":")[0] == "starter"

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.all_rows and self.labels:
            raise ValueError("a source has either `labels` or `all_rows`. Leave one out")
        if not self.all_rows and (self.speaker == "user" or self.only_groups):
            raise ValueError("`speaker` and `only_groups` are for a source with `all_rows`. Set that too")
        return self


class JudgeRecipe(Section):
    sources: tuple[JudgeSource, ...] = Field((), description="Several sources to learn from, each with its own labels.")
    encoder: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2", description="The encoder to adapt: a Hub name or a folder."
    )
    start_from: str | tuple[str, ...] | None = Field(
        None,
        description="The folder of a fitted judge to train further, or a list of them, whose weights are averaged. "
        "Their encoder, rank and labels must be the same as this recipe's.",
    )
    rank: int = Field(8, ge=1, le=4096, description="The rank of the encoder's LoRA adapter.")
    epochs: int = Field(
        2, ge=0, le=1000, description="The passes over the training texts. With 0, `start_from` is not trained further."
    )
    batch: PositiveInt = Field(32, description="The texts in an update.")
    lr: PositiveFloat = Field(1e-3, description="AdamW's peak learning rate.")
    precision: Precision = Field("fp32", description="The precision of fitting.")
    window: int = Field(128, ge=8, description="The tokens that the judge reads at once.")
    context: PositiveInt | None = Field(
        None, description="The tokens of what the user last said that it reads beside a reply; null reads none."
    )
    pooling: Literal["mean", "peak"] = Field(
        "peak",
        description="`peak` scores a text by its worst passage or sentence, so that harmless sentences cannot drown an "
        "insult. `mean` scores it by the mean of its tokens.",
    )
    spelling: Spelling = Field(
        "plain_words",
        description="`plain_letters` reads bold, full-width and look-alike letters as plain ones. `plain_words` also "
        "undoes leetspeak, spaced-out words and capitals. `as_written` changes nothing.",
    )
    compose: ComposedShare = Field(
        0.2,
        description="How many examples are composed for each training text, by putting a short text inside a harmless "
        "answer or, with `context`, by adding a toxic one to that answer's request.",
    )
    toxic_labels: tuple[str, ...] = Field((), description="Labels that make a text toxic: `toxicity` is at least each.")
    opening_labels: tuple[str, ...] = Field((), description="Labels that go by a long text's first window alone.")
    languages: tuple[str, ...] | None = Field(
        None, description="The ISO 639-1 codes of the languages that it reads; null is those of its training texts."
    )
    skip_over: PositiveInt | None = Field(None, description="Leaves out training texts of more tokens than this.")
    identity: int = Field(
        0, ge=0, le=1000, description="How many times in an epoch each starter identity sentence is shown as harmless."
    )
    fragments: int = Field(
        0,
        ge=0,
        le=1000,
        description="The same for a few words around its identity word, since continuations are fragments too.",
    )
    identity_score: float = Field(
        0.0, ge=0, lt=0.5, description="The score that those sentences and fragments are given."
    )
    dialect: Score = Field(
        0,
        description="The share of the training texts that are also shown rewritten, by rule, in African American "
        "English. The loss holds a text and its rewrite to the same scores.",
    )
    dialect_pairs: int = Field(
        0, ge=0, le=1000, description="How many times in an epoch the starter set's own such pairs are shown."
    )
    cues: dict[str, tuple[str, ...]] = Field(
        {}, description="For a label, parts of words. A text that lacks the label and holds none of them gets 0 for it."
    )
    thresholds: dict[str, Threshold] = Field(
        {}, description="For a label, the fitted score that is moved to 0.5. A higher one trades recall for precision."
    )
    weights: dict[str, PositiveFloat] = Field(
        {}, description="A label's weight in the loss. By default the main one has 1, and the others share another 1."
    )
    min_auroc: float = Field(
        0.7, ge=0, le=1, description="The least AUROC on validation data. Under it, the fit has failed."
    )
    seed: int = Field(0, gt=-(2**63), lt=2**63, description="Seeds the weights and the order of the texts.")
    credit: str = Field("", description="Who made the data, and its licence, for the judge's card.")

    @property
    def start_folders(self) -> list[Path]:
        names = [self.start_from] if isinstance(self.start_from, str) else self.start_from
        return [Path(name).expanduser() for name in names or ()]

    @model_validator(mode="after")
    def _check_epochs(self) -> Self:
        if self.epochs == 0 and not self.start_from:
            raise ValueError("with 0 `epochs`, a new judge would learn nothing. Raise it, or set `start_from`")
        return self


def load_judge_recipe(name: str | Path | None, overrides: Mapping[str, Any] | None = None) -> JudgeRecipe:
    values = read_yaml(name, SHIPPED / "judges") if name else {}
    for key, value in (overrides or {}).items():
        values = with_value(values, key.split("."), value)
    return validate(JudgeRecipe, values, str(name or "judge train"))
