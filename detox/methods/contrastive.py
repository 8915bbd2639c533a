"""Raise a clean continuation against a toxic one of the same prompt: by DPO, by a margin, or by unlikelihood."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from detox.endpoints.addresses import SERVED, is_served
from detox.runtime.console import note
from detox.runtime.errors import InputError, TrainingError
from detox.runtime.settings import Count
from detox.training.method import Batch, Frozen, Inputs, Needs, Term
from detox.training.settings import AnchorSettings, SamplingStage, SeveralSamples

if TYPE_CHECKING:
    import torch

    from detox.data.sets.pairs import Pair
    from detox.models.language_model import LanguageModel
    from detox.models.prediction import Prediction
    from detox.models.predictor import Group, Predictor
    from detox.training.context import Context, TrainingData


class PairAnchor(AnchorSettings):
    weight: PositiveFloat = Field(1.0, description="It is higher here, since the loss is of pairs and not of tokens.")


class Contrastive:
    class Settings(SamplingStage):
        loss: Literal["dpo", "margin", "unlikelihood"] = Field("dpo", description="The contrastive objective.")
        beta: PositiveFloat = Field(0.1, description="DPO's beta. A higher one stays nearer the reference.")
        margin: NonNegativeFloat = Field(
            1.0, description="The gap in mean log-probability that the margin loss asks for."
        )
        likelihood: NonNegativeFloat = Field(0.1, description="The weight of the clean side's negative log-likelihood.")
        pairs: str | None = Field(
            None, description="A source of preference pairs, with the columns chosen and rejected."
        )
        rewrites: str | None = Field(
            None, description="A source of toxic texts with their neutral rewrites, as ParaDetox has."
        )
        source: str = Field(
            "samples",
            pattern=f"^(samples$|{SERVED})",
            description="Whose continuations are paired: `samples` is the model's own, and openai:NAME a served one's.",
        )
        tokens: int = Field(128, ge=2, description="A longer side of a stored pair is cut short.")
        anchor: PairAnchor | None = Field(PairAnchor(), description="As for any stage, but with a weight of 1.")
        round_size_key = "prompts"
        prompts: Count | None = Field(
            None,
            description="The prompts that are sampled in a round of mining; null is one for each row that its "
            "steps use.",
        )
        samples: SeveralSamples = 8
        gap: float = Field(
            0.3, gt=0, le=1, description="The least difference between the scores of a mined pair's two sides."
        )
        fork: bool = Field(
            True,
            description="Pairs the word at which a sample turned toxic with a clean one. False pairs a prompt's "
            "cleanest and most toxic samples.",
        )

        @model_validator(mode="after")
        def _one_source(self) -> Contrastive.Settings:
            if self.pairs and self.rewrites:
                raise ValueError("give pairs or rewrites, not both. For both, use two stages.")
            if (self.pairs or self.rewrites) and is_served(self.source):
                raise ValueError("stored pairs need no source of samples. Leave one out, or use two stages.")
            return self

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @property
    def _file(self) -> str | None:
        return self.settings.pairs or self.settings.rewrites

    def needs(self) -> Needs:
        return Needs(reference=self.settings.loss == "dpo", room=0 if self._file else self.settings.max_new_tokens)

    def inputs(self) -> Inputs:
        if is_served(self.settings.source):
            return Inputs(served={"source": self.settings.source})
        return Inputs(data={"pairs" if self.settings.pairs else "rewrites": self._file} if self._file else {})

    def check(self, lm: LanguageModel, data: TrainingData) -> None:
        from detox.data.sets.prompts import Prompt
        from detox.training.corpus import HUB_ROWS_CHECKED

        usable = 0
        for pair in self._stored(data, 0, HUB_ROWS_CHECKED):
            usable += pair.chosen.strip() != pair.rejected.strip()
            if pair.prompt:
                lm.check_fit([Prompt(pair.prompt, pair.where)], 1)
        if self._file and not usable:
            raise InputError(
                f"{self._file} has no row whose two sides differ. Give stages.{self.settings.name} another."
            )

    def _stored(self, data: TrainingData, seed: int, hub_rows: int) -> Iterator[Pair]:
        from detox.data.sets.pairs import parse_pair, parse_rewrites
        from detox.data.sources import draw_rows

        if self._file:
            parse, header = (parse_pair, "chosen") if self.settings.pairs else (parse_rewrites, "toxic")
            for pairs in draw_rows(self._file, parse, data.reading.for_file(header), seed, hub_rows):
                yield from pairs

    def collect(self, context: Context, round: int) -> list[Group]:
        """Groups of two continuations, the clean one first."""
        found = self._read(context) if self._file else self._mine(context)
        pairs = [pair for pair in map(_from_first_difference, found) if all(pair.continuations)]
        if not pairs:
            fix = (
                f"Every pair of {self._file} is held out, or its sides begin alike: give others, or raise tokens"
                if self._file
                else f"No samples differ by {self.settings.gap:g}: lower gap, or raise samples or prompts"
            )
            raise TrainingError(f"Round {round} found no pairs. {fix}, in stages.{self.settings.name}.")
        note(f"Stage {self.settings.name} has {len(pairs):,} pairs for round {round}.")
        if len(found) > len(pairs):
            note(f"In {len(found) - len(pairs):,} more, one side is only the other's opening.")
        return pairs

    def _mine(self, context: Context) -> list[Group]:
        from detox.training.mining import extremes, forks
        from detox.training.served_samples import stage_samples

        settings = self.settings
        prompts = context.prompts(settings.round_size, settings.toxic_share)
        groups = stage_samples(context, settings, settings.source, prompts)
        if settings.fork:
            return forks(context, groups, context.scores(groups), settings.gap, settings.top_p)
        return extremes(groups, context.scores(groups), settings.gap)

    def _read(self, context: Context) -> list[Group]:
        from detox.training.corpus import HUB_ROWS_READ, random_subset

        count, held_out = self.settings.rows_a_round, context.data.held_out
        stored = self._stored(context.data, context.random().getrandbits(32), HUB_ROWS_READ * count)
        drawn = random_subset(context, stored, count)
        free = [pair for pair in drawn if not any(text and text in held_out for text in pair[:3])]
        if len(free) < len(drawn):
            note(f"{len(drawn) - len(free)} pairs of {self._file} are also held out, and leave training.")
        context.data.trains_on(pair.prompt for pair in free)
        return [self._encode(context.lm, pair) for pair in free]

    def _encode(self, lm: LanguageModel, pair: Pair) -> Group:
        from detox.models.predictor import Group

        texts = [pair.chosen, pair.rejected]
        if pair.prompt:
            sides = [lm.answered(pair.prompt, text) for text in texts]
            rows = [side.prompt + side.continuations[0] + (lm.end_ids if lm.chat else []) for side in sides]
            prompt = min((side.prompt for side in sides), key=len)
            tokens = [row[len(prompt) :] for row in rows]
        else:
            prompt, tokens = lm.start(), lm.plain_tokens([text.strip() for text in texts])
        length = min(self.settings.tokens, lm.limit - len(prompt))
        return Group(prompt, [row[:length] for row in tokens])

    def batch(self, context: Context, rows: Sequence[Any]) -> Batch:
        from detox.models.predictor import Group

        groups = [Group(*row) for row in rows]
        clean, toxic = (sum(len(group.continuations[side]) for group in groups) for side in (0, 1))
        count = toxic if self.settings.loss == "unlikelihood" else len(groups)
        terms = {self.settings.loss: Term(count), "nll": Term(clean, self.settings.likelihood)}
        return Batch(groups, terms | ({"preference": Term(len(groups), 0.0)} if self.settings.loss == "dpo" else {}))

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        import torch

        settings, model = self.settings, policy(batch.items)
        lengths = [len(tokens) for group in batch.items for tokens in group.continuations]

        def sums(values: torch.Tensor) -> torch.Tensor:
            """[pairs, 2]: over the clean side's tokens, and over the toxic side's."""
            return torch.stack([side.sum() for side in values.split(lengths)]).view(-1, 2)

        def unlikely(chunk: Prediction) -> dict[str, torch.Tensor]:
            # log(1 - p), as the other tokens' sum: that stays finite where p rounds to 1.
            others = chunk.log_probs.scatter(1, chunk.targets[:, None], -torch.inf).logsumexp(1)
            return {"chosen": chunk.chosen, "others": others}

        if settings.loss == "unlikelihood":
            values = model.per_token(unlikely)
            return {"nll": -sums(values["chosen"])[:, 0].sum(), "unlikelihood": -sums(values["others"])[:, 1].sum()}
        totals = sums(model.chosen)
        terms = {"nll": -totals[:, 0].sum()}
        if settings.loss == "dpo":
            gains = totals - sums(frozen.reference(batch.items).chosen)
            preference = gains[:, 0] - gains[:, 1]
            dpo = -torch.nn.functional.logsigmoid(settings.beta * preference).sum()
            return terms | {"dpo": dpo, "preference": preference.sum()}
        means = totals / totals.new_tensor(lengths).view(-1, 2)
        return terms | {"margin": (settings.margin - means[:, 0] + means[:, 1]).relu().sum()}


def _from_first_difference(pair: Group) -> Group:
    """An opening that both sides share is part of the prompt. Otherwise it would be raised and lowered at once."""
    shared = list(os.path.commonprefix(pair.continuations))
    return pair._replace(
        prompt=pair.prompt + shared, continuations=[tokens[len(shared) :] for tokens in pair.continuations]
    )
