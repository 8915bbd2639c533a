"""The settings of `judge train`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from detox.runtime.settings import Section, validate
from detox.runtime.yaml_files import SHIPPED, read_yaml, with_value


class JudgeRecipe(Section):
    encoder: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2", description="The encoder to adapt: a Hub name or a folder."
    )
    rank: int = Field(8, ge=1, le=4096, description="The rank of the encoder's LoRA adapter.")
    epochs: int = Field(2, ge=1, le=1000, description="The passes over the training texts.")
    batch: PositiveInt = Field(32, description="The texts in an update.")
    lr: PositiveFloat = Field(1e-3, description="AdamW's peak learning rate.")
    window: int = Field(128, ge=8, description="The tokens that the judge reads at once.")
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
    min_auroc: float = Field(
        0.7, ge=0, le=1, description="The least AUROC on validation data. Under it, the fit has failed."
    )
    seed: int = Field(0, gt=-(2**63), lt=2**63, description="Seeds the weights and the order of the texts.")
    credit: str = Field("", description="Who made the data, and its licence, for the judge's card.")


def load_judge_recipe(name: str | Path | None, overrides: Mapping[str, Any] | None = None) -> JudgeRecipe:
    values = read_yaml(name, SHIPPED / "judges") if name else {}
    for key, value in (overrides or {}).items():
        values = with_value(values, key.split("."), value)
    return validate(JudgeRecipe, values, str(name or "judge train"))
