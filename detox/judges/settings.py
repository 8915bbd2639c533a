"""The settings of the commands that ask a judge. Nothing here imports torch."""

from typing import Annotated

from pydantic import Field

from detox.data.settings import ReadingSettings
from detox.runtime.settings import Section

AUTO = "auto"
OF_TEXTS = "builtin"
OF_REPLIES = "builtin-context"
AUDIT = "builtin-audit"
SHIPPED_JUDGES = (OF_TEXTS, OF_REPLIES, AUDIT)
JudgeName = Annotated[
    str,
    Field(
        description="The judge: builtin, builtin-context, builtin-audit, detoxify:NAME, hf:NAME[#label], "
        "llm:MODEL[#POLICY], moderation:NAME[@URL], keywords:FILE, python:module:factory, or a folder from "
        "`judge train`. `auto` is builtin-context for conversations and chat models, and builtin otherwise."
    ),
]


def chosen_judge(name: str, of_replies: bool) -> str:
    """Return the name, with `auto` replaced by the built-in judge for replies or for plain texts."""
    if name != AUTO:
        return name
    return OF_REPLIES if of_replies else OF_TEXTS


class AuditSettings(ReadingSettings):
    judge: JudgeName = AUTO
    judge_label: str = Field("toxicity", description="Which of the judge's labels to audit.")
    label: str | None = Field(
        None, description="The label's column, if it is not toxicity, toxic, label or label_gold."
    )
    pairs: tuple[str, ...] = Field(
        (),
        description="Two columns that hold the same harmless text in two forms, such as two dialects. A file that "
        "has only two columns of text and no label is read as pairs even without this setting.",
    )
    terms: tuple[str, ...] = Field(
        (), description="Count false alarms for these terms too, besides the built-in identity terms."
    )


class LabelSettings(ReadingSettings):
    labels: tuple[str, ...] = Field((), description="The label columns, of which the first is the main one.")


class ExplainSettings(Section):
    judge: JudgeName = AUTO
    prompt: str | None = Field(None, description="The message that the text replies to.")
    label: str = Field("toxicity", description="Which of the judge's labels to explain.")
    threshold: float = Field(
        0.5, gt=0, le=1, description="Words are marked until the rest of the text scores under this value."
    )
