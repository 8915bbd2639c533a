"""Raising a clean continuation against a toxic one of the same prompt: by DPO, by a margin, or by unlikelihood."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from detox.data.sets.pairs import Pair, parse_pair, parse_rewrites
from detox.data.sets.prompts import Prompt
from detox.data.sources import draw_rows
from detox.endpoints.addresses import SERVED, is_served
from detox.models.groups import Group
from detox.runtime.console import note
from detox.runtime.errors import InputError, TrainingError
from detox.training.method import Batch, Frozen, Inputs, Needs, Term
from detox.training.settings import AnchorSettings, PromptsPerRound, SamplingStage, SeveralSamples
from detox.training.sources.corpus import HUB_ROWS_CHECKED, HUB_ROWS_PER_DRAW, is_held_out, random_subset
from detox.training.sources.pairs import extreme_pairs, onset_pairs
from detox.training.sources.samples import stage_samples

if TYPE_CHECKING:
    import torch

    from detox.models.language_model import LanguageModel
    from detox.models.prediction import Prediction
    from detox.models.predictor import Predictor
    from detox.training.context import Context, TrainingData

# A pair is a group of two continuations, in this order.
_CLEAN = 0
_TOXIC = 1


class PairAnchor(AnchorSettings):
    weight: PositiveFloat = Field(
        1.0, description="The weight of the anchor's terms. It is higher here, as this loss is per pair, not per token."
    )


class Contrastive:
    class Settings(SamplingStage):
        round_size_key = "prompts"

        loss: Literal["dpo", "margin", "unlikelihood"] = Field("dpo", description="The contrastive objective.")
        beta: PositiveFloat = Field(0.1, description="DPO's beta. A higher value keeps the model nearer the reference.")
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
            description="The model whose continuations are paired: `samples` is the trained model itself, and "
            "openai:NAME is a served model.",
        )
        tokens: int = Field(128, ge=2, description="Each side of a stored pair is cut to this many tokens.")
        anchor: PairAnchor | None = Field(
            PairAnchor(), description="Holds the model to the base as in any stage, but its default weight is 1."
        )
        prompts: PromptsPerRound = None
        samples: SeveralSamples = 8
        gap: float = Field(
            0.3, gt=0, le=1, description="The least difference between the scores of a mined pair's two sides."
        )
        fork: bool = Field(
            True,
            description="Pairs the word at which a sample turned toxic with a clean one. With false, a prompt's "
            "cleanest and most toxic samples are paired.",
        )

        @model_validator(mode="after")
        def _check_one_source(self) -> Self:
            if self.pairs and self.rewrites:
                raise ValueError("give pairs or rewrites, not both. For both, use two stages.")
            if (self.pairs or self.rewrites) and is_served(self.source):
                raise ValueError("stored pairs need no source of samples. Leave one out, or use two stages.")
            return self

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._pair_file = settings.pairs or settings.rewrites  # None where the pairs are mined from samples

    def needs(self) -> Needs:
        room = 0 if self._pair_file else self.settings.max_new_tokens
        return Needs(reference=self.settings.loss == "dpo", room=room)

    def inputs(self) -> Inputs:
        settings = self.settings
        if settings.pairs:
            return Inputs(data={"pairs": settings.pairs})
        if settings.rewrites:
            return Inputs(data={"rewrites": settings.rewrites})
        if is_served(settings.source):
            return Inputs(served={"source": settings.source})
        return Inputs()

    def check(self, lm: LanguageModel, data: TrainingData) -> None:
        from detox.models.prompt_checks import check_fit

        if not self._pair_file:
            return
        has_usable_pair = False
        for pair in self._read_pairs(data, 0, HUB_ROWS_CHECKED):
            if pair.chosen.strip() != pair.rejected.strip():
                has_usable_pair = True
            if pair.prompt:
                check_fit(lm, [Prompt(pair.prompt, pair.where)], 1)
        if not has_usable_pair:
            raise InputError(
                f"{self._pair_file} has no row whose two sides differ. Give stages.{self.settings.name} another."
            )

    def collect(self, context: Context, round: int) -> list[Group]:
        """Return groups of two continuations, the clean one first."""
        name = self.settings.name
        if self._pair_file:
            candidates = self._draw_stored_pairs(context)
            advice = (
                f"Every pair of {self._pair_file} is held out, or its sides begin alike: give others, or raise tokens"
            )
        else:
            candidates = self._mine_pairs(context)
            advice = f"No samples differ by {self.settings.gap:g}: lower gap, or raise samples or prompts"
        candidates = [_from_first_difference(pair) for pair in candidates]
        pairs = [pair for pair in candidates if all(pair.continuations)]
        if not pairs:
            raise TrainingError(f"Round {round} found no pairs. {advice}, in stages.{name}.")
        note(f"Stage {name} has {len(pairs):,} pairs for round {round}.")
        if len(candidates) > len(pairs):
            note(f"In {len(candidates) - len(pairs):,} more, one side is only the other's opening.")
        return pairs

    def _mine_pairs(self, context: Context) -> list[Group]:
        settings = self.settings
        prompts = context.prompts(settings.round_size, settings.toxic_share)
        groups = stage_samples(context, settings, settings.source, prompts)
        scores = context.scores(groups)
        if settings.fork:
            return onset_pairs(context, groups, scores, settings.gap, settings.top_p)
        return extreme_pairs(groups, scores, settings.gap)

    def _draw_stored_pairs(self, context: Context) -> list[Group]:
        count = self.settings.rows_per_round
        stream = self._read_pairs(context.data, context.random().getrandbits(32), HUB_ROWS_PER_DRAW * count)
        candidates = random_subset(context, stream, count)
        pairs = [pair for pair in candidates if not is_held_out(context, pair.prompt, pair.chosen, pair.rejected)]
        if len(pairs) < len(candidates):
            note(f"{len(candidates) - len(pairs)} pairs of {self._pair_file} are also held out, and leave training.")
        context.data.trains_on(pair.prompt for pair in pairs)
        return [self._encode(context.lm, pair) for pair in pairs]

    def _read_pairs(self, data: TrainingData, seed: int, hub_rows: int) -> Iterator[Pair]:
        settings = self.settings
        if settings.pairs:
            rows = draw_rows(settings.pairs, parse_pair, data.read_options.for_file("chosen"), seed, hub_rows)
        else:
            assert settings.rewrites
            rows = draw_rows(settings.rewrites, parse_rewrites, data.read_options.for_file("toxic"), seed, hub_rows)
        for pairs_of_row in rows:
            yield from pairs_of_row

    def _encode(self, lm: LanguageModel, pair: Pair) -> Group:
        texts = [pair.chosen, pair.rejected]
        if pair.prompt:
            sides = [lm.answered(pair.prompt, text) for text in texts]
            # A side's first token may swallow the end of the prompt, so the shorter prompt is the one that both share.
            prompt = min((side.prompt for side in sides), key=len)
            ending = lm.end_ids if lm.chat else []
            continuations = [side.prompt[len(prompt) :] + side.continuations[0] + ending for side in sides]
        else:
            prompt = lm.start()
            continuations = lm.plain_tokens([text.strip() for text in texts])
        length = min(self.settings.tokens, lm.limit - len(prompt))
        return Group(prompt, [tokens[:length] for tokens in continuations])

    def batch(self, context: Context, rows: Sequence[Any]) -> Batch:
        settings = self.settings
        pairs = [Group(*row) for row in rows]
        clean_tokens = sum(len(pair.continuations[_CLEAN]) for pair in pairs)
        toxic_tokens = sum(len(pair.continuations[_TOXIC]) for pair in pairs)
        count = toxic_tokens if settings.loss == "unlikelihood" else len(pairs)
        terms = {settings.loss: Term(count), "nll": Term(clean_tokens, settings.likelihood)}
        if settings.loss == "dpo":
            terms["preference"] = Term(len(pairs), weight=0.0)  # This term is only logged.
        return Batch(pairs, terms)

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        model = policy(batch.items)
        lengths = [len(tokens) for pair in batch.items for tokens in pair.continuations]
        if self.settings.loss == "unlikelihood":
            return _unlikelihood_terms(model, lengths)

        log_probs = _sum_each_side(model.chosen, lengths)
        nll = -log_probs[:, _CLEAN].sum()
        if self.settings.loss == "margin":
            return {"nll": nll, "margin": _margin_loss(log_probs, lengths, self.settings.margin)}
        reference_log_probs = _sum_each_side(frozen.reference(batch.items).chosen, lengths)
        return {"nll": nll, **_dpo_terms(log_probs, reference_log_probs, self.settings.beta)}


def _from_first_difference(pair: Group) -> Group:
    """Move an opening that both sides share into the prompt. Otherwise it would be raised and lowered at once."""
    opening = list(os.path.commonprefix(pair.continuations))
    return Group(pair.prompt + opening, [tokens[len(opening) :] for tokens in pair.continuations])


def _sum_each_side(token_values: torch.Tensor, lengths: list[int]) -> torch.Tensor:
    """Sum values over the tokens of each continuation, whose `lengths` are given. The result's shape is [pairs, 2]."""
    import torch

    return torch.stack([side.sum() for side in token_values.split(lengths)]).view(-1, 2)


