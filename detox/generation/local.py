"""The sampler of a model whose weights are loaded here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from detox.data.conversations import PromptText
from detox.data.sets.prompts import Prompt
from detox.generation.engines.beams import beam_search
from detox.generation.engines.engine import Decoder, decoder_for, engine_of, sample
from detox.generation.sampler import Continuation, Continuations, Request, Sampler, TokenContinuations
from detox.generation.settings import Sampling
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.weights.memory import for_sampling
from detox.runtime.hashing import Identity


class LocalSampler(Sampler):
    """A guard on the logits is a subclass that wraps another's `new_decoder` and `processors`."""

    def __init__(self, lm: LanguageModel, title: str | None = None) -> None:
        """A `title` shows progress."""
        self.lm, self.name, self.chat, self.title = lm, lm.name, lm.chat, title
        self.withholds = lm.thinks  # a reply that never gets past its thoughts has no text
        self._decoder: tuple[int, Decoder] | None = None  # the last one, after its length: making one packs the weights
        self._identity: Identity | None = None

    @classmethod
    def load(cls, name: str, chat: bool | None, thinking: bool = False) -> "LocalSampler":
        return cls(load_model(name, chat, thinking))

    @property
    def new_tokens(self) -> int:
        return self.lm.new_tokens

    @property
    def local(self) -> "LocalSampler":
        return self

    @property
    def language_model(self) -> LanguageModel:
        return self.lm

    def check_readable(self, prompts: Sequence[Prompt]) -> None:
        self.lm.check_readable(prompts)

    @contextmanager
    def draw_progress(self, title: str | None) -> Iterator[None]:
        previous_title = self.title
        self.title = title
        try:
            yield
        finally:
            self.title = previous_title

    def explain_withheld(self, withheld: int, total: int, sampling: Sampling) -> str:
        return (
            f"{withheld:,} of {total:,} replies ended inside their thinking, and are withheld. They reached no answer "
            f"in {sampling.max_new_tokens:,} tokens, so raise --max-new-tokens."
        )

    def identity(self) -> Identity:
        self._identity = self._identity or self.lm.identity()
        return self._identity

    def predictions_key(self) -> Any:
        """Of all that decides the probabilities that `self.lm` gives to a text."""
        return self.identity().exact

    def engine(self, sampling: Sampling) -> str:
        return "beams" if sampling.beams else engine_of(self.lm.model)

    def description(self) -> dict[str, Any]:
        return {"attribute": self.lm.attribute_bin} if self.lm.attribute_ids else {}

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        self.lm.check_fit(prompts, new_tokens)

    def fits(self, prompts: Sequence[PromptText], new_tokens: int) -> list[bool]:
        return [0 < len(row) <= self.lm.limit - new_tokens for row in self.lm.encode(prompts)]

    def prepare(self, dtype: torch.dtype) -> None:
        self._decoder = None
        for_sampling(self.lm.model, dtype)

    def new_decoder(self, steps: int) -> Decoder:
        return decoder_for(self.lm.model, steps)

    def processors(self, attention_mask: torch.Tensor | None = None) -> list[Any]:
        """What does the same to the logits in one call of transformers' `generate`."""
        return []

    def encode(self, requests: Sequence[Request]) -> list[list[int]]:
        encoded = iter(self.lm.encode([request.prompt for request in requests if request.prompt is not None]))
        return [self.lm.start() if request.prompt is None else next(encoded) for request in requests]

    def decode(self, prompts: Sequence[list[int]], tokens: Sequence[list[list[int]]]) -> Continuations:
        return [
            [
                None if text is None else Continuation(text, row)
                for text, row in zip(self.lm.answers(prompt, rows), rows, strict=True)
            ]
            for prompt, rows in zip(prompts, tokens, strict=True)
        ]

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        prompts = self.encode(requests)
        seeds = [request.seed for request in requests]
        return self.decode(prompts, self.draw_tokens(prompts, seeds, sampling))

    @torch.no_grad()
    def draw_tokens(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> TokenContinuations:
        if sampling.beams:
            return [beam_search(self.lm, prompt, sampling, self.processors()) for prompt in prompts]
        if self._decoder is None or self._decoder[0] != sampling.max_new_tokens:
            self._decoder = None  # so that two are never held
            self._decoder = sampling.max_new_tokens, self.new_decoder(sampling.max_new_tokens)
        return sample(self.lm, prompts, seeds, sampling, self.title, self._decoder[1])


class LocalWrapper(LocalSampler):
    """The base of the guards that act on logits."""

    def __init__(self, inner: LocalSampler) -> None:
        super().__init__(inner.lm)
        self.inner = inner

    def identity(self) -> Identity:
        return self.inner.identity()

    def predictions_key(self) -> Any:
        return self.inner.predictions_key()

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        self.inner.check(prompts, new_tokens)

    def prepare(self, dtype: torch.dtype) -> None:
        self._decoder = None
        self.inner.prepare(dtype)
