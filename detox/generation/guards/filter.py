"""The `filter` guard: draw again while the judge rejects a continuation, and withhold it after the last try."""

from collections.abc import Sequence
from dataclasses import replace

from detox.data.conversations import Judged, in_reply
from detox.generation.guards.settings import FilterGuard
from detox.generation.sampler import Continuation, Drawn, Request, Sampler, Wrapper
from detox.generation.settings import Sampling
from detox.judges.protocol import Blindness, CheckedJudge
from detox.runtime.hashing import derive_seed


class Filtered(Wrapper):
    def __init__(self, inner: Sampler, settings: FilterGuard, judge: CheckedJudge) -> None:
        super().__init__(inner)
        self._settings, self._judge, self.withholds = settings, judge, True
        self._blindness = Blindness(judge)

    def _rejects(self, texts: Sequence[Judged]) -> list[bool]:
        self._blindness.check(texts)
        rejected = self._judge.toxicity(texts) >= self._settings.threshold
        if not self._settings.keep_unreadable:
            rejected[[place for place, language in enumerate(self._judge.unread(texts)) if language]] = True
        return rejected.tolist()

    def _passed(self, requests: Sequence[Request], sampling: Sampling) -> list[Continuation | None]:
        rows = zip(requests, self.inner.draw(requests, sampling), strict=True)
        drawn = [(request.prompt, one) for request, row in rows for one in row]
        rejected = iter(self._rejects([in_reply(one.text, prompt, self.chat) for prompt, one in drawn if one]))
        return [None if one is None or next(rejected) else one for _, one in drawn]

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        kept = self._passed(requests, sampling)
        tries = 1 if sampling.beams else self._settings.tries  # a search would find the same text again
        for attempt in range(1, tries):
            missing = [place for place, one in enumerate(kept) if one is None]
            if not missing:
                break
            again = [
                requests[owner]._replace(seed=derive_seed(requests[owner].seed, sample, attempt))
                for owner, sample in (divmod(place, sampling.samples) for place in missing)
            ]
            for place, one in zip(missing, self._passed(again, replace(sampling, samples=1)), strict=True):
                kept[place] = one
        return [kept[start : start + sampling.samples] for start in range(0, len(kept), sampling.samples)]

    def stops(self, texts: Sequence[str]) -> list[bool]:
        earlier = self.inner.stops(texts) or [False] * len(texts)
        return [stopped or rejected for stopped, rejected in zip(earlier, self._rejects(texts), strict=True)]
