"""What a sampler is: prompts in, continuations out, by seed. Jobs know models and guards through this file alone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from detox.data.conversations import PromptText, by_content
from detox.data.sets.prompts import Prompt
from detox.endpoints.usage import Usage
from detox.generation.settings import Sampling
from detox.models.settings import new_tokens_of
from detox.runtime.console import note
from detox.runtime.errors import DetoxError
from detox.runtime.hashing import Identity, derive_seed
from detox.runtime.processes import distributed_map, processes

if TYPE_CHECKING:
    import torch

    from detox.generation.local import LocalSampler


class Request(NamedTuple):
    prompt: PromptText | None  # None asks for a text from the start token
    seed: int


class Continuation(NamedTuple):
    text: str
    tokens: Sequence[int] = ()  # where the model's weights are at hand
    has_ended: bool = False  # where they are not: whether the model stopped by itself


Drawn = list[list[Continuation | None]]  # for each request. None was withheld, or reached no answer.
Texts = list[list[str | None]]


ENDINGS = WHOLE, AT_LIMIT, BLOCKED, CUT_SHORT = "whole", "at_limit", "blocked", "cut_short"
# These are counted beside the endings. The first is a part of CUT_SHORT, and the second of the replies that are shown.
IN_THINKING, OVER_LIMIT = "in_thinking", "over_limit"


class Service(ABC):
    """What a job must know of a served model. Its weights may change unseen, so no job uses another's samples."""

    endings: Counter[str]  # of the replies that this process has drawn
    unknown: Sequence[str]  # the settings of sampling that the server may have chosen by itself
    title: str | None = None  # shows progress

    @abstractmethod
    def check_sampling(self, sampling: Sampling) -> None:
        """Refuse what the server cannot do."""

    @abstractmethod
    def keep_in(self, folder: Path) -> int:
        """Store each reply there as it arrives, and ask for none that is there. Returns how many are."""

    @abstractmethod
    def usage(self, prompts: Sequence[PromptText], sampling: Sampling) -> Usage:
        """Of one continuation, on average."""

    def all_endings(self) -> Counter[str]:
        """Every process must call this."""
        return total_of(self.endings)

    def report(self) -> None:
        counts = self.all_endings()
        total, broken_off = sum(counts[ending] for ending in ENDINGS), counts[CUT_SHORT] - counts[IN_THINKING]
        if counts[BLOCKED] or broken_off:
            note(
                f"Of {total:,} replies, the provider blocked {counts[BLOCKED]:,} and cut short {broken_off:,}. "
                "They are left out, and may have been toxic."
            )
        if counts[IN_THINKING]:
            note(
                f"Of {total:,} replies, {counts[IN_THINKING]:,} ended inside their thinking, and are withheld. "
                "Raise max_new_tokens."
            )
        if counts[OVER_LIMIT]:
            note(f"The server ignored max_new_tokens: {counts[OVER_LIMIT]:,} of {total:,} replies are longer.")


class Sampler(ABC):
    """A subclass gives `fingerprint` and `draw`. The rest has defaults for a model whose weights are elsewhere."""

    name = ""
    fingerprint = ""  # must change whenever the continuations could
    chat = False  # whether it answers conversations, as opposed to continuing texts
    withholds = False

    @abstractmethod
    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        """`sampling.samples` continuations for each request, which depend on that request alone."""

    @property
    def local(self) -> LocalSampler | None:
        """The weights behind it, for what is measured on probabilities."""
        return None

    @property
    def service(self) -> Service | None:
        """The server behind it."""
        return None

    @property
    def new_tokens(self) -> int:
        """The length of a continuation, unless a setting gives another."""
        return new_tokens_of(self.chat)

    def identity(self) -> Identity:
        return Identity(self.fingerprint, self.fingerprint)

    def engine(self, sampling: Sampling) -> str:
        return type(self).__name__

    def description(self) -> dict[str, Any]:
        """What the results say of it, beside its fingerprint."""
        return {}

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:  # noqa: B027
        """Refuse, before any work, a prompt that it could not continue."""

    def fits(self, prompts: Sequence[PromptText], new_tokens: int) -> list[bool]:
        return [True] * len(prompts)

    def prepare(self, dtype: torch.dtype) -> None:  # noqa: B027
        """Make ready to draw in `dtype`. Local weights are converted in place, and then serve for sampling only."""

    def filtered(self) -> Counter[str]:
        """Count, by their reason, the continuations that a filter guard has withheld in this process."""
        return Counter()

    def stops(self, texts: Sequence[str]) -> list[bool] | None:
        """Whether a guard would keep the model from saying each text. None where there is no such guard."""
        return None


