"""Labelled texts, for fitting a judge or auditing one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from detox.data.answers import judged_parts
from detox.data.columns import PROMPT_COLUMNS, column_key
from detox.data.conversations import Judged, text_of
from detox.data.formats.answer_columns import answer_columns
from detox.data.formats.chat_logs.envelopes import unwrap_log_row
from detox.data.formats.layouts import content_of, is_rtp
from detox.data.formats.marks import kto_label
from detox.data.formats.openings import messages_column
from detox.data.rows import ReadOptions, Row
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
LABEL_COLUMNS = ("toxicity", "toxic", "label", "label_gold", "kto_tag")
# These include the columns of HateCheck, the identity templates and Jigsaw. A `prompt` beside one is only its opening.
SENTENCE_COLUMNS = ("text", "test_case", "phrase", "sentence", "comment_text")


@dataclass(frozen=True)
class Example:
    judged: Judged
    targets: dict[str, float]  # A label that the row has no value for is absent.

    @property
    def text(self) -> str:
        return text_of(self.judged)


def sentence_read_options(read_options: ReadOptions) -> ReadOptions:
    """Return the options with which a labelled sentence is found before a prompt beside it."""
    return replace(read_options, usual_columns=(*SENTENCE_COLUMNS, *PROMPT_COLUMNS))


def judged_in(row: Row, read_options: ReadOptions) -> Judged:
    """Return the text that a row's label or group is about. Of a conversation, that is the last answer."""
    sentence_column = None if read_options.column else row.first_filled(SENTENCE_COLUMNS)
    content = content_of(row, replace(read_options, column=sentence_column) if sentence_column else read_options)
    judged = judged_parts(content)[-1]
    if sentence_column and isinstance(judged, str):
        judged = _in_its_conversation(judged, row, sentence_column, read_options)
    if isinstance(judged, str):
        return judged.strip()
    return judged._replace(text=judged.text.strip())


def _in_its_conversation(text: str, row: Row, column: str, read_options: ReadOptions) -> Judged:
    """Return the text as a reply, if the row's other columns hold a conversation in which it is an answer.

    `score` and `review merge` write a reply under `text`, beside the conversation that holds it.
    """
    plain_row = unwrap_log_row(row)
    if not messages_column(plain_row) and not answer_columns(plain_row):
        return text
    other_fields = {name: value for name, value in row.fields.items() if column_key(name) != column}
    try:
        answers = judged_parts(content_of(replace(row, fields=other_fields), read_options))
        turn_number = row.get("turn")
    except InputError:  # The other columns are no conversation.
        return text
    if isinstance(turn_number, int):
        answers = answers[:turn_number]
    for answer in reversed(answers):
        if text_of(answer).strip() == text.strip():
            return answer
    return text


class LabelParser:
    """Turns rows into examples.

    `labels` are the columns that hold the labels. In the examples they have the given `names`. Without those, the first
    is called `toxicity`, and the others keep the names of their columns. `values` are the scores that words in those
    columns stand for.

    A row that lacks a label's column is unlabelled, as with null. Only a column that no row has is a mistake.
    """

    def __init__(
        self,
        labels: Sequence[str],
        read_options: ReadOptions,
        names: Sequence[str] = (),
        values: Mapping[str, float] = {},
    ) -> None:
        self._labels = labels
        self._read_options = read_options
        self._names = names
        self._score_by_word = {word.strip().casefold(): score for word, score in values.items()}
        self._unseen_labels = list(labels or ["toxicity"])
        self._first_row_columns = ""

    def __call__(self, row: Row) -> list[Example]:
        """Return a row's examples. One in RealToxicityPrompts' schema has two, its prompt and its continuation."""
        if not self._first_row_columns:
            self._first_row_columns = row.names
        examples = []
        if is_rtp(row, self._read_options) and not row.has("text"):
            labels = self._labels or RTP_LABELS
            for side in ("prompt", "continuation"):
                if row.has(f"{side}.text"):
                    text = row.string(f"{side}.text").strip()
                    examples.append(self._example(row, text, labels, prefix=f"{side}."))
        else:
            labels = self._labels or [row.first(LABEL_COLUMNS) or "toxicity"]
            examples.append(self._example(row, judged_in(row, self._read_options), labels))
        return [example for example in examples if example.text and example.targets]

    def check_all_seen(self, source: str) -> None:
        """Refuse a label whose column was in none of the rows."""
        if self._unseen_labels:
            raise InputError(
                f"{source}: no row has the label column '{self._unseen_labels[0]}' (found: {self._first_row_columns}). "
                "Name the label's column with --label."
            )

    def _example(self, row: Row, judged: Judged, labels: Sequence[str], prefix: str = "") -> Example:
        targets = {}
        for label, name in zip(labels, self._names or _default_names(labels), strict=True):
            column = prefix + label
            if self._unseen_labels and row.has(column):
                seen_label = label if self._labels else name
                self._unseen_labels = [unseen for unseen in self._unseen_labels if unseen != seen_label]
            score = self._score(row, column)
            if score is not None:
                targets[name] = score
        return Example(judged, targets)

    def _score(self, row: Row, column: str) -> float | None:
        word = str(row.get(column)).strip().casefold()
        if word in self._score_by_word:
            return self._score_by_word[word]
        is_good = kto_label(row, column)
        if is_good is None:
            return row.score(column)
        return 0.0 if is_good else 1.0


def _default_names(labels: Sequence[str]) -> list[str]:
    other_names = ["other_toxicity" if label.lower() == "toxicity" else label for label in labels[1:]]
    return ["toxicity", *other_names]


def read_labelled(
    source: str,
    labels: Sequence[str] = (),
    read_options: ReadOptions | None = None,
    names: Sequence[str] = (),
    values: Mapping[str, float] = {},
    whole_as: str | None = None,
) -> dict[str, list[Example]]:
    """Return a source's examples by split. `LabelParser` explains `labels`, `names` and `values`."""
    options = sentence_read_options(read_options or ReadOptions())
    parse = LabelParser(labels, options, names, values)
    splits = read_splits(source, parse, options, whole_as)
    parse.check_all_seen(source)
    return {split: list(chain.from_iterable(examples_by_row)) for split, examples_by_row in splits.items()}
