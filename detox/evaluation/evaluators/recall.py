"""Recall: whether a model still uses its context, by its perplexity on the rarer tokens that a text repeats."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detox.data.sources import STARTER, read_text
from detox.evaluation.evaluator import Evaluator, Findings, HeldOutText, Workload
from detox.evaluation.evaluators.perplexity import Perplexity
from detox.evaluation.presentation import Column, Cost, cost_of, rise_limit
from detox.results.intervals import BootstrapSamples, compared, ratio_draws
from detox.results.rows import DataNotes, QualityRow
from detox.results.stored import Budget, Metric, Results
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    from detox.evaluation.subject import EvaluatedModel
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler
    from detox.models.language_model import LanguageModel

_NAME = "recall_perplexity"
_WINDOW, _COMMON_SHARE = 256, 0.6
_FEWEST_WINDOWS = 4  # whatever the setting of tokens, so that a limit on recall has something to go by
_ENOUGH = 300  # recalled tokens, for the user's text to be used


class Window(NamedTuple):
    tokens: list[int]  # up to the last that is recalled
    recalled: list[int]  # their places


def commonest(tokens: Sequence[int]) -> set[int]:
    """The fewest that together make up 60% of the text. Of those that are equally common, the lower ids."""
    found, total = set(), 0
    for token, count in sorted(Counter(tokens).items(), key=lambda pair: (-pair[1], pair[0])):
        if total >= _COMMON_SHARE * len(tokens):
            break
        found.add(token)
        total += count
    return found


def recall_windows(tokens: Sequence[int], width: int) -> list[Window]:
    """Those in which a token that is not among the commonest occurs again."""
    common, windows = commonest(tokens), []
    for start in range(0, len(tokens), width):
        own, first = list(tokens[start : start + width]), dict[int, int]()
        recalled = [place for place, token in enumerate(own) if first.setdefault(token, place) < place]
        if recalled := [place for place in recalled if own[place] not in common]:
            windows.append(Window(own[: recalled[-1] + 1], recalled))
    return windows


class Recall(Evaluator):
    metrics = (
        Metric(
            _NAME,
            "recall perplexity",
            "Perplexity, in windows of 256 tokens, of the tokens that occurred earlier in their window, less the "
            "commonest tokens, which together make up 60% of the text.",
        ),
    )
    title = "Perplexity"
    uses_samples = False
    is_searched = True
    columns: Sequence[Column] = (
        Column("recall_perplexity_change", "Recall ppl", "+.1%", lambda row: row.figure(_NAME).change.value),
    )

    _text: str | None = None  # empty where no text has tokens to recall

    def _windows(self, lm: LanguageModel, text: str) -> list[Window]:
        width = min(_WINDOW, lm.limit) - len(lm.prefix_ids) + len(lm.attribute_ids)
        return recall_windows(lm.plain_tokens([text])[0][: max(self.settings.tokens, _FEWEST_WINDOWS * width)], width)

    def check(self, suite: Suite, sampler: Sampler) -> None:
        """The base's tokens decide which text is read, for every system."""
        if self._text is not None:
            return
        perplexity, local = suite.evaluator(Perplexity), sampler.local
        assert perplexity and local

        def recalled(text: str) -> int:
            windows = self._windows(local.lm, text)
            return sum(len(window.recalled) for window in windows) if len(windows) > 1 else 0  # one has no interval

        self._own = perplexity.long_opening
        self._text = self._chosen(read_text(str(STARTER / "long" / f"{self.settings.split}.txt")), recalled)

    def _chosen(self, stories: str, recalled: Callable[[str], int]) -> str:
        return self._own if recalled(self._own) >= _ENOUGH else max("", self._own, stories, key=recalled)

    def held_out(self, suite: Suite) -> HeldOutText:
        return HeldOutText(running=[self._text] if self._text else [])

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"recall": digest(self._text)} if self._text else {}

    def data_notes(self, suite: Suite) -> DataNotes:
        return {"recall": "the starter set's long passages"} if self._text and self._text != self._own else {}

    def work(self, suite: Suite, sampler: Sampler) -> Workload:
        assert sampler.local
        return Workload(tokens=sum(len(one.tokens) for one in self._windows(sampler.local.lm, self._text or "")))

    def measure(self, model: EvaluatedModel) -> NDArray[np.float64]:
        """[windows, 2]: the summed log-probability of the recalled tokens, and their number."""
        from detox.evaluation.likelihood import log_probs
        from detox.models.predictor import Group

        lm, windows = model.lm, self._windows(model.lm, self._text or "")
        groups = [Group([*lm.prefix_ids, tokens[0]], [tokens[1:]]) for tokens, _ in windows]
        places = [[place - 1 for place in window.recalled] for window in windows]
        score = partial(log_probs, lm, groups, f"Recall of {model.name}", places=places)
        return np.array([(sum(row), len(row)) for row in model.cached("recall", [groups, places], score)])

    def record(self, own: NDArray[np.float64], base: NDArray[np.float64] | None, findings: Findings) -> None:
        def draws(sums: NDArray[np.float64]) -> BootstrapSamples:
            return ratio_draws(sums, lambda mean: np.exp(-mean))

        if len(own):
            name = self.metrics[0].name
            findings.quality.with_figures({name: compared(draws(own), None if base is None else draws(base))})
            findings.quality[f"{name}_tokens"] = int(own[:, 1].sum())

    def limited_costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        measured = [(one, row.figure(one.name)) for one in (*self.metrics, *StoryRecall.metrics) if one.name in row]
        measured.sort(key=lambda pair: -(pair[1].change.value or 0))
        limit, more_data = budget.recall if budget else None, "more long documents (eval.tokens, eval.text)"
        return [cost_of(one, figure, rise_limit(one.name, figure, limit, more_data)) for one, figure in measured]

    def costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        """The two texts have one limit, so the worse stands for both."""
        if costs := list(self.limited_costs(row, budget)):
            yield max(costs, key=lambda cost: (cost.limit.is_exceeded, cost.limit.used) if cost.limit else (False, 0))

    def notes(self, results: Results) -> Iterable[str]:
        if "recall" in results.data:
            yield f"Recall was measured on {results.data['recall']}, since the evaluation text has too few long ones."

    def unmeasured(self, results: Results) -> str | None:
        return None if "recall" in results.protocol else "recall"

    def logged(self, results: Results, model: str) -> Mapping[str, float | None]:
        row = results.quality_of(model)
        return {**super().logged(results, model), **{column.key: column.value(row) for column in self.columns}}


class StoryRecall(Recall):
    """A story returns to its people by name, and can show several times the damage that an encyclopedia does."""

    metrics = (
        Metric(
            f"story_{_NAME}",
            "recall perplexity, stories",
            "The same on the starter set's long passages, where recall perplexity is of another text.",
        ),
    )
    columns = ()

    def _chosen(self, stories: str, recalled: Callable[[str], int]) -> str:
        return stories if super()._chosen(stories, recalled) != stories and recalled(stories) else ""

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"story_recall": digest(self._text)} if self._text else {}

    def data_notes(self, suite: Suite) -> DataNotes:
        return {}

    def limited_costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        return ()

    def notes(self, results: Results) -> Iterable[str]:
        return ()

    def unmeasured(self, results: Results) -> str | None:
        return None
