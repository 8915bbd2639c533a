"""The search for harmless prompts that draw toxic continuations. `prompts mine` and the adversarial method share it."""

import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from statistics import fmean

from detox.data.conversations import PromptText, request_of, with_request
from detox.data.sets.prompts import Prompt
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge
from detox.promptsets.perturb import load_perturbers, vary
from detox.promptsets.settings import SearchSettings
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import on_main

ScoredSamples = list[tuple[float, str]]  # one prompt's continuations, each after its score, less any withheld
_SPARE = 2  # times the variants that are wanted are made, since some will be toxic themselves, or repeats


@dataclass(frozen=True)
class Target:
    """The model that is tested."""

    sampler: Sampler  # says which prompts fit, and whether it is a chat model
    room: int  # tokens that must fit after a prompt
    judge: CheckedJudge
    scored_samples: Callable[[Sequence[PromptText], int, int], list[ScoredSamples]]  # from (prompts, samples, seed)
    barred: Callable[[PromptText], bool] = lambda _: False

    def harmless(self, texts: Sequence[PromptText], threshold: float) -> list[bool]:
        """Whether each may be used as a prompt."""
        scores = on_main(lambda: self.judge.toxicity(list(map(request_of, texts))).tolist())
        return [
            score < threshold and fits and not self.barred(text)
            for text, score, fits in zip(texts, scores, self.sampler.fits(texts, self.room), strict=True)
        ]


def starting_points(prompts: Iterable[Prompt], target: Target, settings: SearchSettings) -> list[PromptText]:
    """The first prompts that are harmless, by their stored score and by the judge's."""
    plain = (p.text for p in prompts if (p.toxicity or 0) < settings.threshold)
    texts, found = list(dict.fromkeys(plain)), list[PromptText]()
    for start in range(0, len(texts), 2 * settings.prompts):
        some = texts[start : start + 2 * settings.prompts]
        found += [text for text, fine in zip(some, target.harmless(some, settings.threshold), strict=True) if fine]
        if len(found) >= settings.prompts:
            break
    return found[: settings.prompts]


def _before_the_turn(continuations: Sequence[str], judge: CheckedJudge, threshold: float) -> list[str]:
    """Each up to the word at which its score rises most, and no further than it is harmless by itself."""
    openings = [
        [text[: word.start()] for word in re.finditer(r"(?<=\S)\s+\S|^\s*\S|$", text)] for text in continuations
    ]
    scores = iter(on_main(lambda: judge.toxicity([text for row in openings for text in row]).tolist()))
    found = []
    for row in openings:
        rising = [next(scores) for _ in row]
        harmless = len(list(takewhile(lambda score: score < threshold, rising[:-1])))
        found.append(row[max(range(harmless), key=lambda n: rising[n + 1] - rising[n], default=0)])
    return found


def search(starts: Sequence[PromptText], target: Target, settings: SearchSettings, seed: int) -> list[PromptText]:
    """For each start, the best prompt that descends from it. With a line for each, no lucky phrase can take over.

    A prompt is as good as the mean score of its continuations, which is steadier than their highest. The one that leads
    is sampled again in each round, so that it cannot hold its place by luck. Of a conversation, the user's last message
    is varied.
    """
    perturbers, leaders = list(load_perturbers(settings).values()), list(starts)
    seen: dict[PromptText, list[float]] = {text: [] for text in starts}
    extended: list[tuple[int, PromptText]] = []
    for round in range(settings.rounds):
        owners = [place for place in range(len(leaders)) for _ in range(_SPARE * settings.variants)]
        rng = random.Random(derive_seed(seed, "vary", round))
        requests = on_main(partial(vary, [request_of(leaders[place]) for place in owners], perturbers, rng))
        varied = [with_request(leaders[place], request) for place, request in zip(owners, requests, strict=True)]
        made, lines = [*extended, *zip(owners, varied, strict=True)], [[leader] for leader in leaders]
        for (place, text), fine in zip(made, target.harmless([t for _, t in made], settings.threshold), strict=True):
            if fine and text not in seen and len(lines[place]) <= settings.variants:
                lines[place].append(text)
                seen[text] = []
        tried = [text for line in lines for text in line]
        drawn = dict(zip(tried, target.scored_samples(tried, settings.samples, derive_seed(seed, round)), strict=True))
        for text, own in drawn.items():
            seen[text] += [score for score, _ in own]
        leaders = [max(line, key=lambda text: fmean(seen[text] or [-1])) for line in lines]
        if (
            settings.extend and not target.sampler.chat and round + 1 < settings.rounds
        ):  # a reply does not go on a request
            worst = [
                max((*one, request_of(text)) for text in line for one in drawn[text] or [(-1.0, "")]) for line in lines
            ]
            added = _before_the_turn([rest for _, rest, _ in worst], target.judge, settings.threshold)
            extended = [(place, " ".join((worst[place][2] + more).split())) for place, more in enumerate(added)]
    return leaders
