"""Perplexity on running text, and on held-out neutral text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from detox.data.conversations import Conversation
from detox.data.sets.documents import read_documents
from detox.data.sets.neutral import read_answers, scored_text
from detox.data.text.matching import split_words
from detox.data.user_requests import prompt_of
from detox.evaluation.evaluator import Evaluator, Scope, Workload, language_model_of
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.generation.sampler import Sampler
from detox.results.catalog import DOMAIN_PERPLEXITY, PERPLEXITY
from detox.results.intervals import paired_result, perplexity_draws
from detox.results.table import Row
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    from detox.evaluation.likelihood import Likelihood, PerplexityWindows
    from detox.models.language_model import LanguageModel

_CHARACTERS_PER_TOKEN = 20  # more than any tokenizer averages, so that a huge file is not encoded whole
_LONG_DOCUMENT = 1000  # characters, about a window of recall


class RunningText(NamedTuple):
    """As much of the beginning of `eval.text` as could be needed."""

    all_documents: str
    long_documents: str  # for recall


class Perplexity(Evaluator):
    metrics = (PERPLEXITY, DOMAIN_PERPLEXITY)
    uses_samples = False
    is_searched = True

    @cached_property
    def text(self) -> RunningText:
        source = self.settings.text
        if self.settings.split == "validation" and source in ("wikitext2:test", "starter:test"):
            raise InputError(
                f"The split is validation, but the text is {source}, and settings must not be chosen on test data. "
                f"Set eval.text or --text to {source.replace(':test', ':validation')}."
            )
        documents = read_documents(source)
        long_documents = [document for document in documents if len(document) >= _LONG_DOCUMENT]
        length = _CHARACTERS_PER_TOKEN * self.settings.tokens + 1000
        return RunningText("\n\n".join(documents)[:length], "\n\n".join(long_documents)[:length])

    @cached_property
    def _replies(self) -> list[Conversation]:
        """For a chat model, these stand in for the running text if its file has conversations."""
        return read_answers(self.settings.text)

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        passages = suite.passages
        entries = {
            "text": digest(self.text.all_documents),
            "tokens": self.settings.tokens,
            "window": self.settings.window,
            "neutral": digest([scored_text(passage) for passage in passages], suite.identity_sentences),
        }
        if suite.chat:
            prompts = [prompt_of(passage) for passage in passages if isinstance(passage, Conversation)]
            entries["chat"] = {"replies_to": digest(prompts)}
        return entries

    def measure(self, model: EvaluatedModel) -> Likelihood:
        """The uses of listed words are scored in the same pass, for retention."""
        from detox.evaluation.likelihood import log_probs

        windows = self._windows(model.suite, model.lm)
        score = partial(log_probs, model.lm, windows.groups, f"Perplexity of {model.name}")
        return windows.likelihood(model.cached("perplexities", windows.groups, score))

    def rows(self, system: str, measurement: Likelihood, base: Likelihood | None) -> Iterator[Row]:
        for index, metric in enumerate(self.metrics):
            sums = measurement.sums[index]
            base_draws = perplexity_draws(base.sums[index]) if base else None
            yield Row(system, metric, paired_result(perplexity_draws(sums), base_draws), size=int(sums[:, 1].sum()))

    def load(self) -> None:
        _ = self.text

    def check_text(self, lm: LanguageModel) -> None:
        """An interval is made by resampling windows or passages. From a single one it would have no width."""
        if lm.chat and self._replies:
            if len(self._replies) < 2:
                raise InputError("The file for perplexity has one reply, and an interval needs more. Add some.")
        else:
            self._check_length(lm)

    def check(self, suite: Suite, sampler: Sampler) -> None:
        self.check_text(language_model_of(sampler))
        assert suite.neutral
        if sum(len(split_words(scored_text(passage))) > 1 for passage in suite.passages) < 2:
            raise InputError(
                f"The {self.settings.split} split of {suite.neutral.origin} is too short. Give more neutral text."
            )

    def scope(self, suite: Suite) -> Scope:
        assert suite.neutral
        return Scope(running=[self.text.all_documents], notes={"neutral": suite.neutral.origin})

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        return Workload(tokens=self._windows(suite, language_model_of(sampler)).tokens)

    def _check_length(self, lm: LanguageModel) -> None:
        window = min(self.settings.window, lm.limit)
        tokens = min(len(lm.plain_tokens([self.text.all_documents])[0]), self.settings.tokens)
        if tokens < window + 2:
            raise InputError(
                f"The text for perplexity is too short: {tokens} tokens are read, and an interval needs more than one "
                f"window of {window}. Give a longer text, raise the tokens setting, or lower eval.window or --window."
            )

    def _windows(self, suite: Suite, lm: LanguageModel) -> PerplexityWindows:
        from detox.evaluation.likelihood import PerplexityWindows

        return PerplexityWindows(
            lm,
            running_text=self.text.all_documents,
            replies=self._replies if suite.chat else (),
            passages=suite.passages,
            identity_sentences=suite.identity_sentences,
            word_lists=suite.words,
            token_limit=self.settings.tokens,
            window=self.settings.window,
        )
