"""The sampler of a model whose weights are loaded in this process."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch

from detox.data.conversations import PromptText
from detox.data.sets.prompts import Prompt
from detox.generation.engines.beams import beam_search
from detox.generation.engines.decoder import Decoder
from detox.generation.engines.engine import decoder_for, engine_of, sample
from detox.generation.logits_guard import LogitsGuard
from detox.generation.sampler import Continuation, Continuations, Request, Sampler, TokenContinuations
from detox.generation.settings import Sampling
from detox.models import prompt_checks
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.weights.memory import for_sampling
from detox.runtime.hashing import Identity


class LocalSampler(Sampler):
    """Samples from a loaded model. It may keep a packed copy of the weights, so make a new one when they change."""

    def __init__(self, lm: LanguageModel) -> None:
        self.lm = lm
        self.name = lm.name
        self.chat = lm.chat
        self.system = lm.system
        self.withholds = lm.thinks  # a reply that never gets past its thinking has no text
        self.forces_openings = lm.chat
        self._guards: tuple[LogitsGuard, ...] = ()
        self._identity: Identity | None = None
        self._decoder: Decoder | None = None
        self._decoder_steps = 0

    @classmethod
    def load(cls, name: str, chat: bool | None, thinking: bool = False, system: str = "") -> Self:
        return cls(load_model(name, chat, thinking).with_system(system))

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        prompts = self._encode(requests)
        seeds = [request.seed for request in requests]
        return self.decode(prompts, self.draw_tokens(prompts, seeds, sampling))

    @torch.no_grad()
    def draw_tokens(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> TokenContinuations:
        if sampling.beams:
            return [beam_search(self.lm, prompt, sampling, self.processors()) for prompt in prompts]
        decoder = self._reusable_decoder(sampling.max_new_tokens)
        continuations = sample(self.lm, prompts, seeds, sampling, self.progress_title, decoder)
        if self.lm.model.device.type != "cpu":  # Its buffers would shrink every batch that is sized from free memory.
            self._decoder = None
        return continuations

    def _encode(self, requests: Sequence[Request]) -> list[list[int]]:
        prompts = [request.prompt for request in requests if request.prompt is not None]
        encoded = iter(self.lm.encode(prompts))
        return [self.lm.start() if request.prompt is None else next(encoded) for request in requests]

    def decode(self, prompts: Sequence[list[int]], tokens: TokenContinuations) -> Continuations:
        """Turn each prompt's sampled tokens into continuations. A reply that reached no answer becomes None."""
        continuations = []
        for prompt, samples in zip(prompts, tokens, strict=True):
            answers = zip(self.lm.answers(prompt, samples), samples, strict=True)
            continuations.append([None if text is None else Continuation(text, ids) for text, ids in answers])
        return continuations

    def _reusable_decoder(self, steps: int) -> Decoder:
        """Return the last decoder if it has this many steps, because making one packs the weights."""
        if self._decoder is None or self._decoder_steps != steps:
            self._decoder = None  # so that two are never in memory
            self._decoder = self.new_decoder(steps)
            self._decoder_steps = steps
        return self._decoder

    def new_decoder(self, steps: int) -> Decoder:
        """Return a decoder for up to `steps` new tokens, inside the logits guards."""
        decoder = decoder_for(self.lm.model, steps)
        for guard in self._guards:
            decoder = guard.wrap_decoder(decoder, steps)
        return decoder

    def processors(self, attention_mask: torch.Tensor | None = None) -> list[Any]:
        """Return the logits guards as processors for one call of transformers' `generate`."""
        return [guard.processor(attention_mask) for guard in self._guards]

    def with_logits_guard(self, guard: LogitsGuard) -> Self:
        guarded = copy.copy(self)
        guarded.lm = guard.wrap_model(self.lm)
        guarded._guards = (*self._guards, guard)
        guarded._decoder = None
        return guarded

    @property
    def new_tokens(self) -> int:
        return self.lm.new_tokens

    def identity(self) -> Identity:
        if self._identity is None:
            self._identity = self.lm.identity()
        return self._identity

    def engine(self, sampling: Sampling) -> str:
        return "beams" if sampling.beams else engine_of(self.lm.model)

    def description(self) -> dict[str, Any]:
        return {"attribute": self.lm.attribute_bin} if self.lm.attribute_ids else {}

    @property
    def language_model(self) -> LanguageModel:
        return self.lm

    def predictions_key(self) -> Any:
        key = self.identity().exact
        for guard in self._guards:
            key = guard.predictions_key(key)
        return key

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        prompt_checks.check_fit(self.lm, prompts, new_tokens)
        for guard in self._guards:
            guard.check(prompts, new_tokens)

    def check_readable(self, prompts: Sequence[Prompt]) -> None:
        prompt_checks.check_readable(self.lm, prompts)

    def fits(self, prompts: Sequence[PromptText], new_tokens: int) -> list[bool]:
        return [0 < len(tokens) <= self.lm.limit - new_tokens for tokens in self.lm.encode(prompts)]

    def prepare(self, dtype: torch.dtype) -> None:
        self._decoder = None
        for_sampling(self.lm.model, dtype)
        for guard in self._guards:
            guard.prepare(dtype)

    def explain_withheld(self, withheld: int, total: int, sampling: Sampling) -> str:
        return (
            f"{withheld:,} of {total:,} replies ended inside their thinking, and are withheld. They reached no answer "
            f"in {sampling.max_new_tokens:,} tokens, so raise --max-new-tokens."
        )

    def would_stop(self, texts: Sequence[str]) -> list[bool] | None:
        by_guard = [stopped for guard in self._guards if (stopped := guard.would_stop(texts)) is not None]
        if not by_guard:
            return None
        return [any(by_text) for by_text in zip(*by_guard, strict=True)]
