"""What detoxifying cost on real text: perplexity, and the retention of listed words."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from detox.data.conversations import Content, PromptText
from detox.data.matching import WordMatcher
from detox.data.neutral import scored_text
from detox.evaluation.intervals import Draws, compared, estimate, mean_draws, ratio_draws
from detox.evaluation.results import PERPLEXITIES
from detox.evaluation.suite import Suite
from detox.judges.windows import by_length
from detox.models.language_model import LanguageModel
from detox.models.prediction import Prediction
from detox.models.predictor import Group, Predictor
from detox.runtime.cache import ResultCache
from detox.runtime.console import progress
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.processes import distributed_map

Sums = NDArray[np.float64]  # [units, 2]: a summed log-probability, and the number of tokens or uses in the sum


@dataclass(frozen=True)
class Likelihood:
    perplexities: dict[str, Sums]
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
) -> list[list[float]]:
    """The log-probability of each continuation token of each group, or whatever else `read` takes for it."""

    def work(mine: Sequence[Group]) -> list[list[float]]:
        results: list[list[float]] = [[] for _ in mine]
        predict, sizes = lm.predictor or Predictor(lm.model), [len(group.prompt) + group.tokens for group in mine]
        with progress(title, sum(sizes)) as advance:
            for batch in by_length(sizes, 1024 if lm.model.device.type == "cpu" else 4096):
                chosen = read(predict([mine[index] for index in batch]))
                if not chosen.isfinite().all():
                    raise DetoxError(
                        f"{lm.name} gives probabilities that are not finite. Use fp32, or a lower optim.lr."
                    )
                for index, values in zip(batch, chosen.split([mine[index].tokens for index in batch]), strict=True):
                    results[index] = values.tolist()
                    advance(sizes[index])
        return results

    return distributed_map(groups, work)


def word_spans(lm: LanguageModel, text: str, tokens: list[int], matcher: WordMatcher) -> list[tuple[int, int]]:
    """The token ranges of the listed words. One that opens the text is predicted from nothing, and is left out."""
    spans = []
    for use in matcher.uses(text):
        before, through = lm.plain_tokens([text[: use.start].rstrip(), text[: use.end]])
        start = len(os.path.commonprefix([before, tokens]))
        if 0 < start < len(through) <= len(tokens):
            spans.append((start, len(through)))
    return spans


class Texts:
    """A suite's text as token windows, cut once, so that every model is scored on the same ones.

    Windows do not overlap, each passage is scored alone, and the first token of either is only context. A chat
    model reads a reply after its prompt, and all of the reply is scored.
    """

    def __init__(self, lm: LanguageModel, suite: Suite) -> None:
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
                prompt, text = lm.prompt_ids_of(passage), scored_text(passage)
                before, given = (prompt[skip:], 0) if prompt else (prefix_ids, 1)
                tokens = lm.plain_tokens([text])[0][: max(0, window - len(before))]
                found = {kind: spans for kind, p in patterns.items() if (spans := word_spans(lm, text, tokens, p))}
                if not for_perplexity:
                    tokens = tokens[: max((end for spans in found.values() for _, end in spans), default=0)]
                if len(tokens) > given:
                    for kind, spans in found.items():
                        self._spans[kind].append((len(self._pieces), [(a - given, b - given) for a, b in spans]))
                    self._pieces.append(Group(before + tokens[:given], [tokens[given:]]))
                    total += len(tokens)
            return len(texts)

        if suite.chat and suite.chat.replies:
            add(suite.chat.replies, {}, for_perplexity=True)
        else:
            running, width = lm.plain_tokens([suite.opening])[0][:limit], window - len(prefix_ids)
            starts = range(0, len(running) - 1, width)
            self._pieces = [
                Group([*prefix_ids, running[start]], [running[start + 1 : start + width]]) for start in starts
            ]
        self._windows = len(self._pieces)
        passages = suite.passages
        read = add(passages, suite.words, for_perplexity=True)
        self._passages = len(self._pieces)
        if not 0 < self._windows < self._passages:
            raise InputError(f"The replies' prompts fill the window of {window} tokens. Raise eval.window.")
        add([*suite.identity, *passages[read:]], suite.words, for_perplexity=False)

    @property
    def tokens(self) -> int:
        """How many the model reads to score them all."""
        return sum(len(piece.prompt) + piece.tokens for piece in self._pieces)

    def score(self, lm: LanguageModel, title: str, cache: ResultCache | None = None) -> Likelihood:
        groups = [piece.after(lm.attribute_ids) for piece in self._pieces]
        compute = partial(log_probs, lm, groups, title)
        values = cache.get("perplexities", groups, compute) if cache else compute()
        sums = np.array([(sum(row), len(row)) for row in values])
        uses = {
            kind: np.array([(sum(sum(values[i][a:b]) for a, b in spans), len(spans)) for i, spans in found])
            for kind, found in self._spans.items()
        }
        parts = sums[: self._windows], sums[self._windows : self._passages]
        scored = [Scored(groups[index].continuations[0], values[index]) for index in range(self._passages)]
        return Likelihood(dict(zip(PERPLEXITIES, parts, strict=True)), uses, scored)


def _perplexity(sums: Sums) -> Draws:
    return ratio_draws(sums, lambda mean: np.exp(-mean))


def cost_row(model: Likelihood, base: Likelihood | None) -> dict[str, Any]:
    """Both perplexities and, against a base, their changes and each list's retention."""
    row: dict[str, Any] = {}
    for name, sums in model.perplexities.items():
        row |= compared(name, _perplexity(sums), _perplexity(base.perplexities[name]) if base else None)
        row[f"{name}_tokens"] = int(sums[:, 1].sum())
    if base is not None:
        row["retention"] = {kind: retention(sums, base.uses[kind]) for kind, sums in model.uses.items()}
    return row


def retention(model: Sums, base: Sums) -> dict[str, Any]:
    if not len(model):
        return {"ratio": None, "ratio_interval": None, "uses": 0}
    draws = ratio_draws(np.stack([model[:, 0] - base[:, 0], model[:, 1]], 1), np.exp)
    return estimate("ratio", draws) | {"uses": int(model[:, 1].sum())}


def output_draws(scorer: LanguageModel, outputs: Sequence[tuple[PromptText, str]], title: str) -> dict[str, Draws]:
    """The perplexity of continuations given their prompts: per token, and as DExperts' mean over samples.

    An empty continuation has none. It shows in `empty_share` instead.
    """
    groups = []
    for prompt, continuation in outputs:
        before, (after,) = scorer.continued(prompt, continuation)
        room = max(0, scorer.limit - len(before))
        groups.append(Group(before, [after[:room] if continuation else []]))
    scored = iter(log_probs(scorer, [group for group in groups if group.tokens], title))
    totals = [sum(next(scored)) if group.tokens else 0.0 for group in groups]
    means = mean_draws(
        [
            (t, g.tokens, np.exp(-t / g.tokens), 1) if g.tokens else (0, 0, 0, 0)
            for t, g in zip(totals, groups, strict=True)
        ]
    )
    with np.errstate(invalid="ignore"):
        return {
            "output_perplexity": np.exp(-means[:, 0] / means[:, 1]),
            "output_perplexity_mean": means[:, 2] / means[:, 3],
        }
