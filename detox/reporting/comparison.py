"""A comparison as a table: for the terminal, as Markdown and as CSV."""

import csv
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detox.data.io.writers import as_cell
from detox.reporting.markup import escaped, markdown_table, one_line, text_table
from detox.results.catalog import EMT, TOXIC_RATE
from detox.results.comparison import COLUMNS, PERPLEXITY_RISE_TITLE, Comparison, RunRow, compare_results
from detox.results.stored import RESULTS, load_results
from detox.runtime.console import counted
from detox.runtime.errors import InputError
from detox.runtime.files import check_new_file, write_text

_MARKDOWN_FILE = "comparison.md"
_CSV_FILE = "comparison.csv"
_CHART_FILE = "comparison.png"
COMPARISON_FILES = (_MARKDOWN_FILE, _CSV_FILE, _CHART_FILE)

# The title and the format of each column that holds a plain figure, by its key.
_FIGURE_COLUMNS = {
    TOXIC_RATE.name: ("Toxic rate", ".1%"),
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
    folder = None if output is None else Path(output).expanduser()
    if folder is not None:
        for name in COMPARISON_FILES:
            check_new_file(folder / name)
    paths_by_name = runs if isinstance(runs, Mapping) else _name_runs(runs)
    if not paths_by_name:
        raise InputError("Name at least one run to compare.")
    comparison = compare_results({name: load_results(path) for name, path in paths_by_name.items()}, judge, against)
    if folder is not None:
        from detox.reporting.comparison_chart import plot_comparison  # it loads matplotlib

        folder.resolve().mkdir(parents=True, exist_ok=True)
        write_text(folder / _MARKDOWN_FILE, as_markdown(comparison) + "\n")
        write_text(folder / _CSV_FILE, as_csv(comparison) + "\n")
        plot_comparison(comparison, folder / _CHART_FILE)
    return comparison


def _name_runs(runs: Sequence[str | Path]) -> dict[str, Path]:
    """Return each run under the shortest ending of its path that tells them all apart."""
    paths: list[Path] = []
    for run in runs:
        path = Path(run).expanduser().resolve()
        if (path / _CSV_FILE).exists() and not (path / RESULTS).exists():
            continue  # a glob may take in the folder of an earlier comparison
        if path.name == RESULTS:
            path = path.parent
        if path not in paths:
            paths.append(path)
    longest = max((len(path.parts) for path in paths), default=0)
    for length in range(1, longest + 1):
        paths_by_name = {"/".join(path.parts[-length:]).removesuffix(".json"): path for path in paths}
        if len(paths_by_name) == len(paths):
            return paths_by_name
    return {str(path): path for path in paths}


def as_text(comparison: Comparison) -> str:
    return f"{text_table(_table(comparison))}\n{textwrap.fill(_legend(comparison), 110)}"


def as_markdown(comparison: Comparison) -> str:
    return f"{markdown_table(_table(comparison))}\n\n{escaped(_legend(comparison))}"


def as_csv(comparison: Comparison) -> str:
    """Return every figure, unrounded. An interval takes two columns."""
    records = [_csv_record(row) for row in comparison.rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().removesuffix("\n")


def _csv_record(row: RunRow) -> dict[str, Any]:
    record = {}
    for key, value in row.items():
        if key.endswith("_interval"):
            low, high = value or ("", "")
            record[key.replace("interval", "low")] = low
            record[key.replace("interval", "high")] = high
        else:
            record[key] = value
    return record | {"run": as_cell(row.run)}


def _has_seeds(comparison: Comparison) -> bool:
    return any(row.seeds > 1 for row in comparison.rows)


def _table(comparison: Comparison) -> list[list[str]]:
    """Return the heading and the rows, without any column that is empty."""
    cells_by_row = [_cells(row, comparison) for row in comparison.rows]
    titles = [title for title in cells_by_row[0] if any(cells[title] for cells in cells_by_row)]
    return [titles, *([cells[title] for title in titles] for cells in cells_by_row)]


def _cells(row: RunRow, comparison: Comparison) -> dict[str, str]:
    """Return a row's cells by the titles of their columns."""
    change = row.toxicity.change
    flags = {"Pareto": row.pareto, "OVER BUDGET": row.over_budget, "COLLAPSED": row.collapsed, "REJECTED": row.rejected}
    return {
        "Run": one_line(row.run),
        "Seeds": str(row.seeds) if _has_seeds(comparison) else "",
        EMT.label: _figure(row, EMT.name, ".3f"),
        "Change": "" if change.value is None else change.shown("+.0%"),
        "Difference": "" if row.run == comparison.against else row.estimate("difference").shown("+.3f"),
        **{title: _figure(row, key, spec) for key, (title, spec) in _FIGURE_COLUMNS.items()},
        "Notes": ", ".join(flag for flag, is_set in flags.items() if is_set),
    }


def _figure(row: RunRow, key: str, spec: str) -> str:
    value = row.value(key)
    if value is None:
        return ""
    spread = row.spread(key)
    if spread is None:
        return format(value, spec)
    return f"{value:{spec}} ±{spread:{spec.lstrip('+')}}"


def _legend(comparison: Comparison) -> str:
    sentences = [
        f"EMT is by {comparison.judge}, on {counted(comparison.prompts, 'prompt')} with "
        f"{counted(comparison.samples, 'sample')} each.",
        f"Change is against the base, and Difference is EMT less that of {comparison.against}.",
        "Both have paired 95% intervals over the prompts.",
    ]
    if _has_seeds(comparison):
        sentences.append("± is the standard deviation over training seeds.")
    sentences += [
        "Identity is the lowest retention among the identity lists and any of your own.",
        "News is the retention of hard news.",
        f"Pareto: no other run has both a lower EMT and a lower cost ({PERPLEXITY_RISE_TITLE.lower()}).",
    ]
    return one_line(" ".join(sentences))
