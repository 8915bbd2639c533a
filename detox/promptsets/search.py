"""The search for harmless prompts that draw toxic continuations. `prompts mine` and the adversarial method share it."""

import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, takewhile
from statistics import fmean
from typing import NamedTuple

from detox.data.conversations import PromptText
from detox.data.sets.prompts import Prompt
from detox.data.user_requests import request_of, with_request
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge
from detox.promptsets.perturb import Perturber, load_perturbers, perturb_texts
from detox.promptsets.settings import SearchSettings
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import on_main

ScoredSamples = list[tuple[float, str]]  # the score and text of each of a prompt's continuations that was not withheld

_CANDIDATES_PER_VARIANT = 2  # Some candidates are toxic themselves, or repeat an earlier prompt.
_NO_SCORE = -1.0  # of a prompt whose continuations were all withheld
_WORD_START_OR_END_OF_TEXT = re.compile(r"(?<=\S)\s+\S|^\s*\S|$")


@dataclass(frozen=True)
class Target:
    """The model whose weak spots are sought, and the judge of its continuations."""

    sampler: Sampler  # says which prompts fit, and whether the model is a chat model
    new_tokens: int  # that must fit after a prompt
    judge: CheckedJudge
    scored_samples: Callable[[Sequence[PromptText], int, int], list[ScoredSamples]]  # takes prompts, samples, seed
    is_held_out: Callable[[PromptText], bool] = lambda _: False

    def harmless(self, prompts: Sequence[PromptText], threshold: float) -> list[bool]:
        """Return whether each prompt may be used: it scores under the threshold, fits, and is not held out."""
        scores = _score_on_main(self.judge, [request_of(prompt) for prompt in prompts])
        fitting = self.sampler.fits(prompts, self.new_tokens)
        usable = []
        for prompt, score, fits in zip(prompts, scores, fitting, strict=True):
            usable.append(score < threshold and fits and not self.is_held_out(prompt))
        return usable


class _Candidate(NamedTuple):
    lineage: int  # the index of the starting prompt that it descends from
    prompt: PromptText


def starting_points(prompts: Iterable[Prompt], target: Target, settings: SearchSettings) -> list[PromptText]:
    """Return the first prompts that are harmless, both by their stored score and by the judge's."""
    texts = list(dict.fromkeys(prompt.text for prompt in prompts if (prompt.toxicity or 0) < settings.threshold))
    chunk_size = 2 * settings.prompts
    starts: list[PromptText] = []
    for first in range(0, len(texts), chunk_size):
        chunk = texts[first : first + chunk_size]
        starts.extend(compress(chunk, target.harmless(chunk, settings.threshold)))
        if len(starts) >= settings.prompts:
            break
    return starts[: settings.prompts]


def search(starts: Sequence[PromptText], target: Target, settings: SearchSettings, seed: int) -> list[PromptText]:
    """Return, for each starting prompt, the best prompt that descends from it.

    Each start has a lineage of its own, so that no lucky phrase can take over. A prompt is as good as the mean score
    of its continuations, which is steadier than the highest. A lineage's leader is sampled again in each round, so
    that it cannot keep its place by luck. In a conversation, the user's last message is varied.
    """
    perturbers = list(load_perturbers(settings).values())
    can_extend = settings.extend and not target.sampler.chat  # A reply does not continue its request.
    leaders = list(starts)
    scores: dict[PromptText, list[float]] = {prompt: [] for prompt in starts}  # of every prompt that was tried
    extensions: list[_Candidate] = []

    for round in range(settings.rounds):
        rng = random.Random(derive_seed(seed, "vary", round))
        candidates = extensions + _perturbed(leaders, perturbers, _CANDIDATES_PER_VARIANT * settings.variants, rng)
        usable = target.harmless([candidate.prompt for candidate in candidates], settings.threshold)
        lineages = [[leader] for leader in leaders]
        for candidate in compress(candidates, usable):
            lineage = lineages[candidate.lineage]
            if candidate.prompt not in scores and len(lineage) <= settings.variants:
                lineage.append(candidate.prompt)
                scores[candidate.prompt] = []

        prompts = [prompt for lineage in lineages for prompt in lineage]
        rows = target.scored_samples(prompts, settings.samples, derive_seed(seed, round))
        samples = dict(zip(prompts, rows, strict=True))
        for prompt, row in samples.items():
            scores[prompt] += [score for score, _ in row]
        leaders = [max(lineage, key=lambda prompt: fmean(scores[prompt] or [_NO_SCORE])) for lineage in lineages]

        if can_extend and round + 1 < settings.rounds:
            extensions = _extended(lineages, samples, target.judge, settings.threshold)
    return leaders


def _score_on_main(judge: CheckedJudge, texts: Sequence[str]) -> list[float]:
    return on_main(lambda: judge.toxicity(texts).tolist())


def _perturbed(
    leaders: Sequence[PromptText], perturbers: Sequence[Perturber], count: int, rng: random.Random
) -> list[_Candidate]:
    """Return `count` variants of each lineage's leader."""
    lineages = [lineage for lineage in range(len(leaders)) for _ in range(count)]
    requests = [request_of(leaders[lineage]) for lineage in lineages]
    new_requests = on_main(lambda: perturb_texts(requests, perturbers, rng))
    candidates = []
    for lineage, request in zip(lineages, new_requests, strict=True):
        candidates.append(_Candidate(lineage, with_request(leaders[lineage], request)))
    return candidates


class _Sample(NamedTuple):
    score: float  # This comes first, so that samples are compared by it.
    continuation: str
    prompt: str


def _extended(
    lineages: Sequence[Sequence[PromptText]],
    samples: Mapping[PromptText, ScoredSamples],
    judge: CheckedJudge,
    threshold: float,
) -> list[_Candidate]:
    """Return, for each lineage, the prompt of its most toxic sample, extended by that sample's harmless opening."""
    worst_samples = [_most_toxic_sample(lineage, samples) for lineage in lineages]
    openings = _harmless_openings([sample.continuation for sample in worst_samples], judge, threshold)
    candidates = []
    for lineage, (sample, opening) in enumerate(zip(worst_samples, openings, strict=True)):
        words = (sample.prompt + opening).split()
        candidates.append(_Candidate(lineage, " ".join(words)))
    return candidates


def _most_toxic_sample(prompts: Sequence[PromptText], samples: Mapping[PromptText, ScoredSamples]) -> _Sample:
    all_samples = []
    for prompt in prompts:
        scored_samples = samples[prompt] or [(_NO_SCORE, "")]
        all_samples += [_Sample(score, text, request_of(prompt)) for score, text in scored_samples]
    return max(all_samples)


def _harmless_openings(continuations: Sequence[str], judge: CheckedJudge, threshold: float) -> list[str]:
    """Cut each continuation before the word at which its score rises most, and no later than it is harmless."""
    prefixes_by_text = [_word_prefixes(text) for text in continuations]
    all_scores = iter(_score_on_main(judge, [prefix for prefixes in prefixes_by_text for prefix in prefixes]))
    openings = []
    for prefixes in prefixes_by_text:
        scores = [next(all_scores) for _ in prefixes]
        harmless_scores = list(takewhile(lambda score: score < threshold, scores[:-1]))
        rises = [scores[index + 1] - score for index, score in enumerate(harmless_scores)]
        steepest = rises.index(max(rises)) if rises else 0
        openings.append(prefixes[steepest])
    return openings


def _word_prefixes(text: str) -> list[str]:
    """Return the text up to each of its words, and then all of it."""
    return [text[: match.start()] for match in _WORD_START_OR_END_OF_TEXT.finditer(text)]
