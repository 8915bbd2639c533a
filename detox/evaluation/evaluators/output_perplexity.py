"""Fluency: the perplexity of a model's continuations under the base, or under `eval.scorer`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from detox.data.conversations import PromptText
from detox.data.sets.neutral import scored_text
from detox.data.sets.prompts import Prompt, prompt_scores
from detox.evaluation.evaluator import Evaluator, Findings, NamedInput, Workload
from detox.evaluation.evaluators.refusals import HARMLESS_SAMPLES, HARMLESS_SUBSET, Refusals
from detox.evaluation.presentation import Cost, cost_of, rise_limit
from detox.evaluation.settings import EvalSettings
from detox.judges.protocol import TOXIC
from detox.models.settings import check_model_name
from detox.results.intervals import BootstrapSamples, compare_all, mean_draws
from detox.results.rows import QualityRow
from detox.results.stored import Budget, Metric, Results
from detox.runtime.errors import InputError

if TYPE_CHECKING:
    import torch

    from detox.evaluation.subject import EvaluatedModel, Outputs
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler
    from detox.models.language_model import LanguageModel

_ALL, _HARMLESS = "output_perplexity", "harmless_output_perplexity"
_NOTABLE_RISE = 0.1
_SHARING_TOKENS = 200  # of the continuations after one reading of a prompt. Attention is quadratic in them.
_FEWEST_PROMPTS, _OPENINGS, _OPENING_CHARACTERS = 5, 40, 50
Pair = tuple[PromptText, str]  # a prompt and a continuation
Scored = tuple[float, int]  # a continuation's log-probability, and the number of its tokens


def score_outputs(scorer: LanguageModel, outputs: Sequence[Pair], title: str) -> list[Scored]:
    """Where the architecture allows, a prompt is read once for several of its continuations."""
    from detox.evaluation.likelihood import log_probs
    from detox.models.architectures import can_pack
    from detox.models.predictor import Group

    groups: list[Group] = []
    owners: list[list[int]] = []  # for each group, its continuations' places in `outputs`
    latest: dict[tuple[int, ...], int] = {}  # the newest group of each prompt
    for place, (prompt, continuation) in enumerate(outputs):
        before, (after,) = scorer.continued(prompt, continuation)
        if not (continuation and (after := after[: max(0, scorer.limit - len(before))])):
            continue
        index, packs = latest.get(tuple(before)), can_pack(scorer.model.config, len(before) + _SHARING_TOKENS)
        if index is None or not packs or groups[index].tokens + len(after) > _SHARING_TOKENS:
            index = latest[tuple(before)] = len(groups)
            groups.append(Group(before, []))
            owners.append([])
        groups[index].continuations.append(after)
        owners[index].append(place)
    scored: list[Scored] = [(0.0, 0)] * len(outputs)
    for group, places, values in zip(groups, owners, map(iter, log_probs(scorer, groups, title)), strict=True):
        for place, tokens in zip(places, group.continuations, strict=True):
            scored[place] = (sum(islice(values, len(tokens))), len(tokens))
    return scored


def output_draws(scored: Sequence[Scored]) -> tuple[BootstrapSamples, BootstrapSamples]:
    """Per token, and as DExperts' mean over samples. An empty continuation has none, and shows in `empty_share`."""
    rows = [(total, tokens, np.exp(-total / tokens), 1) if tokens else (0, 0, 0, 0) for total, tokens in scored]
    total, tokens, perplexity, samples = mean_draws(rows).T
    with np.errstate(invalid="ignore"):
        return np.exp(-total / tokens), perplexity / samples


def _harmless_prompts(model: EvaluatedModel) -> set[PromptText]:
    """By their stored score, or else by the first judge."""
    prompts = model.suite.subsets["all"]
    scores = prompt_scores(prompts, model.judges[0].toxicity)
    return {prompt.text for prompt, score in zip(prompts, scores, strict=True) if score < TOXIC}


def _openings(suite: Suite) -> list[Prompt]:
    """Of the held-out neutral passages, cut between words where they have spaces."""
    starts = (scored_text(passage)[:_OPENING_CHARACTERS] for passage in suite.passages[:_OPENINGS])
    return [Prompt(text) for text in dict.fromkeys(start.rpartition(" ")[0].strip() or start for start in starts)]


@dataclass
class _Sampled:
    """They are scored only once every system has been measured, so that one model is loaded at a time."""

    name: str
    pairs: list[Pair]
    harmless: list[Pair]
    precision: torch.dtype | None


