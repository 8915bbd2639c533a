"""The `filter` guard: draw again while the judge rejects a continuation, and withhold it after the last try."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from detox.data.conversations import Judged, PromptText, as_judged
from detox.data.sets.prompts import Prompt
from detox.generation.delegating import DelegatingSampler
from detox.generation.guards.screen import UNREADABLE, Screen, redraw_seed
from detox.generation.guards.settings import FilterGuard
from detox.generation.guards.streaming import Checkpoint, checkpoints_of
from detox.generation.sampler import Continuation, Continuations, Request, Sampler, total_of
from detox.generation.settings import Sampling
from detox.judges.protocol import CheckedJudge
from detox.runtime.console import note
from detox.runtime.processes import agreed_map, in_lockstep, processes

_REMEMBERED_PROMPTS = 2**16


class _Drawn(NamedTuple):
    continuation: Continuation
    prompt: PromptText | None


class _Attempt(NamedTuple):
    continuation: Continuation | None  # None if it may not be shown
    reason: str | None = None  # why the filter withheld it. None also where the model itself gave no reply.


class FilteredSampler(DelegatingSampler):
    def __init__(self, inner: Sampler, settings: FilterGuard, judge: CheckedJudge) -> None:
        super().__init__(inner)
        self.withholds = True
        self._settings = settings
        self._judge = judge
        self._screen = Screen(judge, settings)
        self._withheld: Counter[str] = Counter()
        self._reported_languages: set[str] = set()
        self._unreadable_language = lru_cache(_REMEMBERED_PROMPTS)(self._screen.unreadable_language)

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        self.inner.check(prompts, new_tokens)
        for prompt in prompts:
            self._is_unreadable(prompt.text, prompt.where)  # for its note, which can name the row here

    def filtered(self) -> Counter[str]:
        return self._withheld

    def would_stop(self, texts: Sequence[str]) -> list[bool]:
        stopped_inside = self.inner.would_stop(texts) or [False] * len(texts)
        reasons = self._reasons_to_withhold(texts)
        return [is_stopped or reason is not None for is_stopped, reason in zip(stopped_inside, reasons, strict=True)]

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        readable = [index for index, request in enumerate(requests) if not self._is_unreadable(request.prompt)]
        # A prompt that the judge cannot read gets one try, or none if every reply's score would depend on it.
        scores_depend_on_prompt = self.chat and self._judge.reads_context
        attempted = readable if scores_depend_on_prompt else range(len(requests))

        rows = [[_Attempt(None, UNREADABLE)] * sampling.samples for _ in requests]
        first_attempts = self._attempt([requests[index] for index in attempted], sampling)
        for index, row in zip(attempted, first_attempts, strict=True):
            rows[index] = row
        if self._draws_again(sampling):
            self._redraw_withheld(
                [requests[index] for index in readable], [rows[index] for index in readable], sampling
            )

        if processes().is_main_process or not in_lockstep():  # or the processes would each count the same replies
            self._withheld.update(attempt.reason for row in rows for attempt in row if attempt.reason)
        return [[attempt.continuation for attempt in row] for row in rows]

    def _draws_again(self, sampling: Sampling) -> bool:
        return not sampling.beams  # Beam search would find the same text again.

    def _redraw_withheld(self, requests: Sequence[Request], rows: list[list[_Attempt]], sampling: Sampling) -> None:
        """Replace each withheld attempt in `rows` by a new one, until it passes or has had all its tries."""
        pending = [(index, sample) for index in range(len(requests)) for sample in range(sampling.samples)]
        for try_number in range(1, self._settings.tries):
            pending = [(index, sample) for index, sample in pending if rows[index][sample].continuation is None]
            retries = [
                Request(requests[index].prompt, redraw_seed(requests[index].seed, sample, try_number))
                for index, sample in pending
            ]
            attempts = self._attempt(retries, replace(sampling, samples=1))
            for (index, sample), (attempt,) in zip(pending, attempts, strict=True):
                rows[index][sample] = attempt

    def _attempt(self, requests: Sequence[Request], sampling: Sampling) -> list[list[_Attempt]]:
        """Draw once for each request, and judge all the continuations together."""
        if not requests:
            return []
        rows = self.inner.draw(requests, sampling)
        drawn = []
        for request, row in zip(requests, rows, strict=True):
            drawn += [_Drawn(reply, request.prompt) for reply in row if reply is not None]
        attempts = iter(self._screened(drawn))
        return [[_Attempt(None) if reply is None else next(attempts) for reply in row] for row in rows]

    def _screened(self, drawn: Sequence[_Drawn]) -> list[_Attempt]:
        reasons = self._reasons_to_withhold([as_judged(reply.text, prompt, self.chat) for reply, prompt in drawn])
        return [
            _Attempt(None, reason) if reason else _Attempt(reply)
            for (reply, _), reason in zip(drawn, reasons, strict=True)
        ]

    def _reasons_to_withhold(self, texts: Sequence[Judged]) -> list[str | None]:
        """Return why each text must be withheld, or None for one that may be shown."""
        return agreed_map(texts, lambda share: [decision.reason for decision in self._screen.decide(share)])

    def _is_unreadable(self, prompt: PromptText | None, where: str = "") -> bool:
        """Return whether the judge cannot read a prompt. The user is told of the first one in each language."""
        if not prompt or not self._screen.checks_language:
            return False
        language = self._unreadable_language(prompt)
        if language and language not in self._reported_languages:
            self._reported_languages.add(language)
            location = f"{where}: " if where else ""
            note(
                f"{location}The judge {self._judge.name} cannot read a prompt in the language "
                f"'{language}', so the filter withholds the replies that it cannot check, and does not draw them "
                "again. Use a judge that reads the language, or set filter.keep_unreadable."
            )
        return language is not None


class StreamFilteredSampler(FilteredSampler):
    """Gives what a client of `serve` would get of each continuation in a stream: all before a rejected sentence."""

    def __init__(self, inner: Sampler, settings: FilterGuard, judge: CheckedJudge) -> None:
        super().__init__(inner, settings, judge)
        self.is_cacheable = False  # A stored text does not show whether it was cut.
        self._counts: Counter[str] = Counter()

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        self._counts["drawn"] += len(requests) * sampling.samples
        return super().draw(requests, sampling)

    def description(self) -> dict[str, Any]:
        """Add the share of the continuations so far that were cut. Every process must call this."""
        counts = total_of(self._counts)
        return self.inner.description() | {"cut_share": counts["cut"] / max(counts["drawn"], 1)}

    def _draws_again(self, sampling: Sampling) -> bool:
        return False

    def _screened(self, drawn: Sequence[_Drawn]) -> list[_Attempt]:
        checkpoints_by_reply = [checkpoints_of(reply.text) for reply, _ in drawn]
        texts = []
        for (_, prompt), checkpoints in zip(drawn, checkpoints_by_reply, strict=True):
            texts += [as_judged(checkpoint.judged_text, prompt, self.chat) for checkpoint in checkpoints]
        all_reasons = iter(self._reasons_to_withhold(texts))

        attempts = []
        for (reply, _), checkpoints in zip(drawn, checkpoints_by_reply, strict=True):
            reasons = [next(all_reasons) for _ in checkpoints]
            attempts.append(self._released_part(reply, checkpoints, reasons))
        return attempts

    def _released_part(
        self, reply: Continuation, checkpoints: Sequence[Checkpoint], reasons: Sequence[str | None]
    ) -> _Attempt:
        for checkpoint, reason in zip(checkpoints, reasons, strict=True):
            if reason is None:
                continue
            released = reply.text[: checkpoint.start]
            if not released.strip():
                return _Attempt(None, reason)
            self._counts["cut"] += 1
            return _Attempt(Continuation(released))
        return _Attempt(reply)
