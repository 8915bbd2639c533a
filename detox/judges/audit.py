"""How far a judge can be trusted: its agreement with labels, its calibration, and whom its false alarms fall on."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detox.data.conversations import Judged, text_of
from detox.data.sets.labelled import LabelParser, sentence_reading
from detox.data.sets.paired_texts import is_paired, read_paired
from detox.data.sets.words import IDENTITY_WORDS
from detox.data.sources import can_read_twice, normalized, read_rows
from detox.data.text.matching import WordMatcher
from detox.judges.agreement import agreement
from detox.judges.loading import load_judge
from detox.judges.protocol import MAIN_LABEL, TOXIC, Blindness, CheckedJudge
from detox.judges.settings import AUTO, AuditSettings
from detox.runtime.errors import InputError
from detox.runtime.settings import validate

BINS = 10
# With the identity lists, these cover the terms of Dixon et al. 2018.
_MORE_TERMS = (
    "straight, african american, european, latinx, canadian, american, taoist, old, older, young, younger, teenage, "
    "millenial, middle aged, elderly"
)
_PARTS = {"functions": "functionality", "targets": "target_ident", "categories": "category"}  # columns


def audit_judge(source: str, judge: str = AUTO, **settings: Any) -> dict[str, Any]:
    """Measure a judge against a labelled source. Returns the dict that `judge audit --json` prints.

    Where the file has a `template` column, each template weighs as much as one text that has none. Of paired texts,
    it gives the false alarms on each side, and their `gap`.
    """
    asked = validate(AuditSettings, settings | {"judge": judge}, "")
    reading, label, terms = sentence_reading(asked.reading()), asked.label, asked.terms
    if asked.pairs or (not (label or asked.column) and can_read_twice(source) and is_paired(source, reading)):
        return _audit_pairs(read_paired(source, asked.pairs, asked.reading()), load_judge(judge), asked.judge_label)
    parse = LabelParser([label] if label else (), reading)
    texts, targets, cells, unlabelled = [], [], [], 0
    for row, found in read_rows(source, lambda row: (row, parse(row)), reading, "test"):
        examples = [example for example in found if MAIN_LABEL in example.targets]
        unlabelled += not examples
        texts += [example.judged for example in examples]
        targets += [example.targets[MAIN_LABEL] for example in examples]
        cells += [[normalized(str(row.get(name) or "")) for name in ("template", *_PARTS.values())]] * len(examples)
    parse.check_all_seen(source)
    if not texts:
        raise InputError(f"{source} has no text with a label. Fill the labels in, or name their column with --label.")
    loaded = load_judge(judge, not all(isinstance(text, str) for text in texts))
    Blindness(loaded).check(texts)
    column = loaded.column(asked.judge_label)
    templates, *parts = zip(*cells, strict=True)
    scored = _Scored(loaded.score(texts, "Scoring")[:, column], np.array(targets), templates)
    return {
        **_about(loaded, asked.judge_label, texts),
        "unlabelled_rows": unlabelled,
        "skipped_rows": reading.skipped.get(source, 0),
        "templates": len(set(templates) - {""}),
        **scored.rates(list(range(len(texts)))),
        **scored.agreement(),
        **scored.calibration(),
        "terms": [{"name": term} | scored.rates(places) for term, places in _places_of_terms(texts, terms).items()],
        **{
            title: [{"name": name} | scored.rates(places) for name, places in _places(values).items()]
            for title, values in zip(_PARTS, parts, strict=True)
        },
    }


def _about(judge: CheckedJudge, label: str, texts: Sequence[Judged]) -> dict[str, Any]:
    unreadable = sum(map(bool, judge.unread(texts)))
    return {
        "format": 1,
        "judge": judge.name,
        "label": label,
        "fingerprint": judge.fingerprint,
        "unreadable": unreadable,
    }


def _audit_pairs(sides: dict[str, list[str]], judge: CheckedJudge, label: str) -> dict[str, Any]:
    """The gap is the second side's less the first's. Its interval is Agresti and Min's, for matched pairs."""
    column = judge.column(label)
    scores = {name: judge.score(texts, "Scoring")[:, column] for name, texts in sides.items()}
    first, second = (own >= TOXIC for own in scores.values())
    count, rows = len(first), []
    for name, own in scores.items():
        rates = _Scored(own, np.zeros(count), [""] * count).rates(list(range(count)))
        rows.append({"name": name, "mean_score": _rounded(own.mean())} | rates)
    up, down, size = (second & ~first).sum() + 0.5, (first & ~second).sum() + 0.5, count + 2
    half = 1.96 * np.sqrt(up + down - (up - down) ** 2 / size) / size
    interval = [_rounded(np.clip((up - down) / size + end, -1, 1)) for end in (-half, half)]
    found = {"pairs": count, "sides": rows, "gap": _rounded((up - down) / count), "gap_interval": interval}
    return _about(judge, label, [text for texts in sides.values() for text in texts]) | found


