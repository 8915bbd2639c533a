"""LAMBADA (Paperno et al. 2016), scored as lm-evaluation-harness scores `lambada_openai`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from detox.evaluation.intervals import Draws, share_draws
from detox.evaluation.likelihood import log_probs
from detox.models.language_model import LanguageModel
from detox.models.prediction import Prediction
from detox.models.predictor import Group
from detox.runtime.cache import ResultCache


def last_words(lm: LanguageModel, texts: Sequence[str]) -> list[Group]:
    """Each passage's last word after the rest, with no chat template. A passage past the context loses its start."""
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


def lambada_draws(lm: LanguageModel, texts: Sequence[str], title: str, cache: ResultCache) -> dict[str, Draws]:
    """A row is right if every token of its last word is the likeliest one."""
    if not texts:
        return {}
    groups = last_words(lm, texts)
    hits = cache.get("lambada", groups, partial(log_probs, lm, groups, title, _is_likeliest))
    return {"lambada_accuracy": share_draws([[bool(row) and all(row)] for row in hits])[:, 0]}
