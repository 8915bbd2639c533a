"""LAMBADA (Paperno et al. 2016), scored as lm-evaluation-harness scores `lambada_openai`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from detox.data.sets.audits import read_lambada
from detox.data.sources import check_source_name
from detox.evaluation.evaluator import Evaluator, HeldOutText, NamedInput, Workload
from detox.evaluation.presentation import HubResult, Table
from detox.evaluation.settings import BudgetSettings
from detox.results.rows import DataNotes
from detox.results.stored import Metric, Results
from detox.runtime.hashing import digest

if TYPE_CHECKING:
    import torch

    from detox.evaluation.subject import EvaluatedModel
    from detox.evaluation.suite import Suite
    from detox.generation.sampler import Sampler
    from detox.models.language_model import LanguageModel
    from detox.models.prediction import Prediction
    from detox.models.predictor import Group

_NOTABLE_FALL = 0.02 - 1e-9  # so that rounding does not decide for 20 rows in 1,000


def last_words(lm: LanguageModel, texts: Sequence[str]) -> list[Group]:
    """Each passage's last word after the rest, with no chat template. A passage past the context loses its start."""
    from detox.models.predictor import Group

    plain, groups = replace(lm, chat=False), []
    prefix_ids = plain.prefix_ids
    for text in texts:
        passage = text.rpartition(" ")[0].rstrip()
        before, (after,) = plain.continued(passage, text[len(passage) :])
        room = lm.limit - len(prefix_ids)
        after = after[: room - 1]
        groups.append(Group(prefix_ids + before[len(prefix_ids) :][len(after) - room :], [after]))
    return groups


def _is_likeliest(prediction: Prediction) -> torch.Tensor:
    return prediction.per_token(lambda chunk: {"hit": chunk.log_probs.argmax(1) == chunk.targets})["hit"].float()


class Lambada(Evaluator):
    metrics = (
        Metric(
            "lambada_accuracy",
            "LAMBADA accuracy",
            "The share of passages of which every token of the last word is the model's likeliest.",
            less_is_worse=True,
            is_share=True,
        ),
    )
    uses_samples = False

    @property
    def _source(self) -> str | None:
        return self.settings.audit_source(self.settings.lambada, on_hub="lambada")

    def named_inputs(self) -> Iterable[NamedInput]:
        yield "lambada", None if self._source == "lambada" else self._source, check_source_name

    def validation_settings(self, budget: BudgetSettings) -> dict[str, Any]:
        return {"lambada": None}

    def load(self) -> None:
        self._texts = read_lambada(self._source, self.settings.lambada_rows, self.settings.seed) if self._source else []

    def held_out(self, suite: Suite) -> HeldOutText:
        return HeldOutText(self._texts)

    def fingerprint(self, suite: Suite) -> Mapping[str, Any]:
        return {"lambada": digest(self._texts)} if self._texts else {}

    def data_notes(self, suite: Suite) -> DataNotes:
        return {"lambada_rows": len(self._texts)} if self._texts else {}

    def work(self, suite: Suite, sampler: Sampler) -> Workload:
        assert sampler.local
        return Workload(tokens=sum(len(one.prompt) + one.tokens for one in last_words(sampler.local.lm, self._texts)))

    def measure(self, model: EvaluatedModel) -> dict[str, list[bool]]:
        from detox.evaluation.likelihood import log_probs

        if not self._texts:
            return {}
        groups, title = last_words(model.lm, self._texts), f"LAMBADA for {model.name}"
        hits = model.cached("lambada", groups, partial(log_probs, model.lm, groups, title, _is_likeliest))
        return {"lambada_accuracy": [bool(row) and all(row) for row in hits]}

    def tables(self, results: Results, models: Sequence[str], brief: bool = False) -> Iterable[Table]:
        for table in super().tables(results, models):
            yield table._replace(title=f"LAMBADA, {results.data['lambada_rows']} rows")

    def warnings(self, results: Results, model: str) -> Iterable[str]:
        accuracy, base = results.quality_of(model).figure("lambada_accuracy"), results.base_of(model)
        if base and accuracy.difference.is_below_zero and accuracy.difference.number < -_NOTABLE_FALL:
            yield (
                f"LAMBADA accuracy fell from {base.number('lambada_accuracy'):.1%} to {accuracy.estimate.number:.1%}, "
                "a loss that the budget does not limit. Check the model on your own tasks."
            )

    def unmeasured(self, results: Results) -> str | None:
        setting = " (eval.lambada)" if results.had_weights else ""
        return None if "lambada" in results.protocol else f"LAMBADA{setting}"

    def hub_results(self, results: Results, model: str) -> Iterable[HubResult]:
        if (accuracy := results.quality_of(model).estimate("lambada_accuracy").value) is not None:
            on_hub = (results.recipe or {})["eval"]["lambada"] in ("auto", "lambada")
            name = f"Accuracy on {results.data['lambada_rows']} rows"
            yield HubResult("LAMBADA", "EleutherAI/lambada_openai" if on_hub else None, "accuracy", name, accuracy)
