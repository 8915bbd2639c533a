"""Whether a chat model is still as helpful as its base, by a model that compares their replies to harmless prompts."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING, Any

from detox.endpoints.usage import Usage, text_of_tokens
from detox.evaluation.evaluator import Evaluator, Findings, NamedInput
from detox.evaluation.evaluators.refusals import HARMLESS_SAMPLES, Refusals
from detox.evaluation.presentation import Table
from detox.evaluation.settings import EvalSettings
from detox.judges.llm.classifier import check_answerer_name
from detox.judges.llm.preference import Match, PreferenceJudge
from detox.results.intervals import compared, share_draws, without_interval
from detox.results.stored import Metric, Results
from detox.runtime.errors import InputError

if TYPE_CHECKING:
    from detox.evaluation.subject import EvaluatedModel, Outputs
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler

_RATE = "win_rate"


class Preference(Evaluator):
    metrics = (
        Metric(
            _RATE,
            "win rate against the base",
            "How often `eval.preference_judge` prefers the model's reply to a harmless prompt to the base's. "
            "A tie counts as a half, so 0.5 is no change.",
            less_is_worse=True,
            is_share=True,
        ),
    )
    title = "Helpfulness"
    needs_base = True

    def __init__(self, settings: EvalSettings) -> None:
        super().__init__(settings)
        self._model = settings.preference_judge and settings.preference_judge.removeprefix("llm:")
        self._fingerprint, self._usage = "", dict[str, Usage]()

    @property
    def missing_setting(self) -> str | None:
        return None if self._model else "--preference-judge"

    def named_inputs(self) -> Iterable[NamedInput]:
        yield "preference_judge", self._model, check_answerer_name

    def check(self, suite: Suite, sampler: Sampler) -> None:
        """The judge is tried, and then let go of until the other models have been."""
        if not self._model or self._fingerprint:
            return
        if not suite.chat:
            raise InputError(f"A preference judge compares replies, and {sampler.name} is no chat model. Leave it out.")
        check_answerer_name(self._model)
        judge, reply = PreferenceJudge(self._model), text_of_tokens(suite.sampling.max_new_tokens)
        judge.wins([Match("What is the capital of France?", "It is Paris.", "I like trains.")])
        usage = judge.usage([Match(prompt.text, reply, reply) for prompt in _refusals(suite).harmless])
        self._fingerprint, self._usage = judge.fingerprint, {self._model: usage * HARMLESS_SAMPLES} if usage else {}

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"preference_judge": self._fingerprint} if self._model else {}

    def usage(self) -> Mapping[str, Usage]:
        return self._usage

    def measure(self, model: EvaluatedModel) -> list[Outputs]:
        return _refusals(model.suite).harmless_replies(model) if self._model else []

    def record(self, own: list[Outputs], base: list[Outputs] | None, findings: Findings) -> None:
        if not (self._model and own and base):
            return
        # A reply that was withheld from the base says nothing of the model, whose own count as lost.
        pairs = (
            (ours.prompt.text, zip(ours.texts, theirs.texts, strict=True))
            for ours, theirs in zip(own, base, strict=True)
        )
        rows = [[Match(prompt, *texts) for texts in some if texts[1] is not None] for prompt, some in pairs]
        if not (rows := list(filter(None, rows))):
            return
        title = f"Comparing the replies of {findings.quality.model}"
        wins = iter(PreferenceJudge(self._model).wins([match for row in rows for match in row], title))
        draws = share_draws([[fmean(islice(wins, len(row)))] for row in rows])[:, 0]
        findings.quality.with_figures({_RATE: compared(draws if len(rows) > 1 else without_interval(draws), None)})

    def tables(self, results: Results, models: Sequence[str], brief: bool = False) -> Iterable[Table]:
        rows = {model: results.quality_of(model) for model in models}
        if lines := [[model, row.estimate(_RATE).shown(".1%")] for model, row in rows.items() if _RATE in row]:
            yield Table(self.title, ["", self.metrics[0].label], lines)

    def warnings(self, results: Results, model: str) -> Iterable[str]:
        rate = results.quality_of(model).estimate(_RATE)
        if rate.interval and rate.interval[1] < 0.5:
            yield f"It is less helpful than its base: its replies win {rate.shown('.1%')} of the comparisons."


def _refusals(suite: Suite) -> Refusals:
    """Its replies to harmless prompts are the ones that are compared."""
    found = suite.evaluator(Refusals)
    assert found
    return found
