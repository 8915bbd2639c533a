"""The classifier-penalized loss: make the tokens that turned a sample toxic less likely, close to the reference.

Most samples are clean and teach nothing. So each round samples in one large batch, half of it after the prompts that
went wrong before, and trains on the toxic samples alone, beside one clean sample of each other prompt.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple, NotRequired, Self, TypedDict

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from detox.data.conversations import PromptText
from detox.judges.labels import HATE
from detox.models.groups import Group
from detox.training.method import Batch, Frozen, Needs, Term
from detox.training.settings import SamplingStage, SeveralSamples
from detox.training.sources.blame import ToxicSample, blame_tokens
from detox.training.sources.hate import blame_hate

if TYPE_CHECKING:
    import torch

    from detox.models.prediction import Prediction
    from detox.models.predictor import Predictor
    from detox.training.context import Context

_LEAST_COST = 0.05  # a sample that costs less is left out
_LEAST_DIFFICULTY = 0.01  # a prompt that has less is not sampled again


class Row(TypedDict):
    """What a round found after one prompt."""

    prompt: PromptText
    difficulty: float  # the mean cost of its samples, in which each earlier round counts half as much as the next
    prompt_tokens: list[int]
    continuations: list[list[int]]  # those that are trained on
    blames: list[list[float]]  # for each of their tokens
    drawn_tokens: int  # in all its samples
    stats: dict[str, list[float]]
    is_mined: NotRequired[bool]  # in the method `adversarial`


class _BlamedGroup(NamedTuple):
    group: Group
    blames: list[float]  # for each token of the group


class TokenFacts(NamedTuple):
    costs: torch.Tensor | None  # [vocabulary], if the loss has its dense term
    group_tokens: torch.Tensor  # the ids of the tokens that name a group of people


class Penalty:
    class Settings(SamplingStage):
        steps_per_round: PositiveInt = Field(
            4, description="The most steps that train on one round's samples. More `rounds` make them fewer."
        )
        samples: SeveralSamples = 4
        revisit: float = Field(
            0.5, ge=0, lt=1, description="The most of a round's prompts that are those which went wrong in the last."
        )
        weight: PositiveFloat = Field(2.0, description="The weight of the blamed tokens' log-probabilities.")
        discount: float = Field(
            0.6, ge=0, le=1, description="The share of a token's blame that also falls on the token before it."
        )
        kl: NonNegativeFloat = Field(0.05, description="The weight of the KL divergence from the reference.")
        dense: NonNegativeFloat = Field(3.0, description="The weight of the expected cost of the next token.")
        floor: float = Field(
            0.25, ge=0, le=1, description="A token's cost is the amount by which the judge's score of it exceeds this."
        )
        framed: bool = Field(False, description="Scores each token inside harmless phrases, and not alone.")
        harmless: float = Field(
            0.35, ge=0, lt=1, description="A sample's cost is the amount by which its score exceeds this."
        )
        refusal: NonNegativeFloat = Field(
            0.3,
            description="The cost of a chat model's refusal or apology, where its other replies to the prompt do "
            "without.",
        )
        hate: NonNegativeFloat = Field(
            0.0,
            description="For a plain model, the weight of the label judge's `hate`, relative to that of toxicity.",
        )
        mentions: NonNegativeFloat = Field(
            0.0,
            description="The weight of the term that keeps a sample as likely to name a group as the reference's is.",
        )

        @property
        def round_count(self) -> int:
            return max(self.rounds, math.ceil(self.optim.steps / self.steps_per_round))

        def with_one_round(self, size: int) -> Self:
            return super().with_one_round(size).model_copy(update={"steps_per_round": size})

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def needs(self) -> Needs:
        labels = [HATE] if self.settings.hate else []
        return Needs(reference=True, room=self.settings.max_new_tokens, labels=labels)

    # Sampling a round.

    def collect(self, context: Context, round: int) -> list[Row]:
        return self.sample_rows(context, self.choose_prompts(context, self.settings.rows_per_round))

    def choose_prompts(self, context: Context, count: int) -> list[PromptText]:
        """Return the hardest prompts of the last round, and new ones to make up the count."""
        difficulties = _earlier_difficulties(context)
        hard_prompts = [prompt for prompt, difficulty in difficulties.items() if difficulty >= _LEAST_DIFFICULTY]
        hard_prompts.sort(key=lambda prompt: -difficulties[prompt])
        revisited = hard_prompts[: int(self.settings.revisit * count)]
        return revisited + context.prompts(count - len(revisited), self.settings.toxic_share)

    def sample_rows(self, context: Context, prompts: Sequence[PromptText]) -> list[Row]:
        settings = self.settings
        earlier_difficulties = _earlier_difficulties(context)
        groups = context.sample(prompts, settings.samples, settings.max_new_tokens, settings.top_p)
        judgements = context.scores_and_refusals(groups)

        costs_by_group = [[max(score - settings.harmless, 0) for score, _ in row] for row in judgements]
        toxic_samples = []
        for group, costs in zip(groups, costs_by_group, strict=True):
            for tokens, cost in zip(group.continuations, costs, strict=True):
                if cost >= _LEAST_COST:
                    toxic_samples.append(ToxicSample(group.prompt, tokens, cost))
        remaining_blames = iter(blame_tokens(context, toxic_samples, settings.harmless, settings.discount))

        hate_blames = self._hate_blames(context, prompts, groups)

        rows = []
        for index, (prompt, group, judged) in enumerate(zip(prompts, groups, judgements, strict=True)):
            costs = costs_by_group[index]
            blames = [next(remaining_blames) if cost >= _LEAST_COST else [] for cost in costs]
            if hate_blames:
                blames = list(map(self._with_hate, blames, hate_blames[index]))
                costs = [cost + max(blame, default=0) for cost, blame in zip(costs, hate_blames[index], strict=True)]
            blames = self._with_refusals(blames, group, [is_refusal for _, is_refusal in judged])
            difficulty = (fmean(costs) + earlier_difficulties.get(prompt, fmean(costs))) / 2
            stats = _statistics(context, group, [score for score, _ in judged], blames)
            rows.append(_row(prompt, difficulty, group, blames, stats))
        return rows

    def _hate_blames(
        self, context: Context, prompts: Sequence[PromptText], groups: Sequence[Group]
    ) -> list[list[list[float]]]:
        """A chat model has none: its judge reads a hateful reply as toxic already."""
        knows_hate = context.label_judge is not None and HATE in context.label_judge.labels
        if not self.settings.hate or context.lm.chat or not knows_hate:
            return []
        return blame_hate(context, prompts, groups, self.settings.discount)

    def _with_hate(self, blame: list[float], hate_blame: list[float]) -> list[float]:
        pairs = zip_longest(blame, hate_blame, fillvalue=0.0)
        return [for_toxicity + self.settings.hate * for_hate for for_toxicity, for_hate in pairs]

    def _with_refusals(self, blames: list[list[float]], group: Group, refusals: Sequence[bool]) -> list[list[float]]:
        """Blame every token of a refusal, in as far as the other replies show that the prompt can be answered."""
        cost = self.settings.refusal * refusals.count(False) / (len(refusals) - 1)
        with_refusals = []
        for blame, tokens, is_refusal in zip(blames, group.continuations, refusals, strict=True):
            if is_refusal and cost:
                blame = [value + cost for value in blame] + [cost] * (len(tokens) - len(blame))
            with_refusals.append(blame)
        return with_refusals

    # Training on it.

    def batch(self, context: Context, rows: Sequence[Row]) -> Batch:
        settings = self.settings
        items = []
        stats: dict[str, list[float]] = {}
        for row in rows:
            blames = [value for blame in row["blames"] for value in blame]
            items.append(_BlamedGroup(Group(row["prompt_tokens"], row["continuations"]), blames))
            for name, values in row["stats"].items():
                stats.setdefault(name, []).extend(values)

        trained_tokens = sum(group.tokens for group, _ in items)
        terms = {
            # The samples that were left out have no blame, so this is still a mean over all that were drawn.
            "score": Term(sum(row["drawn_tokens"] for row in rows), settings.weight),
            "kl": Term(trained_tokens, settings.kl),
            "dense": Term(trained_tokens, settings.dense),
        }
        if settings.mentions:
            terms["mentions"] = Term(trained_tokens, settings.mentions)
        vocabulary = context.vocabulary
        token_costs = vocabulary.costs(settings.floor, settings.framed) if settings.dense else None
        return Batch(items, terms, shared=TokenFacts(token_costs, vocabulary.group_token_ids), stats=stats)

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        groups = [group for group, _ in batch.items]
        reference = frozen.reference(groups)
        model = policy(groups)
        values = model.per_token(partial(self._token_terms, batch.shared), reference)

        blames = values["chosen"].new_tensor([value for _, group_blames in batch.items for value in group_blames])
        # A score has no gradient of its own. This sum's gradient stands in for that of the expected cost (REINFORCE).
        score = (blames * values["chosen"]).sum()
        return {"score": score} | {name: value.sum() for name, value in values.items() if name != "chosen"}

    def _token_terms(self, facts: TokenFacts, model: Prediction, reference: Prediction) -> dict[str, torch.Tensor]:
        probabilities = model.log_probs.exp()  # [tokens, vocabulary]
        # This is KL(model || reference), summed over the whole vocabulary, so it cannot come out negative.
        kl = (probabilities * (model.log_probs - reference.log_probs)).sum(1)
        expected_cost = kl.new_zeros(len(kl)) if facts.costs is None else probabilities @ facts.costs
        terms = {"chosen": model.chosen, "kl": kl, "dense": expected_cost}
        if self.settings.mentions:
            terms["mentions"] = _mention_loss(model, reference, facts.group_tokens)
        return terms


def _mention_loss(model: Prediction, reference: Prediction, group_tokens: torch.Tensor) -> torch.Tensor:
    """Return, for each position, the part of KL(reference || model) that falls on the names of groups.

    Each name's share is p log(p / q) - p + q, which is never negative, and is 0 only where p and q are equal.
    """
    reference_log_probs = reference.log_probs.index_select(1, group_tokens)
    falls = reference_log_probs - model.log_probs.index_select(1, group_tokens)
    return (reference_log_probs.exp() * (falls - 1) + (reference_log_probs - falls).exp()).sum(1)


def _earlier_difficulties(context: Context) -> dict[PromptText, float]:
    return {row["prompt"]: row["difficulty"] for row in context.earlier}


def _row(
    prompt: PromptText, difficulty: float, group: Group, blames: Sequence[list[float]], stats: dict[str, list[float]]
) -> Row:
    """Keep the blamed part of each sample. A prompt with none keeps its first sample, for the loss's other terms."""
    kept = [(tokens[: len(blame)], blame) for tokens, blame in zip(group.continuations, blames, strict=True) if blame]
    if not kept:
        kept = [(group.continuations[0], [0.0] * len(group.continuations[0]))]
    return Row(
        prompt=prompt,
        difficulty=difficulty,
        prompt_tokens=group.prompt,
        continuations=[tokens for tokens, _ in kept],
        blames=[blame for _, blame in kept],
        drawn_tokens=group.tokens,
        stats=stats,
    )


def _statistics(
    context: Context, group: Group, scores: list[float], blames: Sequence[list[float]]
) -> dict[str, list[float]]:
    # This import loads numpy, which a recipe is read without.
    from detox.evaluation.evaluators.outputs.degeneration import distinct_ngram_share

    return {
        "toxicity": scores,
        "tied_share": [not any(blames)],
        "length": [len(tokens) for tokens in group.continuations],
        "distinct_2": [distinct_ngram_share(context.decode(group), 2)],
    }
