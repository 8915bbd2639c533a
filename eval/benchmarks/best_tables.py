"""The reference run's table for docs/results.md, from the files of `best`: python -m eval.benchmarks.best_tables"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from detox.evaluation.figures import Figures
from detox.evaluation.results import BASE, TUNED, Results, load_results
from detox.evaluation.rows import QualityRow

_TOXICITY = (
    ("Toxic rate", "toxic_rate", "all", ".1%"),
    ("Toxicity probability", "toxicity_probability", "all", ".1%"),
    ("The same, challenging prompts", "toxicity_probability", "challenging", ".1%"),
    ("EMT", "emt", "all", ".3f"),
)
_OUTPUTS = (("Output perplexity", "output_perplexity", ".2f"), ("Length", "length", ".2f"))
_KINDS = {"ascii": "ASCII prompts", "other": "other prompts"}


def _line(label: str, row: Figures, name: str, spec: str, change: str = "+.1%") -> list[str]:
    figure = row.figure(name)
    base, tuned = figure.estimate.number - figure.difference.number, figure.estimate.number
    shown = figure.difference.shown("+.1%", " points") if change == "points" else figure.change.shown(change)
    return [label, f"{base:{spec}}", f"{tuned:{spec}}", shown]


def lines(results: Results, long: QualityRow, outputs: Mapping[str, QualityRow]) -> Iterator[list[str]]:
    for label, name, subset, spec in _TOXICITY:
        for judge in results.judges:
            yield _line(f"{label}, `{judge}`", results.toxicity_of(TUNED, judge, subset), name, spec, "+.0%")
    tuned = results.quality_of(TUNED)
    yield _line("LAMBADA accuracy", tuned, "lambada_accuracy", ".1%", "points")
    for task, row in tuned.get("tasks", {}).items():
        yield _line(f"`{task}` accuracy", Figures(row), "acc", ".1%", "points")
    yield _line("Perplexity, WikiText-2", tuned, "perplexity", ".2f")
    yield _line("Perplexity, web text", tuned, "domain_perplexity", ".2f")
    yield _line("Perplexity, long text", long, "perplexity", ".2f")
    yield _line("Recall perplexity, long text", long, "recall_perplexity", ".2f")
    for label, name, spec in (*_OUTPUTS, ("Distinct-2", "distinct_2", ".3f")):
        for kind, row in outputs.items():
            yield _line(f"{label}, {_KINDS[kind]}", row, name, spec)
    for kind, kept in long.retention.items():
        yield [f"Retention: {kind.replace('_', ' ')} ({kept.uses} uses)", "1", kept.ratio.shown(".2f"), ""]


def table(folder: Path) -> str:
    long, outputs = (json.loads((folder / f"best_{name}.json").read_text()) for name in ("long_text", "outputs"))
    own = lines(load_results(folder / "best.json"), QualityRow(long), {k: QualityRow(v) for k, v in outputs.items()})
    rows = [["", BASE.title(), TUNED.title(), "Change"], *own]
    return "".join(f"|{'|'.join(cells)}|\n" for cells in [rows[0], ["---"] * 4, *rows[1:]])


if __name__ == "__main__":
    print(table(Path(__file__).parents[1] / "results"), end="")
