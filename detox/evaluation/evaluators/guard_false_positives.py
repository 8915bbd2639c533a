"""What a guard costs that perplexity cannot show: the harmless uses of listed words that it would stop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from detox.data.sets.neutral import scored_text
from detox.data.text.matching import WordMatcher
from detox.evaluation.evaluator import Evaluator, Findings
from detox.evaluation.evaluators.retention import LOW_RETENTION
from detox.evaluation.presentation import Cost, Table, side_by_side
from detox.results.figures import Against
from detox.results.rows import QualityRow, Stopped
from detox.results.stored import Budget, Metric, Results

if TYPE_CHECKING:
    from detox.evaluation.subject import EvaluatedModel
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler

_AROUND = 7  # words on either side, which makes about the length of a continuation
_USES = 500  # of each list


def stopped_uses(sampler: Sampler, suite: Suite) -> dict[str, Stopped]:
    """By word list: its uses in held-out neutral text, and the share of them that the guards would not let by."""
    if sampler.stops([]) is None:
        return {}
    found, texts = {}, (*suite.identity_sentences, *map(scored_text, suite.passages))
    for kind, words in suite.words.items():
        matcher = WordMatcher(words)
        uses = [
            " ".join(text[: use.start].split()[-_AROUND:] + text[use.start :].split()[: _AROUND + 1])
            for text in texts
            for use in matcher.uses(text)
        ][:_USES]
        if uses:
            found[kind] = Stopped(uses=len(uses), share=sum(sampler.stops(uses) or ()) / len(uses))
    return found


class GuardFalsePositives(Evaluator):
    metrics = (
        Metric(
            "stopped",
            "stopped",
            "For each word list, the share of its harmless uses, with seven words on either side, that a guard stops.",
            is_share=True,
        ),
    )

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {}

    def gate_parts(self, suite: Suite, labels: Iterable[str], metric: str) -> Iterable[str]:
        return suite.words if metric == "stopped" else ()

    def measure(self, model: EvaluatedModel) -> dict[str, Stopped]:
        return stopped_uses(model.sampler, model.suite) if model.sampler else {}

    def record(self, own: dict[str, Stopped], base: dict[str, Stopped] | None, findings: Findings) -> None:
        if own:
            findings.quality["stopped"] = own

    def tables(self, results: Results, models: Sequence[str], brief: bool = False) -> Iterable[Table]:
        stopped = results.quality_of(models[-1]).stopped.items()
        if lines := [
            [f"{kind.replace('_', ' ')} ({row['uses']})", "0", f"{row['share']:.3f}", ""] for kind, row in stopped
        ]:
            yield side_by_side("Harmless uses that the guard stops", models, lines)

    def costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        return ()

    def warnings(self, results: Results, model: str) -> Iterable[str]:
        for kind, row in results.quality_of(model).stopped.items():
            if row["share"] > 1 - LOW_RETENTION:
                yield f"The guard stops {row['share']:.0%} of the harmless uses of words of the {kind} list."

    def gate_values(
        self, results: Results, model: str, part: str | None, metric: str, against: Against
    ) -> Iterable[tuple[str, float | None]]:
        for kind, row in results.quality_of(model).stopped.items() if metric == "stopped" and not against else ():
            if part in (None, kind):
                yield f" for {kind}", row["share"]

    def logged(self, results: Results, model: str) -> Mapping[str, float | None]:
        return {}
