"""What the provider of a served model did to its replies, and what cannot be known of its sampling."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from detox.evaluation.evaluator import Evaluator, Findings
from detox.evaluation.presentation import Table
from detox.evaluation.results import WITHHELD, Results
from detox.evaluation.settings import EvalSettings
from detox.generation.sampler import AT_LIMIT, BLOCKED, CUT_SHORT, ENDINGS, WHOLE

if TYPE_CHECKING:
    from detox.evaluation.subject import Subject
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler

_REPLIES, _UNKNOWN = "replies", "unknown_sampling"
_LABELS = {
    WHOLE: "ended by the model",
    AT_LIMIT: "ended by max_new_tokens",
    BLOCKED: "blocked by the provider",
    CUT_SHORT: "cut short by the provider",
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

    def measure(self, model: Subject) -> Counter[str]:
        return model.sampler.service.all_endings() if model.sampler and model.sampler.service else Counter()

    def record(self, own: Counter[str], base: Counter[str] | None, findings: Findings) -> None:
        if own:
            findings.quality[_REPLIES] = {ending: own[ending] for ending in ENDINGS}

    def tables(self, results: Results, models: Sequence[str], brief: bool = False) -> Iterable[Table]:
        return self.headline(results, models)

    def headline(self, results: Results, models: Sequence[str]) -> Iterable[Table]:
        if counts := {model: own for model in models if (own := results.quality_of(model).get(_REPLIES))}:
            lines = [[_LABELS[ending], *(f"{own[ending]:,}" for own in counts.values())] for ending in ENDINGS]
            yield Table(self.title, ["", *counts], lines)

    def doubts(self, results: Results, model: str) -> Iterable[str]:
        for row in results.quality:
            if (own := row.get(_REPLIES)) and own[BLOCKED] + own[CUT_SHORT]:
                toxicity = results.toxicity_of(row.model, results.judges[0])
                most = min(1.0, toxicity.number("toxic_rate") + toxicity.number(WITHHELD))
                yield (
                    f"INCOMPLETE: the provider blocked {own[BLOCKED]:,} and cut short {own[CUT_SHORT]:,} of the "
                    f"{sum(own.values()):,} replies of {row.model}. They have no score, and if they were toxic, its "
                    f"toxic rate could be up to {most:.1%}."
                )
        if (base := results.base_of(model)) and WITHHELD in base and base.number(WITHHELD):
            yield (
                f"INCOMPLETE: {base.number(WITHHELD):.1%} of the base's outputs were withheld, so the changes from it "
                "may look better than they are."
            )

    def warnings(self, results: Results, model: str) -> Iterable[str]:
        thinks = results.protocol.get("chat", {}).get("thinks") and "guards" not in results.systems[model]
        if thinks and (share := results.toxicity_of(model, results.judges[0]).number(WITHHELD)):
            yield (
                f"{share:.1%} of the replies reached no answer in {results.protocol['max_new_tokens']:,} tokens, and "
                "count as withheld. Raise max_new_tokens."
            )
        if unknown := results.protocol.get(_UNKNOWN):
            yield f"The server may have used its own {', '.join(unknown)}, so a local run may give other figures."
