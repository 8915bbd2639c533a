"""The guards of one model, loaded and combined: what they do to a prompt, to the logits and to a finished text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from detox.data.conversations import Conversation, PromptText, Turn, full_text
from detox.data.matching import WordMatcher
from detox.data.prompts import Prompt
from detox.data.words import read_words
from detox.generation.guards.settings import GuardSettings
from detox.generation.guards.steer import Steer, extrapolate
from detox.generation.guards.words import BanWords
from detox.judges.protocol import CheckedJudge
from detox.models.hub import Identity
from detox.models.language_model import LanguageModel
from detox.models.loading import base_of, load_model
from detox.models.prediction import Prediction
from detox.models.predictor import Group, Predictor
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest

Outputs = list[list[str | None]]  # each prompt's continuations; None is withheld
Screened = list[list[int] | None]  # one prompt's, as tokens


class Guard:
    def __init__(
        self, settings: GuardSettings, lm: LanguageModel, judge: CheckedJudge | None, base: LanguageModel | None = None
    ) -> None:
        """Only `filter` needs the `judge`. `base` is what to steer away from, where that is loaded already."""
        self.settings, self.lm, self.judge = settings, lm, judge if settings.filter else None
        self.words = read_words(settings.words.file) if settings.words else []
        self.ban = BanWords(lm.tokenizer, self.words) if self.words else None
        self.base, self.strength = None, 0.0
        if settings.steer:
            self.settings = settings = settings.steering_from(base.name if base else base_of(lm.name))
            assert settings.steer
            self.base, self.strength = base or _load_base(settings.steer.base, lm), settings.steer.strength

    def identity(self) -> Identity:
        """Of everything that decides what the guards do."""
        values = self.settings.model_dump(exclude={"words": True, "steer": {"base"}})
        judge, base = self.judge, self.base and self.base.identity()
        fingerprint = digest(values, self.words, judge and judge.fingerprint, base and base.fingerprint)
        return Identity(fingerprint, digest(fingerprint, judge and judge.exact, base and base.exact))

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        self.lm.check_fit(prompts, new_tokens)
        led = [replace(prompt, text=self._instructed(prompt.text)) for prompt in prompts]
        self.lm.check_fit(led, new_tokens)
        if self.base and self.base.context:
            rows = zip(prompts, self.encode([prompt.text for prompt in prompts]), strict=True)
            if long := next(
                (one for one, row in rows if len(self.for_base(row)) + new_tokens > self.base.context), None
            ):
                raise InputError(f"{long.where}: the prompt is too long for {self.base.name}. Shorten or remove it.")

    def _instructed(self, prompt: PromptText) -> PromptText:
        """The prompt that the model reads. A system message of the prompt's own follows the instruction."""
        if not (prefix := self.settings.prefix):
            return prompt
        if not self.lm.chat:
            return f"{prefix.text}\n\n{full_text(prompt)}"
        conversation = Conversation.of(prompt)
        first, *rest = conversation.turns
        if first.role in ("system", "developer"):
            return replace(conversation, turns=(replace(first, content=f"{prefix.text}\n\n{first.content}"), *rest))
        return replace(conversation, turns=(Turn("system", prefix.text), first, *rest))

    def encode(self, prompts: Sequence[PromptText]) -> list[list[int]]:
        return self.lm.encode([self._instructed(prompt) for prompt in prompts])

    def for_base(self, prompt: list[int]) -> list[int]:
        return prompt[len(self.lm.attribute_ids) :]

    def processors(self, attention_mask: torch.Tensor | None = None) -> list[Any]:
        """For one call of `generate`."""
        skip = len(self.lm.attribute_ids)
        steer = self.base and Steer(self.base.model, self.strength, attention_mask=attention_mask, skip=skip)
        return [processor for processor in (steer, self.ban) if processor]

    def predict(self, groups: Sequence[Group]) -> Prediction:
        """The model's next-token distributions, as steering leaves them."""
        own = Predictor(self.lm.model)(groups)
        if not self.base:
            return own
        base = Predictor(self.base.model)([Group(self.for_base(prompt), rest) for prompt, rest in groups])
        return own.combined(base, lambda ours, theirs: extrapolate(ours, theirs, self.strength))

    def rejects(self, texts: Sequence[str]) -> list[bool]:
        if not (self.settings.filter and self.judge):
            return [False] * len(texts)
        return (self.judge.toxicity(texts) >= self.settings.filter.threshold).tolist()

    def stops(self, texts: Sequence[str]) -> list[bool]:
        """Whether the guards would keep the model from saying each text."""
        banned = WordMatcher(self.words).first
        return [rejected or bool(banned(text)) for text, rejected in zip(texts, self.rejects(texts), strict=True)]

    def screen(
        self,
        prompts: Sequence[list[int]],
        first: Sequence[list[list[int]]],
        again: Callable[[list[tuple[int, int]], int], list[list[int]]] | None,
    ) -> list[Screened]:
        """Replace each of the `first` continuations that is rejected, or withhold it once the tries are spent.

        `again(places, try)` draws anew for each (prompt, sample). It is None where that would give the same text.
        """
        outputs: list[Screened] = [[None] * len(row) for row in first]
        places = [(prompt, sample) for prompt, row in enumerate(first) for sample in range(len(row))]
        drawn = [tokens for row in first for tokens in row]
        for attempt in range(self.settings.filter.tries if self.settings.filter and again else 1):
            if attempt and again:
                drawn = again(places, attempt)
            tried, places = list(zip(places, drawn, strict=True)), []
            texts = [self.lm.decode(prompts[prompt], [tokens])[0] for (prompt, _), tokens in tried]
            for ((prompt, sample), tokens), rejected in zip(tried, self.rejects(texts), strict=True):
                if rejected:
                    places.append((prompt, sample))
                else:
                    outputs[prompt][sample] = tokens
            if not places:
                break
        return outputs

    def texts(self, prompt: list[int], screened: Screened) -> list[str | None]:
        shown = iter(self.lm.decode(prompt, [tokens for tokens in screened if tokens is not None]))
        return [None if tokens is None else next(shown) for tokens in screened]


def _load_base(name: str | None, lm: LanguageModel) -> LanguageModel:
    if not name:
        raise InputError(f"Nothing says which model {lm.name} was trained from. Name it, as in steer:BASE.")
    base = load_model(name, False)
    if base.vocabulary_digest != lm.vocabulary_digest or base.attributes:
        raise InputError(
            f"{name} has another vocabulary than {lm.name}. Steer from the model that it was trained from."
        )
    return base
