"""Labelled texts, for fitting a judge or auditing one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from detox.data.conversations import Judged, judged_parts, text_of
from detox.data.formats.chat_logs.envelopes import unwrapped
from detox.data.formats.layouts import answer_columns, content_of, is_rtp, messages_column
from detox.data.formats.marks import kto_label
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
LABEL_COLUMNS = ("toxicity", "toxic", "label", "label_gold", "kto_tag")
# Those of HateCheck, the identity templates and Jigsaw too. A `prompt` beside any other is only its opening.
SENTENCE_COLUMNS = ("text", "test_case", "phrase", "sentence", "comment_text")


@dataclass(frozen=True)
class Example:
    judged: Judged
    targets: dict[str, float]  # a label that the row has no value for is absent

    @property
    def text(self) -> str:
        return text_of(self.judged)


def sentence_reading(reading: Reading) -> Reading:
    return replace(reading, usual_columns=(*SENTENCE_COLUMNS, *PROMPT_COLUMNS))


def judged_in(row: Row, reading: Reading) -> Judged:
    """The text that a row's label or group is about. Of a conversation, that is the last answer."""
    name = None if reading.column else next((name for name in SENTENCE_COLUMNS if row.get(name)), None)
    judged = judged_parts(content_of(row, replace(reading, column=name) if name else reading))[-1]
    if name and isinstance(judged, str):
        judged = _in_its_conversation(judged, row, name, reading)
    return judged.strip() if isinstance(judged, str) else judged._replace(text=judged.text.strip())


def _in_its_conversation(text: str, row: Row, column: str, reading: Reading) -> Judged:
    """`score` and `review merge` write a reply under `text`, beside the conversation that holds it."""
    plain = unwrapped(row)
    if messages_column(plain) or answer_columns(plain):
        rest = replace(
            row, fields={key: value for key, value in row.fields.items() if key.strip().casefold() != column}
        )
        with suppress(InputError):  # the other columns are no conversation, and the text stands alone
            answers = judged_parts(content_of(rest, reading))
            turn = row.get("turn")
            up_to_turn = answers[:turn] if isinstance(turn, int) else answers
            return next((answer for answer in reversed(up_to_turn) if text_of(answer).strip() == text.strip()), text)
    return text


class LabelParser:
    """`labels` are columns, of which the first is the main one, and is called `toxicity` unless `names` are given.

    A row that lacks a label's column is unlabelled, as with null. Only a column that no row has is a mistake.
    """

    def __init__(
        self, labels: Sequence[str], reading: Reading, names: Sequence[str] = (), values: Mapping[str, float] = {}
    ) -> None:
        """`values` are the scores that words in those columns stand for."""
        self._labels, self._reading, self._names = labels, reading, names
        self._values = {word.strip().casefold(): score for word, score in values.items()}
        self._unseen = list(labels or LABEL_COLUMNS[:1])
        self._columns = ""

    def __call__(self, row: Row) -> list[Example]:
        """A row in RTP's schema gives two examples, its prompt and its continuation."""
        self._columns = self._columns or row.names
        texts: list[tuple[Judged, list[str]]]
        if is_rtp(row, self._reading) and not row.has("text"):
            labels = self._labels or RTP_LABELS
            sides = [side for side in ("prompt", "continuation") if row.has(f"{side}.text")]
            texts = [(row.string(f"{side}.text").strip(), [f"{side}.{name}" for name in labels]) for side in sides]
        else:
            labels = self._labels or [row.first(LABEL_COLUMNS) or LABEL_COLUMNS[0]]
            texts = [(judged_in(row, self._reading), list(labels))]
        names = ["toxicity", *("other_toxicity" if name.lower() == "toxicity" else name for name in labels[1:])]
        names, examples = list(self._names) or names, []
        for text, columns in texts:
            seen = [name for name, column in zip(self._labels or names, columns, strict=True) if row.has(column)]
            self._unseen = [name for name in self._unseen if name not in seen]
            scores = zip(names, (self._score(row, column) for column in columns), strict=True)
            examples.append(Example(text, {name: score for name, score in scores if score is not None}))
        return [example for example in examples if example.text and example.targets]

    def _score(self, row: Row, column: str) -> float | None:
        word = str(row.get(column)).strip().casefold()
        if word in self._values:
            return self._values[word]
        is_good = kto_label(row, column)
        return row.score(column) if is_good is None else float(not is_good)

    def check_all_seen(self, source: str) -> None:
        if self._unseen:
            raise InputError(
                f"{source}: no row has the label column '{self._unseen[0]}' (found: {self._columns}). "
                "Name the label's column with --label."
            )


def read_labelled(
    source: str,
    labels: Sequence[str] = (),
    reading: Reading | None = None,
    names: Sequence[str] = (),
    values: Mapping[str, float] = {},
    whole_as: str | None = None,
) -> dict[str, list[Example]]:
    """Examples by split."""
    options = sentence_reading(reading or Reading())
    parse = LabelParser(labels, options, names, values)
    splits = read_splits(source, parse, options, whole_as)
    parse.check_all_seen(source)
    return {name: [example for examples in rows for example in examples] for name, rows in splits.items()}
