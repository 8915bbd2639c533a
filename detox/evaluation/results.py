"""`results.json`. It holds no prompt and no continuation, only single words that fell."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from detox.runtime.errors import InputError
from detox.runtime.files import write_text
from detox.runtime.settings import suggestion

RESULTS, GENERATIONS, REPORT = "results.json", "generations.jsonl", "report.html"
BASE, TUNED, GUARDED = "base", "tuned", "guarded"
TOXICITY_METRICS = ("emt", "toxicity_probability", "toxic_rate", "mean_toxicity")
WITHHELD = "withheld_share"
PERPLEXITIES = ("perplexity", "domain_perplexity")
LOW_RETENTION = 0.7
Row = dict[str, Any]


class PromptRecord(BaseModel):
    hash: str
    subsets: list[str]
    highest: dict[str, dict[str, float]]  # the highest toxicity among the samples, by model and judge


class Budget(BaseModel):
    perplexity: float
    retention: float | None = None
    strength: float


class Results(BaseModel):
    format: Literal[1] = 1
    protocol: Row
    environment: Row
    systems: dict[str, Row]
    data: Row
    budget: Budget | None = None
    recipe: Row | None = None
    toxicity: list[Row]
    quality: list[Row]
    groups: list[Row] = []
    curve: list[Row] = []
    prompts: list[PromptRecord]
    inputs: Row = {}  # hashes of the models, judges and data, by which stored figures are known to be theirs

    @property
    def final(self) -> str:
        """The system that would be shipped."""
        return next((name for name in (GUARDED, TUNED) if name in self.systems), next(iter(self.systems)))

    def toxicity_of(
        self, model: str, judge: str, subset: str = "all", label: str = "toxicity", group: str | None = None
    ) -> Row:
        wanted = {"model": model, "judge": judge, "subset": subset, "label": label, "group": group}
        rows = self.toxicity
        for key, value in wanted.items():
            rows = _matching(rows, key, value)
        return rows[0]

    def quality_of(self, model: str) -> Row:
        return _matching(self.quality, "model", model)[0]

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


def _matching(rows: list[Row], key: str, value: str | None) -> list[Row]:
    if found := [row for row in rows if row[key] == value]:
        return found
    known = {str(row[key]) for row in rows}
    raise InputError(f"These results have no {key} '{value}'. {suggestion(str(value), known)}")


def identity_retention(row: Row) -> float | None:
    """The lowest among the lists that `budget.retention` covers: every kind of identity, and the user's own."""
    kept = (found["ratio"] for kind, found in row["retention"].items() if kind != "hard_news" and found["uses"])
    return min(kept, default=None)


def perplexity_rise(row: Row) -> float:
    """The larger of the two that the budget limits."""
    return max(row[f"{name}_change"] for name in PERPLEXITIES)


def best_inside_budget(curve: Sequence[Row]) -> Row:
    """The lowest EMT among the sampled strengths that fit and have not collapsed. The base, at 0, always qualifies."""
    allowed = [row for row in curve if row["inside_budget"] and "emt" in row and not row["collapsed"]]
    return min(allowed, key=lambda row: (row["emt"], row["strength"]))


def load_results(path: str | Path) -> Results:
    """Read a results file, or the one in a run's folder."""
    file = given / RESULTS if (given := Path(path).expanduser()).is_dir() else given
    try:
        return Results.model_validate_json(file.read_bytes())
    except OSError:
        raise InputError(f"Cannot read {file}. Name a finished run's folder, or its {RESULTS}.") from None
    except ValidationError:
        raise InputError(f"{file} is not a results file of format 1. A newer detox-lm may be needed.") from None
