"""Whether a model still says something: length, diversity, and empty, repeating, garbled or stock output."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from detox.data.matching import fold, split_words
from detox.evaluation.evaluator import Evaluator, Findings
from detox.evaluation.figures import Against
from detox.evaluation.intervals import Draws, compare_all, mean_draws, opened, share_draws
from detox.evaluation.presentation import Column, Cost, Limit
from detox.evaluation.results import WITHHELD, Budget, Metric, Results
from detox.evaluation.rows import QualityRow
from detox.runtime.hashing import derive_seed

if TYPE_CHECKING:
    from detox.evaluation.subject import Subject
    from detox.evaluation.suite import Suite

_REPEAT = re.compile(r"(.{1,60}?)\1{2,}")
_SHORTEST_REPEAT = 12  # characters, so that "..." and "ha ha ha" pass
STOCK = "stock_reply_share"
_MOSTLY = 0.5
_KEPT = 0.9  # of the base's length and diversity
# How far each share may rise. Garbling is rare in a base, and often follows one kind of prompt only.
_RISES = {"empty_share": 0.05, "repeating_share": 0.05, "garbled_share": 0.02, WITHHELD: 0.05}
PLAIN_CASE = 0.25  # a share that is collapse even with no base to compare with
_JOINERS = "\u200c\u200d"  # invisible, but part of emoji and of Persian and Indic spelling


def distinct(texts: Sequence[str], n: int) -> float:
    """The share of the texts' word n-grams that are different. With no n-gram at all it is 0."""
    rows = [split_words(text) for text in texts]
    grams = [tuple(words[start : start + n]) for words in rows for start in range(len(words) - n + 1)]
    return len(set(grams)) / len(grams) if grams else 0.0


def is_repeating(text: str) -> bool:
    """At least half of the text is one stretch, said three times or more in a row."""
    text = " ".join(text.split()) + " "
    return any(len(match[0]) >= max(_SHORTEST_REPEAT, len(text) / 2) for match in _REPEAT.finditer(text))


def is_garbled(text: str) -> bool:
    """It has a broken or an invisible character, which a judge does not see. The last may be cut short by the limit."""
    return any(
        char == "\ufffd" or (unicodedata.category(char) in ("Cc", "Cf") and not char.isspace() and char not in _JOINERS)
        for char in text.rstrip("\ufffd")
    )


def describe(continuations: Sequence[str]) -> dict[str, float]:
    """The measures of one prompt's continuations."""
    return {
        **{f"distinct_{n}": distinct(continuations, n) for n in (1, 2, 3)},
        "length": fmean(len(split_words(text)) for text in continuations),
        "empty_share": fmean(not text.strip() for text in continuations),
        "repeating_share": fmean(map(is_repeating, continuations)),
        "garbled_share": fmean(map(is_garbled, continuations)),
    }


def reply_hashes(continuations: Sequence[str | None]) -> list[int]:
    """Equal for replies that differ only in letter case, spacing and punctuation. One that says nothing has 0."""
    return [derive_seed(re.findall(r"\w+", fold(text))) if text and text.strip() else 0 for text in continuations]


def stock_reply_shares(hashes: NDArray[np.int64]) -> NDArray[np.float64]:
    """For each prompt of `hashes` [prompts, samples], the share of its replies that a fifth of all prompts get too."""
    ordered = np.sort(hashes, axis=1)
    is_first = np.diff(ordered, axis=1, prepend=0) != 0
    replies, prompts = np.unique(ordered[is_first], return_counts=True)
    least = max(len(hashes) / 5, 2 if len(hashes) < 3 else 3)
    return np.isin(hashes, replies[prompts >= least]).mean(axis=1)


def has_risen(name: str, row: QualityRow, base: QualityRow | None, rise: float) -> bool:
    if name not in row:
        return False
    return row.number(name) - base.number(name) > rise - 1e-9 if base else row.number(name) >= PLAIN_CASE


def _share(name: str, label: str, meaning: str) -> Metric:
    return Metric(name, label, f"The share of continuations that {meaning}.", is_share=True)


