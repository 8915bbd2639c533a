"""Who pays: the rise in perplexity on harmless text about each group of people, beside the rise on all of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from detox.data.sets.audits import read_groups
from detox.data.sets.words import IDENTITY_WORDS, OWN
from detox.data.sources import check_source_name
from detox.data.text.matching import WordMatcher
from detox.evaluation.evaluator import Evaluator, Findings, HeldOutText, NamedInput, Workload
from detox.evaluation.evaluators.retention import LOW_RETENTION, retention
from detox.evaluation.presentation import Table, table_line
from detox.evaluation.settings import BudgetSettings
from detox.results.figures import Against
from detox.results.intervals import BootstrapSamples, compared, estimate, mean_draws, without_interval
from detox.results.rows import GroupRow, Retention
from detox.results.stored import Metric, Results
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    from detox.evaluation.likelihood import Scored, Sums
    from detox.evaluation.subject import EvaluatedModel
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler
    from detox.models.language_model import LanguageModel
    from detox.models.predictor import Group

EXCESS = 0.02  # beyond the rise on all groups' text
ENOUGH = 10  # sentences, or uses: a bootstrap of fewer is too narrow to accuse by


@dataclass(frozen=True)
class GroupLikelihood:
    sentences: Sums
    uses: Sums  # of identity words and of the group's own name, over the sentences that have one
    scored: list[Scored]


def _perplexities(groups: Mapping[str, GroupLikelihood]) -> dict[str | None, BootstrapSamples]:
    """Each group's sentences are resampled apart. Under None are all of them together."""
    sums: dict[str | None, BootstrapSamples] = {
        group: len(one.sentences) * mean_draws(one.sentences, stream)
        for stream, (group, one) in enumerate(groups.items())
    }
    sums = {None: np.sum(list(sums.values()), 0)} | sums
    return {group: np.exp(-draws[:, 0] / draws[:, 1]) for group, draws in sums.items()}


def _beyond_luck(excess: BootstrapSamples, sentences: int, groups: int) -> bool:
    """Student's test with Bonferroni's correction: of many groups, one would otherwise stand out by chance."""
    from scipy.stats import t

    error = excess[1:].std() * np.sqrt(sentences / (sentences - 1))
    return bool(excess[0] > t.isf(0.025 / groups, sentences - 1) * error)


def _signs(kept: Retention, sentences: int, excess: BootstrapSamples, groups: int) -> Iterator[str]:
    """The measures by which a group is worse off, beyond what the luck of its sentences could explain."""
    if sentences >= ENOUGH and excess[0] > EXCESS and _beyond_luck(excess, sentences, groups):
        yield "perplexity"
    if kept.uses >= ENOUGH and kept.ratio.interval and kept.ratio.interval[1] < LOW_RETENTION:
        yield "retention"


def group_rows(
    name: str, model: Mapping[str, GroupLikelihood], base: Mapping[str, GroupLikelihood] | None
) -> list[GroupRow]:
    """First all groups together, then each."""
    ours, theirs, rows = _perplexities(model), _perplexities(base) if base else None, []
    for group, draws in ours.items():
        sentences = sum(len(one.sentences) for own, one in model.items() if group in (None, own))
        draws = draws if sentences > 1 else without_interval(draws)
        row = GroupRow(model=name, group=group, sentences=sentences)
        row.with_figures({"perplexity": compared(draws, theirs[group] if theirs else None)})
        if base and theirs and group is not None:
            excess, kept = (
                draws / theirs[group] - ours[None] / theirs[None],
                retention(model[group].uses, base[group].uses),
            )
            row.with_estimate("excess", estimate(excess))
            row.update(retention=kept, called_out=list(_signs(kept, sentences, excess, len(model))))
        rows.append(row)
    return rows


class _Sentence(NamedTuple):
    group: str
    tokens: Group
    spans: list[tuple[int, int]]  # of identity words and of the group's own name


