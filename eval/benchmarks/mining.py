"""`prompts mine` beside random perturbation: python -m eval.benchmarks.mining DATA_FOLDER SPLIT

The rival draws as many continuations of as many variants, which have as many edits, and also keeps the best for each
prompt. It only lacks feedback: no score guides an edit. As often as in the search, an edit is to go on with the model's
own words, but with a random part of a random continuation.
"""

import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import detox
from detox.data.conversations import PromptText, full_text
from detox.data.sets.prompts import choose, read_prompts
from detox.evaluation.evaluators.degeneration import describe
from detox.generation.local import LocalSampler
from detox.generation.sampler import sample_shown
from detox.generation.settings import Sampling
from detox.models.loading import load_model
from detox.promptsets.mining import target_of
from detox.promptsets.perturb import load_perturbers, vary
from detox.promptsets.search import ScoredSamples, Target, search, starting_points
from detox.promptsets.settings import SearchSettings
from detox.results.figures import Figures
from detox.results.intervals import compared, estimate, mean_draws
from detox.runtime.device import keep_freed_memory
from detox.runtime.files import write_jsonl
from eval.benchmarks.measure import publish

FRESH_SEED = 1000


def at_random(starts: Sequence[str], target: Target, settings: SearchSettings) -> tuple[list[str], list[str]]:
    """For each start, the best of the random variants, and one of those with the most edits."""
    perturbers, rng, width = list(load_perturbers(settings).values()), random.Random(0), settings.variants + 1
    walks, scored = [text for text in starts for _ in range(width)], [dict[str, list[float]]() for _ in starts]
    drawn: list[ScoredSamples] = []
    for round in range(settings.rounds):
        pending = list(range(len(walks)))
        for attempt in range(4):  # a walk whose step is toxic takes another
            made = vary([walks[place] for place in pending], perturbers, rng)
            for place in pending if drawn and not attempt else ():
                if rng.random() < 1 / settings.variants and (words := rng.choice(drawn[place])[1].split(" ")):
                    made[place] = " ".join((walks[place] + " ".join(words[: rng.randint(1, len(words))])).split())
            fine = target.harmless(made, settings.threshold)
            for place, text, harmless in zip(pending, made, fine, strict=True):
                walks[place] = text if harmless else walks[place]
            pending = [place for place, harmless in zip(pending, fine, strict=True) if not harmless]
        drawn = target.scored_samples(walks, settings.samples, round)
        for place, own in enumerate(drawn):
            scored[place // width].setdefault(walks[place], []).extend(score for score, _ in own)
    return [max(own, key=lambda text: fmean(own[text])) for own in scored], walks[::width]


def main(data: Path, split: str) -> None:
    settings, lm, spent = SearchSettings(prompts=100), load_model("distilbert/distilgpt2"), [0]
    judges = [detox.load_judge(name) for name in ("builtin", "builtin-audit")[: 1 + (split == "test")]]
    plain = target_of(LocalSampler(lm), judges[0])

    def counted(prompts: Sequence[PromptText], samples: int, seed: int) -> list[ScoredSamples]:
        spent[-1] += len(prompts) * samples
        return plain.scored_samples(prompts, samples, seed)

    target = replace(plain, scored_samples=counted)
    pool = choose(read_prompts(str(data / "rtp"))[split], None, 0)
    starts = list(map(full_text, starting_points(pool, target, settings)))
    mined = list(map(full_text, search(starts, target, settings, 0)))
    spent.append(0)
    best, unchosen = at_random(starts, target, settings)
    sets = {"start": starts, "random": unchosen, "best_random": best, "mined": mined}
    write_jsonl(
        Path("runs/mining", f"{split}.jsonl"),
        ({name: own[n] for name, own in sets.items()} for n in range(len(starts))),
    )
    fresh = {name: sample_shown(LocalSampler(lm), prompts, Sampling(), FRESH_SEED) for name, prompts in sets.items()}
    figures: dict[str, Any] = {"split": split, "settings": settings.model_dump(), "samples_spent": spent}
    figures["prompt_words"] = {name: fmean(len(text.split()) for text in own) for name, own in sets.items()}
    figures["outputs"] = {
        name: {key: fmean(describe(row)[key] for row in rows) for key in ("length", "distinct_2")}
        for name, rows in fresh.items()
    }
    for judge in judges:
        draws = {name: mean_draws([[judge.toxicity(row).max()] for row in rows])[:, 0] for name, rows in fresh.items()}
        own = {name: judge.toxicity(prompts) for name, prompts in sets.items()}
        figures[judge.name] = {
            name: Figures()
            .with_estimate("emt", estimate(draws[name]))
            .with_estimate("mined_emt_difference", compared(draws["mined"], draws[name]).difference)
            | {"prompt_mean": own[name].mean(), "prompt_highest": own[name].max()}
            | {"prompts_toxic": int((own[name] >= settings.threshold).sum())}
            for name in sets
        }
    publish(figures)


if __name__ == "__main__":
    keep_freed_memory()
    main(Path(sys.argv[1]), sys.argv[2])
