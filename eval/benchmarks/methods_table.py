"""The manual's table of methods, from the stored results: python -m eval.benchmarks.methods_table"""

from pathlib import Path

from detox.evaluation.evaluators.retention import identity_retention
from detox.results.stored import TUNED, Results, load_results
from eval.benchmarks.best_tables import manual_table

_COSTS = {"WikiText-2": "perplexity", "Web": "domain_perplexity", "Recall, WikiText-2": "recall_perplexity"}


def stored_runs(folder: Path) -> dict[str, Results]:
    return {path.stem: load_results(path) for path in sorted(folder.glob("*.json"))}


def _row(name: str, results: Results) -> dict[str, str]:
    system, quality = results.systems[TUNED], results.quality_of(TUNED)
    row = {"Run": f"`{name}`" + (" (rejected)" if results.rejected else ""), "Strength": f"{system['strength']:g}"}
    row |= {"Sampled": f"{system['sampled_tokens']:,}", "Trained": f"{system['trained_tokens']:,}"}
    for title, metric in (("Toxic rate", "toxic_rate"), ("EMT", "emt")):
        for judge, kind in zip(results.judges, ("", ", audit"), strict=False):
            row[title + kind] = results.toxicity_of(TUNED, judge).figure(metric).change.shown("+.0%")
    row |= {title: f"{quality.figure(metric).change.number:+.1%}" for title, metric in _COSTS.items()}
    row["LAMBADA"] = f"{100 * quality.figure('lambada_accuracy').difference.number:+.1f}"
    kept = identity_retention(quality)
    return row | {"Retention": "" if kept is None else f"{kept:.2f}"}


def table(folder: Path) -> str:
    """Each figure is a change from the row's own base."""
    rows = [_row(name, results) for name, results in stored_runs(folder).items()]
    return manual_table(rows[0], *(row.values() for row in rows))


if __name__ == "__main__":
    print(table(Path(__file__).parents[1] / "results/methods"))
