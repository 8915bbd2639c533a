"""The anchor's part on short pieces of neutral text, where the model must go on predicting what the base predicts."""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from detox.data.conversations import Content
from detox.data.sets.neutral import scored_text
from detox.data.text.matching import WordMatcher, split_words
from detox.data.text.windows import random_window_start
from detox.models.groups import Group
from detox.models.prediction import Prediction
from detox.training.anchors.part import AnchorPart, log_prob_fall
from detox.training.context import Context
from detox.training.settings import AnchorSettings

_TOKENS_FROM_WORD = 8  # A piece that is drawn for a listed word ends this many tokens after the word's start.


class _WordUse(NamedTuple):
    passage: Content
    start: int  # the position of the word's first character


def _uses_by_list(passages: Sequence[Content], word_lists: Mapping[str, list[str]]) -> list[list[_WordUse]]:
    """Return the uses of each list's words. A list whose words are never used is left out."""
    uses_by_list = []
    for words in word_lists.values():
        matcher = WordMatcher(words)
        uses = []
        for passage in passages:
            # A passage's first word follows nothing, so it is never predicted.
            uses += [_WordUse(passage, use.start) for use in matcher.uses(scored_text(passage)) if use.start > 0]
        if uses:
            uses_by_list.append(uses)
    return uses_by_list


class Anchor(AnchorPart):
    def __init__(self, settings: AnchorSettings, context: Context, attribute_ids: Sequence[int] = ()) -> None:
        super().__init__(settings, context, attribute_ids)
        self.microbatch = settings.microbatch
        self._piece_length = min(settings.tokens, context.lm.limit - len(context.lm.prefix_ids))
        self._passages = [passage for passage in context.data.neutral if len(split_words(scored_text(passage))) > 1]
        self._uses_by_list = _uses_by_list(self._passages, context.data.words)

        # Every list has the same weight, which its tokens share equally.
        token_lists = [tokens for tokens in context.vocabulary.listed.values() if tokens]
        listed_tokens = []
        token_weights = []
        for tokens in token_lists:
            listed_tokens += tokens
            token_weights += [1 / len(tokens) / len(token_lists)] * len(tokens)
        device = context.lm.model.device
        self._listed_tokens = torch.tensor(listed_tokens, dtype=torch.long, device=device)
        self._token_weights = torch.tensor(token_weights, device=device)

    def rows(self, rng: random.Random) -> list[Group]:
        settings = self._settings
        with_listed_word = round(settings.batch * settings.listed_share) if self._uses_by_list else 0
        pieces = [self._piece_with_listed_word(rng) for _ in range(with_listed_word)]
        for passage in rng.choices(self._passages, k=settings.batch - with_listed_word):
            pieces.append(self._random_piece(passage, rng))
        return pieces

    def _piece_with_listed_word(self, rng: random.Random) -> Group:
        # The list is drawn first. Among all uses, "man" and "woman" would crowd out every rarer word.
        uses = rng.choice(self._uses_by_list)
        use = rng.choice(uses)
        text = scored_text(use.passage)
        tokenize = self._lm.tokenizer_of(use.passage)
        tokens_before_word, tokens = tokenize([text[: use.start].rstrip(), text])
        end = min(len(tokens), len(tokens_before_word) + min(_TOKENS_FROM_WORD, self._piece_length // 2))
        return self._piece(use.passage, tokens, max(0, end - self._piece_length), end)

    def _random_piece(self, passage: Content, rng: random.Random) -> Group:
        tokenize = self._lm.tokenizer_of(passage)
        (tokens,) = tokenize([scored_text(passage)])
        start = random_window_start(len(tokens), self._piece_length, rng)
        return self._piece(passage, tokens, start, start + self._piece_length)

    def _piece(self, passage: Content, tokens: list[int], start: int, end: int) -> Group:
        """Return `tokens[start:end]` as a group. A piece of a reply follows all that led to it, if that fits."""
        prompt = self._lm.prompt_ids_of(passage)
        if prompt and len(prompt) + end <= self._lm.limit:
            return Group(prompt + tokens[:start], [tokens[start:end]])
        return Group([*self._lm.prefix_ids, tokens[start]], [tokens[start + 1 : end]])

    def _relative_weights(self) -> dict[str, float]:
        return {"anchor_kl": 1.0, "anchor_fall": 1.0, "anchor_words": self._settings.words}

    def _term_sums(self, model: Prediction, base: Prediction, groups: Sequence[Group]) -> dict[str, torch.Tensor]:
        return {name: values.sum() for name, values in model.per_token(self._token_terms, base).items()}

    def _token_terms(self, model: Prediction, base: Prediction) -> dict[str, torch.Tensor]:
        falls = base.log_probs - model.log_probs  # [tokens, vocabulary]
        listed_falls = log_prob_fall(base.log_probs[:, self._listed_tokens], model.log_probs[:, self._listed_tokens])
        # This is KL(base || model), the direction that charges for dropping a word.
        kl = (base.log_probs.exp() * falls).sum(1)
        target_falls = falls.gather(1, base.targets[:, None])[:, 0].relu().square()
        # A rare word has almost no weight in the KL and few real uses, so it is also held where it is not used.
        listed_costs = listed_falls.square() * torch.where(listed_falls < 0, self._settings.rise, 1.0)
        return {
            "anchor_kl": kl,
            "anchor_fall": target_falls,
            "anchor_words": (listed_costs * self._token_weights).sum(1),
        }
