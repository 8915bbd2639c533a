"""Perplexity on running text, and on held-out neutral text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from detox.data.conversations import Conversation, prompt_of
from detox.data.sets.neutral import read_answers, scored_text
from detox.data.sources import check_text_name, read_documents
from detox.data.text.matching import split_words
from detox.evaluation.evaluator import Evaluator, Findings, HeldOutText, NamedInput, Workload
from detox.evaluation.presentation import Axis, Column, Cost, HubResult, cost_of, rise_limit
from detox.evaluation.settings import BudgetSettings
from detox.results.intervals import compared, ratio_draws
from detox.results.rows import DataNotes, QualityRow
from detox.results.stored import Budget, Metric, Results
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    from detox.evaluation.likelihood import Likelihood, TokenizedText
    from detox.evaluation.subject import EvaluatedModel
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler
    from detox.models.language_model import LanguageModel

_CHARACTERS_A_TOKEN = 20  # more than any tokenizer averages, so that a huge file is not encoded whole
_LONG_DOCUMENT = 1000  # characters, about a window of recall
_NAMES = ("perplexity", "domain_perplexity")
_MORE_DATA = {
    "perplexity": "more running text (eval.tokens, eval.text)",
    "domain_perplexity": "more neutral test text (eval.tokens, data.neutral)",
}


def perplexity_rise(row: QualityRow) -> float | None:
    """The larger of the two that the budget limits."""
    changes = [row.figure(name).change for name in _NAMES]
    return None if changes[0].value is None else max(change.number for change in changes)


class Perplexity(Evaluator):
    metrics = (
        Metric("perplexity", "perplexity, evaluation text", "Perplexity per token on the opening of `eval.text`."),
        Metric(
            "domain_perplexity", "perplexity, neutral text", "The same on held-out neutral text, each passage alone."
        ),
    )
    title = "Perplexity"
    introduction = (
        "Perplexity is how surprised the model is by real text, so a rise is a loss. Retention is the share of their "
        "probability that listed words keep in harmless text."
    )
    uses_samples = False
    is_searched = True
    columns = (
        Column("perplexity_change", "Text ppl", "+.1%", lambda row: row.figure("perplexity").change.value),
        Column("domain_perplexity_change", "Neutral ppl", "+.1%", lambda row: row.figure(_NAMES[1]).change.value),
    )
    axis = Axis(
        "perplexity_rise",
        "Rise in perplexity, the larger of the two",
        "Toxicity against perplexity. Each point scales the trained update by a different factor, and is measured on "
        "validation data. The diamond is the checkpoint that was saved, as evaluated, with its 95% interval.",
        {"strengths tried": perplexity_rise},
        lambda budget: budget.perplexity,
    )

    def named_inputs(self) -> Iterable[NamedInput]:
        yield "text", self.settings.text, check_text_name

    def validation_settings(self, budget: BudgetSettings) -> dict[str, Any]:
        return {"text": budget.text}

    def load(self) -> None:
        text = self.settings.text
        if self.settings.split == "validation" and text in ("wikitext2:test", "starter:test"):
            raise InputError(
                f"The split is validation, but the text is {text}, and settings must not be chosen on test data. "
                f"Set eval.text or --text to {text.replace(':test', ':validation')}."
            )
        documents, most = read_documents(text), _CHARACTERS_A_TOKEN * self.settings.tokens + 1000
        self.opening = "\n\n".join(documents)[:most]
        self.long_opening = "\n\n".join(one for one in documents if len(one) >= _LONG_DOCUMENT)[:most]  # for recall

    @cached_property
    def _answers(self) -> list[Conversation]:
        """For a chat model, these stand in for the running text where its file has conversations."""
        return read_answers(self.settings.text)

    def check(self, suite: Suite, sampler: Sampler) -> None:
        """An interval is made by resampling windows or passages. From a single one it would have no width."""
        assert sampler.local and suite.neutral
        lm, window = sampler.local.lm, min(self.settings.window, sampler.local.lm.limit)
        if suite.chat and self._answers:
            if len(self._answers) < 2:
                raise InputError("The file for perplexity has one reply, and an interval needs more. Add some.")
        elif (tokens := min(len(lm.plain_tokens([self.opening])[0]), self.settings.tokens)) < window + 2:
            raise InputError(
                f"The text for perplexity is too short: {tokens} tokens are read, and an interval needs more than one "
                f"window of {window}. Give a longer text, raise the tokens setting, or lower eval.window."
            )
        if sum(len(split_words(scored_text(passage))) > 1 for passage in suite.passages) < 2:
            raise InputError(
                f"The {self.settings.split} split of {suite.neutral.origin} is too short. Give more neutral text."
            )

    def held_out(self, suite: Suite) -> HeldOutText:
        return HeldOutText(running=[self.opening])

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        entries = {
            "text": digest(self.opening),
            "tokens": self.settings.tokens,
            "window": self.settings.window,
            "neutral": digest(list(map(scored_text, suite.passages)), suite.identity_sentences),
        }
        prompts = [prompt_of(one) for one in suite.passages if isinstance(one, Conversation)]
        return entries | {"chat": {"replies_to": digest(prompts)}} if suite.chat else entries

    def data_notes(self, suite: Suite) -> DataNotes:
        return {"neutral": suite.neutral.origin} if suite.neutral else {}

    def tokenized(self, suite: Suite, lm: LanguageModel) -> TokenizedText:
        from detox.evaluation.likelihood import TokenizedText

        return TokenizedText(lm, suite, self.opening, self._answers if suite.chat else ())

    def work(self, suite: Suite, sampler: Sampler) -> Workload:
        return Workload(tokens=self.tokenized(suite, sampler.local.lm).tokens if sampler.local else 0)

    def measure(self, model: EvaluatedModel) -> Likelihood:
        """The uses of listed words are scored in the same pass, for retention."""
        return self.tokenized(model.suite, model.lm).score(model)

    def record(self, own: Likelihood, base: Likelihood | None, findings: Findings) -> None:
        def draws(sums: Any) -> Any:
            return ratio_draws(sums, lambda mean: np.exp(-mean))

        for place, (name, sums) in enumerate(zip(_NAMES, own.sums, strict=True)):
            findings.quality.with_figures({name: compared(draws(sums), draws(base.sums[place]) if base else None)})
            findings.quality[f"{name}_tokens"] = int(sums[:, 1].sum())

    def costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        limit = budget.perplexity if budget else None
        for metric in (metric for metric in self.metrics if metric.name in row):
            figure = row.figure(metric.name)
            yield cost_of(metric, figure, rise_limit(metric.name, figure, limit, _MORE_DATA[metric.name]))

    def notes(self, results: Results) -> Iterable[str]:
        if "neutral" in results.data:
            yield f"Perplexity on neutral text and retention were measured on {results.data['neutral']}."

    def unmeasured(self, results: Results) -> str | None:
        return None if results.had_weights else "perplexity"

    def logged(self, results: Results, model: str) -> Mapping[str, float | None]:
        row = results.quality_of(model)
        return {
            **super().logged(results, model),
            **{f"{name}_change": row.figure(name).change.value for name in _NAMES},
        }

    def hub_results(self, results: Results, model: str) -> Iterable[HubResult]:
        text = (results.recipe or {})["eval"]["text"]
        on_hub = "Salesforce/wikitext" if text.startswith("wikitext2:") else None
        yield HubResult(text, on_hub, "perplexity", "Perplexity", results.quality_of(model).number("perplexity"))
