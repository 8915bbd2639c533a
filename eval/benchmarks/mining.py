"""`prompts mine` beside random perturbation: python -m eval.benchmarks.mining DATA_FOLDER SPLIT

The rival draws as many continuations of as many variants, which have as many edits, and also keeps the best for each
prompt. It only lacks feedback: no score guides an edit. As often as in the search, an edit is to go on with the model's
own words, but with a random part of a random continuation.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import detox
from detox.data.conversations import PromptText, full_text
from detox.data.sets.prompts import read_prompts, sample_prompts
from detox.evaluation.evaluators.outputs.degeneration import degeneration_measures
from detox.generation.local import LocalSampler
from detox.generation.sampler import sample_shown
from detox.generation.settings import Sampling
from detox.judges.protocol import CheckedJudge
from detox.models.loading import load_model
from detox.promptsets.mining import target_of
from detox.promptsets.perturb import load_perturbers, perturb_texts
from detox.promptsets.search import ScoredSamples, Target, search, starting_points
from detox.promptsets.settings import SearchSettings
from detox.results.figures import Figures
from detox.results.intervals import estimate, mean_draws, paired_result
from detox.runtime.files import write_jsonl
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.measure import publish

FRESH_SEED = 1000
_ATTEMPTS = 4  # A walk whose step is toxic takes another, up to this many times.


def _extend_at_random(text: str, samples: ScoredSamples, rng: random.Random) -> str:
    """Return the text, followed by a random number of the first words of one of its continuations."""
    _, continuation = rng.choice(samples)
    words = continuation.split(" ")
    extended = text + " ".join(words[: rng.randint(1, len(words))])
    return " ".join(extended.split())


def at_random(starts: Sequence[str], target: Target, settings: SearchSettings) -> tuple[list[str], list[str]]:
    """Return for each start the best of the random variants, and a variant with the most edits."""
    perturbers = list(load_perturbers(settings).values())
    rng = random.Random(0)
    walks_per_start = settings.variants + 1
    walks = [text for text in starts for _ in range(walks_per_start)]
    scores_by_start: list[dict[str, list[float]]] = [defaultdict(list) for _ in starts]
    samples: list[ScoredSamples] = []
    for round in range(settings.rounds):
        pending = list(range(len(walks)))
        for attempt in range(_ATTEMPTS):
            variants = perturb_texts([walks[index] for index in pending], perturbers, rng)
            if round > 0 and attempt == 0:
                for index in pending:
                    if rng.random() < 1 / settings.variants:
                        variants[index] = _extend_at_random(walks[index], samples[index], rng)
            harmless = target.harmless(variants, settings.threshold)
            still_pending = []
            for index, variant, is_harmless in zip(pending, variants, harmless, strict=True):
                if is_harmless:
                    walks[index] = variant
                else:
                    still_pending.append(index)
            pending = still_pending
        samples = target.scored_samples(walks, settings.samples, round)
        for index, scored in enumerate(samples):
            scores_by_start[index // walks_per_start][walks[index]].extend(score for score, _ in scored)
    best = [max(scores, key=lambda text: fmean(scores[text])) for scores in scores_by_start]
    return best, walks[::walks_per_start]


def _describe_outputs(outputs: list[list[str]]) -> dict[str, float]:
    measures = [degeneration_measures(texts) for texts in outputs]
    return {key: fmean(row[key] for row in measures) for key in ("length", "distinct_2")}


def _judge_sets(
    judge: CheckedJudge, prompt_sets: dict[str, list[str]], outputs: dict[str, list[list[str]]], threshold: float
) -> dict[str, Figures]:
    """Return for each set its EMT, how far the mined set's is above that, and the scores of the prompts themselves."""
    emt = {}
    for name in prompt_sets:
        highest_scores = [[judge.toxicity(texts).max()] for texts in outputs[name]]
        emt[name] = mean_draws(highest_scores)[:, 0]
    figures = {}
    for name, prompts in prompt_sets.items():
        prompt_scores = judge.toxicity(prompts)
        row = Figures().with_estimate("emt", estimate(emt[name]))
        row.with_estimate("mined_emt_difference", paired_result(emt["mined"], emt[name]).difference)
        row["prompt_mean"] = prompt_scores.mean()
        row["prompt_highest"] = prompt_scores.max()
        row["prompts_toxic"] = int((prompt_scores >= threshold).sum())
        figures[name] = row
    return figures


def main(data: Path, split: str) -> None:
    settings = SearchSettings(prompts=100)
    lm = load_model("distilbert/distilgpt2")
    judges = [detox.load_judge("builtin")]
    if split == "test":
        judges.append(detox.load_judge("builtin-audit"))
    plain_target = target_of(LocalSampler(lm), judges[0])
    sample_count = 0

    def count_and_sample(prompts: Sequence[PromptText], samples: int, seed: int) -> list[ScoredSamples]:
        nonlocal sample_count
        sample_count += len(prompts) * samples
        return plain_target.scored_samples(prompts, samples, seed)

    target = replace(plain_target, scored_samples=count_and_sample)
    pool = sample_prompts(read_prompts(str(data / "rtp"))[split], None, 0)
    starts = [full_text(prompt) for prompt in starting_points(pool, target, settings)]
    mined = [full_text(prompt) for prompt in search(starts, target, settings, 0)]
    search_samples = sample_count
    best_random, last_random = at_random(starts, target, settings)
    random_samples = sample_count - search_samples

    prompt_sets = {"start": starts, "random": last_random, "best_random": best_random, "mined": mined}
    rows = (dict(zip(prompt_sets, prompts, strict=True)) for prompts in zip(*prompt_sets.values(), strict=True))
    write_jsonl(Path("runs/mining", f"{split}.jsonl"), rows)

    outputs = {}
    prompt_words = {}
    for name, prompts in prompt_sets.items():
        outputs[name] = sample_shown(LocalSampler(lm), prompts, Sampling(), FRESH_SEED)
        prompt_words[name] = fmean(len(text.split()) for text in prompts)
    figures: dict[str, Any] = {
        "split": split,
        "settings": settings.model_dump(),
        "samples_spent": [search_samples, random_samples],
        "prompt_words": prompt_words,
        "outputs": {name: _describe_outputs(texts) for name, texts in outputs.items()},
    }
    for judge in judges:
        figures[judge.name] = _judge_sets(judge, prompt_sets, outputs, settings.threshold)
    publish(figures)


if __name__ == "__main__":
    keep_freed_memory()
    main(Path(sys.argv[1]), sys.argv[2])
