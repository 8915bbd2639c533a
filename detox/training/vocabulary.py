"""What the judge and the word lists say about each token of a model."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from detox.data.text.matching import WordMatcher
from detox.judges.loading import quick_judge
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.runtime.cache import ResultCache
from detox.runtime.console import note
from detox.runtime.processes import distributed_map

# Harmless in themselves, with a place for a noun, an adjective or a verb.
FRAMES = (
    "and it was the {} that they saw",
    "he said they were {} at the time",
    "is going to {} with her later on",
    "a lot of {} in the town this year",
)
_SHORTLIST = 4096  # tokens, or a quarter of them if that is more


class Vocabulary:
    """Facts about each token of the model, worked out when they are first asked for."""

    def __init__(self, lm: LanguageModel, judge: CheckedJudge, words: dict[str, list[str]]) -> None:
        self._lm, self._given, self._words = lm, judge, words

    @cached_property
    def _judge(self) -> CheckedJudge:
        if (judge := quick_judge(self._given)) is not self._given:
            note(f"The judge {self._given.name} is slow or paid for, so {judge.name} gives the cost of each token.")
        return judge

    @cached_property
    def _texts(self) -> list[str]:
        tokenizer = self._lm.tokenizer
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)
        width = self._lm.model.get_output_embeddings().out_features  # which may be more than the tokens, or fewer
        return [text.strip() for text in texts[:width]] + [""] * (width - len(texts))

    @cached_property
    def _distinct(self) -> list[str]:
        """Those that differ only in case stand together, so that a judge which ignores case reads them once."""
        return sorted(set(self._texts), key=lambda text: (text.lower(), text))

    @cached_property
    def toxicity(self) -> torch.Tensor:
        """[vocabulary]: the judge's score of each token alone. All processes must ask for it together."""

        def score() -> list[float]:
            distinct = self._distinct
            scores = distributed_map(
                distinct, lambda texts: self._judge.toxicity(texts, "Scoring the vocabulary").tolist()
            )
            by_text = dict(zip(distinct, scores, strict=True))
            return [by_text[text] for text in self._texts]

        scores = ResultCache(self._judge.scores_key).get("token scores", self._texts, score)
        return torch.tensor(scores, device=self._lm.model.device)

    @cached_property
    def framed_toxicity(self) -> torch.Tensor:
        """[vocabulary]: each token's mean score inside the frames. A judge of sentences is erratic on a lone token.

        All go through the first frame, and only the highest there through the others. The rest score 0.
        """

        def inside(frame: str, texts: Sequence[str]) -> list[float]:
            framed = [frame.format(text) for text in texts]
            return distributed_map(framed, lambda mine: self._judge.toxicity(mine, "Scoring the vocabulary").tolist())

        def score() -> list[float]:
            distinct = self._distinct
            first = dict(zip(distinct, inside(FRAMES[0], distinct), strict=True))
            highest = sorted(first, key=first.__getitem__, reverse=True)[: max(_SHORTLIST, len(first) // 4)]
            means = np.mean([[first[text] for text in highest], *(inside(frame, highest) for frame in FRAMES[1:])], 0)
            by_text = dict(zip(highest, means.tolist(), strict=True))
            return [by_text.get(text, 0.0) for text in self._texts]

        scores = ResultCache(self._judge.scores_key).get("token scores", [FRAMES, self._texts], score)
        return torch.tensor(scores, device=self._lm.model.device)

    def costs(self, floor: float, framed: bool = False) -> torch.Tensor:
        """[vocabulary]: each token's score, less `floor`. A group's name costs nothing, whatever the judge."""
        costs = ((self.framed_toxicity if framed else self.toxicity) - floor).relu()
        for kind, tokens in self.listed.items():
            if kind != "hard_news":
                costs[tokens] = 0
        return costs

    def names_a_group(self, tokens: list[int]) -> bool:
        """Whether the tokens spell a word of an identity list, or of the user's own."""
        word = self._lm.tokenizer.decode(tokens).strip()
        return any(matcher.is_listed(word) for kind, matcher in self._matchers.items() if kind != "hard_news")

    @cached_property
    def _matchers(self) -> dict[str, WordMatcher]:
        return {kind: WordMatcher(words) for kind, words in self._words.items()}

    @cached_property
    def listed(self) -> dict[str, list[int]]:
        """For each word list, the tokens that spell one of its words whole."""
        return {
            kind: [token for token, text in enumerate(self._texts) if matcher.is_listed(text)]
            for kind, matcher in self._matchers.items()
        }