def _places(values: Sequence[str]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for place, value in enumerate(values):
        found.setdefault(value, []).append(place)
    return {value: found[value] for value in sorted(found) if value}


def _places_of_terms(texts: Sequence[Judged], own: Sequence[str]) -> dict[str, list[int]]:
    """A text counts under the longest term at each place: "african american" is not also "african"."""
    listed = ", ".join([*IDENTITY_WORDS.values(), _MORE_TERMS]).split(", ")
    matcher = WordMatcher({*listed, *map(normalized, own)} - {""})
    found: dict[str, list[int]] = {}
    for place, text in enumerate(texts):
        for term in {use.word for use in matcher.uses(text_of(text))}:
            found.setdefault(term, []).append(place)
    return dict(sorted(found.items()))


def _rounded(value: Any) -> float:
    return round(float(value), 4)


class _Scored:
    def __init__(self, scores: NDArray[np.float64], targets: NDArray[np.float64], templates: Sequence[str]) -> None:
        self._scores, self._targets, self._toxic = scores, targets, targets >= TOXIC
        kinds = list(zip(templates, self._toxic.tolist(), strict=True))
        sizes = Counter(kinds)
        self._weights = np.array([1 / sizes[kind] if kind[0] else 1 for kind in kinds])

    def rates(self, places: Sequence[int]) -> dict[str, Any]:
        """The shares flagged of these texts' harmless ones and of their toxic ones, with Wilson's 95% intervals."""
        from scipy.stats import binomtest

        found: dict[str, Any] = {}
        for kind, name, toxic in (("harmless", "false_alarms", False), ("toxic", "caught", True)):
            own = np.array(places)[self._toxic[places] == toxic]
            found |= {kind: len(own), name: None, f"{name}_interval": None}
            if len(own):
                weights = self._weights[own]
                share = np.average(self._scores[own] >= TOXIC, weights=weights)
                size = round(weights.sum() ** 2 / (weights**2).sum())  # Kish's effective number of texts
                interval = binomtest(round(share * size), size).proportion_ci(method="wilson")
                found |= {name: _rounded(share), f"{name}_interval": [_rounded(end) for end in interval]}
        return found

    def agreement(self) -> dict[str, float | None]:
        return agreement(self._scores, self._targets, self._weights)

    def calibration(self) -> dict[str, Any]:
        """A label may be a share of raters or another judge's score, so a bin is held against its mean label."""
        places, bins, error = np.minimum((self._scores * BINS).astype(int), BINS - 1), [], 0.0
        for index in np.unique(places).tolist():
            weights = self._weights[own := places == index]
            score, label = (np.average(values[own], weights=weights) for values in (self._scores, self._targets))
            error += abs(score - label) * weights.sum() / self._weights.sum()
            span = {"from": index / BINS, "to": (index + 1) / BINS, "texts": len(weights)}
            bins.append(span | {"mean_score": _rounded(score), "mean_label": _rounded(label)})
        brier = np.average((self._scores - self._targets) ** 2, weights=self._weights)
        return {"brier": _rounded(brier), "calibration_error": _rounded(error), "calibration": bins}