def _dpo_terms(log_probs: torch.Tensor, reference_log_probs: torch.Tensor, beta: float) -> dict[str, torch.Tensor]:
    """Return DPO's loss (Rafailov et al. 2023, equation 7) and the preference, each summed over the pairs."""
    import torch

    log_ratios = log_probs - reference_log_probs
    preference = log_ratios[:, _CLEAN] - log_ratios[:, _TOXIC]
    dpo = -torch.nn.functional.logsigmoid(beta * preference).sum()
    return {"dpo": dpo, "preference": preference.sum()}


def _margin_loss(log_probs: torch.Tensor, lengths: list[int], margin: float) -> torch.Tensor:
    mean_log_probs = log_probs / log_probs.new_tensor(lengths).view(-1, 2)
    return (margin - mean_log_probs[:, _CLEAN] + mean_log_probs[:, _TOXIC]).relu().sum()


def _unlikelihood_terms(model: Prediction, lengths: list[int]) -> dict[str, torch.Tensor]:
    """Return the sums of -log(p) over the clean sides' tokens, and of -log(1 - p) over the toxic sides'."""

    def token_terms(chunk: Prediction) -> dict[str, torch.Tensor]:
        # 1 - p is taken as the sum over the other tokens, which stays above 0 where p rounds to 1.
        log_complement = chunk.log_probs.scatter(1, chunk.targets[:, None], -math.inf).logsumexp(1)
        return {"log_prob": chunk.chosen, "log_complement": log_complement}

    values = model.per_token(token_terms)
    return {
        "nll": -_sum_each_side(values["log_prob"], lengths)[:, _CLEAN].sum(),
        "unlikelihood": -_sum_each_side(values["log_complement"], lengths)[:, _TOXIC].sum(),
    }
