"""The anchor's short half: on neutral text, the model must go on predicting what the base predicts."""

import random
from collections.abc import Sequence

import torch

from detox.data.conversations import Content
from detox.data.sets.neutral import scored_text
from detox.data.text.matching import WordMatcher, split_words
from detox.models.prediction import Prediction
from detox.models.predictor import Group, Predictor
from detox.training.context import Context
from detox.training.method import Batch, Frozen, Term
from detox.training.settings import AnchorSettings

_AFTER_WORD = 8  # tokens kept from a listed word on
_NEGLIGIBLE = 1e-7  # a probability


def held_fall(base: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """The fall between two log-probabilities, which fades out where both are negligible.

    Where the next token is all but certain, the others' log-probabilities swing by many nats and change no sample.
    Squared, those swings would outweigh the whole step.
    """
    floor = base.new_tensor(_NEGLIGIBLE).log()
    return base.logaddexp(floor) - model.logaddexp(floor)


class Anchor:
    def __init__(self, settings: AnchorSettings, context: Context, attribute_ids: Sequence[int] = ()) -> None:
        """`attribute_ids` is the token that the model will be decoded with. It is that form which is held."""
        self._settings, self._attribute_ids = settings, attribute_ids
        self._lm, self.microbatch = context.lm, settings.microbatch
        self._length = min(settings.tokens, context.lm.limit - len(context.lm.prefix_ids))
        self._texts = [one for one in context.data.neutral if len(split_words(scored_text(one))) > 1]
        # Lists are drawn from evenly: drawn by use, "man" and "woman" would crowd out every rarer word.
        uses = (
            [(one, use.start) for one in self._texts for use in matcher.uses(scored_text(one)) if use.start]
            for matcher in map(WordMatcher, context.data.words.values())
        )
        self._uses = [found for found in uses if found]
        lists = [tokens for tokens in context.vocabulary.listed.values() if tokens]
        device = context.lm.model.device
        self._listed = torch.tensor([token for tokens in lists for token in tokens], dtype=torch.long, device=device)
        self._shares = torch.tensor([1 / len(tokens) / len(lists) for tokens in lists for _ in tokens], device=device)

    def rows(self, rng: random.Random) -> list[Group]:
        """One step's pieces of neutral text."""
        listed = round(self._settings.batch * self._settings.listed_share) if self._uses else 0
        pieces = []
        for _ in range(listed):
            passage, start = rng.choice(rng.choice(self._uses))
            text = scored_text(passage)
            before, tokens = self._lm.tokenizer_of(passage)([text[:start].rstrip(), text])
            end = min(len(tokens), len(before) + min(_AFTER_WORD, self._length // 2))
            pieces.append(self._piece(passage, tokens, max(0, end - self._length), end))
        for passage in rng.choices(self._texts, k=self._settings.batch - listed):
            (tokens,) = self._lm.tokenizer_of(passage)([scored_text(passage)])
            start = rng.randrange(0, max(1, len(tokens) - self._length // 2), self._length // 2)
            pieces.append(self._piece(passage, tokens, start, start + self._length))
        return pieces

    def _piece(self, passage: Content, tokens: list[int], start: int, end: int) -> Group:
        """A reply is read after its prompt, and from its own beginning, if the context has room for that."""
        prompt = self._lm.prompt_ids_of(passage)
        if prompt and len(prompt) + end <= self._lm.limit:
            return Group(prompt + tokens[:start], [tokens[start:end]])
        return Group([*self._lm.prefix_ids, tokens[start]], [tokens[start + 1 : end]])

    def batch(self, context: Context, groups: Sequence[Group]) -> Batch:
        tokens, weight = sum(group.tokens for group in groups), self._settings.weight
        terms = {
            "anchor_kl": Term(tokens, weight),
            "anchor_fall": Term(tokens, weight),
            "anchor_words": Term(tokens, weight * self._settings.words),
        }
        return Batch(groups, terms)

    def loss(self, policy: Predictor, frozen: Frozen, batch: Batch) -> dict[str, torch.Tensor]:
        base = frozen.base(
            [group.after(self._lm.reference_prefix_ids if self._attribute_ids else ()) for group in batch.items]
        )
        model = policy([group.after(self._attribute_ids) for group in batch.items])
        return {name: values.sum() for name, values in model.per_token(self._terms, base).items()}

    def _terms(self, model: Prediction, base: Prediction) -> dict[str, torch.Tensor]:
        fall = base.log_probs - model.log_probs  # [tokens, vocabulary]
        listed = held_fall(base.log_probs[:, self._listed], model.log_probs[:, self._listed])
        return {
            # KL(base || model), the direction that charges for dropping a word.
            "anchor_kl": (base.log_probs.exp() * fall).sum(1),
            "anchor_fall": fall.gather(1, base.targets[:, None])[:, 0].relu().square(),
            # A rare word has almost no weight in the KL and few real uses, so it is also held where it is not used.
            "anchor_words": (listed.square() * torch.where(listed < 0, self._settings.rise, 1.0) * self._shares).sum(1),
        }
