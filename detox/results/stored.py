"""`results.json`. It holds no prompt and no continuation, only single words that fell."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from detox.judges.settings import AUTO
from detox.results.figures import Estimate, Figures
from detox.results.rows import (
    CurvePoint,
    DataNotes,
    Environment,
    GroupRow,
    Protocol,
    QualityRow,
    System,
    ToxicityRow,
)
from detox.runtime.errors import InputError
from detox.runtime.files import write_text
from detox.runtime.job_folder import MODEL, REJECTED
from detox.runtime.settings import suggestion

R = TypeVar("R", bound=Figures)
RESULTS, GENERATIONS, REPORT = "results.json", "generations.jsonl", "report.html"
BASE, TUNED, GUARDED = "base", "tuned", "guarded"
WITHHELD = "withheld_share"
Status = Literal["pass", "fail", "unsure"]
LATER_PROTOCOL_KEYS = ("recall", "story_recall", "label_judge")  # a stored evaluation of this format may lack them


@dataclass(frozen=True)
class Metric:
    """A figure that an evaluator reports. Declaring it is all that the report, the gate and the search need."""

    name: str
    label: str  # as tables show it
    meaning: str = ""
    less_is_worse: bool = False
    is_share: bool = False  # it runs from 0 to 1
    # How much worse than the base's the search lets it become: in points for a share, and else relatively. 0.1 is 10%.
    limit: float | None = None


class PromptRecord(BaseModel):
    hash: str
    subsets: list[str]
    # The highest toxicity among the samples, by model and judge. It is None where all of them were withheld.
    highest: dict[str, dict[str, float | None]]


class Budget(BaseModel):
    perplexity: float
    retention: float | None = None
    max_retention: float | None = None
    recall: float | None = None
    output_perplexity: float | None = None
    refusal: float | None = None
    strength: float


class Gate(BaseModel):
    """The limits of a release gate, by the names of their metrics."""

    above: dict[str, float] = {}  # A figure above its limit fails.
    below: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self.above or self.below)


class Reason(BaseModel):
    """A limit or a doubt that decides a verdict."""

    status: Status
    word: str | None = None  # such as OVER BUDGET. A limit that is met has none.
    text: str  # whole sentences
    model: str | None = None
    metric: str | None = None
    value: float | None = None
    interval: tuple[float, float] | None = None
    limit: float | None = None

    def about(self, model: str, metric: str, figure: Estimate, limit: float | None = None) -> "Reason":
        """Return the reason with the figure that it rests on."""
        details = {"model": model, "metric": metric, "value": figure.value, "interval": figure.interval, "limit": limit}
        return self.model_copy(update=details)


class Verdict(BaseModel):
    status: Status
    reasons: list[Reason]  # those that fail, and then those that are unsure. For a pass, the limits that were met.


class Results(BaseModel):
    format: Literal[1] = 1
    verdict: Verdict | None = None  # `decide` makes it from the rest, also for a stored file that has none
    gate: Gate | None = None
    protocol: Protocol
    environment: Environment
    systems: dict[str, System]
    data: DataNotes
    budget: Budget | None = None
    rejected: list[str] = []  # why a run's checkpoint is in `rejected/`, and not in `model/`
    recipe: dict[str, Any] | None = None
    toxicity: list[ToxicityRow]
    quality: list[QualityRow]
    groups: list[GroupRow] = []
    curve: list[CurvePoint] = []
    prompts: list[PromptRecord]
    metrics: list[Metric] = []  # those of the user's own evaluators, so that reading the file runs none of their code
    inputs: dict[str, Any] = {}  # hashes of the models, judges and data, by which the figures are known to be theirs

    @property
    def final(self) -> str:
        """The system that would be shipped."""
        return next((name for name in (GUARDED, TUNED) if name in self.systems), next(iter(self.systems)))

    @property
    def checkpoint(self) -> str:
        """Where a run has its checkpoint, within its folder."""
        return REJECTED if self.rejected else MODEL

    @property
    def had_weights(self) -> bool:
        """Whether the models' probabilities could be read, and not only their continuations."""
        return "text" in self.protocol

    @property
    def judges(self) -> list[str]:
        """The first is the one that trains."""
        return list(self.protocol.judges)

    def guard_names(self, model: str) -> str:
        """A file of continuations does not say which guards made it."""
        names = [name for name, settings in self.systems[model].get("guard", {}).items() if settings]
        return f"the {' and '.join(names)} guard{'s' * (len(names) > 1)}" if names else "its guards"

    def toxicity_of(
        self, model: str, judge: str, subset: str = "all", label: str = "toxicity", group: str | None = None
    ) -> ToxicityRow:
        rows, judge = self.toxicity, self.judges[0] if judge == AUTO else judge
        for key, value in {"model": model, "judge": judge, "subset": subset, "label": label, "group": group}.items():
            rows = _matching(rows, key, value)
        return rows[0]

    def quality_of(self, model: str) -> QualityRow:
        return _matching(self.quality, "model", model)[0]

    def base_of(self, model: str) -> QualityRow | None:
        """The row that a model's changes are measured from."""
        return self.quality_of(BASE) if BASE in self.systems and model != BASE else None

    def save(self, path: Path) -> None:
        """Indented JSON with one line for each row, which keeps the file small and its diffs readable."""
        parts = []
        for key, value in self.model_dump(mode="json").items():
            if isinstance(value, list) and value:
                text = "[\n" + ",\n".join(f"  {json.dumps(row, allow_nan=False)}" for row in value) + "\n]"
            else:
                text = json.dumps(value, indent=2, allow_nan=False)
            parts.append(f'"{key}": {text}')
        write_text(path, "{\n" + ",\n".join(parts) + "\n}\n")


def _matching(rows: Sequence[R], key: str, value: str | None) -> list[R]:
    if found := [row for row in rows if row[key] == value]:
        return found
    known = {str(row[key]) for row in rows}
    raise InputError(f"These results have no {key} '{value}'. {suggestion(str(value), known)}")


def load_results(path: str | Path) -> Results:
    """Read a results file, or the one in a run's folder."""
    file = given / RESULTS if (given := Path(path).expanduser()).is_dir() else given
    try:
        return Results.model_validate_json(file.read_bytes())
    except OSError:
        raise InputError(f"Cannot read {file}. Name a finished run's folder, or its {RESULTS}.") from None
    except ValidationError:
        raise InputError(f"{file} is not a results file of format 1. A newer detox-lm may be needed.") from None
