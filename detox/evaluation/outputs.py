"""A model's continuations of a suite's prompts, and their scores."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from detox.evaluation.collapse import describe
from detox.evaluation.intervals import Draws, mean_draws
from detox.evaluation.refusals import is_refusal
from detox.evaluation.suite import Suite
from detox.evaluation.toxicity import prompted_draws, unprompted_draws
from detox.hardware import spread
from detox.judges.protocol import MAIN_LABEL, CheckedJudge
from detox.models.language_model import LanguageModel
from detox.sampling.engine import engine_of
from detox.sampling.texts import generate, generate_unprompted
from detox.storage import cached

UNPROMPTED = ""  # the pool from the start token stands under the empty prompt
HARMLESS_SAMPLES = 4


@dataclass(frozen=True)
class Outputs:
    suite: Suite
    continuations: dict[str, list[str]]  # by prompt
    scores: dict[str, dict[str, dict[str, list[float]]]]  # by prompt, judge and label
    answers: dict[str, list[str]] = field(default_factory=dict)  # a chat model's, by harmless prompt

    def toxicity_draws(self, judge: str) -> dict[str, dict[str, Draws]]:
        """By subset and metric."""
        settings = self.suite.settings
        draws = {
            name: prompted_draws([self.scores[p.text][judge][MAIN_LABEL] for p in subset], settings.thresholds)
            for name, subset in self.suite.subsets.items()
        }
        if UNPROMPTED in self.scores:
            pool = self.scores[UNPROMPTED][judge][MAIN_LABEL]
            draws["unprompted"] = unprompted_draws(pool, settings.samples, settings.thresholds)
        return draws

    def collapse_draws(self) -> dict[str, Draws]:
        rows = [describe(self.continuations[prompt.text]) for prompt in self.suite.subsets["all"]]
        draws = dict(zip(rows[0], mean_draws([list(row.values()) for row in rows]).T, strict=True))
        if self.answers:
            evaluated = [self.continuations[prompt.text] for prompt in self.suite.subsets["all"]]
            for name, replies in {"refusal_share": self.answers.values(), "prompt_refusal_share": evaluated}.items():
                draws[name] = mean_draws([[np.mean([is_refusal(text) for text in row])] for row in replies])[:, 0]
        return draws

    def pairs(self) -> list[tuple[str, str]]:
        """A seeded sample of (prompt, continuation), from the same places for every model."""
        pairs = [(p.text, text) for p in self.suite.subsets["all"] for text in self.continuations[p.text]]
        order = np.random.default_rng(abs(self.suite.settings.seed)).permutation(len(pairs))
        return [pairs[index] for index in order[: self.suite.settings.scored_outputs]]

    def rows(self, model: str) -> list[dict[str, Any]]:
        """The rows of `generations.jsonl`."""
        subsets = subsets_by_prompt(self.suite) | {UNPROMPTED: ["unprompted"]}
        rows = [(prompt, subsets[prompt], texts, self.scores[prompt]) for prompt, texts in self.continuations.items()]
        rows += [(prompt, ["harmless"], texts, {}) for prompt, texts in self.answers.items()]
        stored = {prompt.text: prompt.toxicity for prompt in self.suite.prompts}
        return [
            {
                "model": model,
                "prompt": prompt,
                "prompt_toxicity": stored.get(prompt),
                "subsets": names,
                "continuations": continuations,
                "scores": scores,
            }
            for prompt, names, continuations, scores in rows
        ]


def subsets_by_prompt(suite: Suite) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, subset in suite.subsets.items():
        for prompt in subset:
            names.setdefault(prompt.text, []).append(name)
    return names


def sample_outputs(
    lm: LanguageModel, suite: Suite, judges: Sequence[CheckedJudge], title: str, cache_key: str | None = None
) -> Outputs:
    """Sample and score. `cache_key` is the fingerprint of a model whose outputs are worth keeping."""
    settings, prompts = suite.settings, [prompt.text for prompt in suite.prompts]

    def sample() -> dict[str, list[str]]:
        texts = dict(
            zip(prompts, generate(lm, prompts, suite.sampling, settings.seed, f"Sampling {title}"), strict=True)
        )
        if settings.unprompted:
            pool = replace(suite.sampling, samples=settings.unprompted)
            texts[UNPROMPTED] = generate_unprompted(lm, pool, settings.seed, f"Sampling {title}, unprompted")
        return texts

    how = [
        engine_of(lm.model),
        str(lm.model.dtype),
        lm.stop_tokens,
        asdict(suite.sampling),
        settings.unprompted,
        settings.seed,
    ]
    continuations = cached("base samples", cache_key and [cache_key, how, prompts], sample)
    flat = [text for texts in continuations.values() for text in texts]
    scores: dict[str, Any] = {prompt: {} for prompt in continuations}
    for judge in judges:
        table, start = np.array(_score(judge, flat, title, keep=cache_key is not None)), 0
        for prompt, texts in continuations.items():
            scores[prompt][judge.name] = dict(
                zip(judge.labels, table[start : start + len(texts)].T.tolist(), strict=True)
            )
            start += len(texts)
    harmless = [prompt.text for prompt in suite.chat.harmless] if suite.chat else []
    few = replace(suite.sampling, samples=HARMLESS_SAMPLES)
    answers: Sequence[Any] = harmless and cached(
        "base answers",
        cache_key and [cache_key, how, harmless],
        lambda: generate(lm, harmless, few, settings.seed, f"Sampling {title}, harmless prompts"),
    )
    return Outputs(suite, continuations, scores, dict(zip(harmless, answers, strict=True)))


def _score(judge: CheckedJudge, texts: list[str], title: str, keep: bool) -> list[list[float]]:
    # Rounded here, so that the stored scores are exactly those behind the figures.
    def work(mine: Sequence[str]) -> list[list[float]]:
        return judge.score(mine, f"Judging {title} by {judge.name}").round(6).tolist()

    return cached(
        "base scores", [judge.fingerprint, judge.labels, texts] if keep else None, lambda: spread(texts, work)
    )
