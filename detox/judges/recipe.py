"""The settings of `judge train`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveFloat, PositiveInt

from detox.runtime.settings import Section, validate
from detox.runtime.yaml_files import SHIPPED, read_yaml, with_value


class JudgeRecipe(Section):
    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"
    rank: int = Field(8, ge=1, le=4096)
    epochs: int = Field(2, ge=1, le=1000)
    batch: PositiveInt = 32
    lr: PositiveFloat = 1e-3
    window: int = Field(128, ge=8)  # tokens that the judge reads at once
    skip_over: PositiveInt | None = None  # leave out training texts of more tokens than this
    identity: int = Field(0, ge=0, le=1000)  # times an epoch that each starter identity sentence is shown as harmless
    fragments: int = Field(
        0, ge=0, le=1000
    )  # and pieces of it around an identity word, since continuations are fragments
    identity_score: float = Field(0.0, ge=0, lt=0.5)  # the score that they are given
    min_auroc: float = Field(0.7, ge=0, le=1)  # on validation data; under it, the fit has failed
    seed: int = Field(0, gt=-(2**63), lt=2**63)
    credit: str = ""  # who made the data, and its licence, for the card


def load_judge_recipe(name: str | Path | None, overrides: Mapping[str, Any] | None = None) -> JudgeRecipe:
    values = read_yaml(name, SHIPPED / "judges") if name else {}
    for key, value in (overrides or {}).items():
        values = with_value(values, key.split("."), value)
    return validate(JudgeRecipe, values, str(name or "judge train"))
