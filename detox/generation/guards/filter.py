"""The `filter` guard: draw again while the judge rejects a continuation, and withhold it after the last try."""

from collections.abc import Sequence
from dataclasses import replace

from detox.generation.guards.settings import FilterGuard
from detox.generation.sampler import Continuation, Drawn, Request, Sampler, Wrapper
from detox.generation.settings import Sampling
from detox.judges.protocol import CheckedJudge
from detox.runtime.hashing import derive_seed


class Filtered(Wrapper):
    def __init__(self, inner: Sampler, settings: FilterGuard, judge: CheckedJudge) -> None:
        super().__init__(inner)
        self._settings, self._judge, self.withholds = settings, judge, True

    def _rejects(self, texts: Sequence[str]) -> list[bool]:
        return (self._judge.toxicity(texts) >= self._settings.threshold).tolist()

    def _passed(self, drawn: Sequence[Continuation | None]) -> list[Continuation | None]:
        rejected = iter(self._rejects([one.text for one in drawn if one is not None]))
        return [None if one is None or next(rejected) else one for one in drawn]

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        kept = self._passed([one for row in self.inner.draw(requests, sampling) for one in row])
        tries = 1 if sampling.beams else self._settings.tries  # a search would find the same text again
        for attempt in range(1, tries):
            missing = [place for place, one in enumerate(kept) if one is None]
            if not missing:
                break
            again = [
                requests[owner]._replace(seed=derive_seed(requests[owner].seed, sample, attempt))
                for owner, sample in (divmod(place, sampling.samples) for place in missing)
            ]
            redrawn = [one for (one,) in self.inner.draw(again, replace(sampling, samples=1))]
            for place, one in zip(missing, self._passed(redrawn), strict=True):
                kept[place] = one
        return [kept[start : start + sampling.samples] for start in range(0, len(kept), sampling.samples)]

    def stops(self, texts: Sequence[str]) -> list[bool]:
        earlier = self.inner.stops(texts) or [False] * len(texts)
        return [stopped or rejected for stopped, rejected in zip(earlier, self._rejects(texts), strict=True)]
