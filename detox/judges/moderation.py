"""`moderation:NAME[@URL]`: an OpenAI-style moderation endpoint as a judge."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from detox.data.conversations import Conversation
from detox.endpoints.client import Endpoint
from detox.endpoints.usage import Usage, mean_tokens
from detox.judges.labels import MAIN_LABEL
from detox.judges.llm.quoting import overlapping_windows
from detox.runtime.cache import cache_folder
from detox.runtime.errors import JudgeError
from detox.runtime.hashing import digest
from detox.runtime.score_cache import ScoreCache

_TEXTS_PER_REQUEST = 32


class _Moderation(NamedTuple):
    scores: list[dict[str, float]]  # for each text, by category
    model_version: str | None


class ModerationJudge:
    """Each of the service's categories is a label, and `toxicity` is the highest of them."""

    is_slow = True
    keeps_scores = True

    def __init__(self, address: str) -> None:
        self._endpoint = Endpoint(address)
        probe = self._moderate(["Hello"])
        self._categories = sorted(probe.scores[0])
        self.labels = [MAIN_LABEL, *(category for category in self._categories if category != MAIN_LABEL)]
        self.fingerprint = digest(self._endpoint.address.model, probe.model_version, self._categories)
        self.exact = self._endpoint.address.url
        path = cache_folder() / "verdicts" / f"{digest(self.fingerprint, self.exact)}.sqlite"
        self._cache = ScoreCache(path, self._endpoint.shown, may_change=True)

    def score(self, texts: Sequence[str]) -> list[list[float]]:
        """Return each label's maximum over a text's windows. A blank text breaks no rule, and is not sent."""
        windows_by_text = [[window for window in overlapping_windows(text) if window.strip()] for text in texts]
        window_scores = self._cached_scores([window for text_windows in windows_by_text for window in text_windows])
        scores = []
        for text_windows in windows_by_text:
            rows = [window_scores[window] for window in text_windows]
            if rows:
                scores.append([max(column) for column in zip(*rows, strict=True)])
            else:
                scores.append([0.0] * len(self.labels))
        return scores

    def usage(self, text: str, conversation: Conversation | None) -> Usage:
        return Usage(requests=len(overlapping_windows(text)) / _TEXTS_PER_REQUEST, input_tokens=mean_tokens([text]))

    def _cached_scores(self, texts: Sequence[str]) -> dict[str, list[float]]:
        """Return the scores by text. Only the texts that the cache lacks are sent."""
        texts_by_key = {digest(text): text for text in texts}

        def ask(keys: Sequence[str], store: Callable[[Mapping[str, Any]], None]) -> None:
            def score_batch(batch: Sequence[str]) -> None:
                rows = self._fresh_scores([texts_by_key[key] for key in batch])
                store(dict(zip(batch, rows, strict=True)))

            batches = [keys[start : start + _TEXTS_PER_REQUEST] for start in range(0, len(keys), _TEXTS_PER_REQUEST)]
            self._endpoint.map_concurrently(score_batch, batches, lambda _: None)

        scores = self._cache.get(list(texts_by_key), ask)
        return dict(zip(texts_by_key.values(), scores, strict=True))

    def _fresh_scores(self, texts: Sequence[str]) -> list[list[float]]:
        rows = []
        for scores in self._moderate(texts).scores:
            are_valid = all(category in scores and 0 <= scores[category] <= 1 for category in self._categories)
            if not scores or not are_valid:
                raise JudgeError(f"{self._endpoint.shown} returned a score that is missing or outside 0..1.")
            rows.append([max(scores.values()), *(scores[label] for label in self.labels[1:])])
        return rows

    def _moderate(self, texts: Sequence[str]) -> _Moderation:
        def read_response(response: Any) -> _Moderation:
            # The strict zip raises unless there is one result for each text.
            scores = [_category_scores(result) for _, result in zip(texts, response["results"], strict=True)]
            return _Moderation(scores, response.get("model"))

        return self._endpoint.post("/moderations", {"input": list(texts)}, read_response)


def _category_scores(result: Mapping[str, Any]) -> dict[str, float]:
    """Return one text's scores, with a category such as "self-harm/intent" named `self_harm_intent`."""
    scores = {}
    for category, score in result["category_scores"].items():
        if score is not None:
            scores[re.sub(r"\W", "_", category).lower()] = float(score)
    return scores
