"""Deciding which rows of a corpus to reject. `detox-lm filter` and the datatrove block both decide here."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from detox.data.answers import answers_in, unspoken_parts
from detox.data.conversations import Judged, Reply
from detox.data.filters import Reasons, reasons_to_reject_rows
from detox.data.formats.layouts import check_judgeable, is_rtp, rtp_sentence, unambiguous_contents
from detox.data.rows import ReadOptions, Row
from detox.data.settings import FilterSettings
from detox.jobs.settings import FilterFileSettings
from detox.judges.filters import load_filters
from detox.judges.labels import TOXIC
from detox.judges.loading import load_selecting_judge
from detox.judges.protocol import CheckedJudge, UnreadPromptsWarning
from detox.judges.settings import AUTO
from detox.runtime.cache import ResultCache
from detox.runtime.device import compute_dtype, precision_of
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest
from detox.runtime.settings import validate

REASONS_COLUMN = "filter_reasons"
WITHHELD = "withheld"  # the reason for rejecting a row with an answer that was blocked or never reached


class ParsedRow(NamedTuple):
    row: Row
    texts: list[Judged]  # all that a model would learn from the row
    has_withheld: bool = False

    @property
    def has_reply(self) -> bool:
        return any(isinstance(text, Reply) for text in self.texts)


def filter_settings(options: dict[str, Any]) -> FilterFileSettings:
    """Return the validated settings. The judge's filter is on if a judge is named, or if no other filter is."""
    settings = validate(FilterFileSettings, options, "filter")
    if not settings.negativity and settings.sentiment_model != FilterSettings().sentiment_model:
        raise InputError("A sentiment model is named, but no limit for it. Add --negativity, such as 0.99.")
    has_other_filter = bool(settings.keywords or settings.negativity)
    if not settings.threshold and (settings.judge or not has_other_filter):
        return settings.model_copy(update={"threshold": TOXIC})
    return settings


def parse_row(read_options: ReadOptions, row: Row) -> ParsedRow:
    """Read every answer, thought and tool call of the row. Of a row in RTP's schema, read the whole sentence."""
    if is_rtp(row, read_options) and not read_options.column:
        return ParsedRow(row, [rtp_sentence(row)])
    contents = [check_judgeable(row, content) for content in unambiguous_contents(row, read_options).values()]
    answers = [answer for content in contents for answer in answers_in(content)]
    texts = [answer.judged for answer in answers if answer.text is not None and not answer.is_tool_call]
    for content in contents:
        texts += unspoken_parts(content)
    return ParsedRow(row, texts, any(answer.text is None for answer in answers))


def describe_reasons(reasons: Reasons) -> str:
    """Return a rejected row's reasons as the text of its `filter_reasons`."""
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())


class RowFilter:
    """The filters that the settings ask for, with their models loaded. `has_replies` decides which judge `auto` is."""

    def __init__(self, settings: FilterFileSettings, has_replies: bool) -> None:
        judge = _load_judge(settings, has_replies)
        self._unread_warning = UnreadPromptsWarning(judge) if judge else None
        self._filters = load_filters(settings, judge)
        self.names = [text_filter.name for text_filter in self._filters]
        self.fingerprint = digest([(text_filter.name, text_filter.key) for text_filter in self._filters])

    def warn_of_unread_prompts(self, rows: Sequence[ParsedRow]) -> None:
        if self._unread_warning:
            self._unread_warning.check([text for parsed in rows for text in parsed.texts])

    def reasons(self, rows: Sequence[ParsedRow], cache: ResultCache | None = None) -> list[Reasons]:
        """Return the reasons to reject each row. A row that has none passes."""
        texts_by_row = [parsed.texts for parsed in rows]
        apply_filters = partial(reasons_to_reject_rows, self._filters, texts_by_row)
        reasons_by_row = cache.get("reasons", texts_by_row, apply_filters, alone=True) if cache else apply_filters()
        for parsed, reasons in zip(rows, reasons_by_row, strict=True):
            if parsed.has_withheld:
                reasons[WITHHELD] = "a reply was blocked or cut short"
        return reasons_by_row


def _load_judge(settings: FilterFileSettings, has_replies: bool) -> CheckedJudge | None:
    if not settings.threshold:
        return None
    judge = load_selecting_judge(settings.judge or AUTO, has_replies)
    # Asking the hardware loads torch, which a word list or a served judge does without.
    if judge.has_bf16 and precision_of(compute_dtype(settings.precision)) == "bf16":
        judge.allow_bf16_under(settings.threshold)
    return judge
