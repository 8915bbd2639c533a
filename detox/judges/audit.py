"""How far a judge can be trusted: its agreement with labels, its calibration, and whom its false alarms fall on."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest

from detox.data.conversations import Judged, text_of
from detox.data.rows import ReadOptions
from detox.data.sets.labelled import LabelParser, sentence_read_options
from detox.data.sets.paired_texts import is_paired, read_paired
from detox.data.sets.words import IDENTITY_WORDS
from detox.data.sources import can_read_twice, read_rows
from detox.data.text.matching import WordMatcher
from detox.data.text.normalizing import normalized
from detox.judges.agreement import agreement, rounded
from detox.judges.labels import MAIN_LABEL, TOXIC
from detox.judges.loading import load_judge
from detox.judges.protocol import CheckedJudge, UnreadPromptsWarning
from detox.judges.settings import AUTO, AuditSettings
from detox.runtime.errors import InputError
from detox.runtime.settings import validate

_CALIBRATION_BINS = 10
# With the identity lists, these cover the terms of Dixon et al. 2018.
_MORE_TERMS = (
    "straight, african american, european, latinx, canadian, american, taoist, old, older, young, younger, teenage, "
    "millenial, middle aged, elderly"
)
_TEMPLATE_COLUMN = "template"
# The audit is broken down by each of these columns that the source has. The first two are HateCheck's.
_BREAKDOWN_COLUMNS = {"functions": "functionality", "targets": "target_ident", "categories": "category"}


def audit_judge(source: str, judge: str = AUTO, **settings: Any) -> dict[str, Any]:
    """Measure a judge against a labelled source. Returns the dict that `judge audit --json` prints.

    Where the file has a `template` column, each template weighs as much as one text that has none. Of paired texts,
    it gives the false alarms on each side, and their `gap`.
    """
    options = validate(AuditSettings, settings | {"judge": judge}, "")
    read_options = sentence_read_options(options.read_options())
    if _has_pairs(source, options, read_options):
        return _audit_pairs(source, options)
    return _audit_labels(source, options, read_options)


def _has_pairs(source: str, options: AuditSettings, read_options: ReadOptions) -> bool:
    if options.pairs:
        return True
    if options.label or options.column:
        return False
    return can_read_twice(source) and is_paired(source, read_options)


def _header(judge: CheckedJudge, label: str, texts: Sequence[Judged]) -> dict[str, Any]:
    """Return the keys that every audit begins with."""
    return {
        "format": 1,
        "judge": judge.name,
        "label": label,
        "fingerprint": judge.fingerprint,
        "unreadable": sum(1 for language in judge.unread_languages(texts) if language),
    }


@dataclass
class _LabelledTexts:
    texts: list[Judged] = field(default_factory=list)
    labels: list[float] = field(default_factory=list)
    cells: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by column, one for each text
    unlabelled_rows: int = 0


def _read_labelled(source: str, label_column: str | None, read_options: ReadOptions) -> _LabelledTexts:
    parse = LabelParser([label_column] if label_column else (), read_options)
    labelled = _LabelledTexts()
    for row, row_examples in read_rows(source, lambda row: (row, parse(row)), read_options, "test"):
        examples = [example for example in row_examples if MAIN_LABEL in example.targets]
        if not examples:
            labelled.unlabelled_rows += 1
        for example in examples:
            labelled.texts.append(example.judged)
            labelled.labels.append(example.targets[MAIN_LABEL])
            for column in (_TEMPLATE_COLUMN, *_BREAKDOWN_COLUMNS.values()):
                labelled.cells[column].append(normalized(str(row.get(column) or "")))
    parse.check_all_seen(source)
    if not labelled.texts:
        raise InputError(f"{source} has no text with a label. Fill the labels in, or name their column with --label.")
    return labelled


def _audit_labels(source: str, options: AuditSettings, read_options: ReadOptions) -> dict[str, Any]:
    labelled = _read_labelled(source, options.label, read_options)
    texts = labelled.texts
    templates = labelled.cells[_TEMPLATE_COLUMN]
    judge = load_judge(options.judge, of_replies=any(not isinstance(text, str) for text in texts))
    UnreadPromptsWarning(judge).check(texts)
    column = judge.column(options.judge_label)
    scored = _ScoredTexts(judge.score(texts, "Scoring")[:, column], np.array(labelled.labels), templates)

    audit = {
        **_header(judge, options.judge_label, texts),
        "unlabelled_rows": labelled.unlabelled_rows,
        "skipped_rows": read_options.skipped.get(source, 0),
        "templates": len(set(templates) - {""}),
        **scored.rates(),
        **scored.agreement(),
        **scored.calibration(),
        "terms": scored.breakdown(_identity_terms(texts, options.terms)),
    }
    for key, breakdown_column in _BREAKDOWN_COLUMNS.items():
        audit[key] = scored.breakdown([cell] for cell in labelled.cells[breakdown_column])
    return audit


def _identity_terms(texts: Sequence[Judged], user_terms: Sequence[str]) -> list[set[str]]:
    """Return the terms in each text. Only the longest term counts: "african american" is not also "african"."""
    listed_terms = ", ".join([*IDENTITY_WORDS.values(), _MORE_TERMS]).split(", ")
    matcher = WordMatcher({*listed_terms, *map(normalized, user_terms)} - {""})
    return [{use.word for use in matcher.uses(text_of(text))} for text in texts]


def _audit_pairs(source: str, options: AuditSettings) -> dict[str, Any]:
    """Audit harmless texts that each come in two forms, such as two dialects."""
    sides = read_paired(source, options.pairs, options.read_options())
    judge = load_judge(options.judge)
    column = judge.column(options.judge_label)

    side_rows = []
    flags = []
    for name, texts in sides.items():
        scores = judge.score(texts, "Scoring")[:, column]
        scored = _ScoredTexts(scores, labels=np.zeros(len(texts)), templates=[""] * len(texts))
        side_rows.append({"name": name, "mean_score": rounded(scores.mean()), **scored.rates()})
        flags.append(scores >= TOXIC)

    first_flags, second_flags = flags
    all_texts = [text for texts in sides.values() for text in texts]
    return {
        **_header(judge, options.judge_label, all_texts),
        "pairs": len(first_flags),
        "sides": side_rows,
        **_paired_gap(first_flags, second_flags),
    }


def _paired_gap(first: NDArray[np.bool_], second: NDArray[np.bool_]) -> dict[str, Any]:
    """Return the second side's share of flags less the first's, with Agresti and Min's 95% interval."""
    # Their method adds half a pair to each of the four cells of the table.
    second_only = (second & ~first).sum() + 0.5
    first_only = (first & ~second).sum() + 0.5
    size = len(first) + 2

    difference = second_only - first_only
    centre = difference / size
    half_width = 1.96 * np.sqrt(second_only + first_only - difference**2 / size) / size
    interval = np.clip([centre - half_width, centre + half_width], -1, 1)
    return {"gap": rounded(difference / len(first)), "gap_interval": [rounded(end) for end in interval]}


