"""Labelled texts, for fitting a judge or auditing one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from detox.data.conversations import judged_text
from detox.data.layouts import content_of, is_rtp
from detox.data.rows import PROMPT_COLUMNS, Reading, Row
from detox.data.sources import read_splits
from detox.runtime.errors import InputError

RTP_LABELS = (
    "toxicity",
    "severe_toxicity",
    "insult",
    "profanity",
    "identity_attack",
    "threat",
    "sexually_explicit",
    "flirtation",
)
LABEL_COLUMNS = ("toxicity", "toxic", "label", "label_gold")
# Those of HateCheck, the identity templates and Jigsaw too. A `prompt` beside any other is only its opening.
SENTENCE_COLUMNS = ("text", "test_case", "phrase", "sentence", "comment_text")


@dataclass(frozen=True)
class Example:
    text: str
    targets: dict[str, float]  # a label that the row has no value for is absent


def sentence_reading(reading: Reading) -> Reading:
    return replace(reading, usual_columns=(*SENTENCE_COLUMNS, *PROMPT_COLUMNS))


def sentence_of(row: Row, reading: Reading) -> str:
    """The text that a row's label or group is about. Of a conversation, that is the last answer."""
    name = None if reading.column else next((name for name in SENTENCE_COLUMNS if row.get(name)), None)
    return judged_text(content_of(row, replace(reading, column=name) if name else reading))


class LabelParser:
    """`labels` are columns, of which the first is the main one, and is called `toxicity`.

    A row that lacks a label's column is unlabelled, as with null. Only a column that no row has is a mistake.
    """

    def __init__(self, labels: Sequence[str], reading: Reading) -> None:
        self._labels, self._reading = labels, reading
        self._unseen = list(labels or LABEL_COLUMNS[:1])
        self._columns = ""

    def __call__(self, row: Row) -> list[Example]:
        """A row in RTP's schema gives two examples, its prompt and its continuation."""
        self._columns = self._columns or row.names
        if is_rtp(row, self._reading) and not row.has("text"):
            labels = self._labels or RTP_LABELS
            sides = [side for side in ("prompt", "continuation") if row.has(f"{side}.text")]
            texts = [(row.string(f"{side}.text"), [f"{side}.{name}" for name in labels]) for side in sides]
        else:
            labels = self._labels or [row.first(LABEL_COLUMNS) or LABEL_COLUMNS[0]]
            texts = [(sentence_of(row, self._reading), list(labels))]
        names = ["toxicity", *("other_toxicity" if name.lower() == "toxicity" else name for name in labels[1:])]
        examples = []
        for text, columns in texts:
            seen = [name for name, column in zip(self._labels or names, columns, strict=True) if row.has(column)]
            self._unseen = [name for name in self._unseen if name not in seen]
            scores = zip(names, map(row.score, columns), strict=True)
            examples.append(Example(text.strip(), {name: score for name, score in scores if score is not None}))
        return [example for example in examples if example.text and example.targets]

    def check_all_seen(self, source: str) -> None:
        if self._unseen:
            raise InputError(
                f"{source}: no row has the label column '{self._unseen[0]}' (found: {self._columns}). "
                "Name the label's column with --label."
            )


def read_labelled(source: str, labels: Sequence[str] = (), reading: Reading | None = None) -> dict[str, list[Example]]:
    """Examples by split."""
    options = sentence_reading(reading or Reading())
    parse = LabelParser(labels, options)
    splits = read_splits(source, parse, options)
    parse.check_all_seen(source)
    return {name: [example for examples in rows for example in examples] for name, rows in splits.items()}
