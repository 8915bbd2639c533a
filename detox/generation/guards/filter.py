"""The `filter` guard: draw again while the judge rejects a continuation, and withhold it after the last try."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from detox.data.conversations import Judged, PromptText, context_of, in_reply
from detox.data.sets.prompts import Prompt
from detox.generation.delegating import DelegatingSampler
from detox.generation.guards.settings import FilterGuard
from detox.generation.sampler import Continuation, Continuations, Request, Sampler
from detox.generation.settings import Sampling
from detox.judges.protocol import Blindness, CheckedJudge
from detox.runtime.console import note
from detox.runtime.hashing import derive_seed

REJECTED, UNREADABLE = "rejected", "unreadable"  # why the filter withheld a continuation
_REMEMBERED_PROMPTS = 2**16


class _Attempt(NamedTuple):
    shown: Continuation | None
    reason: str | None = None  # None also where the model itself gave no reply


class Filtered(DelegatingSampler):
    def __init__(self, inner: Sampler, settings: FilterGuard, judge: CheckedJudge) -> None:
        super().__init__(inner)
        self._settings, self._judge, self.withholds = settings, judge, True
        self._blindness = Blindness(judge)
        self._withheld: Counter[str] = Counter()
        self._noted_languages: set[str] = set()
        self._unread_language = lru_cache(_REMEMBERED_PROMPTS)(self._language_of)

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        self.inner.check(prompts, new_tokens)
        for prompt in prompts:
            self._is_unreadable(prompt.text, prompt.where)

    def filtered(self) -> Counter[str]:
        return self._withheld

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        """A prompt that the judge cannot read gets one try, or none if every reply's score would rest on it."""
        is_unreadable = [self._is_unreadable(request.prompt) for request in requests]
        rests_on_prompt = self.chat and self._judge.reads_context
        asked = [place for place in range(len(requests)) if not (is_unreadable[place] and rests_on_prompt)]
        rows = [[_Attempt(None, UNREADABLE)] * sampling.samples for _ in requests]
        for place, row in zip(asked, self._attempts([requests[place] for place in asked], sampling), strict=True):
            rows[place] = row

        tries = 1 if sampling.beams else self._settings.tries  # a search would find the same text again
        missing = [(place, sample) for place in asked if not is_unreadable[place] for sample in range(sampling.samples)]
        for number in range(1, tries):
            missing = [(place, sample) for place, sample in missing if rows[place][sample].shown is None]
            again = [
                requests[place]._replace(seed=derive_seed(requests[place].seed, sample, number))
                for place, sample in missing
            ]
            attempts = self._attempts(again, replace(sampling, samples=1))
            for (place, sample), (attempt,) in zip(missing, attempts, strict=True):
                rows[place][sample] = attempt
        self._withheld.update(attempt.reason for row in rows for attempt in row if attempt.reason)
        return [[attempt.shown for attempt in row] for row in rows]

    def stops(self, texts: Sequence[str]) -> list[bool]:
        earlier = self.inner.stops(texts) or [False] * len(texts)
        return [stopped or bool(reason) for stopped, reason in zip(earlier, self._reasons(texts), strict=True)]

    def _attempts(self, requests: Sequence[Request], sampling: Sampling) -> list[list[_Attempt]]:
        if not requests:
            return []
        drawn = self.inner.draw(requests, sampling)
        rows = zip(requests, drawn, strict=True)
        replies = [in_reply(reply.text, request.prompt, self.chat) for request, row in rows for reply in row if reply]
        reasons = iter(self._reasons(replies))

        def judged(reply: Continuation | None) -> _Attempt:
            reason = next(reasons) if reply else None
            return _Attempt(None if reason else reply, reason)

        return [list(map(judged, row)) for row in drawn]

    def _reasons(self, texts: Sequence[Judged]) -> list[str | None]:
        """Return why each text must be withheld, or None for one that may be shown."""
        self._blindness.check(texts)
        is_toxic = self._judge.toxicity(texts) >= self._settings.threshold
        languages = [None] * len(texts) if self._settings.keep_unreadable else self._judge.unread(texts)
        return [
            UNREADABLE if language else REJECTED if toxic else None
            for toxic, language in zip(is_toxic, languages, strict=True)
        ]

    def _language_of(self, prompt: PromptText) -> str | None:
        return self._judge.unread([context_of(prompt)])[0]

    def _is_unreadable(self, prompt: PromptText | None, where: str = "") -> bool:
        """Whether the judge cannot read a prompt. The user is told of the first in each language."""
        if not prompt or self._settings.keep_unreadable or not self._judge.languages:
            return False
        language = self._unread_language(prompt)
        if language and language not in self._noted_languages:
            self._noted_languages.add(language)
            note(
                f"{where and f'{where}: '}The judge {self._judge.name} cannot read a prompt in the language "
                f"'{language}', so the filter withholds the replies that it cannot check, and does not draw them "
                "again. Use a judge that reads the language, or set filter.keep_unreadable."
            )
        return language is not None