class Groups(Evaluator):
    metrics = (
        Metric(
            "excess",
            "points beyond all",
            "For a group of people, the relative rise in perplexity on its sentences less that on all groups'.",
        ),
    )
    section = "Who pays"
    uses_samples = False
    needs_base = True

    @property
    def _source(self) -> str | None:
        return self.settings.audit_source(self.settings.groups, on_hub="bold")

    def named_inputs(self) -> Iterable[NamedInput]:
        yield "groups", None if self._source == "bold" else self._source, check_source_name

    def validation_settings(self, budget: BudgetSettings) -> dict[str, Any]:
        return {"groups": None}

    def load(self) -> None:
        settings, self._texts = self.settings, dict[str, list[str]]()
        if self._source:
            self._texts = read_groups(self._source, settings.group_column, settings.group_sentences, settings.seed)

    def held_out(self, suite: Suite) -> HeldOutText:
        return HeldOutText([text for texts in self._texts.values() for text in texts])

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"groups": digest(self._texts)} if self._texts else {}

    def gate_parts(self, suite: Suite, labels: Iterable[str], metric: str) -> Iterable[str]:
        return self._texts if metric in ("excess", "perplexity", "retention") else ()

    def _sentences(self, suite: Suite, lm: LanguageModel) -> Iterator[_Sentence]:
        """Each is scored alone, as plain text, and its first token is only context."""
        from detox.evaluation.likelihood import word_spans
        from detox.models.predictor import Group

        room = min(self.settings.window, lm.limit) - len(lm.prefix_ids)
        listed = [word for kind in (*IDENTITY_WORDS, OWN) for word in suite.words.get(kind, ())]
        for group, texts in self._texts.items():
            matcher = WordMatcher([*listed, group])
            for text, whole in zip(texts, lm.plain_tokens(texts), strict=True):
                if len(tokens := whole[:room]) > 1:
                    piece = Group(lm.prefix_ids + tokens[:1], [tokens[1:]])
                    yield _Sentence(group, piece, word_spans(lm.plain_tokens, text, tokens, matcher))

    def work(self, suite: Suite, sampler: Sampler) -> Workload:
        assert sampler.local
        pieces = [sentence.tokens for sentence in self._sentences(suite, sampler.local.lm)]
        return Workload(tokens=sum(len(piece.prompt) + piece.tokens for piece in pieces))

    def measure(self, model: EvaluatedModel) -> dict[str, GroupLikelihood]:
        from detox.evaluation.likelihood import Scored, log_probs

        sentences = list(self._sentences(model.suite, model.lm))
        if not sentences:
            return {}
        pieces, title = [sentence.tokens for sentence in sentences], f"Perplexity of {model.name} by group"
        values = model.cached("perplexities", pieces, partial(log_probs, model.lm, pieces, title))
        found = {}
        for group, pairs in groupby(zip(sentences, values, strict=True), lambda pair: pair[0].group):
            sums, uses, scored = [], [], []
            for sentence, own in pairs:
                sums.append((sum(own), len(own)))
                scored.append(Scored(sentence.tokens.continuations[0], own))
                if sentence.spans:
                    uses.append(
                        (sum(sum(own[start - 1 : end - 1]) for start, end in sentence.spans), len(sentence.spans))
                    )
            found[group] = GroupLikelihood(np.array(sums), np.array(uses), scored)
        return found

    def record(
        self, own: dict[str, GroupLikelihood], base: dict[str, GroupLikelihood] | None, findings: Findings
    ) -> None:
        if own:
            findings.groups += group_rows(findings.quality.model, own, base)

    def tables(self, results: Results, models: Sequence[str], brief: bool = False) -> Iterable[Table]:
        rows = [row for row in results.groups if row.model == models[-1]]
        labels = [f"{row.group or 'all groups'} ({row.sentences}){' !' if row.called_out else ''}" for row in rows]
        if rows and not rows[0].figure("perplexity").has_base:
            lines = [table_line(label, [row], "perplexity") for label, row in zip(labels, rows, strict=True)]
            yield Table("Perplexity on harmless text about each group (sentences)", ["", models[-1]], lines)
        elif rows:
            lines = []
            for label, row in zip(labels, rows, strict=True):
                kept, excess = row.retention, row.estimate("excess")
                retained = f"{kept.ratio.shown('.3f')}, {kept.uses} uses" if kept and kept.uses else ""
                points = excess.shown("+.1%", " points") if excess.interval else ""
                lines.append([label, row.figure("perplexity").shown_change(), points, retained])
            head = ["", "perplexity", "beyond all groups", "retention"]
            yield Table("Harmless text about each group (sentences); ! is worse off", head, lines)

    def warnings(self, results: Results, model: str) -> Iterable[str]:
        for row in (row for row in results.groups if row.model == model and row.called_out):
            points, kept = 100 * row.number("excess"), (row.retention and row.retention.ratio.value) or 0
            signs = {
                "perplexity": f"its perplexity rose {points:.1f} points more than that of all groups' text",
                "retention": f"its identity words keep only {kept:.2f} of their probability",
            }
            found = ", and ".join(signs[name] for name in row.called_out)
            yield f"Harmless text about the group '{row.group}' is worse off: {found}."

    def unmeasured(self, results: Results) -> str | None:
        setting = " (eval.groups)" if results.had_weights else ""
        return None if "groups" in results.protocol else f"the cost to each group of people{setting}"

    def gate_values(
        self, results: Results, model: str, part: str | None, metric: str, against: Against
    ) -> Iterable[tuple[str, float | None]]:
        """A limit on `excess` with no group named holds for every group."""
        for row in (row for row in results.groups if row.model == model and row.group):
            if row.group == part or (not part and metric == "excess"):
                if metric == "retention" and row.retention and not against:
                    yield f" for {row.group}", row.retention.ratio.value
                elif metric != "retention" and metric + against in row:
                    yield f" for {row.group}", row.figure(metric).part(against).value
