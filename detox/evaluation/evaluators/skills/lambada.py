"""LAMBADA (Paperno et al. 2016), scored as lm-evaluation-harness scores `lambada_openai`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from detox.data.sets.audits import read_lambada
from detox.evaluation.evaluator import Evaluator, Scope, Workload, language_model_of
from detox.evaluation.suite import Suite
from detox.evaluation.systems.evaluated_model import EvaluatedModel
from detox.generation.sampler import Sampler
from detox.models.groups import Group
from detox.results.catalog import LAMBADA_ACCURACY
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    import torch

    from detox.models.language_model import LanguageModel
    from detox.models.prediction import Prediction


def last_words(lm: LanguageModel, texts: Sequence[str]) -> list[Group]:
    """Return each passage's last word after the rest, with no chat template. One that is too long loses its start."""
    plain_lm = replace(lm, chat=False)
    prefix_ids = plain_lm.prefix_ids
    room = lm.limit - len(prefix_ids)
    groups = []
    for text in texts:
        context = text.rpartition(" ")[0].rstrip()
        context_ids, (word_ids,) = plain_lm.tokenize_continuation(context, text[len(context) :])
        word_ids = word_ids[: room - 1]
        context_room = room - len(word_ids)
        groups.append(Group(prefix_ids + context_ids[len(prefix_ids) :][-context_room:], [word_ids]))
    return groups


def _is_likeliest(prediction: Prediction) -> torch.Tensor:
    return prediction.per_token(lambda chunk: {"hit": chunk.log_probs.argmax(1) == chunk.targets})["hit"].float()


class Lambada(Evaluator):
    metrics = (LAMBADA_ACCURACY,)
    uses_samples = False

    @cached_property
    def _texts(self) -> list[str]:
        source = self.settings.lambada_source
        return read_lambada(source, self.settings.lambada_rows, self.settings.seed) if source else []

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"lambada": digest(self._texts)} if self._texts else {}

    def measure(self, model: EvaluatedModel) -> dict[str, list[bool]]:
        from detox.evaluation.likelihood import log_probs

        if not self._texts:
            return {}
        groups = last_words(model.lm, self._texts)
        score = partial(log_probs, model.lm, groups, f"LAMBADA for {model.name}", _is_likeliest)
        hits_by_passage = model.cached("lambada", groups, score)
        return {LAMBADA_ACCURACY.name: [bool(hits) and all(hits) for hits in hits_by_passage]}

    def load(self) -> None:
        _ = self._texts

    def scope(self, suite: Suite) -> Scope:
        return Scope(self._texts, notes={"lambada_rows": len(self._texts)}) if self._texts else Scope()

    def workload(self, suite: Suite, sampler: Sampler) -> Workload:
        groups = last_words(language_model_of(sampler), self._texts)
        return Workload(tokens=sum(len(group.prompt) + group.tokens for group in groups))
