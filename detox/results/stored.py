"""`results.json`. It holds no prompt and no continuation, only single words whose probability fell."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, field_serializer

from detox.data.sets.subsets import ALL
from detox.judges.labels import MAIN_LABEL
from detox.judges.settings import AUTO
from detox.results.figures import Estimate, Figures
from detox.results.json_objects import (
    CurvePoint,
    DataNotes,
    Environment,
    GroupRow,
    Protocol,
    QualityRow,
    System,
    ToxicityRow,
)
from detox.results.layout import read_table
from detox.results.metrics import Metric
from detox.results.table import ResultTable
from detox.runtime.errors import InputError
from detox.runtime.files import write_text
from detox.runtime.job_folder import MODEL, REJECTED
from detox.runtime.settings import suggestion

RESULTS = "results.json"
GENERATIONS = "generations.jsonl"
REPORT = "report.html"

# The names of the systems.
BASE = "base"
TUNED = "tuned"
GUARDED = "guarded"
ONLY_MODEL = "model"  # a model that is evaluated with no base

# A stored evaluation of this format may lack these keys.
LATER_PROTOCOL_KEYS = ("recall", "story_recall", "label_judge", "kl", "attacks")
_OPTIONAL_METRIC_KEYS = ("table", "needs_base", "sliced_by")

Status = Literal["pass", "fail", "unsure"]
Entry = TypeVar("Entry", bound=Figures)


class PromptRecord(BaseModel):
    hash: str
    subsets: list[str]
    # The highest toxicity among the samples, by model and judge. It is None where all of them were withheld.
    highest: dict[str, dict[str, float | None]]


class Budget(BaseModel):
    """The limits of a run, and the strength that was chosen. A further key is the limit on the metric of its name."""

    model_config = ConfigDict(extra="allow")

    perplexity: float
    retention: float | None = None
    max_retention: float | None = None
    recall: float | None = None
    kl: float | None = None
    output_perplexity: float | None = None  # Only stored runs have this limit.
    refusal: float | None = None
    apology: float | None = None
    strength: float

    def limit_on(self, metric: Metric) -> float | None:
        """Return the limit that the recipe set on a metric, or else the one that the metric declares."""
        return (self.model_extra or {}).get(metric.name, metric.limit)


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
    metrics: list[Metric] = []  # those that the catalog lacks, so that reading the file runs no evaluator's code
    inputs: dict[str, Any] = {}  # hashes of the models, judges and data, by which the figures are known to be theirs

    @field_serializer("metrics")
    def _write_metrics(self, metrics: list[Metric]) -> list[dict[str, Any]]:
        declarations = [asdict(metric) for metric in metrics]
        for declaration in declarations:
            for key in _OPTIONAL_METRIC_KEYS:
                if declaration[key] == getattr(Metric, key):
                    del declaration[key]
        return declarations

    def table(self) -> ResultTable:
        """Return every figure as a row of one table."""
        return read_table(self.toxicity, self.quality, self.groups, self.metrics, BASE)

    @property
    def final(self) -> str:
        """The system that would be shipped."""
        for name in (GUARDED, TUNED):
            if name in self.systems:
                return name
        return next(iter(self.systems))

    @property
    def checkpoint(self) -> str:
        """Where a run has its checkpoint, within its folder."""
        return REJECTED if self.rejected else MODEL

    @property
    def had_weights(self) -> bool:
        """Whether the models' probabilities could be read, and not only their continuations."""
        return "text" in self.protocol or self.data.get("had_weights", False)

    @property
    def judges(self) -> list[str]:
        """The judges' names. The first judge is the one that trains."""
        return list(self.protocol.judges)

    @property
    def sampled_prompts(self) -> list[PromptRecord]:
        """The prompts of the subset `all`."""
        return [record for record in self.prompts if ALL in record.subsets]

    def is_blind(self, judge: str) -> bool:
        """Return whether a judge read each reply without its prompt."""
        return judge in self.data.get("blind_judges", ())

    def describe_judge(self, judge: str) -> str:
        """Name a judge, and say if it was blind. It then passes a reply that agrees with abuse, which can mislead."""
        return f"{judge} (blind to the prompts)" if self.is_blind(judge) else judge

    def guard_names(self, model: str) -> str:
        """Name a system's guards, as in "the filter and steer guards"."""
        names = [name for name, settings in self.systems[model].get("guard", {}).items() if settings]
        if not names:  # A file of continuations does not say which guards made it.
            return "its guards"
        noun = "guard" if len(names) == 1 else "guards"
        return f"the {' and '.join(names)} {noun}"

    def toxicity_of(
        self, model: str, judge: str, subset: str = ALL, label: str = MAIN_LABEL, group: str | None = None
    ) -> ToxicityRow:
        if judge == AUTO:
            judge = self.judges[0]
        entries = self.toxicity
        for key, value in {"model": model, "judge": judge, "subset": subset, "label": label, "group": group}.items():
            entries = _matching(entries, key, value)
        return entries[0]

    def quality_of(self, model: str) -> QualityRow:
        return _matching(self.quality, "model", model)[0]

    def save(self, path: Path) -> None:
        """Write indented JSON with one line for each row, which keeps the file small and its diffs readable."""
        parts = []
        for key, value in self.model_dump(mode="json").items():
            if isinstance(value, list) and value:
                text = "[\n" + ",\n".join(f"  {json.dumps(row, allow_nan=False)}" for row in value) + "\n]"
            else:
                text = json.dumps(value, indent=2, allow_nan=False)
            parts.append(f'"{key}": {text}')
        write_text(path, "{\n" + ",\n".join(parts) + "\n}\n")


def _matching(entries: Sequence[Entry], key: str, value: str | None) -> list[Entry]:
    matches = [entry for entry in entries if entry[key] == value]
    if not matches:
        known = {str(entry[key]) for entry in entries}
        raise InputError(f"These results have no {key} '{value}'. {suggestion(str(value), known)}")
    return matches


def load_results(path: str | Path) -> Results:
    """Read a results file, or the one in a run's folder."""
    file = Path(path).expanduser()
    if file.is_dir():
        file = file / RESULTS
    try:
        return Results.model_validate_json(file.read_bytes())
    except OSError:
        raise InputError(f"Cannot read {file}. Name a finished run's folder, or its {RESULTS}.") from None
    except ValidationError:
        raise InputError(f"{file} is not a results file of format 1. A newer detox-lm may be needed.") from None
