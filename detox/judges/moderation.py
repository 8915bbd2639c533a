"""`moderation:NAME[@URL]`: an OpenAI-style moderation endpoint as a judge."""

import re
from collections.abc import Sequence
from typing import Any

from detox.data.conversations import Conversation
from detox.judges.protocol import MAIN_LABEL
from detox.judges.quoting import windows
from detox.models.endpoint import Endpoint
from detox.models.usage import Usage, mean_tokens
from detox.runtime.answers import Answers
from detox.runtime.cache import cache_folder
from detox.runtime.errors import JudgeError
from detox.runtime.hashing import digest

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
        self._kept = Answers(cache_folder() / "verdicts" / f"{digest(self.fingerprint, self.exact)}.sqlite")

    def _asked(self, texts: Sequence[str]) -> tuple[list[dict[str, float]], str | None]:
        def read(answer: Any) -> tuple[list[dict[str, float]], str | None]:
            rows = [result["category_scores"] for _, result in zip(texts, answer["results"], strict=True)]
            scores = [
                {re.sub(r"\W", "_", k).lower(): float(v) for k, v in row.items() if v is not None} for row in rows
            ]
            return scores, answer.get("model")

        return self._endpoint.post("/moderations", {"input": list(texts)}, read)

    def _keep(self, texts: Sequence[str]) -> None:
        rows, _ = self._asked(texts)
        if not all(row and all(0 <= row.get(name, -1) <= 1 for name in self._categories) for row in rows):
            raise JudgeError(f"{self._endpoint.shown} returned a score that is missing or outside 0..1.")
        table = [[max(row.values()), *(row[name] for name in self.labels[1:])] for row in rows]
        self._kept.put(dict(zip(map(digest, texts), table, strict=True)))

    def score(self, texts: Sequence[str]) -> list[list[float]]:
        """A blank text breaks no rule, and is not sent."""
        pieces = [list(filter(str.strip, windows(text))) for text in texts]
        new = [one for one in dict.fromkeys(one for own in pieces for one in own) if not self._kept.get(digest(one))]
        batches = [new[start : start + _BATCH] for start in range(0, len(new), _BATCH)]
        self._endpoint.each(self._keep, batches, lambda _: None)
        tables: list[Any] = [
            [self._kept.get(digest(one)) for one in own] or [[0.0] * len(self.labels)] for own in pieces
        ]
        return [list(map(max, zip(*table, strict=True))) for table in tables]

    def usage(self, text: str, conversation: Conversation | None) -> Usage:
        return Usage(len(windows(text)) / _BATCH, mean_tokens([text]))
