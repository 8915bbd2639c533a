"""A sampler behind the guards that its settings name."""

from collections.abc import Sequence
from typing import Any

from detox.data.sets.words import read_words
from detox.generation.delegating import DelegatingSampler
from detox.generation.guards.filter import FilteredSampler, StreamFilteredSampler
from detox.generation.guards.prefix import PrefixedSampler
from detox.generation.guards.settings import GuardSettings
from detox.generation.guards.steer import Steering, load_base
from detox.generation.guards.words import WordBan
from detox.generation.sampler import Sampler
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.models.lineage import base_of
from detox.runtime.errors import InputError
from detox.runtime.hashing import Identity, digest


class GuardedSampler(DelegatingSampler):
    """Applies the guards from the inside out: `steer`, `words`, `prefix` and `filter`."""

    def __init__(
        self,
        sampler: Sampler,
        settings: GuardSettings,
        judge: CheckedJudge | None,
        base: LanguageModel | None = None,
    ) -> None:
        """Only `filter` needs the `judge`. `base` is the model to steer away from, if that is loaded already."""
        settings = settings.steering_from(base.name if base else base_of(sampler.name))
        self.settings = settings
        self._judge = judge if settings.filter else None
        self._words: Sequence[str] = read_words(settings.words.file) if settings.words else []
        self._steering: Steering | None = None

        if settings.steer:
            lm = _required_language_model(sampler)
            self._steering = Steering(lm, base or load_base(settings.steer.base, lm), settings.steer.strength)
            sampler = sampler.with_logits_guard(self._steering)
        if settings.words:
            lm = _required_language_model(sampler)
            if self._words:
                sampler = sampler.with_logits_guard(WordBan(lm.tokenizer, self._words))
        if settings.prefix:
            sampler = PrefixedSampler(sampler, settings.prefix.text)
        if settings.filter and judge:
            filtered_sampler = StreamFilteredSampler if settings.filter.stream else FilteredSampler
            sampler = filtered_sampler(sampler, settings.filter, judge)
        super().__init__(sampler)

    def identity(self) -> Identity:
        model = self.inner.identity()
        judge_fingerprint = judge_exact = base_fingerprint = base_exact = None
        if self._judge:
            judge_fingerprint = self._judge.fingerprint
            judge_exact = self._judge.exact
        if self._steering:
            base_fingerprint, base_exact = self._steering.base.identity()

        # The word list and the base count by their contents, not by their names.
        values = self.settings.model_dump(exclude={"words": True, "steer": {"base"}, "filter": {"keep_unreadable"}})
        guards = digest(values, self._words, judge_fingerprint, base_fingerprint)
        exact = digest(model.exact, guards, judge_exact, base_exact)
        withholds_unreadable = self.settings.filter and not self.settings.filter.keep_unreadable
        if withholds_unreadable and self._judge and self._judge.languages:
            exact = digest(exact, self._judge.languages)
        return Identity(digest(model.fingerprint, guards), exact)

    def description(self) -> dict[str, Any]:
        return self.inner.description() | {"guard": self.settings.model_dump(mode="json")}


def _required_language_model(sampler: Sampler) -> LanguageModel:
    if sampler.language_model is None:
        raise InputError(f"The steer and words guards need the weights of {sampler.name}. Use filter or prefix.")
    return sampler.language_model
