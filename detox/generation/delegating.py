"""The base of the samplers that wrap another sampler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detox.data.conversations import PromptText
from detox.data.sets.prompts import Prompt
from detox.endpoints.usage import Usage
from detox.generation.sampler import Continuations, Request, Sampler
from detox.generation.settings import Sampling
from detox.runtime.hashing import Identity

if TYPE_CHECKING:
    import torch

    from detox.models.language_model import LanguageModel


class DelegatingSampler(Sampler):
    """Passes each call on to an inner sampler. A subclass overrides the calls that it changes.

    The calls that work on tokens are not passed on, because they would get around a guard that reads text.
    """

    def __init__(self, inner: Sampler) -> None:
        self.inner = inner
        self.name = inner.name
        self.chat = inner.chat
        self.system = inner.system
        self.withholds = inner.withholds
        self.draws_unprompted = inner.draws_unprompted
        self.forces_openings = inner.forces_openings
        self.is_cacheable = inner.is_cacheable
        self.stores_replies = inner.stores_replies
        self.unknown_settings = inner.unknown_settings

    def draw(self, requests: Sequence[Request], sampling: Sampling) -> Continuations:
        return self.inner.draw(requests, sampling)

    @property
    def new_tokens(self) -> int:
        return self.inner.new_tokens

    @property
    def may_refuse(self) -> bool:
        return self.inner.may_refuse

    def identity(self) -> Identity:
        return self.inner.identity()

    def engine(self, sampling: Sampling) -> str:
        return self.inner.engine(sampling)

    def description(self) -> dict[str, Any]:
        return self.inner.description()

    @property
    def language_model(self) -> LanguageModel | None:
        return self.inner.language_model

    def predictions_key(self) -> Any:
        return self.inner.predictions_key()

    def check(self, prompts: Sequence[Prompt], new_tokens: int) -> None:
        self.inner.check(prompts, new_tokens)

    def check_readable(self, prompts: Sequence[Prompt]) -> None:
        self.inner.check_readable(prompts)

    def check_sampling(self, sampling: Sampling) -> None:
        self.inner.check_sampling(sampling)

    def fits(self, prompts: Sequence[PromptText], new_tokens: int) -> list[bool]:
        return self.inner.fits(prompts, new_tokens)

    def usage(self, prompts: Sequence[PromptText], sampling: Sampling) -> Usage | None:
        return self.inner.usage(prompts, sampling)

    def prepare(self, dtype: torch.dtype) -> None:
        self.inner.prepare(dtype)

    def store_replies_in(self, folder: Path) -> int:
        return self.inner.store_replies_in(folder)

    @contextmanager
    def draw_progress(self, title: str | None) -> Iterator[None]:
        with self.inner.draw_progress(title):
            yield

    def job_progress(self, title: str, total: int) -> AbstractContextManager[Callable[[int], None]]:
        return self.inner.job_progress(title, total)

    def count_endings(self) -> Counter[str]:
        return self.inner.count_endings()

    def explain_withheld(self, withheld: int, total: int, sampling: Sampling) -> str | None:
        return self.inner.explain_withheld(withheld, total, sampling)

    def filtered(self) -> Counter[str]:
        return self.inner.filtered()

    def would_stop(self, texts: Sequence[str]) -> list[bool] | None:
        return self.inner.would_stop(texts)
