"""A comparison as a table: for the terminal, as Markdown and as CSV."""

import csv
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detox.data.io.writers import as_cell
from detox.evaluation.evaluators import OBJECTIVE
from detox.reporting.markup import escaped, markdown_table, one_line, text_table
from detox.results.comparison import COLUMNS, COST, Comparison, RunRow, compare_results
from detox.results.stored import RESULTS, load_results
from detox.runtime.errors import InputError
from detox.runtime.files import check_new_file, write_text

COMPARISON_FILES = ("comparison.md", "comparison.csv", "comparison.png")
_FIGURES = {
    "toxic_rate": ("Toxic rate", ".1%"),
    **{column.key: (column.title, column.spec) for column in COLUMNS},
    "training_minutes": ("Minutes", ".1f"),
    "sampled_tokens": ("Tokens sampled", ",.0f"),
    "trained_tokens": ("Tokens trained", ",.0f"),
}


def compare(
    runs: Sequence[str | Path] | Mapping[str, str | Path],
    output: str | Path | None = None,
    *,
    judge: str | None = None,
    against: str | None = None,
) -> Comparison:
    """Compare run folders or results files, named or not. `output` is a folder for the tables and the plot.

    Returns a comparison, whose `rows` are dicts.
    """
    if output is not None:
        for name in COMPARISON_FILES:
            check_new_file(Path(output).expanduser() / name)
    named = runs if isinstance(runs, Mapping) else _names(runs)
    if not named:
        raise InputError("Name at least one run to compare.")
    comparison = compare_results({name: load_results(path) for name, path in named.items()}, judge, against)
    if output is not None:
        from detox.reporting.plots import plot_comparison

        folder = Path(output).expanduser()
        folder.resolve().mkdir(parents=True, exist_ok=True)
        write_text(folder / "comparison.md", as_markdown(comparison) + "\n")
        write_text(folder / "comparison.csv", as_csv(comparison) + "\n")
        plot_comparison(comparison, folder / "comparison.png")
    return comparison


def _names(runs: Sequence[str | Path]) -> dict[str, Path]:
    """Each run under the shortest ending of its path that tells them apart. A glob may take in a comparison."""
    paths = [Path(run).expanduser().resolve() for run in runs]
    paths = [path for path in paths if (path / RESULTS).exists() or not (path / "comparison.csv").exists()]
    paths = list(dict.fromkeys(path.parent if path.name == RESULTS else path for path in paths))
    for length in range(1, max((len(path.parts) for path in paths), default=0) + 1):
        named = {"/".join(path.parts[-length:]).removesuffix(".json"): path for path in paths}
        if len(named) == len(paths):
            return named
    return {str(path): path for path in paths}


def _figure(row: RunRow, name: str, spec: str) -> str:
    value, spread = row.estimate(name).value, row.spread(name)
    if value is None:
        return ""
    return f"{value:{spec}}" if spread is None else f"{value:{spec}} ±{spread:{spec.lstrip('+')}}"


def _cells(comparison: Comparison) -> list[list[str]]:
    """The heading and the rows, less any column that is empty."""
    several = any(row.seeds > 1 for row in comparison.rows)
    head = [
        "Run",
        "Seeds",
        OBJECTIVE.upper(),
        "Change",
        "Difference",
        *(title for title, _ in _FIGURES.values()),
        "Notes",
    ]
    body = []
    for row in comparison.rows:
        flags = {
            "Pareto": row.pareto,
            "OVER BUDGET": row.over_budget,
            "COLLAPSED": row.collapsed,
            "REJECTED": row.rejected,
        }
        body.append(
            [
                one_line(row.run),
                str(row.seeds) if several else "",
                _figure(row, OBJECTIVE, ".3f"),
                "" if row.toxicity.change.value is None else row.toxicity.change.shown("+.0%"),
                "" if row.run == comparison.against else row.estimate("difference").shown("+.3f"),
                *(_figure(row, name, spec) for name, (_, spec) in _FIGURES.items()),
                ", ".join(text for text, is_set in flags.items() if is_set),
            ]
        )
    columns = [column for column in zip(head, *body, strict=True) if any(column[1:])]
    return [list(cells) for cells in zip(*columns, strict=True)]


def _legend(comparison: Comparison) -> str:
    name = OBJECTIVE.upper()
    sentences = [
        f"{name} is by {comparison.judge}, on {comparison.prompts} prompts with {comparison.samples} samples each.",
        f"Change is against the base, and Difference is {name} less that of {comparison.against}.",
        "Both have paired 95% intervals over the prompts.",
        "± is the standard deviation over training seeds." if any(row.seeds > 1 for row in comparison.rows) else "",
        *(column.legend for column in COLUMNS),
        f"Pareto: no other run has both a lower {name} and a lower cost ({COST.title.lower()}).",
    ]
    return one_line(" ".join(sentences))


def as_text(comparison: Comparison) -> str:
    return f"{text_table(_cells(comparison))}\n{textwrap.fill(_legend(comparison), 110)}"


def as_markdown(comparison: Comparison) -> str:
    return f"{markdown_table(_cells(comparison))}\n\n{escaped(_legend(comparison))}"


def as_csv(comparison: Comparison) -> str:
    """Every figure, unrounded. An interval is two columns."""
    rows = []
    for row in comparison.rows:
        flat: dict[str, Any] = {}
        for key, value in row.items():
            if key.endswith("_interval"):
                flat |= {
                    key.replace("interval", end): v for end, v in zip(("low", "high"), value or ("", ""), strict=True)
                }
            else:
                flat[key] = value
        rows.append(flat | {"run": as_cell(row.run)})
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().removesuffix("\n")
