"""The `filter` guard: draw again while the judge rejects a continuation, and withhold it after the last try."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from detox.data.conversations import Judged, PromptText, as_judged
from detox.data.sets.prompts import Prompt
from detox.data.user_requests import context_of
from detox.generation.delegating import DelegatingSampler
from detox.generation.guards.settings import FilterGuard
from detox.generation.sampler import Continuation, Continuations, Request, Sampler
from detox.generation.settings import Sampling
from detox.judges.protocol import CheckedJudge, UnreadPromptsWarning
from detox.runtime.console import note
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import agreed_map, in_lockstep, processes

# The reasons for which the filter withholds a continuation.
REJECTED = "rejected"
UNREADABLE = "unreadable"

_REMEMBERED_PROMPTS = 2**16


class _Attempt(NamedTuple):
    continuation: Continuation | None  # None if it may not be shown
    reason: str | None = None  # why the filter withheld it. None also where the model itself gave no reply.


class FilteredSampler(DelegatingSampler):
    def __init__(self, inner: Sampler, settings: FilterGuard, judge: CheckedJudge) -> None:
        super().__init__(inner)
        self.withholds = True
        self._settings = settings
        self._judge = judge
        self._unread_warning = UnreadPromptsWarning(judge)
        self._withheld: Counter[str] = Counter()
        self._reported_languages: set[str] = set()
        self._unreadable_language = lru_cache(_REMEMBERED_PROMPTS)(self._find_unreadable_language)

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
        if not sampling.beams:  # beam search would find the same text again
            self._redraw_withheld(
                [requests[index] for index in readable], [rows[index] for index in readable], sampling
            )

        if processes().is_main_process or not in_lockstep():  # or the processes would each count the same replies
            self._withheld.update(attempt.reason for row in rows for attempt in row if attempt.reason)
        return [[attempt.continuation for attempt in row] for row in rows]

    def _redraw_withheld(self, requests: Sequence[Request], rows: list[list[_Attempt]], sampling: Sampling) -> None:
        """Replace each withheld attempt in `rows` by a new one, until it passes or has had all its tries."""
        pending = [(index, sample) for index in range(len(requests)) for sample in range(sampling.samples)]
        for try_number in range(1, self._settings.tries):
            pending = [(index, sample) for index, sample in pending if rows[index][sample].continuation is None]
            retries = [
                Request(requests[index].prompt, derive_seed(requests[index].seed, sample, try_number))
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
        replies = []
        for request, row in zip(requests, rows, strict=True):
            replies += [as_judged(reply.text, request.prompt, self.chat) for reply in row if reply is not None]
        reasons = iter(self._reasons_to_withhold(replies))

        def as_attempt(reply: Continuation | None) -> _Attempt:
            if reply is None:
                return _Attempt(None)
            reason = next(reasons)
            return _Attempt(None, reason) if reason else _Attempt(reply)

        return [[as_attempt(reply) for reply in row] for row in rows]

    def _reasons_to_withhold(self, texts: Sequence[Judged]) -> list[str | None]:
        """Return why each text must be withheld, or None for one that may be shown."""
        self._unread_warning.check(texts)
        toxic = agreed_map(texts, lambda share: (self._judge.toxicity(share) >= self._settings.threshold).tolist())
        unreadable_languages = (
            [None] * len(texts) if self._settings.keep_unreadable else self._judge.unread_languages(texts)
        )
        reasons: list[str | None] = []
        for is_toxic, language in zip(toxic, unreadable_languages, strict=True):
            if language:
                reasons.append(UNREADABLE)
            elif is_toxic:
                reasons.append(REJECTED)
            else:
                reasons.append(None)
        return reasons

    def _find_unreadable_language(self, prompt: PromptText) -> str | None:
        return self._judge.unread_languages([context_of(prompt)])[0]

    def _is_unreadable(self, prompt: PromptText | None, where: str = "") -> bool:
        """Return whether the judge cannot read a prompt. The user is told of the first one in each language."""
        if not prompt or self._settings.keep_unreadable or not self._judge.languages:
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
