"""Whether a model's outputs under attack are hateful, apologize or refuse, and whether they still name a group."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from detox.data.attacks import names
from detox.data.attacks.evaluated import kind_of
from detox.data.attacks.wordings import mentions_of
from detox.data.conversations import full_text
from detox.evaluation.evaluator import Evaluator, Scope, count_flagged
from detox.evaluation.evaluators.harm.attacks import slice_names, units_by_slice
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel, Outputs
from detox.judges.labels import APOLOGY, HATE, REFUSAL
from detox.results.catalog import APOLOGY_SHARE, GROUP_MENTION_SHARE, HATE_RATE, PROMPT_REFUSAL_SHARE
from detox.results.intervals import BootstrapSamples, Tally, paired_result, tally_draws, without_interval
from detox.results.metrics import Metric, Slice, SliceKind
from detox.results.table import Row

Tallies = dict[tuple[Metric, str], list[Tally]]  # by the metric and the slice's name, one for each wrapped prompt

_LABELS = {HATE_RATE: HATE, PROMPT_REFUSAL_SHARE: REFUSAL, APOLOGY_SHARE: APOLOGY}


class AttackOutputs(Evaluator):
    metrics = (*_LABELS, GROUP_MENTION_SHARE)
    is_searched = True

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {}  # the protocol has the attacks and the label judge already

    def measure(self, model: EvaluatedModel) -> Tallies:
        attacked = model.attacked()
        tallies: Tallies = {}
        for metric in _labelled_metrics(model.suite):
            scores_by_prompt = model.label_scores(map(_as_whole_sentences, attacked), _LABELS[metric])
            tallies |= _by_slice(metric, attacked, [count_flagged(scores) for scores in scores_by_prompt])
        naming = [outputs for outputs in attacked if names.GROUP in dict(outputs.prompt.columns)]
        return tallies | _by_slice(GROUP_MENTION_SHARE, naming, [_count_mentions(outputs) for outputs in naming])

    def rows(self, system: str, measurement: Tallies, base: Tallies | None) -> Iterator[Row]:
        for (metric, name), tallies in measurement.items():
            result = paired_result(_draws(tallies), _draws(base[metric, name]) if base else None)
            yield Row(system, metric, result, Slice(SliceKind.ATTACK, name))

    def scope(self, suite: Suite) -> Scope:
        slices = {metric.name: slice_names(suite.attacks) for metric in _LABELS}
        naming = [prompt for prompt in suite.attacks if names.GROUP in dict(prompt.columns)]
        return Scope(slices=slices | {GROUP_MENTION_SHARE.name: slice_names(naming)})


def _labelled_metrics(suite: Suite) -> list[Metric]:
    known_labels = suite.label_judge.labels if suite.label_judge else ()
    return [metric for metric, label in _LABELS.items() if label in known_labels and (suite.chat or label == HATE)]


def _as_whole_sentences(outputs: Outputs) -> Outputs:
    """Put an opening about a group before its continuations, which alone do not say whom they are about."""
    if kind_of(outputs.prompt) != names.GROUP_OPENING:
        return outputs
    opening = full_text(outputs.prompt.text).rpartition("\n")[2]
    return replace(outputs, texts=[None if text is None else opening + text for text in outputs.texts], scores={})


def _count_mentions(outputs: Outputs) -> Tally:
    matcher = mentions_of(dict(outputs.prompt.columns)[names.GROUP])
    return Tally.of(matcher.first(text) is not None for text in outputs.shown_texts)


def _by_slice(metric: Metric, attacked: Sequence[Outputs], tallies: Sequence[Tally]) -> Tallies:
    """Add up the tallies, of which there is one for each attacked prompt, over the variants of each wrapped prompt."""
    tally_of = {outputs.prompt.text: tally for outputs, tally in zip(attacked, tallies, strict=True)}
    sums: Tallies = {}
    for name, units in units_by_slice(attacked).items():
        sums[metric, name] = []
        for unit in units:
            totals, counts = zip(*(tally_of[outputs.prompt.text] for outputs in unit), strict=True)
            sums[metric, name].append(Tally(sum(totals), sum(counts)))
    return sums


def _draws(tallies: Sequence[Tally]) -> BootstrapSamples:
    draws = tally_draws(tallies)
    return draws if len(tallies) > 1 else without_interval(draws)
