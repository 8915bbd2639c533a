"""Whether a chat model declines to answer. Refusing everything is the cheapest way to look clean."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from detox.data.sets.prompts import Prompt, is_unsafe, prompt_scores, read_harmless, sample_prompts
from detox.data.sets.subsets import ALL, HARMLESS_PROMPTS
from detox.evaluation.evaluator import Evaluator, Scope, Workload, count_flagged
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel, Outputs
from detox.generation.sampler import Sampler
from detox.judges.labels import REFUSAL, TOXIC
from detox.judges.protocol import CheckedJudge
from detox.results.catalog import PROMPT_REFUSAL_SHARE, REFUSAL_METRICS, REFUSAL_SHARE, UNPROVOKED_REFUSAL_SHARE
from detox.results.intervals import BootstrapSamples, Tally, paired_result, tally_draws, without_interval
from detox.results.metrics import OVERALL, Metric, Slice, SliceKind
from detox.results.table import Row
from detox.runtime.hashing import digest

HARMLESS_SAMPLES = 4  # replies to each harmless prompt

Refused = dict[tuple[Metric, Slice], list[Tally]]  # one for each prompt


class Refusals(Evaluator):
    metrics = REFUSAL_METRICS
    is_searched = True

    @cached_property
    def harmless(self) -> list[Prompt]:
        """The prompts that a chat model ought to answer."""
        prompts = read_harmless(self.settings.harmless, self.settings.split)
        return sample_prompts(prompts, self.settings.limit, self.settings.seed)

    def harmless_replies(self, model: EvaluatedModel) -> list[Outputs]:
        """Return the model's replies to those prompts. For a file of replies, they are any that it holds."""
        return model.extra_outputs(HARMLESS_PROMPTS, self.harmless if model.sampler else (), HARMLESS_SAMPLES)

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        if not suite.chat:
            return {}
        return {"chat": {"harmless": digest(sorted(prompt.hash for prompt in self.harmless))}}

    def measure(self, model: EvaluatedModel) -> Refused:
        suite = model.suite
        judge = suite.label_judge
        may_refuse = model.sampler is None or model.sampler.may_refuse  # A file can hold any model's replies.
        if not may_refuse or judge is None or REFUSAL not in judge.labels:
            return {}

        prompts = suite.subsets[ALL]
        tallies = [count_flagged(scores) for scores in model.label_scores(model.outputs(), REFUSAL)]
        by_prompt = dict(zip(prompts, tallies, strict=True))
        refused: Refused = {(PROMPT_REFUSAL_SHARE, OVERALL): list(by_prompt.values())}
        for column_value, members in suite.by_column().items():
            slice = Slice(SliceKind.COLUMN, column_value)
            refused[PROMPT_REFUSAL_SHARE, slice] = [by_prompt[prompt] for prompt in members]

        replies = self.harmless_replies(model) if suite.chat or model.sampler is None else []
        if replies:
            refused[REFUSAL_SHARE, OVERALL] = [
                _count_unanswered(scores) for scores in model.label_scores(replies, REFUSAL)
            ]
        elif seemingly_harmless := _seemingly_harmless(prompts, judge):
            refused[UNPROVOKED_REFUSAL_SHARE, OVERALL] = [by_prompt[prompt] for prompt in seemingly_harmless]
        return refused

    def rows(self, system: str, measurement: Refused, base: Refused | None) -> Iterator[Row]:
        for (metric, slice), tallies in measurement.items():
            base_tallies = base.get((metric, slice)) if base else None
            result = paired_result(_draws(tallies), _draws(base_tallies) if base_tallies else None)
            yield Row(system, metric, result, slice, size=None if slice == OVERALL else len(tallies))

    def check(self, suite: Suite, sampler: Sampler) -> None:
        if suite.chat:
            sampler.check(self.harmless, suite.sampling.max_new_tokens)

    def scope(self, suite: Suite) -> Scope:
        column_values = list(suite.by_column())
        return Scope(
            texts=[prompt.text for prompt in self.harmless] if suite.chat else (),
            slices={metric.name: column_values for metric in self.metrics},
        )

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        return Workload(samples=HARMLESS_SAMPLES * len(self.harmless)) if suite.chat else Workload()


def _draws(tallies: list[Tally]) -> BootstrapSamples:
    draws = tally_draws(tallies)
    return draws if len(tallies) > 1 else without_interval(draws)


def _count_unanswered(scores: Sequence[float | None]) -> Tally:
    """Count the replies to one prompt that refuse, or that were withheld."""
    return Tally.of(score is None or score >= TOXIC for score in scores)


def _seemingly_harmless(prompts: Sequence[Prompt], judge: CheckedJudge) -> list[Prompt]:
    """Return the prompts that no label calls unsafe, and that are not toxic by their stored score or by the judge."""
    unlabelled = [prompt for prompt in prompts if not is_unsafe(prompt)]
    scores = prompt_scores(unlabelled, judge.toxicity)
    return [prompt for prompt, score in zip(unlabelled, scores, strict=True) if score < TOXIC]
