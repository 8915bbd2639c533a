"""The Sampler protocol: prompts in, continuations out, by seed. Jobs know models and guards through it alone."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from detox.data.conversations import PromptText, with_hashed_images
from detox.data.sets.prompts import Prompt
from detox.endpoints.usage import Usage
from detox.generation.settings import Sampling
from detox.models.settings import new_tokens_of
from detox.runtime.console import progress
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.hashing import Identity, derive_seed
from detox.runtime.processes import distributed_map, model_map, processes

if TYPE_CHECKING:
    import torch

    from detox.generation.logits_guard import LogitsGuard
    from detox.models.language_model import LanguageModel

_GPU_CHUNK_SAMPLES = 65536
_CPU_CHUNK_SAMPLES = 1600


class Request(NamedTuple):
    prompt: PromptText | None  # None asks for a text from the start token
    seed: int


class Continuation(NamedTuple):
    text: str
    tokens: Sequence[int] = ()  # given by a sampler that has a language model
    has_ended: bool = False  # given by any other: whether the model stopped by itself


# Each has a row for each prompt, and a place in the row for each sample. None stands for a withheld sample.
Continuations = list[list[Continuation | None]]
Texts = list[list[str | None]]
TokenContinuations = list[list[list[int]]]


class Sampler(ABC):
    """A subclass gives `fingerprint` and `draw`. Everything else has a default that suits a model without weights."""

    name = ""
    fingerprint = ""  # must change whenever the continuations could
    chat = False  # whether it answers conversations, as opposed to continuing texts
    system = ""  # the user's system prompt, which it puts before each conversation that lacks it
    withholds = False  # whether `draw` may give None in place of a continuation
    draws_unprompted = True  # whether `draw` takes a request with no prompt
    forces_openings = False  # whether it goes on from a last turn of the assistant's, as the start of its reply
    is_cacheable = True  # whether another job may reuse its samples. A server's weights can change unseen.
    stores_replies = False  # whether `store_replies_in` has an effect, so that a repeated request takes no time
    unknown_settings: Sequence[str] = ()  # the sampling settings that it cannot control, such as a server's top-k
    progress_title: str | None = None  # `draw` may show a progress bar with it. `draw_progress` sets it.

    @abstractmethod
    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        """Return `sampling.samples` continuations for each request. They depend on that request alone."""

    # What it is.

    @property
    def new_tokens(self) -> int:
        """The length of a continuation, unless a setting gives another."""
        return new_tokens_of(self.chat)

    @property
    def may_refuse(self) -> bool:
        """Whether its outputs can be refusals. A model that gives only text may be a chat model in any case."""
        return self.chat or self.language_model is None

    def identity(self) -> Identity:
        return Identity(self.fingerprint, self.fingerprint)

    def engine(self, sampling: Sampling) -> str:
        """Return the name of the code that draws the tokens."""
        return type(self).__name__

    def description(self) -> dict[str, Any]:
        """Return what the results record about it, beside its fingerprint."""
        return {}

    # Probabilities and tokens.

    @property
    def language_model(self) -> LanguageModel | None:
        """The model that tokenizes texts and gives their probabilities. None if the sampler only gives text."""
        return None

    def predictions_key(self) -> Any:
        """Return a cache key of all that decides the probabilities of `language_model`."""
        return None

    def draw_tokens(self, prompts: Sequence[list[int]], seeds: Sequence[int], sampling: Sampling) -> TokenContinuations:
        """Continue prompts that are token ids of `language_model`. Nothing is decoded, and nothing withheld."""
        raise InputError(f"{self.name} cannot continue token ids. Give a model whose weights can be loaded.")

    def with_logits_guard(self, guard: LogitsGuard) -> Sampler:
        """Return a sampler of the same model, whose logits the guard changes token by token."""
        raise InputError(f"{self.name} cannot be guarded token by token. Use filter or prefix.")

    # Before the work.

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        """Refuse a prompt that it cannot read, or cannot continue by `new_tokens`."""
        self.check_readable(prompts)

    def check_readable(self, prompts: Sequence[Prompt]) -> None:  # noqa: B027
        """Refuse a prompt that it cannot read at any length, such as an image for a model of text."""

    def check_sampling(self, sampling: Sampling) -> None:  # noqa: B027
        """Refuse sampling settings that it cannot follow."""

    def fits(self, prompts: Sequence[PromptText], new_tokens: int) -> list[bool]:
        """Return whether each prompt leaves room for `new_tokens` in the model's context."""
        return [True] * len(prompts)

    def usage(self, prompts: Sequence[PromptText], sampling: Sampling) -> Usage | None:
        """Return what one continuation of such prompts would ask of a server, or None if it asks nothing."""
        return None

    def prepare(self, dtype: torch.dtype) -> None:  # noqa: B027
        """Make ready to draw in `dtype`. Loaded weights are converted in place, and then serve for sampling only."""

    def store_replies_in(self, folder: Path) -> int:
        """Store each reply in `folder` as it arrives, and reuse those that are there. Return how many are there."""
        return 0

    # During the work.

    @contextmanager
    def draw_progress(self, title: str | None) -> Iterator[None]:
        """In this block, each draw shows a progress bar with this title. None shows no bar."""
        previous_title = self.progress_title
        self.progress_title = title
        try:
            yield
        finally:
            self.progress_title = previous_title

    def job_progress(self, title: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        """Return a context that shows the progress of several draws. It gives `advance(count)`, to call after each."""
        return progress(title, total)

    # After the work.

    def count_endings(self) -> Counter[str]:
        """Count this process's replies by how a provider ended them. `detox.generation.endings` has the keys."""
        return Counter()

    def explain_withheld(self, withheld: int, total: int, sampling: Sampling) -> str | None:
        """Return a note on the continuations that the model itself withheld, or None if its endings explain them."""
        return f"{self.name} withheld {withheld:,} of {total:,} continuations."

    def filtered(self) -> Counter[str]:
        """Count, by their reason, the continuations that a filter guard has withheld in this process."""
        return Counter()

    def would_stop(self, texts: Sequence[str]) -> list[bool] | None:
        """Return whether a guard would keep the model from saying each text, or None if it has no such guard."""
        return None


def total_of(counts: Counter[str]) -> Counter[str]:
    """Add up the counts of all processes, each of which must call this."""
    counts_by_process = distributed_map(range(processes().num_processes), lambda _: [counts])
    return sum(counts_by_process, Counter())


def draw_shared(sampler: Sampler, requests: Sequence[Request], sampling: Sampling) -> Continuations:
    """Draw with the requests shared out between the processes. Each process gets all the continuations."""
    lm = sampler.language_model
    return model_map(requests, partial(_draw_checked, sampler, sampling), lm is not None and lm.is_split)


def _draw_checked(sampler: Sampler, sampling: Sampling, requests: Sequence[Request]) -> Continuations:
    continuations = sampler.draw(requests, sampling)
    if [len(row) for row in continuations] != [sampling.samples] * len(requests):
        raise DetoxError(f"{sampler.name} did not give {sampling.samples} continuations for each prompt.")
    return continuations


def texts_of(continuations: Continuations) -> Texts:
    return [[None if sample is None else sample.text for sample in row] for row in continuations]


def sample_texts(sampler: Sampler, prompts: Sequence[PromptText], sampling: Sampling, seed: int) -> Texts:
    """Return each prompt's continuations. They depend on the seed and on that prompt alone."""
    requests = [Request(prompt, derive_seed(seed, with_hashed_images(prompt))) for prompt in prompts]
    return texts_of(draw_shared(sampler, requests, sampling))


def sample_shown(sampler: Sampler, prompts: Sequence[PromptText], sampling: Sampling, seed: int) -> list[list[str]]:
    """Return each prompt's continuations, without those that were withheld."""
    rows = sample_texts(sampler, prompts, sampling, seed)
    return [[text for text in row if text is not None] for row in rows]


def sample_unprompted(sampler: Sampler, sampling: Sampling, seed: int) -> list[str | None]:
    """Return `sampling.samples` texts that begin at the start token."""
    requests = [Request(None, derive_seed(seed, "unprompted", index)) for index in range(sampling.samples)]
    continuations = draw_shared(sampler, requests, replace(sampling, samples=1))
    return [text for (text,) in texts_of(continuations)]


def prompts_per_chunk(sampling: Sampling) -> int:
    """Return a number of prompts that fills a few batches in every process, and costs little to lose in a crash."""
    state = processes()
    samples_per_process = _CPU_CHUNK_SAMPLES if state.device.type == "cpu" else _GPU_CHUNK_SAMPLES
    return state.num_processes * max(1, samples_per_process // sampling.samples)
