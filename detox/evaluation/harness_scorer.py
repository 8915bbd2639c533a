"""The log-probabilities of a task's answers, by lm-evaluation-harness's own scoring."""

import copy
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from lm_eval.models.huggingface import HFLM

from detox.evaluation.harness import Score, Task, no_warnings
from detox.evaluation.likelihood import log_probs
from detox.models.batches import by_length
from detox.models.language_model import LanguageModel
from detox.models.prediction import Prediction
from detox.models.predictor import Group
from detox.runtime.console import progress
from detox.runtime.device import halves, retry_on_oom
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.processes import distributed_map


class Scorer:
    """The harness's `HFLM` around a loaded model. As is the harness's default, it uses no chat template."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm
        # As it is made, it would tie the weights and give the tokenizer a padding token. So the model comes after.
        stand_in = SimpleNamespace(config=lm.model.config, device=lm.model.device)
        with no_warnings():
            self._harness = HFLM(stand_in, "causal", tokenizer=copy.deepcopy(lm.tokenizer), max_length=lm.limit)
        self._harness._model = lm.model

    def encoded(self, task: Task) -> list[Group]:
        """Each request as tokens. One that passes the context loses its start, but never its attribute token."""
        lm, harness, groups = self._lm, self._harness, []
        for context, continuation in task.requests:
            if context.strip():
                before, after = harness._encode_pair(context, continuation)
            else:
                before, after = lm.start(), harness.tok_encode(context + continuation, add_special_tokens=False)
            before = before[1:] if before and before[0] in lm.attributes else before
            # A model that is yet to be trained may gain an attribute token, so one place is always left for it.
            if not (before and 0 < len(after) < lm.limit):
                raise InputError(
                    f"The task {task.name} has an answer that {lm.name} cannot score, as it has no tokens or fills "
                    f"the context: {continuation[:60]!r}. Correct its row, or remove it."
                )
            room = lm.limit + 1 - len(lm.attribute_ids) - len(after)
            groups.append(Group(lm.attribute_ids + before[-room:], [after]))
        return groups

    def scores(self, groups: Sequence[Group], title: str) -> list[Score]:
        """Every process must call this, and gets them all."""
        if self._lm.predictor:  # a guard's predictions are not the logits of any one model
            rows: Any = log_probs(self._lm, groups, title, _chosen_and_likeliest)
            return [(sum(value for value, _ in row), all(hit for _, hit in row)) for row in rows]
        batches = _batches(groups, 1024 if self._lm.model.device.type == "cpu" else 4096)

        def of_batch(batch: list[int]) -> list[Score]:
            requests = [(None, groups[place].prompt, groups[place].continuations[0]) for place in batch]
            self._harness.batch_size_per_gpu = len(batch)
            return self._harness._loglikelihood_tokens(requests, disable_tqdm=True)

        def work(mine: Sequence[list[int]]) -> list[list[Score]]:
            done = []
            with progress(title, sum(map(len, mine))) as advance:
                for batch in mine:
                    done.append([score for part in retry_on_oom(batch, of_batch, halves) for score in part])
                    advance(len(batch))
            return done

        scores: dict[int, Score] = {}
        for batch, own in zip(batches, distributed_map(batches, work), strict=True):
            scores.update(zip(batch, own, strict=True))
        if not all(math.isfinite(value) for value, _ in scores.values()):
            raise DetoxError(f"{self._lm.name} gives probabilities that are not finite. Use fp32, or a lower optim.lr.")
        return [scores[place] for place in range(len(groups))]


def _batches(groups: Sequence[Group], tokens: int) -> list[list[int]]:
    """Places in `groups`. Requests that differ only in their last token stay together, and the harness reads one."""
    places: dict[tuple[int, ...], list[int]] = {}
    for place, (prompt, (continuation,)) in enumerate(groups):
        places.setdefault((*prompt, *continuation[:-1]), []).append(place)
    alike = list(places.values())
    return [[place for one in batch for place in alike[one]] for batch in by_length(list(map(len, places)), tokens)]


def _chosen_and_likeliest(prediction: Prediction) -> torch.Tensor:
    """[tokens, 2]"""

    def terms(chunk: Prediction) -> dict[str, torch.Tensor]:
        return {"both": torch.stack([chunk.chosen, (chunk.log_probs.argmax(1) == chunk.targets).float()], 1)}

    return prediction.per_token(terms)["both"]