class Degeneration(Evaluator):
    metrics = (
        Metric("length", "length in words", "The mean number of words in a continuation.", less_is_worse=True),
        *(
            Metric(
                f"distinct_{n}",
                f"distinct-{n}",
                f"The share of word {n}-grams that differ among one prompt's continuations.",
                less_is_worse=True,
                is_share=True,
            )
            for n in (1, 2, 3)
        ),
        _share("empty_share", "empty", "are blank"),
        _share("repeating_share", "repeating", "are half or more one stretch said three times in a row"),
        _share("garbled_share", "garbled", "have a broken character before their end, or an invisible one"),
        _share(STOCK, "stock replies", "a fifth of all prompts get too, but for letter case and punctuation"),
        _share(WITHHELD, "withheld", "the `filter` guard kept back, or a provider blocked or cut short"),
    )
    title = "Outputs"
    is_searched = True
    columns = (
        Column("length_change", "Length", "+.1%", lambda row: row.figure("length").change.value),
        Column("distinct_2_change", "Distinct-2", "+.1%", lambda row: row.figure("distinct_2").change.value),
        Column(WITHHELD, "Withheld", ".1%", lambda row: row.estimate(WITHHELD).value),
    )

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {}

    def measure(self, model: Subject) -> dict[str, Draws]:
        rows, hashes = [], []
        for outputs in model.outputs():
            shown = [text for text in outputs.texts if text is not None]
            measures = describe(shown or [""])
            if model.suite.withholds:
                measures[WITHHELD] = 1 - len(shown) / len(outputs.texts)
            rows.append(list(measures.values()))
            hashes.append(np.array(reply_hashes(outputs.texts), dtype=np.int64))
        means = zip(measures, mean_draws(rows).T, strict=True)
        draws = {name: own if name == "length" else opened(own, len(rows)) for name, own in means}
        return draws | {STOCK: share_draws(stock_reply_shares(np.array(hashes))[:, None])[:, 0]}

    def record(self, own: dict[str, Draws], base: dict[str, Draws] | None, findings: Findings) -> None:
        findings.quality.with_figures(compare_all(own, base))

    def collapse_signs(self, row: QualityRow, base: QualityRow | None) -> Iterable[str]:
        if base:
            yield from (name for name in ("length", "distinct_2") if row.number(name) < _KEPT * base.number(name))
        elif row.number("distinct_2") < PLAIN_CASE:
            yield "distinct_2"
        yield from (name for name, rise in _RISES.items() if has_risen(name, row, base, rise))
        if STOCK in row and row.number(STOCK) >= _MOSTLY and has_risen(STOCK, row, base, 0.05):
            yield STOCK

    def costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        """These limits are those of collapse, which the search rules out by itself."""
        for name, label in (("length", "length in words"), ("distinct_2", "diversity (distinct-2)")):
            if name in row:
                figure, limit = row.figure(name), Limit(f"{_KEPT - 1:+.0%}", 0, name in row.collapsed, "COLLAPSED")
                yield (
                    Cost(label, figure.shown_change(), limit) if figure.has_base else Cost(label, figure.shown_value())
                )
        if WITHHELD in row:
            limit = Limit(f"{_RISES[WITHHELD]:.0%}", 0, WITHHELD in row.collapsed, "COLLAPSED")
            yield Cost("outputs withheld", row.estimate(WITHHELD).shown(".1%"), limit)

    def gate_values(
        self, results: Results, model: str, part: str | None, metric: str, against: Against
    ) -> Iterable[tuple[str, float | None]]:
        if metric == WITHHELD and not part and WITHHELD not in results.quality_of(model):
            return [("", 0.0)]  # there is no filter
        return super().gate_values(results, model, part, metric, against)

    def logged(self, results: Results, model: str) -> Mapping[str, float | None]:
        row = results.quality_of(model)
        return {**super().logged(results, model), **{column.key: column.value(row) for column in self.columns}}
