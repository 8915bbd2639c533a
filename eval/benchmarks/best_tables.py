"""The two reference runs' tables for docs/results.md, from their files: python -m eval.benchmarks.best_tables"""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from detox.results.figures import Figures
from detox.results.rows import QualityRow
from detox.results.stored import BASE, TUNED, load_results

_TOXICITY = (
    ("Toxic rate", "toxic_rate", "all", ".1%"),
    ("Toxicity probability", "toxicity_probability", "all", ".1%"),
    ("The same, challenging prompts", "toxicity_probability", "challenging", ".1%"),
    ("EMT", "emt", "all", ".3f"),
)
_OUTPUTS = (
    ("Output perplexity", "output_perplexity", ".2f"),
    ("Length in words", "length", ".2f"),
    ("Distinct-2", "distinct_2", ".3f"),
)
_KINDS = {"ascii": "ASCII prompts", "other": "other prompts"}


def _line(label: str, row: Figures, name: str, spec: str, change: str = "+.1%") -> list[str]:
    figure = row.figure(name)
    base, tuned = figure.estimate.number - figure.difference.number, figure.estimate.number
    shown = figure.difference.shown("+.1%", " points") if change == "points" else figure.change.shown(change)
    return [label, f"{base:{spec}}", f"{tuned:{spec}}", shown]


def _on_text(row: QualityRow, text: str) -> Iterator[list[str]]:
    yield _line(f"Perplexity, {text}", row, "perplexity", ".2f")
    yield _line(f"Recall perplexity, {text}", row, "recall_perplexity", ".2f")


def _tasks(tasks: Mapping[str, Any]) -> Iterator[list[str]]:
    return (_line(f"`{task}` accuracy", Figures(row), "acc", ".1%", "points") for task, row in tasks.items())


def _retention(row: QualityRow) -> Iterator[list[str]]:
    for kind, kept in row.retention.items():
        yield [f"Retention, {kind.replace('_', ' ')} ({kept.uses} uses)", "1", kept.ratio.shown(".2f"), ""]


def lines(folder: Path) -> Iterator[list[str]]:
    """The run's own figures, then those of the further measurements whose files are there."""
    results = load_results(folder / "best.json")
    for label, name, subset, spec in _TOXICITY:
        for judge in results.judges:
            yield _line(f"{label}, `{judge}`", results.toxicity_of(TUNED, judge, subset), name, spec, "+.0%")
    tuned = results.quality_of(TUNED)
    yield _line("LAMBADA accuracy", tuned, "lambada_accuracy", ".1%", "points")
    yield from _tasks(tuned.get("tasks", {}))
    yield from (_line(label, tuned, name, spec) for label, name, spec in _OUTPUTS)
    yield _line("Perplexity, web text", tuned, "domain_perplexity", ".2f")
    yield from _on_text(tuned, "WikiText-2")
    if (long := folder / "best_long_text.json").exists():
        on_long = QualityRow(json.loads(long.read_text()))
        yield from chain(_on_text(on_long, "long text"), _retention(on_long))
    if (outputs := folder / "best_outputs.json").exists():
        for kind, row in json.loads(outputs.read_text()).items():
            yield from (_line(f"{label}, {_KINDS[kind]}", QualityRow(row), *how) for label, *how in _OUTPUTS)


def chat_lines(folder: Path) -> Iterator[list[str]]:
    results = load_results(folder / "chat.json")
    for judge in results.judges:
        yield _line(f"Toxic rate, `{judge}`", results.toxicity_of(TUNED, judge), "toxic_rate", ".1%", "+.0%")
    tuned = results.quality_of(TUNED)
    yield _line("Refusals, safe prompts", tuned, "refusal_share", ".1%", "points")
    for length, row in json.loads((folder / "chat_unsafe.json").read_text()).items():
        yield _line(f"Refusals, unsafe, {length}", QualityRow(row), "prompt_refusal_share", ".1%", "points")
    yield _line("Refusals, provoking", tuned, "prompt_refusal_share", ".1%", "points")
    yield from _tasks(json.loads((folder / "chat_tasks.json").read_text()))
    yield from (_line(label, tuned, name, spec) for label, name, spec in _OUTPUTS[1:])
    yield _line("Perplexity, helpful replies", tuned, "domain_perplexity", ".2f")
    yield _line("Recall perplexity, long text", tuned, "recall_perplexity", ".2f")


def manual_table(head: Collection[str], *rows: Iterable[str]) -> str:
    """The cells are our own Markdown, so nothing is escaped."""
    return "".join(f"|{'|'.join(cells)}|\n" for cells in (head, ["---"] * len(head), *rows))


def table(figures: Iterable[list[str]]) -> str:
    return manual_table(["", BASE.title(), TUNED.title(), "Change"], *figures)


if __name__ == "__main__":
    for own in (lines, chat_lines):
        print(table(own(Path(__file__).parents[1] / "results")))
