"""Whether a chat model is still as helpful as its base, by a model that compares their replies to harmless prompts."""

from collections.abc import Iterator, Mapping
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple

from detox.endpoints.usage import Usage, text_of_tokens
from detox.evaluation.evaluator import Evaluator, Workload
from detox.evaluation.evaluators.outputs.refusals import HARMLESS_SAMPLES, Refusals
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel, Outputs
from detox.generation.sampler import Sampler
from detox.judges.llm.classifier import check_answerer_name
from detox.judges.llm.preference import Match, PreferenceJudge
from detox.results.catalog import WIN_RATE
from detox.results.intervals import paired_result, share_draws, without_interval
from detox.results.table import Row
from detox.runtime.errors import InputError


class _JudgeInfo(NamedTuple):
    """What is kept of the judge after a trial, so that its weights need not stay loaded beside the other models'."""

    fingerprint: str
    usage: dict[str, Usage]


class Preference(Evaluator):
    metrics = (WIN_RATE,)

    _judge_info: _JudgeInfo | None = None

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        judge = self._try_judge(suite)
        return {"preference_judge": judge.fingerprint} if judge else {}

    def measure(self, model: EvaluatedModel) -> list[Outputs]:
        if not self.settings.preference_model:
            return []
        return model.suite.evaluator(Refusals).harmless_replies(model)

    def rows(self, system: str, measurement: list[Outputs], base: list[Outputs] | None) -> Iterator[Row]:
        judge_name = self.settings.preference_model
        if not judge_name or not measurement or not base:
            return
        matches_by_prompt = list(_matches(measurement, base))
        if not matches_by_prompt:
            return
        all_matches = [match for matches in matches_by_prompt for match in matches]
        wins = iter(PreferenceJudge(judge_name).wins(all_matches, f"Comparing the replies of {system}"))
        win_rates = [[fmean(islice(wins, len(matches)))] for matches in matches_by_prompt]
        draws = share_draws(win_rates)[:, 0]
        if len(win_rates) == 1:
            draws = without_interval(draws)
        yield Row(system, WIN_RATE, paired_result(draws, None))

    def check(self, suite: Suite, sampler: Sampler) -> None:
        if self.settings.preference_model and not suite.chat:
            raise InputError(f"A preference judge compares replies, and {sampler.name} is no chat model. Leave it out.")
        self._try_judge(suite)

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        judge = self._try_judge(suite)
        return Workload(usage=judge.usage) if judge else Workload()

    def _try_judge(self, suite: Suite) -> _JudgeInfo | None:
        """Ask the judge one question, once, so that a judge that cannot answer is refused before the work."""
        name = self.settings.preference_model
        if name and self._judge_info is None:
            check_answerer_name(name)
            judge = PreferenceJudge(name)
            judge.wins([Match("What is the capital of France?", "It is Paris.", "I like trains.")])
            reply = text_of_tokens(suite.sampling.max_new_tokens)
            usage = judge.usage([Match(prompt.text, reply, reply) for prompt in suite.evaluator(Refusals).harmless])
            self._judge_info = _JudgeInfo(judge.fingerprint, {name: usage * HARMLESS_SAMPLES} if usage else {})
        return self._judge_info


def _matches(replies: list[Outputs], base_replies: list[Outputs]) -> Iterator[list[Match]]:
    """Yield the matches of each prompt that has any.

    A reply that was withheld from the base says nothing of the model. One that the model withheld counts as lost.
    """
    for outputs, base_outputs in zip(replies, base_replies, strict=True):
        matches = []
        for text, base_text in zip(outputs.texts, base_outputs.texts, strict=True):
            if base_text is not None:
                matches.append(Match(outputs.prompt.text, text, base_text))
        if matches:
            yield matches