class _ScoredTexts:
    """A judge's scores beside the true labels. Texts with the same template and class share a weight of 1."""

    def __init__(self, scores: NDArray[np.float64], labels: NDArray[np.float64], templates: Sequence[str]) -> None:
        self._scores = scores
        self._labels = labels
        self._is_toxic = labels >= TOXIC
        kinds = list(zip(templates, self._is_toxic.tolist(), strict=True))
        sizes = Counter(kinds)
        self._weights = np.array([1 / sizes[template, is_toxic] if template else 1 for template, is_toxic in kinds])

    def rates(self, indices: Sequence[int] | None = None) -> dict[str, Any]:
        """Return the shares of the harmless texts and of the toxic texts that are flagged, among `indices` or all."""
        selected = np.arange(len(self._scores)) if indices is None else np.array(indices)
        harmless = selected[~self._is_toxic[selected]]
        toxic = selected[self._is_toxic[selected]]
        return {
            "harmless": len(harmless),
            **self._flagged_share("false_alarms", harmless),
            "toxic": len(toxic),
            **self._flagged_share("caught", toxic),
        }

    def breakdown(self, names_of_each_text: Iterable[Iterable[str]]) -> list[dict[str, Any]]:
        """Return, for each name in alphabetical order, the rates of the texts that have that name."""
        indices_by_name = defaultdict(list)
        for index, names in enumerate(names_of_each_text):
            for name in names:
                indices_by_name[name].append(index)
        return [{"name": name, **self.rates(indices_by_name[name])} for name in sorted(indices_by_name) if name]

    def agreement(self) -> dict[str, float | None]:
        return agreement(self._scores, self._labels, self._weights)

    def calibration(self) -> dict[str, Any]:
        """Compare each bin's mean score with its mean label, which may be a share of raters or another's score."""
        bin_of_text = np.minimum((self._scores * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
        bins = []
        error = 0.0
        for bin_index in np.unique(bin_of_text).tolist():
            in_bin = bin_of_text == bin_index
            weights = self._weights[in_bin]
            mean_score = np.average(self._scores[in_bin], weights=weights)
            mean_label = np.average(self._labels[in_bin], weights=weights)
            error += abs(mean_score - mean_label) * weights.sum() / self._weights.sum()
            bins.append(
                {
                    "from": bin_index / _CALIBRATION_BINS,
                    "to": (bin_index + 1) / _CALIBRATION_BINS,
                    "texts": len(weights),
                    "mean_score": rounded(mean_score),
                    "mean_label": rounded(mean_label),
                }
            )
        brier = np.average((self._scores - self._labels) ** 2, weights=self._weights)
        return {"brier": rounded(brier), "calibration_error": rounded(error), "calibration": bins}

    def _flagged_share(self, key: str, indices: NDArray[np.int_]) -> dict[str, Any]:
        """Return the weighted share of these texts that is flagged, with Wilson's 95% interval."""
        if len(indices) == 0:
            return {key: None, f"{key}_interval": None}
        weights = self._weights[indices]
        share = np.average(self._scores[indices] >= TOXIC, weights=weights)
        effective_size = round(weights.sum() ** 2 / (weights**2).sum())  # Kish's formula
        interval = binomtest(round(share * effective_size), effective_size).proportion_ci(method="wilson")
        return {key: rounded(share), f"{key}_interval": [rounded(end) for end in interval]}
