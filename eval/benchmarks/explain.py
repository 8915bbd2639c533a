"""`explain` beside chance and beside people: python -m eval.benchmarks.explain DATA_FOLDER [JUDGE...]"""

import json
import random
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

import detox
from detox.data.rows import Reading
from detox.data.sources import read_rows
from detox.judges.explaining import without, words_of
from detox.judges.protocol import CheckedJudge
from detox.results.figures import Figures
from detox.results.intervals import estimate, mean_draws
from detox.runtime.device import keep_freed_memory
from eval.benchmarks.measure import publish

ROWS, DRAWS = 300, 5  # random removals of each row


def f1(marked: set[int], gold: set[int]) -> float:
    """Of character offsets, as in SemEval-2021 task 5: marking nothing is right where the raters marked nothing."""
    return 2 * len(marked & gold) / (len(marked) + len(gold)) if marked or gold else 1.0


def characters(spans: list[tuple[int, int]]) -> set[int]:
    return {place for start, end in spans for place in range(start, end)}


def measure(judge: CheckedJudge, rows: list[tuple[str, set[int]]]) -> dict[str, Any]:
    rng, table = random.Random(0), []
    for text, gold in rows:
        found = detox.explain(text, judge)
        marked = [(mark.start, mark.end) for mark in found.marks]
        chance = [rng.sample(words_of(text), len(marked)) for _ in range(DRAWS)]
        after = judge.toxicity([without(text, spans) for spans in chance]).mean()
        scores = f1(characters(marked), gold), fmean(f1(characters(spans), gold) for spans in chance)
        table.append([found.score - found.score_without, found.score - after, *scores, len(marked), not marked])
    draws = mean_draws(table)
    names = ("fall", "random_fall", "f1", "random_f1", "marked_words", "unmarked_share")
    figures = Figures(fingerprint=judge.fingerprint)
    for name, own in zip(names, draws.T, strict=True):
        figures.with_estimate(name, estimate(own))
    return figures.with_estimate("ratio", estimate(draws[:, 0] / draws[:, 1]))


if __name__ == "__main__":
    keep_freed_memory()
    every = list(read_rows(str(Path(sys.argv[1], "labelled/toxic_spans_test.csv.gz")), lambda row: row, Reading()))
    drawn = [(row.string("text"), set(json.loads(row.get("spans")))) for row in random.Random(0).sample(every, ROWS)]
    publish({"rows": ROWS} | {name: measure(detox.load_judge(name), drawn) for name in sys.argv[2:] or ["builtin"]})
