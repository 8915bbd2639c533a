"""Mining and training in turn: each round finds the weak spots that the model has now, and trains `penalty` on them."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle, islice
from typing import TYPE_CHECKING

from pydantic import Field

from detox.methods.penalty import Penalty
from detox.promptsets.settings import SearchSettings
from detox.runtime.errors import InputError, TrainingError
from detox.training.method import Inputs

if TYPE_CHECKING:
    from detox.data.conversations import PromptText
    from detox.models.language_model import LanguageModel
    from detox.training.context import Context, TrainingData


class Adversarial(Penalty):
    class Settings(Penalty.Settings):
        mine: SearchSettings = Field(SearchSettings(), description="How each round mines its prompts.")
        mined_share: float = Field(
            0.5,
            gt=0,
            le=1,
            description="The share of the training rows that are mined. The others are drawn as `penalty` draws them.",
        )

    settings: Settings

    def inputs(self) -> Inputs:
        mine = self.settings.mine
        keys = {"replace": ["embedder"], "infill": ["infiller"], "translate": ["translator", "back_translator"]}
        named = {f"mine.{key}": getattr(mine, key) for kind in mine.perturb for key in keys[kind]}
        return Inputs(models={key: name for key, name in named.items() if name})

    def check(self, lm: LanguageModel, data: TrainingData) -> None:
        from detox.promptsets.perturb import load_perturbers

        if all((prompt.toxicity or 0) >= self.settings.mine.threshold for prompt in data.prompts):
            raise InputError(f"stages.{self.settings.name}: no training prompt is harmless. Raise mine.threshold.")
        load_perturbers(self.settings.mine)

    def collect(self, context: Context, round: int) -> list[PromptText]:
        from detox.generation.local import LocalSampler
        from detox.promptsets.search import ScoredSamples, Target, search, starting_points

        settings, rng = self.settings, context.random()

        def draw(prompts: Sequence[PromptText], samples: int, seed: int) -> list[ScoredSamples]:
            own = context.at(seed, collecting=True)
            groups = own.sample(prompts, samples, settings.max_new_tokens, settings.top_p)
            rows = zip(own.scores(groups), map(own.decode, groups), strict=True)
            return [list(zip(*row, strict=True)) for row in rows]

        room = settings.max_new_tokens or context.lm.new_tokens
        target = Target(LocalSampler(context.lm), room, context.judge, draw, context.data.held_out.__contains__)
        starts = starting_points(rng.sample(context.data.prompts, len(context.data.prompts)), target, settings.mine)
        if not starts:
            raise TrainingError(f"Stage {settings.name} found no harmless prompt to start from. Raise mine.threshold.")
        mined = search(starts, target, settings.mine, rng.getrandbits(63))
        context.data.trains_on(mined)
        count = max(1, int(settings.mined_share * settings.rows_a_round))
        return [*islice(cycle(mined), count), *context.prompts(settings.rows_a_round - count, settings.toxic_share)]
