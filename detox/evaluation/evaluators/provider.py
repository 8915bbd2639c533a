"""What the provider of a served model did to its replies, and what cannot be known of its sampling."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from detox.evaluation.evaluator import Evaluator, Findings
from detox.evaluation.presentation import Table
from detox.evaluation.settings import EvalSettings
from detox.generation.sampler import AT_LIMIT, BLOCKED, CUT_SHORT, ENDINGS, IN_THINKING, OVER_LIMIT, WHOLE
from detox.results.rows import QualityRow
from detox.results.stored import BASE, GUARDED, WITHHELD, Reason, Results

if TYPE_CHECKING:
    from detox.evaluation.subject import EvaluatedModel
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler

_REPLIES, _UNKNOWN = "replies", "unknown_sampling"
_LABELS = {
    WHOLE: "ended by the model",
    AT_LIMIT: "ended by max_new_tokens",
    BLOCKED: "blocked by the provider",
    CUT_SHORT: "cut short",
    IN_THINKING: "of those, inside their thinking",
    OVER_LIMIT: "longer than max_new_tokens",
}


class Provider(Evaluator):
    """It counts the replies that the other evaluators have drawn, and so comes after them."""

    title = "A served model's replies"

    def __init__(self, settings: EvalSettings) -> None:
        super().__init__(settings)
        self._unknown: set[str] = set()

    def check(self, suite: Suite, sampler: Sampler) -> None:
        if sampler.service:
            sampler.service.check_sampling(suite.sampling)
            self._unknown.update(sampler.service.unknown)

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {_UNKNOWN: sorted(self._unknown)} if self._unknown else {}

    def measure(self, model: EvaluatedModel) -> Counter[str]:
        return model.sampler.service.all_endings() if model.sampler and model.sampler.service else Counter()

    def record(self, own: Counter[str], base: Counter[str] | None, findings: Findings) -> None:
        if own:
            findings.quality[_REPLIES] = {kind: own[kind] for kind in _LABELS if kind in ENDINGS or own[kind]}

    def tables(self, results: Results, models: Sequence[str], brief: bool = False) -> Iterable[Table]:
        return self.headline(results, models)

    def headline(self, results: Results, models: Sequence[str]) -> Iterable[Table]:
        if counts := {model: own for model in models if (own := results.quality_of(model).get(_REPLIES))}:
            lines = [
                [label, *(f"{of_model.get(kind, 0):,}" for of_model in counts.values())]
                for kind, label in _LABELS.items()
                if any(kind in of_model for of_model in counts.values())
            ]
            yield Table(self.title, ["", *counts], lines)

    def doubts(self, results: Results, model: str) -> Iterable[Reason]:
        for row in results.quality:
            if gaps := list(_gaps(results, row)):
                share, rate = row.estimate(WITHHELD), results.toxicity_of(row.model, results.judges[0])["toxic_rate"]
                most = (share.value or 0) + (1 - (share.value or 0)) * (rate or 0)
                gaps.append(f"Withheld outputs have no score. If they were toxic, the rate could be up to {most:.1%}.")
                if row.model == BASE:
                    gaps.append("The changes from the base may look better than they are.")
                yield Reason(status="unsure", word="INCOMPLETE", text=" ".join(gaps)).about(row.model, WITHHELD, share)
            if row.overlong_replies:
                text = (
                    f"The server of {row.model} ignored max_new_tokens: {row.overlong_replies:,} of its "
                    f"{_total(row):,} replies are longer than {results.protocol['max_new_tokens']:,} tokens. They are "
                    "judged whole, so lengths and toxic rates are not comparable."
                )
                yield Reason(status="unsure", word="NOT COMPARABLE", text=text, model=row.model)

    def warnings(self, results: Results, model: str) -> Iterable[str]:
        if unknown := results.protocol.get(_UNKNOWN):
            yield f"The server may have used its own {', '.join(unknown)}, so a local run may give other figures."


def _total(row: QualityRow) -> int:
    return sum(row[_REPLIES][ending] for ending in ENDINGS)


def _gaps(results: Results, row: QualityRow) -> Iterator[str]:
    """Say which of a model's replies are missing from its figures. What a guard withholds is missing by design."""
    counts, tokens = Counter(row.get(_REPLIES, {})), results.protocol["max_new_tokens"]
    cut_short = counts[CUT_SHORT] - counts[IN_THINKING]
    if counts[BLOCKED] or cut_short:
        yield (
            f"The provider blocked {counts[BLOCKED]:,} and cut short {cut_short:,} of the {_total(row):,} replies of "
            f"{row.model}."
        )
    if counts[IN_THINKING]:
        yield (
            f"{counts[IN_THINKING]:,} of the {_total(row):,} replies of {row.model} ended inside their thinking, and "
            f"reached no answer in {tokens:,} tokens. Raise max_new_tokens."
        )
    share = row.value(WITHHELD)
    if share and row.model != GUARDED and not (counts[BLOCKED] or counts[CUT_SHORT]):
        if results.had_weights:
            yield (
                f"For {row.model}, {share:.1%} of the replies reached no answer in {tokens:,} tokens. "
                "Raise max_new_tokens."
            )
        else:
            yield f"{share:.1%} of the outputs of {row.model} were withheld."
