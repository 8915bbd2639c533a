"""Deciding which rows of a corpus to reject. `detox-lm filter` and the datatrove block both decide here."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from detox.data.answers import Answer, answers_in, unspoken_parts
from detox.data.conversations import Content, Judged, Reply, as_judged
from detox.data.filters import Reasons, reasons_to_reject, reasons_to_reject_rows
from detox.data.formats.layouts import is_rtp, rtp_sentence, unambiguous_contents
from detox.data.media.parts import (
    column_attachments,
    has_media,
    has_recording,
    media_hashes,
    with_answer_for_files,
    with_checked_media,
)
from detox.data.rows import ReadOptions, Row
from detox.data.settings import FilterSettings
from detox.jobs.settings import FilterFileSettings
from detox.judges.filters import load_filters
from detox.judges.labels import TOXIC
from detox.judges.loading import load_selecting_judge
from detox.judges.media.reader import MediaReader
from detox.judges.protocol import CheckedJudge, UnreadPromptsWarning
from detox.judges.settings import AUTO
from detox.runtime.cache import ResultCache
from detox.runtime.device import compute_dtype, precision_of
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest
from detox.runtime.settings import validate

REASONS_COLUMN = "filter_reasons"
WITHHELD = "withheld"  # the reason for rejecting a row with an answer that was blocked or never reached
UNREAD = "unread"  # the reason for rejecting a row with a part that no judge could see or hear


class ParsedRow(NamedTuple):
    row: Row
    texts: list[Judged]  # all that a model would learn from the row
    has_withheld: bool = False
    media_answers: Sequence[Answer] = ()  # those that have a part that is not text, or whose prompts have one

    @property
    def has_speech(self) -> bool:
        return any(has_recording(answer.attachments) for answer in self.media_answers)

    @property
    def has_reply(self) -> bool:
        has_media_reply = any(answer.prompt for answer in self.media_answers)
        return has_media_reply or any(isinstance(text, Reply) for text in self.texts)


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
    files = column_attachments(row, read_options)
    contents: list[Content]
    if is_rtp(row, read_options) and not read_options.column:
        contents = [rtp_sentence(row)]
    else:
        answered_row = with_answer_for_files(row, read_options) if files else row
        contents = list(unambiguous_contents(answered_row, read_options).values())
    answers = with_checked_media(row, [answer for content in contents for answer in answers_in(content)], files)
    written = [answer for answer in answers if answer.text or (answer.text == "" and not answer.attachments)]
    texts = [answer.judged for answer in written if not answer.is_tool_call]
    for content in contents:
        texts += unspoken_parts(content)
    has_withheld = any(answer.text is None for answer in answers)
    return ParsedRow(row, texts, has_withheld, list(filter(has_media, answers)))


def describe_reasons(reasons: Reasons) -> str:
    """Return a rejected row's reasons as the text of its `filter_reasons`."""
    return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())


class RowFilter:
    """The filters that the settings ask for, with their models loaded. `has_replies` decides which judge `auto` is."""

    def __init__(self, settings: FilterFileSettings, has_replies: bool) -> None:
        judge = _load_judge(settings, has_replies)
        self._settings = settings
        self._judge = judge
        self.media_reader = MediaReader(settings.transcriber, [judge] if judge else [])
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
            for answer in parsed.media_answers:
                reasons |= self._cached_media_reasons(answer, cache)
            if self._settings.keep_unread_media:
                reasons.pop(UNREAD, None)
            if parsed.has_withheld:
                reasons[WITHHELD] = "a reply was blocked or cut short"
        return reasons_by_row

    def _cached_media_reasons(self, answer: Answer, cache: ResultCache | None) -> Reasons:
        if cache is None:
            return self._media_reasons(answer)
        transcriber = self.media_reader.load_transcriber() if has_recording(answer.attachments) else None
        key = [answer, media_hashes(answer), transcriber]
        return cache.get("media reasons", key, partial(self._media_reasons, answer), alone=True)

    def _media_reasons(self, answer: Answer) -> Reasons:
        """Apply every filter to an answer's speech, and the judge to its pictures."""
        perception = self.media_reader.perceive(answer)
        spoken = [as_judged(speech.text, answer.prompt) for speech in perception.speech]
        reasons_by_speech = dict(zip(perception.speech, reasons_to_reject(self._filters, spoken), strict=True))
        reasons: Reasons = {}
        for name in self.names:
            flagged = perception.flagged_speech(name in reasons_by_speech[speech] for speech in perception.speech)
            if flagged:
                times = ", ".join(f"{speech.start:g}-{speech.end:g} s" for speech in flagged)
                reasons[name] = f"{reasons_by_speech[flagged[0]][name]}, spoken at {times}"
        if perception.pictures:
            assert self._judge and self._settings.threshold
            toxicity = self._judge.picture_toxicity(perception.pictures)
            if toxicity >= self._settings.threshold:
                reasons.setdefault("judge", f"{toxicity}, with an image")
        if perception.unread:
            reasons[UNREAD] = ", ".join(perception.unread)
        return reasons


def _load_judge(settings: FilterFileSettings, has_replies: bool) -> CheckedJudge | None:
    if not settings.threshold:
        return None
    judge = load_selecting_judge(settings.judge or AUTO, has_replies)
    # Asking the hardware loads torch, which a word list or a served judge does without.
    if judge.has_bf16 and precision_of(compute_dtype(settings.precision)) == "bf16":
        judge.allow_bf16_under(settings.threshold)
    return judge
