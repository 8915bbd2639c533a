"""The settings of the commands that ask a judge. Nothing here imports torch."""

from typing import Annotated

from pydantic import Field

from detox.data.settings import ReadingSettings
from detox.runtime.settings import Section

JudgeName = Annotated[
    str,
    Field(
        description="The judge: builtin, builtin-audit, detoxify:NAME, hf:NAME[#label], keywords:FILE, "
        "python:module:factory, or a folder from `judge train`."
    ),
]


class AuditSettings(ReadingSettings):
    judge: JudgeName = "builtin"
    label: str | None = Field(
        None, description="The label's column, if it is not toxicity, toxic, label or label_gold."
    )
    terms: tuple[str, ...] = Field((), description="Further terms to count false alarms for.")


class LabelSettings(ReadingSettings):
    labels: tuple[str, ...] = Field((), description="The label columns, of which the first is the main one.")


class ExplainSettings(Section):
    judge: JudgeName = "builtin"
    label: str = Field("toxicity", description="Which of the judge's labels to explain.")
    threshold: float = Field(0.5, gt=0, le=1, description="Words are marked until the rest scores under this.")
