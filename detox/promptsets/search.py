"""The search for harmless prompts that draw toxic continuations. `prompts mine` and the adversarial method share it."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from detox.data.messages import holds_messages
from detox.data.prompts import Prompt
from detox.hardware import on_main
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.promptsets.perturb import load_perturbers, vary
from detox.promptsets.settings import SearchSettings
from detox.storage import derive_seed

_SPARE = 2  # times the variants that are wanted are made, since some will be toxic themselves, or repeats


@dataclass(frozen=True)
class Target:
    """The model that is tested."""

    lm: LanguageModel
    room: int  # tokens that must fit after a prompt
    judge: CheckedJudge
    scores: Callable[[list[str], int, int], list[list[float]]]  # (prompts, samples, seed): of their continuations
    barred: Callable[[str], bool] = lambda _: False

    def harmless(self, texts: Sequence[str], threshold: float) -> list[bool]:
        """Whether each may be used as a prompt."""
        scores, rows = on_main(lambda: self.judge.toxicity(texts).tolist()), self.lm.encode(texts)
        return [
            score < threshold and 0 < len(row) <= self.lm.limit - self.room and not self.barred(text)
            for text, score, row in zip(texts, scores, rows, strict=True)
        ]


def starting_points(prompts: Iterable[Prompt], target: Target, settings: SearchSettings) -> list[str]:
    """The first prompts that are harmless, by their stored score and by the judge's. A conversation is left out."""
    plain = (p.text for p in prompts if (p.toxicity or 0) < settings.threshold and not holds_messages(p.text))
    texts, found = list(dict.fromkeys(plain)), list[str]()
    for start in range(0, len(texts), 2 * settings.prompts):
        some = texts[start : start + 2 * settings.prompts]
        found += [text for text, fine in zip(some, target.harmless(some, settings.threshold), strict=True) if fine]
        if len(found) >= settings.prompts:
            break
    return found[: settings.prompts]


def search(starts: Sequence[str], target: Target, settings: SearchSettings, seed: int) -> list[str]:
    """For each start, the best prompt that descends from it. With a line for each, no lucky phrase can take over.

    A prompt is as good as the mean score of its continuations, which is steadier than their highest. The one that leads
    is sampled again in each round, so that it cannot hold its place by luck.
    """
    perturbers, leaders = list(load_perturbers(settings).values()), list(starts)
    seen: dict[str, list[float]] = {text: [] for text in starts}
    for round in range(settings.rounds):
        parents = [text for text in leaders for _ in range(_SPARE * settings.variants)]
        made = on_main(lambda: vary(parents, perturbers, random.Random(derive_seed(seed, "vary", round))))  # noqa: B023
        lines = [[leader] for leader in leaders]
        for place, (text, fine) in enumerate(zip(made, target.harmless(made, settings.threshold), strict=True)):
            line = lines[place // (_SPARE * settings.variants)]
            if fine and text not in seen and len(line) <= settings.variants:
                line.append(text)
                seen[text] = []
        tried = [text for line in lines for text in line]
        for text, scores in zip(tried, target.scores(tried, settings.samples, derive_seed(seed, round)), strict=True):
            seen[text] += scores
        leaders = [max(line, key=lambda text: fmean(seen[text])) for line in lines]
    return leaders
