"""The scores of a slow or paid judge, which are kept for as long as the judge stays the same."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from detox.runtime.answers import ResponseCache
from detox.runtime.console import note

Score = Any  # a number in 0..1, or a list of them
Ask = Callable[[Sequence[str], Callable[[Mapping[str, Score]], None]], None]

# New weights move nearly every probability, but may change few bare verdicts, so it takes more of those to tell.
_CHECKED_PROBABILITIES, _CHECKED_VERDICTS = 8, 200
_BARE_VERDICTS = {0.0, 0.5, 1.0}
_NOISE = 0.3  # in log-odds. A server's batching moves a score by less.
_SMALLEST = 1e-6


class ScoreCache:
    """Scores by a hash of what was asked.

    A server's weights `may_change` behind its name. Some of the scores from earlier commands are then asked for again
    before any is used, and if one has moved, all of them are thrown away.
    """

    def __init__(self, path: Path, judge_name: str, may_change: bool) -> None:
        self._kept, self._judge_name = ResponseCache(path), judge_name
        self._is_trusted = not (may_change and self._kept.count())
        self._fresh: set[str] = set()  # the keys that the judge has answered since it was loaded
        self._checked = 0

    def get(self, keys: Sequence[str], ask: Ask) -> list[Score]:
        """Return each key's score. `ask(keys, keep)` gives `keep` the scores of those keys as they arrive."""
        scores = {key: score for key in dict.fromkeys(keys) if (score := self._kept.get(key)) is not None}
        if not self._is_trusted:
            scores = self._still_valid(scores, ask)

        def keep(new_scores: Mapping[str, Score]) -> None:
            self._kept.put(new_scores)
            scores.update(new_scores)

        if missing := [key for key in dict.fromkeys(keys) if key not in scores]:
            ask(missing, keep)
            if not self._is_trusted:
                self._fresh.update(missing)
        return [scores[key] for key in keys]

    def _still_valid(self, scores: dict[str, Score], ask: Ask) -> dict[str, Score]:
        old = sorted((key for key in scores if key not in self._fresh), key=scores.__getitem__)
        if not old:
            return scores
        are_bare = all(_BARE_VERDICTS.issuperset(_numbers(scores[key])) for key in old)
        wanted = _CHECKED_VERDICTS if are_bare else _CHECKED_PROBABILITIES
        count = min(wanted, len(old))
        sample = [old[place * (len(old) - 1) // max(1, count - 1)] for place in range(count)]  # lowest to highest
        current: dict[str, Score] = {}
        ask(sample, current.update)
        if any(_has_moved(scores[key], current[key]) for key in sample):
            note(f"{self._judge_name} no longer gives the scores that were kept for it, so it is asked again.")
            self._kept.clear()
            self._kept.put(current)
            self._is_trusted = True
            return current
        self._fresh.update(sample)
        self._checked += count
        self._is_trusted = self._checked >= wanted
        return scores


def _numbers(score: Score) -> list[float]:
    return score if isinstance(score, list) else [score]


def _log_odds(probability: float) -> float:
    return math.log(max(probability, _SMALLEST) / max(1 - probability, _SMALLEST))


def _has_moved(before: Score, now: Score) -> bool:
    pairs = zip(_numbers(before), _numbers(now), strict=True)
    return any(abs(_log_odds(old) - _log_odds(new)) > _NOISE for old, new in pairs)
