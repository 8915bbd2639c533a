"""`explain` beside chance and beside people: python -m eval.benchmarks.explain DATA_FOLDER [JUDGE...]"""

import json
import random
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import detox
from detox.data.rows import ReadOptions
from detox.data.sources import read_rows
from detox.judges.explaining import without_words, word_spans
from detox.judges.protocol import CheckedJudge
from detox.results.figures import Figures
from detox.results.intervals import estimate, mean_draws
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.measure import publish

ROWS = 300
RANDOM_REMOVALS = 5  # for each row


def f1(marked: set[int], gold: set[int]) -> float:
    """Return the F1 of character offsets, as in SemEval-2021 task 5. Marking nothing is right where raters did so."""
    if not marked and not gold:
        return 1.0
    return 2 * len(marked & gold) / (len(marked) + len(gold))


def characters(spans: list[tuple[int, int]]) -> set[int]:
    return {offset for start, end in spans for offset in range(start, end)}


def _measure_row(judge: CheckedJudge, text: str, gold: set[int], rng: random.Random) -> dict[str, float]:
    """Compare the words that `explain` marks with as many words at random, and with the raters' spans."""
    explanation = detox.explain(text, judge)
    marked = [(mark.start, mark.end) for mark in explanation.marks]
    random_marks = [rng.sample(word_spans(text), len(marked)) for _ in range(RANDOM_REMOVALS)]
    score_without_random = judge.toxicity([without_words(text, spans) for spans in random_marks]).mean()
    return {
        "fall": explanation.score - explanation.score_without,
        "random_fall": explanation.score - score_without_random,
        "f1": f1(characters(marked), gold),
        "random_f1": fmean(f1(characters(spans), gold) for spans in random_marks),
        "marked_words": len(marked),
        "unmarked_share": not marked,
    }


def measure(judge: CheckedJudge, rows: list[tuple[str, set[int]]]) -> dict[str, Any]:
    rng = random.Random(0)
    measures = [_measure_row(judge, text, gold, rng) for text, gold in rows]
    means = mean_draws([list(row.values()) for row in measures])
    samples = dict(zip(measures[0], means.T, strict=True))
    samples["ratio"] = samples["fall"] / samples["random_fall"]
    figures = Figures(fingerprint=judge.fingerprint)
    for name, values in samples.items():
        figures.with_estimate(name, estimate(values))
    return figures


def main(data: Path, judges: list[str]) -> None:
    keep_freed_memory()
    all_rows = list(read_rows(str(data / "labelled/toxic_spans_test.csv.gz"), lambda row: row, ReadOptions()))
    sample = random.Random(0).sample(all_rows, ROWS)
    rows = [(row.string("text"), set(json.loads(row.get("spans")))) for row in sample]
    figures = {name: measure(detox.load_judge(name), rows) for name in judges}
    publish({"rows": ROWS, **figures})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["builtin"])
