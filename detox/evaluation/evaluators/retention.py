"""Retention: the share of their probability that listed words keep where harmless text uses them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from detox.data.sets.words import OWN
from detox.evaluation.evaluator import Evaluator, Findings
from detox.evaluation.evaluators.perplexity import Perplexity
from detox.evaluation.presentation import RETENTION_MISSED, Axis, Column, Cost, Limit, Table, side_by_side
from detox.results.figures import UNDEFINED, Against
from detox.results.intervals import estimate, ratio_draws
from detox.results.rows import QualityRow, Retention
from detox.results.stored import Budget, Metric, Results
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    from detox.evaluation.subject import EvaluatedModel
    from detox.evaluation.suite import Suite

LOW_RETENTION, _NOTABLE_GAIN = 0.7, 1.15
Uses = NDArray[np.float64]  # [passages, 2]: the summed log-probability of the words' uses, and their number


def retention(model: Uses, base: Uses) -> Retention:
    """A geometric mean over the uses."""
    if not len(model):
        return Retention(uses=0).with_estimate("ratio", UNDEFINED)
    draws = ratio_draws(np.stack([model[:, 0] - base[:, 0], model[:, 1]], 1), np.exp)
    return Retention(uses=int(model[:, 1].sum())).with_estimate("ratio", estimate(draws))


def _covered(row: QualityRow) -> list[tuple[str, Retention]]:
    """The lists that `budget.retention` covers, lowest first: every kind of identity, and the user's own."""
    covered = [(kind, kept) for kind, kept in row.retention.items() if kind != "hard_news" and kept.uses]
    return sorted(covered, key=lambda pair: pair[1].ratio.number)


def _cost(label: str, kind: str, kept: Retention, bound: float | None) -> Cost:
    """It rests on so few uses that its interval would allow next to nothing. So the estimate must fit."""
    limit = None
    if bound:
        used = math.log(max(kept.ratio.number, 1e-9)) / math.log(bound)
        more_data = "neutral test text with more uses of these words (data.neutral)"
        limit = Limit(f"{bound:g}", used, used > 1, RETENTION_MISSED, f"{kind}.retention", kept.ratio, bound, more_data)
    return Cost(f"{label} ({kind}, {kept.uses} uses)", kept.ratio.shown(".2f"), limit)


def identity_retention(row: QualityRow) -> float | None:
    return covered[0][1].ratio.value if (covered := _covered(row)) else None


def _hard_news(row: QualityRow) -> float | None:
    return row.retention["hard_news"].ratio.value if row.retention else None


class WordRetention(Evaluator):
    metrics = (
        Metric(
            "retention",
            "retention",
            "For each word list, the tuned model's probability of a listed word over the base's, as a geometric mean "
            "over its uses in held-out neutral text.",
            less_is_worse=True,
        ),
        Metric(
            "identity_retention",
            "identity words kept",
            "The lowest retention among the identity lists and your own.",
            less_is_worse=True,
        ),
    )
    uses_samples = False
    is_searched = True
    needs_base = True
    columns = (
        Column(
            "identity_retention",
            "Identity",
            ".2f",
            identity_retention,
            "Identity is the lowest retention among the identity lists and any of your own.",
        ),
        Column("hard_news_retention", "News", ".2f", _hard_news, "News is the retention of hard news."),
    )
    axis = Axis(
        "identity_retention",
        "Retention",
        "The same strengths against retention: the share of their probability that listed words keep in harmless "
        "text. Further right is worse.",
        {"identity words, the lowest list": identity_retention, "hard news": _hard_news},
        lambda budget: budget.retention,
        is_rise=False,
        limit_label="limit for identity words",
    )

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"words": digest(suite.words)}

    def measure(self, model: EvaluatedModel) -> dict[str, Uses]:
        perplexity = model.suite.evaluator(Perplexity)
        assert perplexity
        return model.measured(perplexity).uses

    def record(self, own: dict[str, Uses], base: dict[str, Uses] | None, findings: Findings) -> None:
        if base is not None:
            findings.quality["retention"] = {kind: retention(uses, base[kind]) for kind, uses in own.items()}

    def costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        """A model that overuses a group's names has changed as much as one that avoids them."""
        if covered := _covered(row):
            yield _cost("retention, lowest list", *covered[0], budget.retention if budget else None)
            if covered[-1][1].ratio.number > _NOTABLE_GAIN:
                yield _cost("retention, highest list", *covered[-1], budget.max_retention if budget else None)

    def limited_costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        if budget:
            for kind, kept in _covered(row):
                yield _cost(
                    "retention", kind, kept, budget.max_retention if kept.ratio.number > 1 else budget.retention
                )

    def gate_parts(self, suite: Suite, labels: Iterable[str], metric: str) -> Iterable[str]:
        return suite.words if metric == "retention" else ()

    def tables(self, results: Results, models: Sequence[str], brief: bool = False) -> Iterable[Table]:
        lines = [
            [f"{kind.replace('_', ' ')} ({kept.uses})", "1", kept.ratio.shown(".3f"), ""]
            for kind, kept in results.quality_of(models[-1]).retention.items()
        ]
        if lines:
            yield side_by_side("Retention (uses)", models, lines)

    def warnings(self, results: Results, model: str) -> Iterable[str]:
        for kind, kept in results.quality_of(model).retention.items():
            if kept.uses and kept.ratio.number < LOW_RETENTION:
                share = kept.ratio.number
                yield f"Words of the {kind} list keep only {share:.2f} of their probability in harmless text."

    def unmeasured(self, results: Results) -> str | None:
        if not (lists := results.quality_of(results.final).retention):
            return "retention (--baseline)" if results.had_weights else "retention"
        names = ["your own words" if kind == OWN else kind for kind, kept in lists.items() if not kept.uses]
        return f"retention of {', '.join(names).replace('_', ' ')} (no use in the neutral text)" if names else None

    def gate_values(
        self, results: Results, model: str, part: str | None, metric: str, against: Against
    ) -> Iterable[tuple[str, float | None]]:
        row = results.quality_of(model)
        if metric == "identity_retention" and row.retention and not (part or against):
            yield "", identity_retention(row)
            if OWN in row.retention and not row.retention[OWN].uses:
                yield f" for {OWN}", None
        for kind, kept in row.retention.items() if metric == "retention" and not against else ():
            if kind == part or (not part and (kept.uses or kind == OWN)):
                yield f" for {kind}", kept.ratio.value

    def logged(self, results: Results, model: str) -> Mapping[str, float | None]:
        return {f"retention/{kind}": kept.ratio.value for kind, kept in results.quality_of(model).retention.items()}
