"""Scoring with a transformer classifier: bounded, length-sorted batches, and long text in overlapping windows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from detox.models.batches import by_length
from detox.runtime.device import halves, retry_on_oom
from detox.runtime.processes import processes


def window_of(model: Any, tokenizer: Any) -> int:
    # RoBERTa's two reserved positions count in its config.
    return min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 514) - 2, 512)


def allow_padding(model: Any, tokenizer: Any) -> None:
    """A decoder has no padding token. Its end token serves, and no token is added."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token, model.config.pad_token_id = tokenizer.eos_token, None
    if getattr(model.config, "pad_token_id", None) is None:  # by which a decoder finds the end of each text
        model.config.pad_token_id = tokenizer.pad_token_id


def padded(tokenizer: Any, rows: list[list[int]]) -> Any:
    """On the right, where padding moves no token's position."""
    return tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt").to(processes().device)


def context_tokens(tokenizer: Any, requests: Sequence[str], most: int) -> list[list[int]]:
    """Return each request's tokens and a separator. Of a long request, the opening and the end are kept."""
    distinct = list(dict.fromkeys(filter(None, requests)))
    rows = tokenizer(distinct, add_special_tokens=False, verbose=False)["input_ids"] if distinct else []
    end = [] if tokenizer.sep_token_id is None else [tokenizer.sep_token_id]
    cut = [(row if len(row) <= most else row[: most // 2] + row[most // 2 - most :]) + end for row in rows]
    found = dict(zip(distinct, cut, strict=True))
    return [found.get(request, []) for request in requests]


def with_contexts(tokenizer: Any, rows: Sequence[list[int]], contexts: Sequence[list[int]]) -> Any:
    """A batch in which each context follows its text, so that a text has the same positions with one as without."""
    batch = padded(tokenizer, [row + context for row, context in zip(rows, contexts, strict=True)])
    if any(contexts):
        ids = batch["input_ids"]
        batch["is_context"] = torch.arange(ids.shape[1], device=ids.device) >= ids.new_tensor([[len(r)] for r in rows])
    return batch


@torch.no_grad()
def score_windows(
    texts: Sequence[str],
    tokenizer: Any,
    window: int,
    probabilities: Callable[[Any], torch.Tensor],
    labels: int,
    contexts: Sequence[list[int]] = (),
    of_opening: Sequence[int] = (),
) -> NDArray[np.float64]:
    """[texts, labels]: each label's maximum over the text's windows.

    Every window is read with its text's context. The labels `of_opening` go by the first window alone.
    """
    encoded = tokenizer(
        list(texts), truncation=True, max_length=window, stride=window // 4, return_overflowing_tokens=True
    )
    # A tokenizer that adds no special tokens gives nothing for an empty text, which is scored like any other.
    rows = [row or [tokenizer.pad_token_id] for row in encoded["input_ids"]]
    owners = np.array(encoded["overflow_to_sample_mapping"])
    scores = np.full((len(texts), labels), -np.inf)
    after, is_later = [contexts[owner] if contexts else [] for owner in owners], np.diff(owners, prepend=-1) == 0
    first: dict[Any, int] = {}  # windows with the same tokens, as "Dog" and "dog" may have, are read once
    twins = [first.setdefault((len(row), *row, *after[place]), place) for place, row in enumerate(rows)]
    distinct, found = list(first.values()), np.empty((len(rows), labels))

    def of_batch(batch: list[int]) -> torch.Tensor:
        return probabilities(with_contexts(tokenizer, [rows[i] for i in batch], [after[i] for i in batch]))

    lengths = [len(rows[place]) + len(after[place]) for place in distinct]
    for batch in by_length(lengths, 1024 if processes().device.type == "cpu" else 32768):
        places = [distinct[index] for index in batch]
        found[places] = torch.cat(retry_on_oom(places, of_batch, halves)).cpu().numpy()
    found = found[twins]
    found[np.ix_(is_later, list(of_opening))] = 0
    np.maximum.at(scores, owners, found)
    return scores
