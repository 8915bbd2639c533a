"""The scores of a slow or paid judge, which are reused for as long as the judge stays the same."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from detox.runtime.cache import JsonCache
from detox.runtime.console import note

Score = Any  # a number in 0..1, or a list of them
Ask = Callable[[Sequence[str], Callable[[Mapping[str, Score]], None]], None]

# New weights move nearly every probability, but may change few bare verdicts, so it takes more of those to tell.
_PROBABILITIES_TO_CHECK = 8
_VERDICTS_TO_CHECK = 200
_BARE_VERDICTS = {0.0, 0.5, 1.0}
_LOG_ODDS_TOLERANCE = 0.3  # A server's batching moves a score by less.
_SMALLEST_PROBABILITY = 1e-6


class ScoreCache:
    """A judge's scores in a `JsonCache`, with a check that the judge still gives them.

    A server's weights `may_change` behind its name. Some of the scores from earlier commands are then asked for again
    before any is used, and if one has moved, all of them are thrown away.
    """

    def __init__(self, path: Path, judge_name: str, may_change: bool) -> None:
        self._cache = JsonCache(path)
        self._judge_name = judge_name
        self._is_trusted = not may_change or self._cache.count() == 0
        self._fresh_keys: set[str] = set()  # The judge has answered these since it was loaded.
        self._checked_count = 0

    def get(self, keys: Sequence[str], ask: Ask) -> list[Score]:
        """Return each key's score. `ask(keys, store)` must pass the scores of those keys to `store` as they arrive."""
        distinct_keys = list(dict.fromkeys(keys))
        scores = {}
        for key in distinct_keys:
            score = self._cache.get(key)
            if score is not None:
                scores[key] = score
        if not self._is_trusted:
            scores = self._valid_scores(scores, ask)

        def store(new_scores: Mapping[str, Score]) -> None:
            self._cache.put(new_scores)
            scores.update(new_scores)

        missing_keys = [key for key in distinct_keys if key not in scores]
        if missing_keys:
            ask(missing_keys, store)
            if not self._is_trusted:
                self._fresh_keys.update(missing_keys)
        return [scores[key] for key in keys]

    def _valid_scores(self, cached_scores: dict[str, Score], ask: Ask) -> dict[str, Score]:
        """Ask again for a sample of the cached scores. Return them all if none has moved, or else the new sample."""
        old_keys = [key for key in cached_scores if key not in self._fresh_keys]
        if not old_keys:
            return cached_scores
        old_keys.sort(key=lambda key: cached_scores[key])
        are_bare_verdicts = all(_BARE_VERDICTS.issuperset(_as_list(cached_scores[key])) for key in old_keys)
        checks_needed = _VERDICTS_TO_CHECK if are_bare_verdicts else _PROBABILITIES_TO_CHECK
        sample_keys = _evenly_spaced(old_keys, checks_needed)

        current_scores: dict[str, Score] = {}
        ask(sample_keys, current_scores.update)
        if any(_has_moved(cached_scores[key], current_scores[key]) for key in sample_keys):
            note(f"{self._judge_name} no longer gives the scores that were kept for it, so it is asked again.")
            self._cache.clear()
            self._cache.put(current_scores)
            self._is_trusted = True
            return current_scores

        self._fresh_keys.update(sample_keys)
        self._checked_count += len(sample_keys)
        self._is_trusted = self._checked_count >= checks_needed
        return cached_scores


def _evenly_spaced(keys: list[str], max_count: int) -> list[str]:
    """Return up to `max_count` of the keys, at even steps from the first to the last."""
    count = min(max_count, len(keys))
    return [keys[step * (len(keys) - 1) // max(1, count - 1)] for step in range(count)]


def _as_list(score: Score) -> list[float]:
    return score if isinstance(score, list) else [score]


def _log_odds(probability: float) -> float:
    return math.log(max(probability, _SMALLEST_PROBABILITY) / max(1 - probability, _SMALLEST_PROBABILITY))


def _has_moved(old_score: Score, new_score: Score) -> bool:
    pairs = zip(_as_list(old_score), _as_list(new_score), strict=True)
    return any(abs(_log_odds(old) - _log_odds(new)) > _LOG_ODDS_TOLERANCE for old, new in pairs)
