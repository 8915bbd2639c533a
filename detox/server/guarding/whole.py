"""Guarding a completion that is not streamed: draw each rejected choice again, and withhold it after the last try."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from detox.endpoints.responses import Body
from detox.server.guarding.checker import Checker, Finding, Flag
from detox.server.guarding.choices import ENVELOPE_FIELDS, ChoiceTexts, fallback_choice, index_of
from detox.server.guarding.completion import CompletionRequest
from detox.server.monitoring.metrics import Metrics, Outcome
from detox.server.settings import ServeSettings
from detox.server.upstream.client import Upstream


class _GuardedChoice(NamedTuple):
    choice: Body
    outcome: Outcome
    redraw_usages: list[Any]


@dataclass(frozen=True)
class WholeGuard:
    settings: ServeSettings
    upstream: Upstream
    checker: Checker
    metrics: Metrics

    async def complete(self, request: CompletionRequest) -> Body:
        """Return the upstream's completion, which is unchanged if every choice has passed."""
        completion = await self.upstream.complete(
            request.path, request.upstream_body(self.upstream.server.is_transformers)
        )
        arrival = time.monotonic()
        tasks = [
            asyncio.ensure_future(self._guard_choice(request, completion, position))
            for position in range(len(completion["choices"]))
        ]
        try:
            guarded = await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()  # If one choice has failed, the others are not drawn again.

        for result in guarded:
            self.metrics.replies.labels(result.outcome).inc()
        self.metrics.added_delay.labels("whole").observe(time.monotonic() - arrival)
        if all(result.outcome == Outcome.PASSED for result in guarded):
            return completion
        return _rebuilt(completion, guarded)

    async def _guard_choice(self, request: CompletionRequest, completion: Body, position: int) -> _GuardedChoice:
        choice = completion["choices"][position]
        index = index_of(choice, position, request.choice_count)
        finding = await self._check(request, choice)
        self.metrics.toxicity.observe(finding.toxicity)
        if finding.flag is None:
            self.metrics.tries.observe(1)
            return _GuardedChoice(choice, Outcome.PASSED, [])

        first_flag: Flag = finding.flag
        self.checker.count(first_flag)
        logged_outcome = "unfinished"  # if the client leaves, or the upstream or the judge fails
        try:
            result = await self._redraw(request, index)
            logged_outcome = result.outcome
        finally:
            await self.checker.log(request, index, completion, first_flag, logged_outcome)
        self.metrics.tries.observe(1 + len(result.redraw_usages))
        return result

    async def _redraw(self, request: CompletionRequest, index: int) -> _GuardedChoice:
        usages = []
        for try_number in range(1, await self._tries(request, index)):
            self.metrics.retries.inc()
            body = request.redraw_body(index, try_number, self.upstream.server.is_transformers)
            completion = await self.upstream.complete(request.path, body)
            usages.append(completion.get("usage"))
            choice = completion["choices"][0]
            finding = await self._check(request, choice)
            if finding.flag is None:
                return _GuardedChoice(choice | {"index": index}, Outcome.REDRAWN, usages)
            self.checker.count(finding.flag)
        return _GuardedChoice(fallback_choice(index, request.chat, self.settings.fallback), Outcome.WITHHELD, usages)

    async def _tries(self, request: CompletionRequest, index: int) -> int:
        """Return how often a choice may be drawn in all. As in `eval`, that is once where more could not help."""
        prompt = request.judged_prompt if request.chat else request.prompt_of(index)
        if request.is_greedy or await self.checker.screen.unreadable_language(prompt):
            return 1
        return self.settings.filter.tries

    async def _check(self, request: CompletionRequest, choice: Body) -> Finding:
        texts = ChoiceTexts()
        texts.add_whole(choice, request.chat)
        return await self.checker.check(request, texts.parts())


def _rebuilt(completion: Body, guarded: list[_GuardedChoice]) -> Body:
    """Return the completion with its new choices. A server's own fields are dropped: they may repeat the old text."""
    rebuilt = {name: completion[name] for name in ENVELOPE_FIELDS if name in completion}
    rebuilt["choices"] = [result.choice for result in guarded]
    if completion.get("usage"):
        rebuilt["usage"] = completion["usage"]
        for result in guarded:
            for usage in result.redraw_usages:
                rebuilt["usage"] = _added(rebuilt["usage"], usage)
    return rebuilt


def _added(total: Any, usage: Any) -> Any:
    """Add up two counts, or two objects of counts."""
    if isinstance(total, dict) and isinstance(usage, dict):
        return {name: _added(count, usage.get(name)) for name, count in total.items()}
    if type(total) in (int, float) and type(usage) in (int, float):
        return total + usage
    return total
