"""The server's parts, and what each of its routes does with them."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from detox.endpoints.responses import Body
from detox.judges.protocol import CheckedJudge
from detox.server.guarding.checker import Checker, harmful_labels
from detox.server.guarding.choices import MalformedChoiceError, Part
from detox.server.guarding.completion import CompletionRequest, read_completion_request
from detox.server.guarding.streams import GuardedStream
from detox.server.guarding.watching import Watcher
from detox.server.guarding.whole import WholeGuard
from detox.server.moderations import moderate
from detox.server.monitoring.log import ExchangeLog
from detox.server.monitoring.metrics import Metrics
from detox.server.monitoring.reports import read_report
from detox.server.settings import ServeSettings
from detox.server.upstream.client import RefusalError, Upstream, UpstreamServer
from detox.server.wire import ApiError, EventStream, json_response, parse_request

_HEALTH_SECONDS = 1  # `/health` needs no key, so it asks the upstream no more often than this.


class Proxy:
    def __init__(self, server: UpstreamServer, judge: CheckedJudge, settings: ServeSettings, key: str = "") -> None:
        """`key` is what clients must send. If it is empty, they need none."""
        self.settings = settings
        self.key = key
        self.metrics = Metrics(harmful_labels(judge.labels))
        self.upstream = Upstream(server, settings.timeout, self.metrics)
        self._model = server.address.model
        self._log = ExchangeLog(settings.log, self._model, [key, server.key], self.metrics) if settings.log else None
        self._checker = Checker(judge, settings, self.metrics, self._log)
        self._whole_guard = WholeGuard(settings, self.upstream, self._checker, self.metrics)
        self._watcher = Watcher(self.upstream, self._checker, self.metrics, settings.max_requests)
        self._started = int(time.time())
        self._health_check: asyncio.Task[bool] | None = None
        self._health_check_time = 0.0

    async def close(self) -> None:
        await self._watcher.finish()
        await self.upstream.close()
        self._checker.screen.close()
        if self._log:
            self._log.close()

    async def chat_completions(self, request: Request) -> Response:
        return await self._complete(request, chat=True)

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, chat=False)

    async def moderations(self, request: Request) -> Response:
        return json_response(await moderate(parse_request(request.state.content), self._checker))

    async def models(self) -> Response:
        card = {"id": self._model, "object": "model", "created": self._started, "owned_by": "detox-lm"}
        return json_response({"object": "list", "data": [card]})

    async def flags(self, request: Request) -> Response:
        exchange = read_report(parse_request(request.state.content))
        self.metrics.reports.inc()
        if self._log and not await self._log.add(exchange):
            raise ApiError(500, "log_error", "The report was counted, but could not be written to the log.")
        return json_response({"id": exchange.id, "object": "flag", "logged": self._log is not None})

    async def metrics_page(self) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def health(self) -> Response:
        check = self._health_check
        if check is None or (check.done() and time.monotonic() - self._health_check_time > _HEALTH_SECONDS):
            self._health_check_time = time.monotonic()
            check = self._health_check = asyncio.create_task(self.upstream.is_reachable())
        if await asyncio.shield(check):
            return json_response({"status": "ok"})
        return json_response({"status": "upstream_unavailable"}, 503)

    async def _complete(self, http_request: Request, chat: bool) -> Response:
        request = read_completion_request(parse_request(http_request.state.content), chat, self.settings.instruction)
        if request.is_streamed:
            return EventStream(self._chunks(request))
        guard = self._watcher if self.settings.watch else self._whole_guard
        async with self._reporting_upstream_errors(request):
            return json_response(await guard.complete(request))

    async def _chunks(self, request: CompletionRequest) -> AsyncGenerator[Body, None]:
        if self.settings.watch:
            chunks = self._watcher.chunks(request)
        else:
            chunks = GuardedStream(request, self.settings.fallback, self.upstream, self._checker, self.metrics).chunks()
        async with self._reporting_upstream_errors(request), aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    @asynccontextmanager
    async def _reporting_upstream_errors(self, request: CompletionRequest) -> AsyncIterator[None]:
        try:
            yield
        except MalformedChoiceError:
            raise self.upstream.malformed() from None
        except RefusalError as refusal:
            if await self._may_quote(request, refusal.upstream_words):
                raise refusal.in_upstream_words from None
            raise

    async def _may_quote(self, request: CompletionRequest, upstream_words: str) -> bool:
        if self.settings.watch or not upstream_words:
            return True
        try:
            finding = await self._checker.check(request, [Part("error", upstream_words)])
        except ApiError:  # The judge has failed, but the client still needs the upstream's status.
            return False
        return finding.flag is None
