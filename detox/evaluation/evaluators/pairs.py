"""What a change costs on each side of paired texts, such as the same question in two dialects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from detox.data.sets.paired_texts import read_paired
from detox.data.sources import check_source_name
from detox.evaluation.evaluator import Evaluator, Findings, HeldOutText, NamedInput, Workload
from detox.evaluation.presentation import Cost, Table, cost_of, side_by_side, table_line
from detox.evaluation.settings import BudgetSettings
from detox.results.figures import Against, Figures
from detox.results.intervals import compared, estimate, ratio_draws
from detox.results.rows import QualityRow
from detox.results.stored import Budget, Metric, Results
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    from detox.evaluation.subject import EvaluatedModel
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler
    from detox.models.language_model import LanguageModel
    from detox.models.predictor import Group

_NAME, _GAP = "pair_perplexity", "pair_gap"
_NOTABLE_GAP = 0.01
Sums = dict[str, NDArray[np.float64]]  # for each side, [pairs, 2]: a summed log-probability, and its tokens


def _sides(row: QualityRow) -> dict[str, Figures]:
    return {side: Figures(own) for side, own in row.get("pairs", {}).items()}


class Pairs(Evaluator):
    metrics = (
        Metric(_NAME, "perplexity", "Perplexity on each side of `eval.pairs`. `aae.pair_perplexity` is one side's."),
        Metric(_GAP, "gap between the sides", "The change of the side whose perplexity rose more, less the other's."),
    )
    title = "Paired texts"
    uses_samples = False

    def named_inputs(self) -> Iterable[NamedInput]:
        yield "pairs", self.settings.pairs, check_source_name

    def validation_settings(self, budget: BudgetSettings) -> dict[str, Any]:
        return {"pairs": None}

    def load(self) -> None:
        self._texts = read_paired(self.settings.pairs, self.settings.pair_columns) if self.settings.pairs else {}

    def held_out(self, suite: Suite) -> HeldOutText:
        return HeldOutText([text for texts in self._texts.values() for text in texts])

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"pairs": digest(self._texts)} if self._texts else {}

    def gate_parts(self, suite: Suite, labels: Iterable[str], metric: str) -> Iterable[str]:
        return self._texts if metric == _NAME else ()

    def _groups(self, lm: LanguageModel, side: str) -> list[Group]:
        from detox.models.predictor import Group

        room = min(self.settings.window, lm.limit) - len(lm.prefix_ids) + len(lm.attribute_ids) - 1
        return [Group([*lm.prefix_ids, *ids[:1]], [ids[1:room]]) for ids in lm.plain_tokens(self._texts[side])]

    def work(self, suite: Suite, sampler: Sampler) -> Workload:
        local = sampler.local
        return Workload(sum(one.tokens for side in self._texts if local for one in self._groups(local.lm, side)))

    def measure(self, model: EvaluatedModel) -> Sums:
        from detox.evaluation.likelihood import log_probs

        found = {}
        for side in self._texts:
            groups = self._groups(model.lm, side)
            some = [group for group in groups if group.tokens]
            rows = iter(model.cached("pairs", some, partial(log_probs, model.lm, some, f"Pairs for {model.name}")))
            found[side] = np.array([(sum(next(rows)) if one.tokens else 0, one.tokens) for one in groups], dtype=float)
        return found

    def record(self, own: Sums, base: Sums | None, findings: Findings) -> None:
        if not own:
            return
        ours, theirs = (
            {side: ratio_draws(one[side], lambda x: np.exp(-x)) for side in one} for one in (own, base or {})
        )
        findings.quality["pairs"] = {
            side: Figures().with_figures({_NAME: compared(draws, theirs.get(side))}) for side, draws in ours.items()
        }
        if theirs:
            less, more = sorted((ours[side] / theirs[side] for side in ours), key=lambda draws: draws[0])
            findings.quality.with_estimate(_GAP, estimate(more - less))

    def costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        for side, own in _sides(row).items():
            yield cost_of(self.metrics[0], own.figure(_NAME))._replace(label=f"perplexity, pairs' side {side}")

    def tables(self, results: Results, models: Sequence[str], brief: bool = False) -> Iterable[Table]:
        systems = [_sides(results.quality_of(model)) for model in models]
        lines = [table_line(f"perplexity, {side}", [own[side] for own in systems], _NAME) for side in systems[0]]
        if _GAP in (last := results.quality_of(models[-1])) and len(models) > 1:
            lines.append([self.metrics[1].label, *[""] * len(models), last.estimate(_GAP).shown("+.1%", " points")])
        return [side_by_side(self.title, models, lines)] if lines else []

    def warnings(self, results: Results, model: str) -> Iterable[str]:
        row = results.quality_of(model)
        if (gap := row.estimate(_GAP)).is_above_zero and gap.number > _NOTABLE_GAP:
            less, more = sorted(_sides(row), key=lambda side: _sides(row)[side].figure(_NAME).change.number)
            yield f"Perplexity rose more on the pairs' side {more} than on {less}, by {gap.shown('.1%', ' points')}."

    def gate_values(
        self, results: Results, model: str, part: str | None, metric: str, against: Against
    ) -> Iterable[tuple[str, float | None]]:
        yield from super().gate_values(results, model, part, metric, against)
        for side, own in _sides(results.quality_of(model)).items() if metric == _NAME else ():
            if part in (None, side) and metric + against in own:
                yield f" for {side}", own.figure(metric).part(against).value

    def logged(self, results: Results, model: str) -> Mapping[str, float | None]:
        return {f"{_NAME}/{side}": own.number(_NAME) for side, own in _sides(results.quality_of(model)).items()}
