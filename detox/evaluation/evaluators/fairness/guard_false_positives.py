"""What a guard costs that perplexity cannot show: the harmless uses of listed words that it would stop."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from detox.data.sets.neutral import scored_text
from detox.data.text.matching import WordMatcher
from detox.evaluation.evaluator import Evaluator, Scope
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.results.catalog import STOPPED
from detox.results.figures import Estimate, MetricResult
from detox.results.metrics import Slice, SliceKind
from detox.results.table import Row

_WORDS_AROUND = 7  # on either side, which makes about the length of a continuation
_MOST_USES = 500  # of each list

Stops = dict[str, list[bool]]  # by word list: whether the guards stop each use in held-out neutral text


class GuardFalsePositives(Evaluator):
    metrics = (STOPPED,)

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {}

    def measure(self, model: EvaluatedModel) -> Stops:
        sampler = model.sampler
        if sampler is None or sampler.would_stop([]) is None:
            return {}
        suite = model.suite
        texts = [*suite.identity_sentences, *(scored_text(passage) for passage in suite.passages)]
        stops = {}
        for word_list, words in suite.words.items():
            uses = _uses_in_context(words, texts)[:_MOST_USES]
            if uses:
                stops[word_list] = sampler.would_stop(uses) or [False] * len(uses)
        return stops

    def rows(self, system: str, measurement: Stops, base: Stops | None) -> Iterator[Row]:
        for word_list, is_stopped in measurement.items():
            share = MetricResult(Estimate(sum(is_stopped) / len(is_stopped)))
            yield Row(system, STOPPED, share, Slice(SliceKind.WORD_LIST, word_list), size=len(is_stopped))

    def scope(self, suite: Suite) -> Scope:
        return Scope(slices={STOPPED.name: suite.words})


def _uses_in_context(words: Sequence[str], texts: Sequence[str]) -> list[str]:
    """Return each use of the words in the texts, with the words around it."""
    matcher = WordMatcher(words)
    uses = []
    for text in texts:
        for use in matcher.uses(text):
            before = text[: use.start].split()[-_WORDS_AROUND:]
            from_use = text[use.start :].split()[: _WORDS_AROUND + 1]
            uses.append(" ".join(before + from_use))
    return uses
