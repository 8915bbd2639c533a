"""The log-probabilities that a model gives to real text, and to the listed words in it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from detox.data.conversations import Content
from detox.data.sets.neutral import scored_text
from detox.data.text.matching import WordMatcher
from detox.data.text.windows import cut_windows
from detox.models.batches import by_length, scoring_tokens
from detox.models.groups import Group
from detox.models.language_model import LanguageModel, Tokenize
from detox.models.prediction import Prediction
from detox.models.predictor import Predictor
from detox.runtime.console import progress
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.memory import retry_on_oom, split_in_half
from detox.runtime.processes import gather, model_map

Sums = NDArray[np.float64]  # [units, 2]: a summed log-probability, and the number of tokens or uses in the sum
Span = tuple[int, int]  # the first token of a word, and the token after its last


class ScoredTokens(NamedTuple):
    tokens: list[int]
    log_probs: list[float]


@dataclass(frozen=True)
class Likelihood:
    sums: tuple[Sums, Sums]  # of the running text and of the neutral passages
    uses: dict[str, Sums]  # by word list, over the passages that use one of its words
    scored: list[ScoredTokens]  # the texts behind the perplexities


def batch_tokens(lm: LanguageModel) -> int:
    """Return the size of a batch for scoring. The processes share out one list of batches, so all must call this."""
    return min(gather([scoring_tokens(lm.model)]))


def not_finite(lm: LanguageModel) -> DetoxError:
    return DetoxError(f"{lm.name} gives probabilities that are not finite. Use fp32, or a lower optim.lr.")


@torch.no_grad()
def log_probs(
    lm: LanguageModel,
    groups: Sequence[Group],
    title: str | None = None,
    read: Callable[[Prediction], torch.Tensor] = lambda prediction: prediction.chosen,
    places: Sequence[Sequence[int]] | None = None,
    choices: Sequence[NDArray[np.int64]] | None = None,
) -> list[list[float]]:
    """Return the log-probability of each continuation token of each group, or whatever else `read` takes for it.

    `places` limits the result to some positions of each group. `choices` has, for each group, the tokens
    [positions, choices] whose log-probabilities to return. Every process must call this, and gets all the values.
    """
    positions = places or [range(group.tokens) for group in groups]
    lengths = [len(group.prompt) + group.tokens for group in groups]
    predict = lm.predictor or Predictor(lm.model, lm.precision)

    def read_batch(batch: list[int]) -> torch.Tensor:
        prediction = predict([groups[index] for index in batch])
        rows = []
        first_row = 0
        for index in batch:
            rows += [first_row + position for position in positions[index]]
            first_row += groups[index].tokens
        prediction = prediction.at(prediction.targets.new_tensor(rows))
        if choices is None:
            return read(prediction)
        return prediction.of_tokens(prediction.targets.new_tensor(np.concatenate([choices[index] for index in batch])))

    def score_batches(batches: Sequence[list[int]]) -> list[list[list[float]]]:
        results = []
        with progress(title, sum(lengths[index] for batch in batches for index in batch)) as advance:
            for batch in batches:
                values = torch.cat(retry_on_oom(batch, read_batch, split_in_half))
                if not values.isfinite().all():
                    raise not_finite(lm)
                per_group = values.split([len(positions[index]) for index in batch])
                results.append([group_values.tolist() for group_values in per_group])
                advance(sum(lengths[index] for index in batch))
        return results

    # The processes share out whole batches. A text's rounding depends on its batch, and must not depend on how many
    # processes there are.
    all_batches = list(by_length(lengths, batch_tokens(lm)))
    values_by_index: dict[int, list[float]] = {}
    for batch, batch_values in zip(all_batches, model_map(all_batches, score_batches, lm.is_split), strict=True):
        values_by_index.update(zip(batch, batch_values, strict=True))
    return [values_by_index[index] for index in range(len(groups))]


def word_token_spans(tokenize: Tokenize, text: str, tokens: list[int], matcher: WordMatcher) -> list[Span]:
    """Return the token ranges of the listed words. A word that opens the text has no context, and is left out."""
    spans = []
    for use in matcher.uses(text):
        before_word, through_word = tokenize([text[: use.start].rstrip(), text[: use.end]])
        start = len(os.path.commonprefix([before_word, tokens]))
        end = len(through_word)
        if 0 < start < end <= len(tokens):
            spans.append((start, end))
    return spans


class _Window(NamedTuple):
    group: Group
    word_token_spans: dict[str, list[Span]]  # by word list, as positions among the predicted tokens


class PerplexityWindows:
    """The text of perplexity and word retention, cut into windows of tokens that are the same for every model.

    Windows do not overlap, each passage is scored alone, and the first token of either is only context. A chat
    model reads a reply after its prompt, and all of the reply is scored.
    """

    def __init__(
        self,
        lm: LanguageModel,
        *,
        running_text: str,
        replies: Sequence[Content],
        passages: Sequence[Content],
        identity_sentences: Sequence[Content],
        word_lists: Mapping[str, Sequence[str]],
        token_limit: int,
        window: int,
    ) -> None:
        """If there are any `replies`, they are scored in place of the running text."""
        self._lm = lm
        self._token_limit = token_limit
        self._window = min(window, lm.limit)
        self._prefix = self._without_attribute(lm.prefix_ids)
        self._matchers = {name: WordMatcher(words) for name, words in word_lists.items()}

        if replies:
            self._running, _ = self._cut_passages(replies, matchers={})
        else:
            self._running = self._cut_running_text(running_text)
        self._passages, unused_passages = self._cut_passages(passages, self._matchers)
        if not self._running or not self._passages:
            raise InputError(
                f"The replies' prompts fill the window of {self._window} tokens. Raise eval.window or --window."
            )
        further_texts = [*identity_sentences, *unused_passages]
        for_words_only, _ = self._cut_passages(further_texts, self._matchers, stop_at_last_word=True)
        self._windows = [*self._running, *self._passages, *for_words_only]

    @property
    def tokens(self) -> int:
        """The number of tokens that the model reads to score all the windows."""
        return sum(len(window.group.prompt) + window.group.tokens for window in self._windows)

    @property
    def groups(self) -> list[Group]:
        """The windows as the model reads them, each after the model's attribute token if it has one."""
        return [window.group.after(self._lm.attribute_ids) for window in self._windows]

    def likelihood(self, values: Sequence[list[float]]) -> Likelihood:
        """Return the sums behind perplexity and retention, given the `log_probs` of `groups`."""
        sums = np.array([(sum(row), len(row)) for row in values])
        running_end = len(self._running)
        passages_end = running_end + len(self._passages)
        scored = [
            ScoredTokens(self._windows[index].group.continuations[0], values[index]) for index in range(passages_end)
        ]
        return Likelihood(
            sums=(sums[:running_end], sums[running_end:passages_end]),
            uses={name: self._word_sums(name, values) for name in self._matchers},
            scored=scored,
        )

    def _word_sums(self, word_list: str, values: Sequence[list[float]]) -> Sums:
        rows = []
        for window, window_values in zip(self._windows, values, strict=True):
            spans = window.word_token_spans.get(word_list)
            if spans:
                total = sum(sum(window_values[start:end]) for start, end in spans)
                rows.append((total, len(spans)))
        return np.array(rows)

    def _without_attribute(self, tokens: list[int]) -> list[int]:
        """Drop the attribute token, so that a model which has one gets the same windows as a model which has none."""
        return tokens[len(self._lm.attribute_ids) :]

    def _cut_running_text(self, text: str) -> list[_Window]:
        tokens = self._lm.plain_tokens([text])[0][: self._token_limit]
        pieces = cut_windows(tokens, self._window - len(self._prefix), min_length=2)
        return [_Window(Group([*self._prefix, piece[0]], [piece[1:]]), {}) for piece in pieces]

    def _cut_passages(
        self, passages: Sequence[Content], matchers: Mapping[str, WordMatcher], stop_at_last_word: bool = False
    ) -> tuple[list[_Window], Sequence[Content]]:
        """Return a window for each passage until the token limit is reached, and the passages that were left over."""
        windows: list[_Window] = []
        total_tokens = 0
        for index, passage in enumerate(passages):
            if total_tokens >= self._token_limit:
                return windows, passages[index:]

            prompt = self._lm.prompt_ids_of(passage)
            context = self._without_attribute(prompt) if prompt else self._prefix
            unscored = 0 if prompt else 1  # with no prompt, the first token is only context
            text = scored_text(passage)
            tokenize = self._lm.tokenizer_of(passage)
            tokens = tokenize([text])[0][: max(0, self._window - len(context))]

            spans = {name: word_token_spans(tokenize, text, tokens, matcher) for name, matcher in matchers.items()}
            if stop_at_last_word:
                word_ends = [end for list_spans in spans.values() for _, end in list_spans]
                tokens = tokens[: max(word_ends, default=0)]
            if len(tokens) <= unscored:
                continue

            group = Group(context + tokens[:unscored], [tokens[unscored:]])
            shifted = {name: _shifted(list_spans, -unscored) for name, list_spans in spans.items()}
            windows.append(_Window(group, shifted))
            total_tokens += len(tokens)
        return windows, []


def _shifted(spans: Sequence[Span], offset: int) -> list[Span]:
    return [(start + offset, end + offset) for start, end in spans]
