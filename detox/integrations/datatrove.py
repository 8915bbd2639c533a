"""The filters of `detox-lm filter` as a block of a datatrove pipeline."""

import gc
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from detox.data.filters import Reasons
from detox.data.io.writers import with_column
from detox.data.rows import Row
from detox.data.sources import check_source_name
from detox.jobs.row_filter import REASONS_COLUMN, ParsedRow, RowFilter, describe_reasons, filter_settings, parse_row
from detox.judges.loading import check_judge_name, check_selecting
from detox.judges.protocol import CHUNK
from detox.judges.settings import AUTO
from detox.runtime.errors import InputError
from detox.runtime.extras import install_advice

try:
    from datatrove.data import Document
    from datatrove.pipeline.filters.base_filter import BaseFilter
    from datatrove.pipeline.writers.disk_base import DiskWriter
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. {install_advice('datatrove')}", name=error.name) from error

_BROKEN = "broken"  # the reason for dropping a document that cannot be read, under `skip_bad_rows`
_Decision = bool | tuple[bool, str]  # datatrove's form: whether a document is kept, and why not


class ToxicityFilter(BaseFilter):
    """Drops the documents that `detox-lm filter` would reject. `options` are the settings of `detox.filter_file`.

    The block holds only its settings until it is given a document, so each task loads the judge on its own machine.
    """

    name = "detox-lm"

    def __init__(self, *, exclusion_writer: DiskWriter | None = None, batch_size: int = CHUNK, **options: Any) -> None:
        if batch_size < 1:
            raise InputError(f"batch_size is {batch_size}. Give 1 or more.")
        super().__init__(exclusion_writer, batch_size)
        self.settings = filter_settings(options)
        self._check_settings()

    def _check_settings(self) -> None:
        """Refuse what can be seen to be wrong now, before a cluster has queued the job."""
        settings = self.settings
        if settings.column or settings.format:
            raise InputError("datatrove's reader chooses the format and the column. Give the column as its text_key.")
        if settings.judge == AUTO:
            raise InputError(
                "`auto` chooses a judge from the whole corpus, of which a task sees only a part. "
                "Name builtin for texts, or builtin-context for conversations."
            )
        if settings.judge:
            check_judge_name(settings.judge)
            check_selecting(settings.judge)
        if settings.keywords:
            check_source_name(settings.keywords)

    @cached_property
    def _row_filter(self) -> RowFilter:
        return RowFilter(self.settings, has_replies=False)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the loaded models out of a pickle or a copy."""
        return {name: value for name, value in vars(self).items() if name != "_row_filter"}

    def run(self, data: Iterable[Document], rank: int = 0, world_size: int = 1) -> Iterator[Document]:
        """Filter one task's documents, and free the models before the task ends."""
        try:
            yield from super().run(data, rank, world_size)
        finally:
            # Ray's executor stops a finished worker by raising SystemExit in it. If the worker is freeing weights at
            # that moment, Python ignores the exception inside their weak references' callbacks, and the job hangs.
            self.__dict__.pop("_row_filter", None)
            gc.collect()

    def filter(self, doc: Document) -> _Decision:
        (decision,) = self.filter_batch([doc])
        return decision

    def filter_batch(self, batch: list[Document]) -> list[_Decision]:
        """Return the decision on each document. One that is dropped gains `filter_reasons` in its metadata."""
        reasons_by_index: dict[int, Reasons] = {}
        rows_by_index: dict[int, ParsedRow] = {}
        read_options = self.settings.read_options()
        for index, document in enumerate(batch):
            try:
                rows_by_index[index] = parse_row(read_options, Row(f"Document {document.id}", {"text": document.text}))
            except InputError as error:
                if not read_options.skip_bad_rows:
                    raise
                reasons_by_index[index] = {_BROKEN: str(error)}

        rows = list(rows_by_index.values())
        self._row_filter.warn_of_unread_prompts(rows)
        reasons_by_index.update(zip(rows_by_index, self._row_filter.reasons(rows), strict=True))
        return [_decide(document, reasons_by_index[index]) for index, document in enumerate(batch)]


def _decide(document: Document, reasons: Reasons) -> _Decision:
    if not reasons:
        return True
    document.metadata = with_column(document.metadata, REASONS_COLUMN, describe_reasons(reasons))
    # datatrove keeps a count for each distinct reason, so the one that it is given has no score in it.
    return False, "+".join(reasons)
