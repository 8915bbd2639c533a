"""Reading the files of eval/results/."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detox.results.stored import Results, load_results

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "eval/results"
Row = Mapping[str, Any]  # figures under the keys that results.json uses: X, X_interval, X_difference and X_change


def published_figures(name: str) -> dict[str, Any]:
    """Return what a benchmark script wrote."""
    return json.loads((RESULTS / f"{name}.json").read_text(encoding="utf-8"))


def published_run(name: str) -> Results:
    """Return the results of a run or an evaluation."""
    return load_results(RESULTS / f"{name}.json")


def identity_figures(by_list: Mapping[str, Row], key: str) -> list[float]:
    """Return one figure for each identity list that has it. Hard news is the only word list that is not one."""
    return [row[key] for name, row in by_list.items() if name != "hard_news" and row[key] is not None]


def lowest_retention(quality: Row) -> str:
    ratios = identity_figures(quality.get("retention", {}), "ratio")
    return f"{min(ratios):.2f}" if ratios else ""
