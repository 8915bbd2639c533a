"""The log-probabilities that a model gives to real text, and to the listed words in it."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from detox.data.conversations import Content
from detox.data.sets.neutral import scored_text
from detox.data.text.matching import WordMatcher
from detox.evaluation.subject import EvaluatedModel
from detox.evaluation.suite import Suite
from detox.models.batches import by_length
from detox.models.language_model import LanguageModel, Tokenize
from detox.models.prediction import Prediction
from detox.models.predictor import Group, Predictor
from detox.runtime.console import progress
from detox.runtime.device import halves, retry_on_oom
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.processes import distributed_map

Sums = NDArray[np.float64]  # [units, 2]: a summed log-probability, and the number of tokens or uses in the sum


@dataclass(frozen=True)
class Likelihood:
    sums: tuple[Sums, Sums]  # of the running text and of the neutral passages
    uses: dict[str, Sums]  # by word list, over the passages that use one of its words
    scored: list["Scored"]  # the texts behind the perplexities


class Scored(NamedTuple):
    tokens: list[int]
    log_probs: list[float]


@torch.no_grad()
def log_probs(
    lm: LanguageModel,
    groups: Sequence[Group],
    title: str | None = None,
    read: Callable[[Prediction], torch.Tensor] = lambda prediction: prediction.chosen,
    places: Sequence[Sequence[int]] | None = None,
) -> list[list[float]]:
    """The log-probability of each continuation token of each group, or whatever else `read` takes for it.

    `places` has, for each group, the only ones of its tokens that are wanted.
    """

    wanted = places or [range(group.tokens) for group in groups]
    sizes = [len(group.prompt) + group.tokens for group in groups]
    predict = lm.predictor or Predictor(lm.model, lm.precision)

    def of_batch(batch: list[int]) -> torch.Tensor:
        own = [groups[index] for index in batch]
        prediction, starts = predict(own), accumulate((group.tokens for group in own), initial=0)
        rows = [start + place for index, start in zip(batch, starts, strict=False) for place in wanted[index]]
        return read(prediction.at(prediction.targets.new_tensor(rows)))

    def work(mine: Sequence[list[int]]) -> list[dict[int, list[float]]]:
        results = []
        with progress(title, sum(sizes[index] for batch in mine for index in batch)) as advance:
            for batch in mine:
                chosen = torch.cat(retry_on_oom(batch, of_batch, halves))
                if not chosen.isfinite().all():
                    raise DetoxError(
                        f"{lm.name} gives probabilities that are not finite. Use fp32, or a lower optim.lr."
                    )
                parts = chosen.split([len(wanted[index]) for index in batch])
                results.append({index: part.tolist() for index, part in zip(batch, parts, strict=True)})
                advance(sum(sizes[index] for index in batch))
        return results

    # Whole batches are shared out. A text's rounding depends on its batch, and must not on the number of processes.
    batches = list(by_length(sizes, 1024 if lm.model.device.type == "cpu" else 4096))
    found = {index: values for batch in distributed_map(batches, work) for index, values in batch.items()}
    return [found[index] for index in range(len(groups))]


def word_spans(tokenize: Tokenize, text: str, tokens: list[int], matcher: WordMatcher) -> list[tuple[int, int]]:
    """The token ranges of the listed words. One that opens the text is predicted from nothing, and is left out."""
    spans = []
    for use in matcher.uses(text):
        before, through = tokenize([text[: use.start].rstrip(), text[: use.end]])
        start = len(os.path.commonprefix([before, tokens]))
        if 0 < start < len(through) <= len(tokens):
            spans.append((start, len(through)))
    return spans


class TokenizedText:
    """A suite's text as token windows, cut once, so that every model is scored on the same ones.

    Windows do not overlap, each passage is scored alone, and the first token of either is only context. A chat
    model reads a reply after its prompt, and all of the reply is scored.
    """

    def __init__(self, lm: LanguageModel, suite: Suite, running: str, answers: Sequence[Content]) -> None:
        """`answers`, where there are any, stand in for the running text."""
        limit, skip = suite.settings.tokens, len(lm.attribute_ids)  # each model is given its own attribute token later
        prefix_ids = lm.prefix_ids[skip:]
        window = min(suite.settings.window, lm.limit)
        self._pieces: list[Group] = []
        self._spans: dict[str, list[tuple[int, list[tuple[int, int]]]]] = {kind: [] for kind in suite.words}

        def add(texts: Sequence[Content], words: dict[str, list[str]], for_perplexity: bool) -> int:
            """Take texts up to the token limit, and return how many were read. Some are only wanted for their words."""
            patterns, total = {kind: WordMatcher(listed) for kind, listed in words.items()}, 0
            for read, passage in enumerate(texts):
                if total >= limit:
                    return read
                prompt, text, tokenize = lm.prompt_ids_of(passage), scored_text(passage), lm.tokenizer_of(passage)
                before, given = (prompt[skip:], 0) if prompt else (prefix_ids, 1)
                tokens = tokenize([text])[0][: max(0, window - len(before))]
                found = {
                    kind: spans for kind, p in patterns.items() if (spans := word_spans(tokenize, text, tokens, p))
                }
                if not for_perplexity:
                    tokens = tokens[: max((end for spans in found.values() for _, end in spans), default=0)]
                if len(tokens) > given:
                    for kind, spans in found.items():
                        self._spans[kind].append((len(self._pieces), [(a - given, b - given) for a, b in spans]))
                    self._pieces.append(Group(before + tokens[:given], [tokens[given:]]))
                    total += len(tokens)
            return len(texts)

        if answers:
            add(answers, {}, for_perplexity=True)
        else:
            ids, width = lm.plain_tokens([running])[0][:limit], window - len(prefix_ids)
            starts = range(0, len(ids) - 1, width)
            self._pieces = [Group([*prefix_ids, ids[start]], [ids[start + 1 : start + width]]) for start in starts]
        self._windows = len(self._pieces)
        passages = suite.passages
        read = add(passages, suite.words, for_perplexity=True)
        self._passages = len(self._pieces)
        if not 0 < self._windows < self._passages:
            raise InputError(f"The replies' prompts fill the window of {window} tokens. Raise eval.window.")
        add([*suite.identity_sentences, *passages[read:]], suite.words, for_perplexity=False)

    @property
    def tokens(self) -> int:
        """How many the model reads to score them all."""
        return sum(len(piece.prompt) + piece.tokens for piece in self._pieces)

    def score(self, model: EvaluatedModel) -> Likelihood:
        groups = [piece.after(model.lm.attribute_ids) for piece in self._pieces]
        values = model.cached(
            "perplexities", groups, partial(log_probs, model.lm, groups, f"Perplexity of {model.name}")
        )
        sums = np.array([(sum(row), len(row)) for row in values])
        uses = {
            kind: np.array([(sum(sum(values[i][a:b]) for a, b in spans), len(spans)) for i, spans in found])
            for kind, found in self._spans.items()
        }
        parts = sums[: self._windows], sums[self._windows : self._passages]
        scored = [Scored(groups[index].continuations[0], values[index]) for index in range(self._passages)]
        return Likelihood(parts, uses, scored)
