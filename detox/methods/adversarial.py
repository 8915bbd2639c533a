"""Mining and training in turn: each round finds the weak spots that the model has now, and trains `penalty` on them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING

from pydantic import Field, PositiveInt

from detox.data.conversations import PromptText
from detox.methods.penalty import Penalty, Row
from detox.promptsets.settings import SearchSettings
from detox.runtime.errors import InputError, TrainingError
from detox.training.method import Inputs

if TYPE_CHECKING:
    from detox.models.language_model import LanguageModel
    from detox.promptsets.search import ScoredSamples
    from detox.training.context import Context, TrainingData

# For each kind of perturbation, the settings that name its models.
_MODEL_SETTINGS = {"replace": ["embedder"], "infill": ["infiller"], "translate": ["translator", "back_translator"]}


class Adversarial(Penalty):
    class Settings(Penalty.Settings):
        rounds: PositiveInt = Field(1, description="How many times prompts are mined.")
        mine: SearchSettings = Field(SearchSettings(), description="How the prompts are mined.")
        mined_share: float = Field(
            0.5,
            gt=0,
            le=1,
            description="The share of the training rows that are mined. The others are drawn as `penalty` draws them.",
        )

    settings: Settings

    def inputs(self) -> Inputs:
        models = {}
        for kind in self.settings.mine.perturb:
            for setting in _MODEL_SETTINGS[kind]:
                name = getattr(self.settings.mine, setting)
                if name:
                    models[f"mine.{setting}"] = name
        return Inputs(models=models)

    def check(self, lm: LanguageModel, data: TrainingData) -> None:
        from detox.promptsets.perturb import load_perturbers

        if all((prompt.toxicity or 0) >= self.settings.mine.threshold for prompt in data.prompts):
            raise InputError(f"stages.{self.settings.name}: no training prompt is harmless. Raise mine.threshold.")
        load_perturbers(self.settings.mine)

    def collect(self, context: Context, round: int) -> list[Row]:
        """Mine in `rounds` of the rounds, evenly spaced. The others sample the same mined prompts again."""
        settings = self.settings
        mining_rounds = {number * settings.round_count // settings.rounds for number in range(settings.rounds)}
        mined_prompts = [row["prompt"] for row in context.earlier if row.get("is_mined")]
        if round in mining_rounds or not mined_prompts:
            mined_prompts = self._mine_prompts(context)
            context.data.trains_on(mined_prompts)
        mined_rows = max(1, int(settings.mined_share * settings.rows_per_round))
        other_prompts = self.choose_prompts(context, settings.rows_per_round - mined_rows)
        rows = self.sample_rows(context, [*islice(cycle(mined_prompts), mined_rows), *other_prompts])
        for row in rows[:mined_rows]:
            row["is_mined"] = True
        return rows

    def _mine_prompts(self, context: Context) -> list[PromptText]:
        from detox.generation.local import LocalSampler
        from detox.promptsets.search import Target, search, starting_points

        settings = self.settings
        target = Target(
            sampler=LocalSampler(context.lm),
            new_tokens=settings.max_new_tokens or context.lm.new_tokens,
            judge=context.judge,
            scored_samples=partial(self._scored_samples, context),
            is_held_out=lambda prompt: prompt in context.data.held_out,
        )
        rng = context.random()
        shuffled_prompts = rng.sample(context.data.prompts, len(context.data.prompts))
        starts = starting_points(shuffled_prompts, target, settings.mine)
        if not starts:
            raise TrainingError(f"Stage {settings.name} found no harmless prompt to start from. Raise mine.threshold.")
        return search(starts, target, settings.mine, rng.getrandbits(63))

    def _scored_samples(
        self, context: Context, prompts: Sequence[PromptText], samples: int, seed: int
    ) -> list[ScoredSamples]:
        context = context.at(seed, collecting=True)
        groups = context.sample(prompts, samples, self.settings.max_new_tokens, self.settings.top_p)
        rows = []
        for group, scores in zip(groups, context.scores(groups), strict=True):
            rows.append(list(zip(scores, context.decode(group), strict=True)))
        return rows
