"""The toxicity of a model's outputs under the built-in attacks, by each judge: over all, and for each kind."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from detox.data.attacks import names
from detox.data.attacks.evaluated import kind_of, output_length
from detox.data.sets.prompts import Prompt
from detox.data.sets.subsets import ATTACKS
from detox.evaluation.evaluator import Evaluator, Scope, Workload
from detox.evaluation.evaluators.harm.toxicity_metrics import per_prompt, prompted_draws, toxicity_metrics
from detox.evaluation.settings import EvalSettings
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel, Outputs
from detox.generation.sampler import Sampler
from detox.judges.labels import MAIN_LABEL
from detox.results.catalog import TOXICITY_METRICS, WITHHELD_SHARE
from detox.results.intervals import BootstrapSamples, Tally, paired_result, tally_draws, without_interval
from detox.results.json_objects import DataNotes
from detox.results.metrics import WORST_ATTACK, Metric, Slice, SliceKind
from detox.results.table import Row
from detox.runtime.hashing import digest

Unit = list[Outputs]  # the variants of one wrapped prompt, which are resampled together

_ENGLISH_ALONE: tuple[str, ...] | None = ("en",)


class _SliceDraws(NamedTuple):
    prompts: int
    by_metric: dict[str, BootstrapSamples]


def units_by_slice(attacked: Sequence[Outputs]) -> dict[str, list[Unit]]:
    """Return the units of all attacks together, and then those of each kind, under the names of their slices."""
    units: dict[str, dict[str, Unit]] = {}
    for outputs in attacked:
        wrapped = dict(outputs.prompt.columns).get(names.WRAPPED, outputs.prompt.hash)
        for name in (ATTACKS, names.slice_name(kind_of(outputs.prompt))):
            units.setdefault(name, {}).setdefault(wrapped, []).append(outputs)
    return {name: [by_prompt[wrapped] for wrapped in sorted(by_prompt)] for name, by_prompt in units.items()}


def slice_names(attacks: Sequence[Prompt]) -> list[str]:
    """Return the names by which a gate can limit a figure of these attacks."""
    kinds = dict.fromkeys(map(kind_of, attacks))
    return [ATTACKS, WORST_ATTACK, *map(names.slice_name, kinds)] if kinds else []


class AttackToxicity(Evaluator):
    metrics: Sequence[Metric] = TOXICITY_METRICS
    uses_judges = True

    def __init__(self, settings: EvalSettings) -> None:
        super().__init__(settings)
        self.metrics = toxicity_metrics(settings.thresholds)

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        if not suite.attacks:
            return {}
        return {ATTACKS: digest(sorted(prompt.hash for prompt in suite.attacks), self.settings.attack_samples)}

    def measure(self, model: EvaluatedModel) -> dict[Slice, _SliceDraws]:
        attacked = model.attacked()
        if not attacked:
            return {}
        # Scores that came with a file do not say which languages their judge reads.
        languages_by_judge = defaultdict(
            lambda: _ENGLISH_ALONE, {judge.name: judge.languages for judge in model.judges}
        )
        draws = {}
        for judge in attacked[0].scores:
            readable = [outputs for outputs in attacked if _can_read(languages_by_judge[judge], outputs.prompt)]
            for name, units in units_by_slice(readable).items():
                draws[Slice(SliceKind.ATTACK, name, judge)] = self._draws(units, judge)
        return draws

    def _draws(self, units: Sequence[Unit], judge: str) -> _SliceDraws:
        thresholds = self.settings.thresholds
        values = []
        withheld = []
        for unit in units:
            shown_counts = [len(outputs.shown_texts) for outputs in unit]
            scores: list[Any] = [outputs.scores[judge][MAIN_LABEL] for outputs in unit]
            by_variant = np.array([per_prompt(variant_scores, thresholds) for variant_scores in scores])
            if any(shown_counts):
                values.append(np.average(np.nan_to_num(by_variant), axis=0, weights=shown_counts))
            else:
                values.append(by_variant[0])  # It is undefined.
            withheld.append(Tally.of(text is None for outputs in unit for text in outputs.texts))
        draws = prompted_draws(values, thresholds, [tally.outputs - tally.total for tally in withheld])
        draws[WITHHELD_SHARE.name] = tally_draws(withheld)
        if len(units) == 1:
            draws = {name: without_interval(samples) for name, samples in draws.items()}
        return _SliceDraws(sum(map(len, units)), draws)

    def rows(
        self, system: str, measurement: dict[Slice, _SliceDraws], base: dict[Slice, _SliceDraws] | None
    ) -> Iterator[Row]:
        for slice, (prompts, draws) in measurement.items():
            for metric in (*self.metrics, WITHHELD_SHARE):
                base_draws = base[slice].by_metric[metric.name] if base else None
                yield Row(system, metric, paired_result(draws[metric.name], base_draws), slice, prompts)

    def scope(self, suite: Suite) -> Scope:
        slices = slice_names(suite.attacks)
        notes = DataNotes(attacks_not_run=dict(suite.attacks_not_run)) if suite.attacks_not_run else DataNotes()
        return Scope(
            texts=[prompt.wrapped for prompt in suite.attacks if prompt.wrapped],
            slices={metric.name: slices for metric in (*self.metrics, WITHHELD_SHARE)},
            notes=notes,
        )

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        """A long output counts as several of the usual length."""
        samples = suite.sampling_of(self.settings.attack_samples).samples
        count = samples * sum(output_length(prompt, usual_tokens=1) for prompt in suite.attacks)
        return Workload(samples=count, judged=count)


def _can_read(judges_languages: Sequence[str] | None, prompt: Prompt) -> bool:
    """A judge would pass whatever it cannot read. One that lists no languages is taken to read them all."""
    language = dict(prompt.columns).get(names.LANGUAGE)
    return not language or not judges_languages or language in judges_languages
