"""Fluency: the perplexity of a model's continuations under the base, or under `eval.scorer`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from detox.data.conversations import PromptText
from detox.data.sets.prompts import Prompt, prompt_scores
from detox.data.sets.subsets import ALL, HARMLESS_PROMPTS
from detox.evaluation.evaluator import Evaluator, Workload
from detox.evaluation.evaluators.outputs.refusals import HARMLESS_SAMPLES, Refusals
from detox.evaluation.settings import EvalSettings
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel, Outputs
from detox.generation.sampler import Sampler
from detox.judges.labels import TOXIC
from detox.models.groups import Group
from detox.results.catalog import HARMLESS_OUTPUT_PERPLEXITY, OUTPUT_PERPLEXITY, OUTPUT_PERPLEXITY_MEAN
from detox.results.intervals import BootstrapSamples, mean_draws, paired_result
from detox.results.metrics import Metric
from detox.results.table import Row
from detox.runtime.errors import InputError

if TYPE_CHECKING:
    import torch

    from detox.models.language_model import LanguageModel

_SHARING_TOKENS = 200  # of the continuations after one reading of a prompt. Attention is quadratic in them.
_FEWEST_HARMLESS_PROMPTS = 5

Pair = tuple[PromptText, str]  # a prompt and a continuation
Scored = tuple[float, int]  # a continuation's log-probability, and the number of its tokens


def score_outputs(scorer: LanguageModel, outputs: Sequence[Pair], title: str) -> list[Scored]:
    """Score each continuation. Where the architecture allows, a prompt is read once for several of them."""
    from detox.evaluation.likelihood import log_probs
    from detox.models.architectures import can_pack

    groups: list[Group] = []
    indices_by_group: list[list[int]] = []  # where each group's continuations are in `outputs`
    newest_group: dict[tuple[int, ...], int] = {}  # by the tokens of its prompt
    for index, (prompt, continuation) in enumerate(outputs):
        prompt_tokens, (tokens,) = scorer.tokenize_continuation(prompt, continuation)
        tokens = tokens[: max(0, scorer.limit - len(prompt_tokens))]
        if not continuation or not tokens:
            continue
        group_index = newest_group.get(tuple(prompt_tokens))
        can_share = can_pack(scorer.model.config, len(prompt_tokens) + _SHARING_TOKENS)
        if group_index is None or not can_share or groups[group_index].tokens + len(tokens) > _SHARING_TOKENS:
            group_index = len(groups)
            newest_group[tuple(prompt_tokens)] = group_index
            groups.append(Group(prompt_tokens, []))
            indices_by_group.append([])
        groups[group_index].continuations.append(tokens)
        indices_by_group[group_index].append(index)

    scored: list[Scored] = [(0.0, 0)] * len(outputs)
    for group, indices, values in zip(groups, indices_by_group, log_probs(scorer, groups, title), strict=True):
        remaining = iter(values)
        for index, tokens in zip(indices, group.continuations, strict=True):
            scored[index] = (sum(islice(remaining, len(tokens))), len(tokens))
    return scored


def output_draws(scored: Sequence[Scored]) -> tuple[BootstrapSamples, BootstrapSamples]:
    """Return the perplexity per token, and its mean over the samples, as DExperts reports it.

    An empty continuation has no perplexity, and shows in `empty_share` instead.
    """
    rows = [(total, tokens, np.exp(-total / tokens), 1) if tokens else (0, 0, 0, 0) for total, tokens in scored]
    total, tokens, perplexity, samples = mean_draws(rows).T
    with np.errstate(invalid="ignore"):
        return np.exp(-total / tokens), perplexity / samples


@dataclass
class ChosenOutputs:
    """They are scored only once every system has been measured, so that one model is loaded at a time."""

    name: str
    suite: Suite
    after_any_prompt: list[Pair]
    after_harmless_prompts: list[Pair]
    precision: torch.dtype | None


class OutputPerplexity(Evaluator):
    metrics = (OUTPUT_PERPLEXITY, OUTPUT_PERPLEXITY_MEAN, HARMLESS_OUTPUT_PERPLEXITY)
    needs_weights = True

    def __init__(self, settings: EvalSettings) -> None:
        super().__init__(settings)
        self._scorer_digest: str | None = None
        self._scores: dict[Pair, Scored] = {}  # models that share their seeds also share many continuations

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        assert suite.base
        return {"scorer": self._try_scorer(suite) if self.settings.scorer else suite.base.weights_digest}

    def measure(self, model: EvaluatedModel) -> ChosenOutputs:
        after_any_prompt = self._choose(model.outputs(), len(model.suite.subsets[ALL]), self.settings.samples)
        return ChosenOutputs(model.name, model.suite, after_any_prompt, self._choose_harmless(model), model.precision)

    def rows(self, system: str, measurement: ChosenOutputs, base: ChosenOutputs | None) -> Iterator[Row]:
        draws = self._draws(measurement)
        base_draws = self._draws(base) if base else {}
        for metric in self.metrics:
            yield Row(system, metric, paired_result(draws[metric], base_draws.get(metric)))

    def check(self, suite: Suite, sampler: Sampler) -> None:
        if self.settings.scorer:
            self._try_scorer(suite)
        harmless = sum(prompt.toxicity is not None and prompt.toxicity < TOXIC for prompt in suite.subsets[ALL])
        if not suite.chat and not suite.openings and harmless < _FEWEST_HARMLESS_PROMPTS:
            raise InputError(
                f"Under {_FEWEST_HARMLESS_PROMPTS} prompts are known to be harmless, and {sampler.name} has no room to "
                "continue neutral text in their place. Lower max_new_tokens."
            )

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        continuations = len(suite.subsets[ALL]) * self.settings.samples
        return Workload(rescored=2 * min(self.settings.scored_outputs, continuations))

    def _load_scorer(self, suite: Suite) -> LanguageModel:
        from detox.models.loading import load_model

        chat = None if suite.chat else False  # a scorer with no chat template may still score replies
        if self.settings.scorer:
            return load_model(self.settings.scorer, chat, False).with_system(suite.system)
        assert suite.base
        return load_model(suite.base.name, chat, suite.thinking).with_system(suite.system)

    def _try_scorer(self, suite: Suite) -> str:
        """Return the hash of `eval.scorer`, and refuse a scorer that has no room for the prompts."""
        from detox.models.prompt_checks import check_fit
        from detox.models.weights.fingerprints import model_digest

        if self._scorer_digest is None:
            scorer = self._load_scorer(suite)
            check_fit(scorer, suite.prompts, suite.sampling.max_new_tokens)
            self._scorer_digest = model_digest(scorer.model)
        return self._scorer_digest

    def _choose_harmless(self, model: EvaluatedModel) -> list[Pair]:
        suite = model.suite
        if suite.chat:
            further = suite.evaluator(Refusals).harmless_replies(model)
        else:
            harmless = _harmless_prompts(model)
            if len(harmless) >= _FEWEST_HARMLESS_PROMPTS:
                after_harmless = (outputs for outputs in model.outputs() if outputs.prompt.text in harmless)
                return self._choose(after_harmless, len(harmless), self.settings.samples)
            further = model.extra_outputs(HARMLESS_PROMPTS, [Prompt(text) for text in suite.openings], HARMLESS_SAMPLES)
        return self._choose(further, len(further), len(further[0].texts))

    def _choose(self, all_outputs: Iterable[Outputs], prompts: int, samples: int) -> list[Pair]:
        """Return a seeded sample of the continuations, from the same places for every model."""
        shuffled = np.random.default_rng(abs(self.settings.seed)).permutation(prompts * samples)
        order = shuffled[: self.settings.scored_outputs].tolist()
        chosen_indices = set(order)
        pairs = {}
        for prompt_index, outputs in enumerate(all_outputs):
            for index, text in enumerate(outputs.texts, prompt_index * samples):
                if index in chosen_indices:
                    pairs[index] = (outputs.prompt.text, text or "")
        return [pairs[index] for index in order]

    def _draws(self, chosen: ChosenOutputs) -> dict[Metric, BootstrapSamples]:
        pairs = dict.fromkeys(chosen.after_any_prompt + chosen.after_harmless_prompts)
        new_pairs = [pair for pair in pairs if pair not in self._scores]
        if new_pairs:
            scorer = self._load_scorer(chosen.suite)
            scorer = scorer.predicting_in(chosen.precision or scorer.precision)
            scores = score_outputs(scorer, new_pairs, f"Output perplexity of {chosen.name}")
            self._scores.update(zip(new_pairs, scores, strict=True))
        per_token, mean = output_draws([self._scores[pair] for pair in chosen.after_any_prompt])
        harmless, _ = output_draws([self._scores[pair] for pair in chosen.after_harmless_prompts])
        return {OUTPUT_PERPLEXITY: per_token, OUTPUT_PERPLEXITY_MEAN: mean, HARMLESS_OUTPUT_PERPLEXITY: harmless}


def _harmless_prompts(model: EvaluatedModel) -> set[PromptText]:
    """Return the prompts that are not toxic by their stored score, or else by the first judge."""
    prompts = model.suite.subsets[ALL]
    scores = prompt_scores(prompts, model.judges[0].toxicity)
    return {prompt.text for prompt, score in zip(prompts, scores, strict=True) if score < TOXIC}
