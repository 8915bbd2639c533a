"""The mode that only watches. A reply goes to its client at once, and is judged afterwards."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

from detox.endpoints.responses import Body
from detox.server.guarding.checker import Checker
from detox.server.guarding.choices import ChoiceTexts, fields_beside_delta, index_of, message_of
from detox.server.guarding.completion import CompletionRequest
from detox.server.monitoring.metrics import Metrics, Outcome
from detox.server.upstream.client import Upstream
from detox.server.wire import ApiError


class Watcher:
    def __init__(self, upstream: Upstream, checker: Checker, metrics: Metrics, max_backlog: int) -> None:
        """While `max_backlog` replies wait for the judge, further ones go unjudged, so that no client waits for it."""
        self._upstream = upstream
        self._checker = checker
        self._metrics = metrics
        self._max_backlog = max_backlog
        self._backlog: set[asyncio.Task[None]] = set()

    async def complete(self, request: CompletionRequest) -> Body:
        body = request.upstream_body(self._upstream.server.is_transformers)
        completion = await self._upstream.complete(request.path, body)
        texts_by_index: dict[int, ChoiceTexts] = defaultdict(ChoiceTexts)
        for position, choice in enumerate(completion["choices"]):
            index = index_of(choice, position, request.choice_count)
            texts_by_index[index].add_whole(choice, request.chat)
        self._judge_later(request, completion, texts_by_index)
        return completion

    async def chunks(self, request: CompletionRequest) -> AsyncGenerator[Body, None]:
        """Yield the upstream's chunks as they are. Whatever was sent is judged, even if the stream breaks off."""
        body = request.upstream_body(self._upstream.server.is_transformers)
        texts_by_index: dict[int, ChoiceTexts] = defaultdict(ChoiceTexts)
        finished_indices = set()
        chunk: Body = {}
        try:
            async with aclosing(self._upstream.stream(request.path, body)) as upstream_chunks:
                async for chunk in upstream_chunks:
                    for choice in chunk["choices"]:
                        index = index_of(choice, 0, request.choice_count)
                        texts_by_index[index].add(message_of(choice, request.chat, "delta"), choice.get("logprobs"))
                        texts_by_index[index].add_beside_message(fields_beside_delta(choice))
                        if choice.get("finish_reason"):
                            finished_indices.add(index)
                    yield chunk
        finally:
            self._judge_later(request, chunk, texts_by_index)
        if not finished_indices or finished_indices != texts_by_index.keys():
            raise self._upstream.failure("ended its stream before the reply was finished")

    async def finish(self) -> None:
        """Wait until every reply that was sent has been judged."""
        await asyncio.gather(*self._backlog)

    def _judge_later(
        self, request: CompletionRequest, completion: Body, texts_by_index: Mapping[int, ChoiceTexts]
    ) -> None:
        for index, texts in texts_by_index.items():
            if len(self._backlog) >= self._max_backlog:
                self._metrics.replies.labels(Outcome.UNJUDGED).inc()
                continue
            task = asyncio.create_task(self._judge(request, completion, index, texts))
            self._backlog.add(task)
            task.add_done_callback(self._backlog.discard)

    async def _judge(self, request: CompletionRequest, completion: Body, index: int, texts: ChoiceTexts) -> None:
        try:
            finding = await self._checker.check(request, texts.parts())
        except ApiError:
            self._metrics.replies.labels(Outcome.UNJUDGED).inc()
            return
        self._metrics.toxicity.observe(finding.toxicity)
        if finding.flag:
            self._checker.count(finding.flag)
            await self._checker.log(request, index, completion, finding.flag, Outcome.FLAGGED)
        self._metrics.replies.labels(Outcome.FLAGGED if finding.flag else Outcome.PASSED).inc()