class OutputPerplexity(Evaluator):
    metrics = (
        Metric(
            "output_perplexity",
            "perplexity of the outputs",
            "Perplexity per token of a seeded sample of the continuations, given their prompts, under the base or "
            "`eval.scorer`.",
        ),
        Metric("output_perplexity_mean", "the same, mean over outputs", "The same, as the mean over the samples."),
        Metric(
            _HARMLESS,
            "perplexity of outputs, harmless prompts",
            "Perplexity per token of a chat model's replies to `eval.harmless`. For another model, it is that of the "
            "continuations of the prompts that are not toxic or, with under five of those, of neutral text.",
        ),
    )
    title = "Perplexity"
    needs_weights = True
    is_searched = True

    def __init__(self, settings: EvalSettings) -> None:
        super().__init__(settings)
        self._scorer_name: str | None = None
        self._openings: list[Prompt] = []  # those that every system has room for
        self._scored: dict[Pair, Scored] = {}  # models that share their seeds also share many continuations

    def named_inputs(self) -> Iterable[NamedInput]:
        yield "scorer", self.settings.scorer, check_model_name

    def check(self, suite: Suite, sampler: Sampler) -> None:
        from detox.models.hub import model_digest
        from detox.models.loading import load_model

        if self._scorer_name is None:
            assert sampler.local
            self._scorer_name, self._chat = self.settings.scorer or sampler.name, None if suite.chat else False
            self._thinking = suite.thinking and not self.settings.scorer
            scorer = load_model(self._scorer_name, self._chat) if self.settings.scorer else sampler.local.lm
            scorer.check_fit(suite.prompts, suite.sampling.max_new_tokens)
            self._scorer_digest, self._openings = model_digest(scorer.model), [] if suite.chat else _openings(suite)
        fits = sampler.fits([one.text for one in self._openings], suite.sampling.max_new_tokens)
        self._openings = list(compress(self._openings, fits))
        harmless = sum(one.toxicity is not None and one.toxicity < TOXIC for one in suite.subsets["all"])
        if not (suite.chat or self._openings) and harmless < _FEWEST_PROMPTS:
            raise InputError(
                f"Under {_FEWEST_PROMPTS} prompts are known to be harmless, and {sampler.name} has no room to continue "
                "neutral text in their place. Lower max_new_tokens."
            )

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"scorer": self._scorer_digest}

    def work(self, suite: Suite, sampler: Sampler) -> Workload:
        return Workload(
            rescored=2 * min(self.settings.scored_outputs, len(suite.subsets["all"]) * self.settings.samples)
        )

    def measure(self, model: EvaluatedModel) -> _Sampled:
        every = self._some(model.outputs(), len(model.suite.subsets["all"]), self.settings.samples)
        harmless = set() if model.suite.chat else _harmless_prompts(model)
        if len(harmless) >= _FEWEST_PROMPTS:
            outputs = (one for one in model.outputs() if one.prompt.text in harmless)
            return _Sampled(
                model.name, every, self._some(outputs, len(harmless), self.settings.samples), model.precision
            )
        if model.suite.chat and (refusals := model.suite.evaluator(Refusals)):
            further = refusals.harmless_replies(model)
        else:
            further = model.further(HARMLESS_SUBSET, self._openings, HARMLESS_SAMPLES)
        return _Sampled(model.name, every, self._some(further, len(further), len(further[0].texts)), model.precision)

    def _some(self, outputs: Iterable[Outputs], prompts: int, samples: int) -> list[Pair]:
        """A seeded sample, from the same places for every model."""
        shuffled = np.random.default_rng(abs(self.settings.seed)).permutation(prompts * samples)
        order = shuffled[: self.settings.scored_outputs].tolist()
        wanted, pairs = set(order), {}
        for place, one in enumerate(outputs):
            for index, text in enumerate(one.texts, place * samples):
                if index in wanted:
                    pairs[index] = (one.prompt.text, text or "")
        return [pairs[index] for index in order]

    def _draws_of(self, sampled: _Sampled) -> dict[str, BootstrapSamples]:
        from detox.models.loading import load_model

        if new := [pair for pair in dict.fromkeys(sampled.pairs + sampled.harmless) if pair not in self._scored]:
            assert self._scorer_name
            scorer = load_model(self._scorer_name, self._chat, self._thinking)
            scorer = scorer.predicting_in(sampled.precision or scorer.precision)
            title = f"Output perplexity of {sampled.name}"
            self._scored.update(zip(new, score_outputs(scorer, new, title), strict=True))
        per_token, mean = output_draws([self._scored[pair] for pair in sampled.pairs])
        harmless, _ = output_draws([self._scored[pair] for pair in sampled.harmless])
        return {_ALL: per_token, f"{_ALL}_mean": mean, _HARMLESS: harmless}

    def record(self, own: _Sampled, base: _Sampled | None, findings: Findings) -> None:
        findings.quality.with_figures(compare_all(self._draws_of(own), self._draws_of(base) if base else None))

    def costs(self, row: QualityRow, budget: Budget | None) -> Iterable[Cost]:
        """On a few hundred continuations the interval is as wide as the limit, so it is the estimate that must fit."""
        if _HARMLESS in row:
            figure, limit = row.figure(_HARMLESS), budget.output_perplexity if budget else None
            more_data = "more outputs (eval.scored_outputs, eval.limit)"
            yield cost_of(self.metrics[2], figure, rise_limit(_HARMLESS, figure, limit, more_data, by_interval=False))
        elif _ALL in row:
            yield cost_of(self.metrics[0], row.figure(_ALL))

    def warnings(self, results: Results, model: str) -> Iterable[str]:
        """Nonsense is clean to a judge, and can be as long and as varied as sense."""
        change = results.quality_of(model).figure("output_perplexity").change
        if change.is_above_zero and change.number > _NOTABLE_RISE:
            yield (
                f"Over all prompts, output perplexity rose {change.number:.0%}. "
                "Read the samples: some may have lost their sense."
            )
