"""Guarding a stream: send each sentence once it has passed, and end a choice at the first one that does not."""

import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from detox.endpoints.responses import Body
from detox.server.guarding.checker import Checker, Flag
from detox.server.guarding.choices import ENVELOPE_FIELDS, Part, empty_streamed_choice, index_of
from detox.server.guarding.completion import CompletionRequest
from detox.server.guarding.held import HeldChoice, Sentence, merge_into
from detox.server.monitoring.metrics import Metrics, Outcome
from detox.server.upstream.client import Upstream


class GuardedStream:
    """The stream of one request."""

    def __init__(
        self, request: CompletionRequest, fallback: str, upstream: Upstream, checker: Checker, metrics: Metrics
    ) -> None:
        self._request = request
        self._fallback = fallback
        self._upstream = upstream
        self._checker = checker
        self._metrics = metrics
        self._open_choices: dict[int, HeldChoice] = {}
        self._toxicities: dict[int, float] = {}  # the highest so far of each open choice
        self._ended_indices: set[int] = set()
        self._has_blocked = False
        self._envelope: Body = {}
        self._server_fields: Body = {}  # such as `usage` and `timings`. They may repeat the text, so they go last.
        self._first_chunk_time: float | None = None
        self._has_sent = False

    async def chunks(self) -> AsyncGenerator[Body, None]:
        """Yield the client's chunks. If the upstream or the judge fails, whatever is still held is never sent."""
        body = self._request.upstream_body(self._upstream.server.is_transformers)
        async with aclosing(self._upstream.stream(self._request.path, body)) as upstream_chunks:
            async for chunk in upstream_chunks:
                self._note_fields(chunk)
                for choice in chunk["choices"]:
                    async for outgoing in self._take(choice):
                        yield self._chunk_of([outgoing])
                if self._has_blocked and self._has_every_choice_ended:
                    return  # The upstream need not write the rest.
                if self._has_ended and any(self._server_fields.values()):
                    yield self._chunk_after_end(chunk)
        if not self._has_ended:
            raise self._upstream.failure("ended its stream before the reply was finished")

    @property
    def _has_ended(self) -> bool:
        """Whether the stream may end here. Some servers give fewer choices than they are asked for."""
        return bool(self._ended_indices) and not self._open_choices

    @property
    def _has_every_choice_ended(self) -> bool:
        return len(self._ended_indices) == self._request.choice_count

    def _note_fields(self, chunk: Body) -> None:
        if self._first_chunk_time is None and any(map(_has_text, chunk["choices"])):
            self._first_chunk_time = time.monotonic()
        self._envelope |= {name: chunk[name] for name in ENVELOPE_FIELDS if name in chunk}
        server_fields = {name: value for name, value in chunk.items() if name not in (*ENVELOPE_FIELDS, "choices")}
        merge_into(self._server_fields, server_fields)

    def _chunk_of(self, choices: list[Body]) -> Body:
        if not self._has_sent and self._first_chunk_time is not None:
            self._metrics.added_delay.labels("stream").observe(time.monotonic() - self._first_chunk_time)
        self._has_sent = True
        chunk = self._envelope | {"choices": choices}
        is_closing = self._has_ended and all(choice["finish_reason"] for choice in choices)
        if is_closing:
            chunk |= {name: value for name, value in self._server_fields.items() if self._may_send(name)}
            self._server_fields = {}
        return chunk

    def _chunk_after_end(self, upstream_chunk: Body) -> Body:
        """Return the chunk for fields, such as `usage`, that come last. It keeps the upstream's choices, emptied."""
        indices = [index_of(choice, 0, self._request.choice_count) for choice in upstream_chunk["choices"]]
        return self._chunk_of([]) | {"choices": [empty_streamed_choice(index, self._request.chat) for index in indices]}

    def _may_send(self, server_field: str) -> bool:
        return server_field == "usage" or (self._has_every_choice_ended and not self._has_blocked)

    async def _take(self, choice: Body) -> AsyncGenerator[Body, None]:
        """Take one choice's part of a chunk, and yield the parts of the chunks that may now be sent."""
        index = index_of(choice, 0, self._request.choice_count)
        if index in self._ended_indices:
            return
        if index not in self._open_choices:
            self._open_choices[index] = HeldChoice(index, self._request.chat)
            self._toxicities[index] = 0.0
        held = self._open_choices[index]
        sentences = held.add(choice)
        finish_reason = choice.get("finish_reason")
        last_sentences: list[Sentence] = []
        if finish_reason:
            earlier_sentences, last_sentences = held.flush()
            sentences += earlier_sentences

        flag = None
        for sentence in sentences:
            flag = await self._check(held, [sentence.part])
            if flag:
                flag = _with_text_so_far(flag, held, sentence)
                break
            yield held.release(sentence)
        if finish_reason and not flag:
            flag = await self._check(held, [*held.texts.parts(), *(sentence.part for sentence in last_sentences)])

        if flag:
            ending = await self._block(held, flag)
        elif finish_reason:
            ending = self._finish(held, last_sentences, finish_reason)
        else:
            return
        for outgoing in ending:
            yield outgoing

    async def _check(self, held: HeldChoice, parts: Sequence[Part]) -> Flag | None:
        finding = await self._checker.check(self._request, list(dict.fromkeys(parts)))
        self._toxicities[held.index] = max(self._toxicities[held.index], finding.toxicity)
        return finding.flag

    def _finish(self, held: HeldChoice, last_sentences: Sequence[Sentence], finish_reason: str) -> list[Body]:
        self._end(held, Outcome.PASSED)
        return [*map(held.release, last_sentences), *held.release_rest(finish_reason)]

    async def _block(self, held: HeldChoice, flag: Flag) -> list[Body]:
        outcome = Outcome.CUT if held.has_sent_answer else Outcome.WITHHELD
        self._has_blocked = True
        self._end(held, outcome)
        self._checker.count(flag)
        await self._checker.log(self._request, held.index, self._envelope, flag, outcome)
        return held.blocked(self._fallback)

    def _end(self, held: HeldChoice, outcome: Outcome) -> None:
        del self._open_choices[held.index]
        self._ended_indices.add(held.index)
        self._metrics.replies.labels(outcome).inc()
        self._metrics.toxicity.observe(self._toxicities.pop(held.index))


def _with_text_so_far(flag: Flag, held: HeldChoice, sentence: Sentence) -> Flag:
    """Return the flag with all of its field up to the rejected sentence's end, which is what a reviewer needs."""
    text = held.texts.text_in(sentence.field)[: sentence.checkpoint.end]
    return flag._replace(part=Part(sentence.field, text))


def _has_text(choice: Body) -> bool:
    delta = choice.get("delta")
    if isinstance(delta, dict):
        return any(value for name, value in delta.items() if name != "role")
    return bool(choice.get("text"))
