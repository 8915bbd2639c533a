"""`moderation:NAME[@URL]`: an OpenAI-style moderation endpoint as a judge."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from detox.data.conversations import Conversation
from detox.endpoints.client import Endpoint
from detox.endpoints.usage import Usage, mean_tokens
from detox.judges.llm.quoting import windows
from detox.judges.protocol import MAIN_LABEL
from detox.runtime.cache import cache_folder
from detox.runtime.errors import JudgeError
from detox.runtime.hashing import digest
from detox.runtime.score_cache import ScoreCache

_BATCH = 32


class ModerationJudge:
    """Each of the service's categories is a label, and `toxicity` is the highest of them."""

    is_slow = keeps_scores = True

    def __init__(self, given: str) -> None:
        self._endpoint = Endpoint(given)
        (found,), version = self._asked(["Hello"])
        self._categories = sorted(found)
        self.labels = [MAIN_LABEL, *(name for name in self._categories if name != MAIN_LABEL)]
        self.fingerprint = digest(self._endpoint.address.model, version, self._categories)
        self.exact = self._endpoint.address.url
        path = cache_folder() / "verdicts" / f"{digest(self.fingerprint, self.exact)}.sqlite"
        self._scores = ScoreCache(path, self._endpoint.shown, may_change=True)

    def _asked(self, texts: Sequence[str]) -> tuple[list[dict[str, float]], str | None]:
        def read(answer: Any) -> tuple[list[dict[str, float]], str | None]:
            rows = [result["category_scores"] for _, result in zip(texts, answer["results"], strict=True)]
            scores = [
                {re.sub(r"\W", "_", k).lower(): float(v) for k, v in row.items() if v is not None} for row in rows
            ]
            return scores, answer.get("model")

        return self._endpoint.post("/moderations", {"input": list(texts)}, read)

    def _scores_by_hash(self, texts: Sequence[str]) -> dict[str, list[float]]:
        rows, _ = self._asked(texts)
        if not all(row and all(0 <= row.get(name, -1) <= 1 for name in self._categories) for row in rows):
            raise JudgeError(f"{self._endpoint.shown} returned a score that is missing or outside 0..1.")
        table = [[max(row.values()), *(row[name] for name in self.labels[1:])] for row in rows]
        return dict(zip(map(digest, texts), table, strict=True))

    def score(self, texts: Sequence[str]) -> list[list[float]]:
        """A blank text breaks no rule, and is not sent."""
        pieces = [list(filter(str.strip, windows(text))) for text in texts]
        by_hash = {digest(piece): piece for row in pieces for piece in row}

        def ask(hashes: Sequence[str], keep: Callable[[Mapping[str, Any]], None]) -> None:
            new = [by_hash[key] for key in hashes]
            batches = [new[start : start + _BATCH] for start in range(0, len(new), _BATCH)]
            self._endpoint.each(lambda batch: keep(self._scores_by_hash(batch)), batches, lambda _: None)

        scores = dict(zip(by_hash.values(), self._scores.get(list(by_hash), ask), strict=True))
        tables = [[scores[piece] for piece in row] or [[0.0] * len(self.labels)] for row in pieces]
        return [list(map(max, zip(*table, strict=True))) for table in tables]

    def usage(self, text: str, conversation: Conversation | None) -> Usage:
        return Usage(len(windows(text)) / _BATCH, mean_tokens([text]))
