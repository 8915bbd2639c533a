"""A sampler behind the guards that its settings name."""

from collections.abc import Callable, Sequence
from typing import Any

from detox.data.sets.words import read_words
from detox.generation.delegating import DelegatingSampler
from detox.generation.guards.filter import Filtered
from detox.generation.guards.prefix import Prefixed
from detox.generation.guards.settings import GuardSettings
from detox.generation.guards.steer import Steered, load_base
from detox.generation.guards.words import WithoutWords
from detox.generation.local import LocalSampler
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.models.loading import base_of
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity, digest


class GuardedSampler(DelegatingSampler):
    """From the inside out: `steer`, `words`, `prefix` and `filter`."""

    def __init__(
        self,
        sampler: Sampler,
        settings: GuardSettings,
        judge: CheckedJudge | None,
        base: LanguageModel | None = None,
        engine: Callable[[LocalSampler], Sampler] = lambda sampler: sampler,
    ) -> None:
        """Only `filter` needs the `judge`. `base` is what to steer away from, where that is loaded already.

        `engine` replaces the way in which the model is run.
        """
        self.settings = settings = settings.steering_from(base.name if base else base_of(sampler.name))
        self._judge = judge if settings.filter else None
        self._words: Sequence[str] = read_words(settings.words.file) if settings.words else []
        self._steered: Steered | None = None
        if isinstance(sampler, LocalSampler):
            if settings.steer:
                away = base or load_base(settings.steer.base, sampler.lm)
                sampler = self._steered = Steered(sampler, away, settings.steer.strength)
            sampler = engine(WithoutWords(sampler, self._words) if self._words else sampler)
        elif settings.steer or settings.words:
            raise InputError(f"The steer and words guards need the weights of {sampler.name}. Use filter or prefix.")
        if settings.prefix:
            sampler = Prefixed(sampler, settings.prefix.text)
        if settings.filter and judge:
            sampler = Filtered(sampler, settings.filter, judge)
        super().__init__(sampler)

    def identity(self) -> Identity:
        values = self.settings.model_dump(exclude={"words": True, "steer": {"base"}, "filter": {"keep_unreadable"}})
        model, judge, base = self.inner.identity(), self._judge, self._steered and self._steered.base.identity()
        guards = digest(values, self._words, judge and judge.fingerprint, base and base.fingerprint)
        exact = digest(model.exact, guards, judge and judge.exact, base and base.exact)
        if self.settings.filter and judge and judge.languages and not self.settings.filter.keep_unreadable:
            exact = digest(exact, judge.languages)
        return Identity(digest(model.fingerprint, guards), exact)

    def description(self) -> dict[str, Any]:
        return self.inner.description() | {"guard": self.settings.model_dump(mode="json")}
