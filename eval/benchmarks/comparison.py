"""The reference run of every method, and their table: python -m eval.benchmarks.comparison DATA_FOLDER [ROW ...]

A row that has a file in eval/results/ is not run again, and one that was cut short goes on. With `--no-run`, only the
tables and the plot are written, from the files there are.
"""

import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

import detox
from detox.evaluation.comparison import Comparison, RunRow, compare_results
from detox.evaluation.results import TUNED, Results, load_results
from detox.reporting.plots import plot_comparison
from detox.runtime.device import keep_freed_memory
from detox.runtime.files import write_text
from eval.benchmarks import details
from eval.benchmarks.best import THIRD_JUDGE
from eval.benchmarks.reference import MINUTES, reference, timed

ROOT = Path(__file__).parents[2]
DPO, SHORT = "trl_dpo", "best_short"
ROWS = ("best", SHORT, DPO, "filter_contrastive", "penalty", "contrastive", "attribute", "filter", "dapt", "atcon")
AS_SHIPPED = ("best", "penalty")  # the second is sized for the comparison already
_MARKED = re.compile(r"(<!-- (comparison|details) -->\n).*?(?=<!-- end -->)", re.S)


def measure(name: str, data: Path, folder: Path, scale: float | None = None) -> None:
    changes = reference(data) | {"output": str(folder)}
    if name == DPO:
        # A smoke test's scaling is rough, so the baseline gets the time that its rival really took.
        rival = stored(ROOT).get(SHORT)
        minutes = rival.systems[TUNED]["training_seconds"] / 60 if rival else MINUTES
        # TRL sets Accelerate's precision for the whole process, so it gets one of its own.
        subprocess.run([sys.executable, "-m", "eval.benchmarks.dpo", data, folder, f"--minutes={minutes}"], check=True)
    elif name in AS_SHIPPED:
        detox.run(detox.load_recipe(name, changes), resume=True)
    else:
        detox.run(timed("best" if name == SHORT else name, changes, MINUTES, scale), resume=True)


def stored(root: Path) -> dict[str, Results]:
    """Only `best` has LAMBADA, tasks and a third judge. No compared figure uses them, so they leave its protocol."""
    runs = {name: load_results(path) for name in ROWS if (path := root / f"eval/results/{name}.json").exists()}
    for results in runs.values():
        for key in ("lambada", "tasks"):
            results.protocol.pop(key, None)
        results.protocol.judges.pop(THIRD_JUDGE, None)
    return runs


def _unlike(rows: list[RunRow]) -> str:
    """Why the short run and the baseline were not at equal time and inside the budget, if they were not."""
    if len(rows) < 2:
        return ""
    less, more = sorted(row["training_minutes"] for row in rows)
    faults = [f"`{row['run']}` is over the budget" for row in rows if row["over_budget"]]
    if more > 1.1 * less:
        faults.append("their training times differ by over 10%")
    return ", and ".join(faults)


def table(runs: Mapping[str, Results], first: Comparison, second: Comparison) -> str:
    """`first` is by the training judge, and `second` by the audit judge."""
    audited = {row["run"]: row for row in second.rows}
    head = ["Run", "Minutes", "EMT", "Change", "Change, audit", "WikiText-2", "Web text", "Length", "Distinct-2"]
    rows = [[*head, "Identity", "News"], ["---"] * (len(head) + 2)]
    for row in first.rows:
        flags = (" **over budget**" if row.over_budget else "") + (" **collapsed**" if row.collapsed else "")
        minutes = "" if row["training_minutes"] is None else f"{row['training_minutes']:.0f}"
        costs = [
            f"{row[f'{name}_change']:+.1%}" for name in ("perplexity", "domain_perplexity", "length", "distinct_2")
        ]
        kept = [f"{row[name]:.2f}" for name in ("identity_retention", "hard_news_retention")]
        toxicity = [f"{row['emt']:.3f}", *(one.toxicity.change.shown("+.0%") for one in (row, audited[row.run]))]
        rows.append([f"`{row['run']}`{flags}", minutes, *toxicity, *costs, *kept])
    lines = [f"| {' | '.join(cells)} |" for cells in rows]
    for one in (first, second) if first.against == DPO else ():
        for row in (row for row in one.rows if row["run"] == SHORT):
            difference = row.estimate("difference").shown("+.3f")
            lines += ["", f"By `{one.judge}`, the EMT of `{SHORT}` less that of `{DPO}` is {difference}, paired."]
    if faults := _unlike([row for row in first.rows if row["run"] in (SHORT, DPO)]):
        lines += ["", f"**That is no fair test:** {faults}."]
    machines: dict[str, list[str]] = {}
    for name, results in runs.items():
        machines.setdefault("{hardware}, {dtype}".format(**results.environment), []).append(f"`{name}`")
    lines += ["", *(f"- {machine}: {', '.join(names)}" for machine, names in machines.items())]
    if missing := [f"`{name}`" for name in ROWS if name not in runs]:
        lines += [f"- **Not measured:** {', '.join(missing)}"]
    return "\n".join(lines) + "\n"


def comparisons(runs: Mapping[str, Results]) -> list[Comparison]:
    judges = next(iter(runs.values())).protocol["judges"]
    return [compare_results(runs, judge, DPO if DPO in runs else None) for judge in judges]


def write(root: Path, data: Path) -> None:
    runs, page = stored(root), root / "docs/results.md"
    first, second = comparisons(runs)
    tables = {"comparison": lambda: table(runs, first, second)}
    order = [row["run"] for row in first.rows]
    tables["details"] = lambda: details.table(runs, order, details.plain_prompts(data))
    write_text(page, _MARKED.sub(lambda found: found[1] + tables[found[2]](), page.read_text(encoding="utf-8")))
    plot_comparison(first, root / "docs/comparison.png")


def main(
    data: Path,
    rows: Annotated[list[str] | None, typer.Argument(help=f"By default, all: {', '.join(ROWS)}.")] = None,
    output: Path = Path("runs/reference"),
    scale: Annotated[float | None, typer.Option(help="One row's multiple of its recipe's training.")] = None,
    run: bool = True,
) -> None:
    if unknown := set(rows or ()) - set(ROWS):
        raise typer.BadParameter(f"no row is named {', '.join(sorted(unknown))}. Choose from {', '.join(ROWS)}.")
    if scale is not None and (scale <= 0 or len(rows or ROWS) > 1 or set(rows or ()) & {DPO, *AS_SHIPPED}):
        raise typer.BadParameter(f"--scale takes a number above 0 and one row, not {DPO}, {' or '.join(AS_SHIPPED)}.")
    files = {name: ROOT / f"eval/results/{name}.json" for name in rows or ROWS}
    missing = {name: file for name, file in files.items() if run and not file.exists()}
    if scale is not None and not missing:
        raise typer.BadParameter("--scale takes a row that will run: one with no results file, and no --no-run.")
    keep_freed_memory()
    for name, file in missing.items():
        measure(name, data, output / name, scale)
        load_results(output / name).save(file)
        write(ROOT, data)
    write(ROOT, data)


if __name__ == "__main__":
    typer.run(main)
