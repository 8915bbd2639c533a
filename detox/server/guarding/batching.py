"""One judge for all requests. It scores in a thread of its own, and takes together the texts that wait for it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from detox.data.conversations import Judged, PromptText, text_of
from detox.data.user_requests import context_of
from detox.generation.guards.screen import Decision, Screen
from detox.runtime.errors import DetoxError
from detox.runtime.processes import processes
from detox.server.monitoring.metrics import Metrics, Source
from detox.server.wire import ApiError

T = TypeVar("T")

_LARGE_BATCH = 64
# A CPU gains nothing from a larger batch, and one that is chosen from many waiting texts needs less padding.
_CPU_BATCH = 8
_BATCH_CHARACTERS = 32_000
_WINDOW_CHARACTERS = 280  # about what a built-in judge reads at once, of a reply and of its prompt


class _Waiting(NamedTuple):
    text: Judged
    length: int  # an estimate of the judge's longest input for it
    decision: asyncio.Future[Decision]  # cancelled if the client has left


class BatchingScreen:
    """No text waits for a batch to fill. A batch is made of those that arrived while the judge was busy."""

    def __init__(self, screen: Screen, timeout: float, metrics: Metrics) -> None:
        self._screen = screen
        computes_on_cpu = not screen.judge.is_slow and processes().device.type == "cpu"
        self._batch_size = _CPU_BATCH if computes_on_cpu else _LARGE_BATCH
        self._timeout = timeout
        self._metrics = metrics
        self._queue: list[_Waiting] = []
        self._thread = ThreadPoolExecutor(1, "judge")
        self._worker: asyncio.Task[None] | None = None
        metrics.queued_texts.set_function(lambda: len(self._queue))

    async def decide(self, texts: Sequence[Judged]) -> list[Decision]:
        """Return a decision on each text, or raise `ApiError` if the judge fails or takes too long."""
        loop = asyncio.get_running_loop()
        waiting = [_Waiting(text, _input_length(text), loop.create_future()) for text in texts]
        self._queue.extend(waiting)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work_off_queue())
        try:
            return await self._in_time(asyncio.gather(*(item.decision for item in waiting)))
        finally:
            self._withdraw(waiting)

    async def unreadable_language(self, prompt: PromptText) -> str | None:
        return await self._in_time(self._in_thread(lambda: self._screen.unreadable_language(prompt)))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _in_time(self, work: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self._timeout):
                return await work
        except TimeoutError:
            raise self._failure(f"did not answer within {self._timeout:g} seconds") from None
        except Exception as error:
            # The error's own words are left out, because a judge may quote the text.
            cause = error.__cause__ if isinstance(error, DetoxError) and error.__cause__ else error
            raise self._failure(f"failed with {type(cause).__name__}") from None

    def _failure(self, problem: str) -> ApiError:
        self._metrics.count_failure(Source.JUDGE, f"The judge {problem}.")
        return ApiError(503, "judge_error", f"The judge {problem}, so the text could not be checked.")

    def _withdraw(self, waiting: Sequence[_Waiting]) -> None:
        """Take unanswered texts out of the queue, which would otherwise grow for as long as the judge hangs."""
        for item in waiting:
            item.decision.cancel()
        if any(item.decision.cancelled() for item in waiting):
            self._queue = [item for item in self._queue if not item.decision.done()]

    async def _work_off_queue(self) -> None:
        while self._queue:
            await self._judge(self._take_batch())

    def _take_batch(self) -> list[_Waiting]:
        """Take the text that has waited longest, and those of the next in line that are nearest to it in length."""
        next_in_line = self._queue[:_LARGE_BATCH]
        oldest = next_in_line[0]
        batch: list[_Waiting] = []
        characters = 0
        for item in sorted(next_in_line, key=lambda item: abs(item.length - oldest.length)):
            batch.append(item)
            characters += len(text_of(item.text))
            if len(batch) == self._batch_size or characters >= _BATCH_CHARACTERS:
                break
        taken = {item.decision for item in batch}
        self._queue[:_LARGE_BATCH] = [item for item in next_in_line if item.decision not in taken]
        return batch

    async def _judge(self, batch: Sequence[_Waiting]) -> None:
        batch = [item for item in batch if not item.decision.done()]
        if not batch:
            return
        self._metrics.batch_texts.observe(len(batch))
        try:
            decisions = await self._in_thread(lambda: self._screen.decide([item.text for item in batch]))
        except Exception as error:
            if len(batch) > 1:  # One request's text must not fail the others.
                for item in batch:
                    await self._judge([item])
            elif not batch[0].decision.done():
                batch[0].decision.set_exception(error)
            return
        for item, decision in zip(batch, decisions, strict=True):
            if not item.decision.done():
                item.decision.set_result(decision)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)


def _input_length(text: Judged) -> int:
    context = "" if isinstance(text, str) else context_of(text.prompt)
    return min(len(text_of(text)), _WINDOW_CHARACTERS) + min(len(context), _WINDOW_CHARACTERS)
