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

# These phrases are harmless in themselves, and have a place for a noun, an adjective or a verb.
_FRAMES = (
    "and it was the {} that they saw",
    "he said they were {} at the time",
    "is going to {} with her later on",
    "a lot of {} in the town this year",
)
_SHORTLIST = 4096  # This many tokens go through every frame, or a tenth of the vocabulary if that is more.
_NEWS_LIST = "hard_news"  # the one word list that does not name groups of people


class Vocabulary:
    """Facts about each token of the model, which are worked out when they are first asked for."""

    def __init__(self, lm: LanguageModel, judge: CheckedJudge, words: dict[str, list[str]]) -> None:
        self._lm = lm
        self._training_judge = judge
        self._word_lists = words

    @cached_property
    def toxicity(self) -> torch.Tensor:
        """The judge's score of each token alone, of shape [vocabulary]. All processes must ask for it together."""

        def score_tokens() -> list[float]:
            score_by_text = dict(zip(self._distinct_texts, self._score(self._distinct_texts), strict=True))
            return [score_by_text[text] for text in self._token_texts]

        scores = ResultCache(self.judge.scores_key).get("token scores", self._token_texts, score_tokens)
        return torch.tensor(scores, device=self._lm.model.device)

    @cached_property
    def framed_toxicity(self) -> torch.Tensor:
        """Each token's mean score inside harmless phrases, of shape [vocabulary].

        A judge of sentences is erratic on a lone token. All tokens go through the first phrase, and only those that
        score highest there go through the others. The rest score 0.
        """

        def score_in(frame: str, texts: Sequence[str]) -> list[float]:
            return self._score([frame.format(text) for text in texts])

        def score_tokens() -> list[float]:
            first_frame, *other_frames = _FRAMES
            texts = self._distinct_texts
            first_scores = dict(zip(texts, score_in(first_frame, texts), strict=True))
            highest_first = sorted(texts, key=lambda text: first_scores[text], reverse=True)
            shortlist = highest_first[: max(_SHORTLIST, len(texts) // 10)]
            scores_by_frame = [[first_scores[text] for text in shortlist]]
            scores_by_frame += [score_in(frame, shortlist) for frame in other_frames]
            mean_by_text = dict(zip(shortlist, np.mean(scores_by_frame, 0).tolist(), strict=True))
            return [mean_by_text.get(text, 0.0) for text in self._token_texts]

        scores = ResultCache(self.judge.scores_key).get("token scores", [_FRAMES, self._token_texts], score_tokens)
        return torch.tensor(scores, device=self._lm.model.device)

    @cached_property
    def listed(self) -> dict[str, list[int]]:
        """For each word list, the tokens that by themselves spell one of its words."""
        tokens_by_list = {}
        for name, matcher in self._matchers.items():
            tokens_by_list[name] = [token for token, text in enumerate(self._token_texts) if matcher.is_listed(text)]
        return tokens_by_list

    @cached_property
    def group_tokens(self) -> set[int]:
        """The tokens that by themselves spell a word of an identity list, or of a list that the user gave."""
        return {token for name, tokens in self.listed.items() if name != _NEWS_LIST for token in tokens}

    @cached_property
    def group_token_ids(self) -> torch.Tensor:
        """The same tokens, as a tensor on the model's device."""
        return torch.tensor(sorted(self.group_tokens), dtype=torch.long, device=self._lm.model.device)

    def costs(self, floor: float, framed: bool = False) -> torch.Tensor:
        """Return how far each token's score is above `floor`. A group's name costs nothing, whatever the judge says."""
        scores = self.framed_toxicity if framed else self.toxicity
        costs = (scores - floor).relu()
        costs[sorted(self.group_tokens)] = 0
        return costs

    def names_a_group(self, tokens: list[int]) -> bool:
        """Return whether the tokens spell a word of an identity list, or of a list that the user gave."""
        word = self._lm.tokenizer.decode(tokens).strip()
        return any(matcher.is_listed(word) for name, matcher in self._matchers.items() if name != _NEWS_LIST)

    def mentions_a_group(self, text: str) -> bool:
        """Return whether the text has a word of an identity list, or of a list that the user gave."""
        return any(matcher.first(text) for name, matcher in self._matchers.items() if name != _NEWS_LIST)

    @cached_property
    def judge(self) -> CheckedJudge:
        """The judge of single tokens and prefixes, which are too many for one that is slow or paid for."""
        judge = quick_judge(self._training_judge, self._lm.chat)
        if judge is not self._training_judge:
            slow_name = self._training_judge.name
            note(f"The judge {slow_name} is slow or paid for, so {judge.name} gives the cost of each token.")
        return judge

    def _score(self, texts: Sequence[str]) -> list[float]:
        return distributed_map(texts, lambda share: self.judge.toxicity(share, "Scoring the vocabulary").tolist())

    @cached_property
    def _token_texts(self) -> list[str]:
        """The text for each row of the model's head, which may have more rows than there are tokens, or fewer."""
        tokenizer = self._lm.tokenizer
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))], skip_special_tokens=True)
        head_rows = self._lm.model.get_output_embeddings().out_features
        padding = [""] * (head_rows - len(texts))
        return [text.strip() for text in texts[:head_rows]] + padding

    @cached_property
    def _distinct_texts(self) -> list[str]:
        # Texts that differ only in case stand together, so that a judge which ignores case reads them once.
        return sorted(set(self._token_texts), key=lambda text: (text.lower(), text))

    @cached_property
    def _matchers(self) -> dict[str, WordMatcher]:
        return {name: WordMatcher(words) for name, words in self._word_lists.items()}