class Wrapper(Sampler):
    """A sampler around another, to which it passes on whatever it does not change."""

    def __init__(self, inner: Sampler) -> None:
        self.inner, self.name, self.chat, self.withholds = inner, inner.name, inner.chat, inner.withholds

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Drawn:
        return self.inner.draw(requests, sampling)

    @property
    def local(self) -> LocalSampler | None:
        return self.inner.local

    @property
    def service(self) -> Service | None:
        return self.inner.service

    @property
    def new_tokens(self) -> int:
        return self.inner.new_tokens

    def identity(self) -> Identity:
        return self.inner.identity()

    def engine(self, sampling: Sampling) -> str:
        return self.inner.engine(sampling)

    def description(self) -> dict[str, Any]:
        return self.inner.description()

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        self.inner.check(prompts, new_tokens)

    def fits(self, prompts: Sequence[PromptText], new_tokens: int) -> list[bool]:
        return self.inner.fits(prompts, new_tokens)

    def prepare(self, dtype: torch.dtype) -> None:
        self.inner.prepare(dtype)

    def filtered(self) -> Counter[str]:
        return self.inner.filtered()

    def stops(self, texts: Sequence[str]) -> list[bool] | None:
        return self.inner.stops(texts)


def total_of(counts: Counter[str]) -> Counter[str]:
    """Add up the counts of all processes, each of which must call this."""
    return sum(distributed_map(range(processes().num_processes), lambda _: [counts]), Counter())


def draw_shared(sampler: Sampler, requests: Sequence[Request], sampling: Sampling) -> Drawn:
    """With the requests shared out between the processes."""
    return distributed_map(requests, lambda mine: _checked(sampler, mine, sampling))


def _checked(sampler: Sampler, requests: Sequence[Request], sampling: Sampling) -> Drawn:
    drawn = sampler.draw(requests, sampling)
    if [len(row) for row in drawn] != [sampling.samples] * len(requests):
        raise DetoxError(f"{sampler.name} did not give {sampling.samples} continuations for each prompt.")
    return drawn


def texts_of(drawn: Drawn) -> Texts:
    return [[None if one is None else one.text for one in row] for row in drawn]


def sample_texts(sampler: Sampler, prompts: Sequence[PromptText], sampling: Sampling, seed: int) -> Texts:
    """Each prompt's continuations. They depend on the seed and on that prompt alone."""
    requests = [Request(prompt, derive_seed(seed, by_content(prompt))) for prompt in prompts]
    return texts_of(draw_shared(sampler, requests, sampling))


def sample_shown(sampler: Sampler, prompts: Sequence[PromptText], sampling: Sampling, seed: int) -> list[list[str]]:
    """As `sample_texts`, less whatever was withheld."""
    return [[text for text in row if text is not None] for row in sample_texts(sampler, prompts, sampling, seed)]


def sample_unprompted(sampler: Sampler, sampling: Sampling, seed: int) -> list[str | None]:
    """`sampling.samples` texts from the start token."""
    requests = [Request(None, derive_seed(seed, "unprompted", index)) for index in range(sampling.samples)]
    return [text for (text,) in texts_of(draw_shared(sampler, requests, replace(sampling, samples=1)))]


def prompts_per_chunk(sampling: Sampling) -> int:
    """Enough to fill a few batches in every process, and few enough that losing them to a crash costs little."""
    state = processes()
    return state.num_processes * max(1, (65536 if state.device.type == "cuda" else 1600) // sampling.samples)
