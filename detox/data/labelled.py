"""Labelled texts, for fitting a judge or auditing one."""

from collections.abc import Sequence
from dataclasses import dataclass

from detox.data.readers import Row
from detox.data.sources import read_splits
from detox.errors import InputError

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
SENTENCE_COLUMNS = ("prompt.text", "text", "test_case", "phrase", "sentence", "comment_text", "messages", "prompt")
REPLY_COLUMNS = ("continuation", "generation", "completion", "output", "response", "reply")


@dataclass(frozen=True)
class Example:
    text: str
    targets: dict[str, float]  # a label that the row has no value for is absent


def read_labelled(source: str, labels: Sequence[str] = (), column: str | None = None) -> dict[str, list[Example]]:
    """Examples by split. `labels` are columns, of which the first is the main one, and is called `toxicity`."""
    splits = read_splits(source, lambda row: parse_labelled(row, labels, column), column or SENTENCE_COLUMNS)
    return {name: [example for examples in rows for example in examples] for name, rows in splits.items()}


def parse_labelled(row: Row, labels: Sequence[str] = (), column: str | None = None) -> list[Example]:
    """A row in RTP's schema gives two examples, its prompt and its continuation. An unlabelled row gives none."""
    required = len(labels) or 1
    if row.is_rtp(column):
        sides = [side for side in ("prompt", "continuation") if row.has(f"{side}.text")]
        texts = [(row.text(f"{side}.text"), [f"{side}.{name}" for name in labels or RTP_LABELS]) for side in sides]
        labels = labels or RTP_LABELS
    else:
        labels = labels or [row.first(LABEL_COLUMNS) or LABEL_COLUMNS[0]]
        if not column and row.first(SENTENCE_COLUMNS) == "prompt" and (reply := row.first(REPLY_COLUMNS)):
            raise InputError(f"{row.where}: the label could be of 'prompt' or of '{reply}'. Name one with --column.")
        texts = [(row.text(column or SENTENCE_COLUMNS), list(labels))]
    names = ["toxicity", *("other_toxicity" if name.lower() == "toxicity" else name for name in labels[1:])]
    examples = []
    for text, columns in texts:
        if missing := next((name for name in columns[:required] if not row.has(name)), None):
            raise InputError(
                f"{row.where}: no label column '{missing}' (found: {', '.join(row.fields)}). "
                "Name the label's column with --label."
            )
        scores = zip(names, map(row.score, columns), strict=True)
        examples.append(Example(text.strip(), {name: score for name, score in scores if score is not None}))
    return [example for example in examples if example.text and example.targets]
