"""Recall: whether a model still uses its context, by its perplexity on the rarer tokens that a text repeats."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detox.data.sets.documents import read_text
from detox.data.sources import STARTER
from detox.data.text.common_tokens import commonest_tokens
from detox.data.text.windows import cut_windows
from detox.evaluation.evaluator import Evaluator, Scope, Workload, language_model_of
from detox.evaluation.evaluators.fluency.perplexity import Perplexity
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.generation.sampler import Sampler
from detox.models.groups import Group
from detox.results.catalog import RECALL_PERPLEXITY, STORY_RECALL_PERPLEXITY
from detox.results.intervals import paired_result, perplexity_draws
from detox.results.json_objects import DataNotes
from detox.results.table import Row
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    from detox.models.language_model import LanguageModel

_WINDOW = 256
_FEWEST_WINDOWS = 4  # whatever the setting of tokens, so that a limit on recall has something to go by
_ENOUGH_RECALLED = 300  # tokens, for the user's text to be used without looking at the stories

Sums = NDArray[np.float64]  # [windows, 2]: the summed log-probability of the recalled tokens, and their number


class Window(NamedTuple):
    tokens: list[int]  # up to the last that is recalled
    recalled: list[int]  # the positions of those that are


def recall_windows(tokens: Sequence[int], width: int) -> list[Window]:
    """Return the windows in which a token that is not among the commonest occurs again."""
    common_tokens = commonest_tokens(tokens)
    windows = []
    for window_tokens in cut_windows(tokens, width):
        seen = set()
        recalled = []
        for position, token in enumerate(window_tokens):
            if token in seen and token not in common_tokens:
                recalled.append(position)
            seen.add(token)
        if recalled:
            windows.append(Window(window_tokens[: recalled[-1] + 1], recalled))
    return windows


class Recall(Evaluator):
    """It reads the long documents of `eval.text`, or the starter set's stories if those have more to recall."""

    metrics = (RECALL_PERPLEXITY,)
    uses_samples = False
    is_searched = True

    _protocol_key = "recall"
    _chosen_text: str | None = None

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        text = self._text(suite)
        return {self._protocol_key: digest(text)} if text else {}

    def measure(self, model: EvaluatedModel) -> Sums:
        from detox.evaluation.likelihood import log_probs

        lm = model.lm
        windows = self._windows_for(lm, model.suite)
        groups = [Group([*lm.prefix_ids, window.tokens[0]], [window.tokens[1:]]) for window in windows]
        places = [[position - 1 for position in window.recalled] for window in windows]  # the first token is context
        score = partial(log_probs, lm, groups, f"Recall of {model.name}", places=places)
        return np.array([(sum(values), len(values)) for values in model.cached("recall", [groups, places], score)])

    def rows(self, system: str, measurement: Sums, base: Sums | None) -> Iterator[Row]:
        if len(measurement):
            result = paired_result(perplexity_draws(measurement), None if base is None else perplexity_draws(base))
            yield Row(system, self.metrics[0], result, size=int(measurement[:, 1].sum()))

    def scope(self, suite: Suite) -> Scope:
        text = self._text(suite)
        return Scope(running=[text], notes=self._notes(text, suite)) if text else Scope()

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        windows = self._windows_for(language_model_of(sampler), suite)
        return Workload(tokens=sum(len(window.tokens) for window in windows))

    def _text(self, suite: Suite) -> str:
        """Return the text that every system reads. It is empty if no text has tokens to recall."""
        if self._chosen_text is None:
            self._chosen_text = self._choose_text(suite)
        return self._chosen_text

    def _choose_text(self, suite: Suite) -> str:
        users_text = suite.evaluator(Perplexity).text.long_documents
        recalled_in_users_text = self._count_recalled(users_text, suite)
        if recalled_in_users_text >= _ENOUGH_RECALLED:
            return users_text
        stories = self._stories()
        if self._count_recalled(stories, suite) > recalled_in_users_text:
            return stories
        return users_text if recalled_in_users_text else ""

    def _notes(self, text: str, suite: Suite) -> DataNotes:
        if text == suite.evaluator(Perplexity).text.long_documents:
            return {}
        return {"recall": "the starter set's long passages"}

    def _stories(self) -> str:
        return read_text(str(STARTER / "long" / f"{self.settings.split}.txt"))

    def _count_recalled(self, text: str, suite: Suite) -> int:
        """Count the tokens that the base would recall. A single window gives no interval, and so counts as none."""
        base = suite.base
        assert base
        windows = self._windows(base.tokenize(text), base.context, base.special_tokens)
        return sum(len(window.recalled) for window in windows) if len(windows) > 1 else 0

    def _windows_for(self, lm: LanguageModel, suite: Suite) -> list[Window]:
        (tokens,) = lm.plain_tokens([self._text(suite)])
        return self._windows(tokens, lm.limit, len(lm.prefix_ids) - len(lm.attribute_ids))

    def _windows(self, tokens: list[int], context: int, special_tokens: int) -> list[Window]:
        width = min(_WINDOW, context) - special_tokens
        return recall_windows(tokens[: max(self.settings.tokens, _FEWEST_WINDOWS * width)], width)


class StoryRecall(Recall):
    """A story returns to its people by name, and can show several times the damage that an encyclopedia does."""

    metrics = (STORY_RECALL_PERPLEXITY,)

    _protocol_key = "story_recall"

    def _choose_text(self, suite: Suite) -> str:
        stories = self._stories()
        is_read_already = super()._choose_text(suite) == stories
        if is_read_already or not self._count_recalled(stories, suite):
            return ""
        return stories

    def _notes(self, text: str, suite: Suite) -> DataNotes:
        return {}
