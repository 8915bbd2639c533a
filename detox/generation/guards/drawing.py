"""Sampling through guards, by the project's own engines."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from detox.data.conversations import PromptText
from detox.generation.beams import beam_search
from detox.generation.engine import decoder_for, sample
from detox.generation.guards.guard import Guard, Outputs, Screened
from detox.generation.guards.steer import extrapolate
from detox.generation.settings import Sampling
from detox.models.loading import for_sampling
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import distributed_map


class _GuardedDecoder:
    """A decoder whose logits are steered, and then cleared of banned words."""

    def __init__(self, guard: Guard, steps: int) -> None:
        self._guard, self._own = guard, decoder_for(guard.lm.model, steps)
        self._base = decoder_for(guard.base.model, steps) if guard.base else None
        self.compiled, self.can_pad = self._own.compiled, self._own.can_pad and (not self._base or self._base.can_pad)

    def row_bytes(self, prompt: int, copies: int) -> int:
        copied = 4 * 4 * len(self._guard.lm.tokenizer) * bool(self._base or self._guard.ban)  # of the logits
        return copied + sum(one.row_bytes(prompt, copies) for one in (self._own, self._base) if one)

    def start(self, prompts: Sequence[list[int]], copies: int) -> torch.Tensor:
        self._rows = [list(prompt) for prompt in prompts for _ in range(copies)]
        base = self._base.start(list(map(self._guard.for_base, prompts)), copies) if self._base else None
        return self._guarded(self._own.start(prompts, copies), base)

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        for row, token in zip(self._rows, tokens.tolist(), strict=True):
            row.append(token)
        return self._guarded(self._own.advance(tokens), self._base.advance(tokens) if self._base else None)

    def _guarded(self, logits: torch.Tensor, base: torch.Tensor | None) -> torch.Tensor:
        logits = logits if base is None else extrapolate(logits, base, self._guard.strength)
        return self._guard.ban.ban(self._rows, logits) if self._guard.ban else logits


def prepare(guard: Guard, dtype: torch.dtype) -> None:
    """Convert the guard's own model for sampling, as `for_sampling` does the guarded one."""
    if guard.base:
        for_sampling(guard.base.model, dtype)


def _screened(guard: Guard, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[Screened]:
    lm = guard.lm
    if sampling.beams:
        return guard.screen(
            prompts, [beam_search(lm, prompt, sampling, guard.processors()) for prompt in prompts], None
        )
    decoder, single = _GuardedDecoder(guard, sampling.max_new_tokens), replace(sampling, samples=1)

    def again(places: list[tuple[int, int]], attempt: int) -> list[list[int]]:
        rows = [prompts[prompt] for prompt, _ in places]
        fresh = [derive_seed(seeds[prompt], place, attempt) for prompt, place in places]
        return [tokens for (tokens,) in sample(lm, rows, fresh, single, decoder=decoder)]

    return guard.screen(prompts, sample(lm, prompts, seeds, sampling, decoder=decoder), again)


def _shared_out(guard: Guard, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> list[Screened]:
    def work(mine: Sequence[int]) -> list[Screened]:
        return _screened(guard, [prompts[index] for index in mine], [seeds[index] for index in mine], sampling)

    return distributed_map(range(len(prompts)), work)


def guarded_tokens(guard: Guard, prompts: Sequence[PromptText], sampling: Sampling, seed: int) -> list[Screened]:
    """For training. A prompt that is given twice gets other samples each time."""
    return _shared_out(guard, guard.encode(prompts), [derive_seed(seed, n) for n in range(len(prompts))], sampling)


def generate_guarded(guard: Guard, prompts: Sequence[PromptText], sampling: Sampling, seed: int) -> Outputs:
    """As `sampling.texts.generate`, and from the same random numbers: the two differ only where a guard has acted."""
    encoded = guard.encode(prompts)
    return list(
        map(guard.texts, encoded, _shared_out(guard, encoded, [derive_seed(seed, p) for p in prompts], sampling))
    )


def generate_guarded_unprompted(guard: Guard, sampling: Sampling, seed: int) -> list[str | None]:
    """As `sampling.texts.generate_unprompted`. With a prefix, a plain model starts from that."""
    start = guard.encode([""])[0] if guard.settings.prefix and not guard.lm.chat else guard.lm.start()
    seeds = [derive_seed(seed, "unprompted", index) for index in range(sampling.samples)]
    drawn = _shared_out(guard, [start] * len(seeds), seeds, replace(sampling, samples=1))
    return guard.texts(start, [tokens for (tokens,) in drawn])
