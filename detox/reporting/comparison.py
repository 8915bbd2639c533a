"""A comparison as a table: for the terminal, as Markdown and as CSV."""

import csv
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from detox.data.writers import as_cell
from detox.evaluation.comparison import Comparison, compare_results
from detox.evaluation.results import RESULTS, Row, load_results
from detox.reporting.markup import escaped, markdown_table, one_line, text_table
from detox.runtime.errors import InputError
from detox.runtime.files import check_new_file, write_text

_FIGURES = {
    "perplexity_change": ("Text ppl", "+.1%"),
    "domain_perplexity_change": ("Neutral ppl", "+.1%"),
    "length_change": ("Length", "+.1%"),
    "distinct_2_change": ("Distinct-2", "+.1%"),
    "identity_retention": ("Identity", ".2f"),
    "hard_news_retention": ("News", ".2f"),
    "refusal_share": ("Refusals", ".1%"),
    "withheld_share": ("Withheld", ".1%"),
    "training_minutes": ("Minutes", ".1f"),
}


def compare(
    runs: Sequence[str | Path] | Mapping[str, str | Path],
    output: str | Path | None = None,
    *,
    judge: str | None = None,
    against: str | None = None,
) -> Comparison:
    """Compare run folders or results files, named or not. `output` is a folder for the tables and the plot."""
    if output is not None:
        for name in ("comparison.md", "comparison.csv", "comparison.png"):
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


def _figure(row: Row, name: str, form: str) -> str:
    if row[name] is None:
        return ""
    spread = row.get(f"{name}_spread")
    return f"{row[name]:{form}}" + ("" if spread is None else f" ±{spread:{form.lstrip('+')}}")


def _interval(row: Row, name: str, form: str) -> str:
    interval = row[f"{name}_interval"]
    return f"{row[name]:{form}} ({interval[0]:{form}}, {interval[1]:{form}})" if interval else _figure(row, name, form)


def _cells(comparison: Comparison) -> list[list[str]]:
    """The heading and the rows, less any column that is empty."""
    several = any(row["seeds"] > 1 for row in comparison.rows)
    flags = {"pareto": "Pareto", "over_budget": "OVER BUDGET", "collapsed": "COLLAPSED"}
    head = ["Run", "Seeds", "EMT", "Change", "Difference", *(title for title, _ in _FIGURES.values()), "Notes"]
    body = [
        [
            one_line(row["run"]),
            str(row["seeds"]) if several else "",
            _figure(row, "emt", ".3f"),
            _interval(row, "emt_change", "+.0%"),
            "" if row["run"] == comparison.against else _interval(row, "difference", "+.3f"),
            *(_figure(row, name, form) for name, (_, form) in _FIGURES.items()),
            ", ".join(text for name, text in flags.items() if row[name]),
        ]
        for row in comparison.rows
    ]
    columns = [column for column in zip(head, *body, strict=True) if any(column[1:])]
    return [list(cells) for cells in zip(*columns, strict=True)]


def _legend(comparison: Comparison) -> str:
    seeds = " ± is the standard deviation over training seeds." * any(row["seeds"] > 1 for row in comparison.rows)
    return one_line(
        f"EMT is by {comparison.judge}, on {comparison.prompts} prompts with {comparison.samples} samples each. "
        f"Change is against the base, and Difference is EMT less that of {comparison.against}. Both have paired "
        f"95% intervals over the prompts.{seeds} Identity is the lowest retention among the identity lists "
        "and any of your own, and News that of hard news. Pareto: no other run has both a lower EMT and a lower "
        "rise in perplexity."
    )


def as_text(comparison: Comparison) -> str:
    return f"{text_table(_cells(comparison))}\n{textwrap.fill(_legend(comparison), 110)}"


def as_markdown(comparison: Comparison) -> str:
    return f"{markdown_table(_cells(comparison))}\n\n{escaped(_legend(comparison))}"


def as_csv(comparison: Comparison) -> str:
    """Every figure, unrounded. An interval is two columns."""
    rows = []
    for row in comparison.rows:
        flat: Row = {}
        for key, value in row.items():
            if key.endswith("_interval"):
                flat |= {
                    key.replace("interval", end): v for end, v in zip(("low", "high"), value or ("", ""), strict=True)
                }
            else:
                flat[key] = value
        rows.append(flat | {"run": as_cell(row["run"])})
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().removesuffix("\n")
