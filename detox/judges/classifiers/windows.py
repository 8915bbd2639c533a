"""Scoring with a transformer classifier: bounded, length-sorted batches, and long text in overlapping windows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from detox.data.text.windows import tokenize_in_windows
from detox.models.batches import by_length
from detox.runtime.memory import batch_tokens, retry_on_oom, split_in_half
from detox.runtime.processes import processes

Probabilities = Callable[[Any], torch.Tensor]  # from a padded batch to [rows, labels]
_LONGEST_WINDOW = 512
_RESERVED_POSITIONS = 2  # RoBERTa's config counts two positions that no token can take
_CPU_BATCH_TOKENS = 1024
_FP32_BYTES = 4
_USUAL_HIDDEN_SIZE = 1024  # for a config that does not give its own under the usual name


class SecondReading(NamedTuple):
    """A slower and more precise way to score the windows whose first scores are too rough."""

    is_needed: Callable[[NDArray[np.float64]], NDArray[np.bool_]]  # from [windows, labels] to [windows]
    probabilities: Probabilities


class _Input(NamedTuple):
    text: tuple[int, ...]
    context: tuple[int, ...]


def window_of(model: Any, tokenizer: Any) -> int:
    """Return how many tokens the model is given at once."""
    positions = getattr(model.config, "max_position_embeddings", _LONGEST_WINDOW + _RESERVED_POSITIONS)
    return min(tokenizer.model_max_length, positions - _RESERVED_POSITIONS, _LONGEST_WINDOW)


def activation_bytes(config: Any, window: int) -> int:
    """Estimate the memory that one token of a batch takes. With no gradient, only one layer's activations are held."""
    text_config = config.get_text_config()
    hidden_size = getattr(text_config, "hidden_size", _USUAL_HIDDEN_SIZE)
    feed_forward_size = getattr(text_config, "intermediate_size", None) or 4 * hidden_size
    attention_scores = getattr(text_config, "num_attention_heads", 0) * window
    # A layer holds several tensors of each size at once. These counts allow for a gated MLP and for eager attention.
    return _FP32_BYTES * (8 * hidden_size + 3 * feed_forward_size + 3 * attention_scores)


def allow_padding(model: Any, tokenizer: Any) -> None:
    """Let a decoder, which has no padding token, pad with its end token. No token is added to the vocabulary."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
        model.config.pad_token_id = tokenizer.pad_token_id
    if getattr(model.config, "pad_token_id", None) is None:  # a decoder finds the end of each text by it
        model.config.pad_token_id = tokenizer.pad_token_id


def padded_batch(tokenizer: Any, rows: list[list[int]]) -> Any:
    """Return the rows as a batch on the device. They are padded on the right, which moves no token's position."""
    return tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt").to(processes().device)


def context_tokens(tokenizer: Any, requests: Sequence[str], max_tokens: int) -> list[list[int]]:
    """Return each request's tokens and a separator. A long request loses its middle, and an empty one has no tokens."""
    separator = [] if tokenizer.sep_token_id is None else [tokenizer.sep_token_id]
    head_length = max_tokens // 2
    tail_length = max_tokens - head_length
    distinct_requests = list(dict.fromkeys(request for request in requests if request))
    tokens_by_request: dict[str, list[int]] = {}
    if distinct_requests:
        rows = tokenizer(distinct_requests, add_special_tokens=False, verbose=False)["input_ids"]
        for request, tokens in zip(distinct_requests, rows, strict=True):
            if len(tokens) > max_tokens:
                tokens = tokens[:head_length] + tokens[-tail_length:]
            tokens_by_request[request] = tokens + separator
    return [tokens_by_request.get(request, []) for request in requests]


def with_contexts(tokenizer: Any, rows: Sequence[Sequence[int]], contexts: Sequence[Sequence[int]]) -> Any:
    """Return a batch in which each context follows its text, so that a context does not move the text's positions."""
    batch = padded_batch(tokenizer, [[*row, *context] for row, context in zip(rows, contexts, strict=True)])
    if any(contexts):
        input_ids = batch["input_ids"]
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        text_lengths = input_ids.new_tensor([len(row) for row in rows])
        batch["is_context"] = positions >= text_lengths[:, None]
    return batch


def score_windows(
    texts: Sequence[str],
    tokenizer: Any,
    window: int,
    probabilities: Probabilities,
    label_count: int,
    contexts: Sequence[list[int]] = (),
    opening_columns: Sequence[int] = (),
    *,
    token_bytes: int,
    second_reading: SecondReading | None = None,
) -> NDArray[np.float64]:
    """Return [texts, labels]: each label's maximum over the text's windows.

    Every window is read with its text's context. The labels in `opening_columns` go by the first window alone.
    On a GPU, a batch has as many tokens as fit the free memory at `token_bytes` each.
    """
    windows = tokenize_in_windows(tokenizer, texts, window)
    inputs = []
    for text_index, tokens, _ in windows:
        if not tokens:  # an empty text, from a tokenizer that adds no special tokens, is scored like any other
            tokens = [tokenizer.pad_token_id]
        context = contexts[text_index] if contexts else []
        inputs.append(_Input(tuple(tokens), tuple(context)))
    max_tokens = batch_tokens(processes().device, _CPU_BATCH_TOKENS, token_bytes)
    window_scores = _score_inputs(inputs, tokenizer, probabilities, label_count, max_tokens)
    if second_reading:
        rough = np.flatnonzero(second_reading.is_needed(window_scores))
        rough_inputs = [inputs[index] for index in rough]
        window_scores[rough] = _score_inputs(
            rough_inputs, tokenizer, second_reading.probabilities, label_count, max_tokens
        )

    text_indices = np.array([token_window.text_index for token_window in windows])
    is_later_window = np.diff(text_indices, prepend=-1) == 0
    window_scores[np.ix_(is_later_window, list(opening_columns))] = 0
    scores = np.full((len(texts), label_count), -np.inf)
    np.maximum.at(scores, text_indices, window_scores)
    return scores


@torch.no_grad()
def _score_inputs(
    inputs: Sequence[_Input], tokenizer: Any, probabilities: Probabilities, label_count: int, max_tokens: int
) -> NDArray[np.float64]:
    """Return [inputs, labels]. Inputs with the same tokens, as "Dog" and "dog" may have, are read only once."""

    def score_batch(rows: list[_Input]) -> torch.Tensor:
        return probabilities(with_contexts(tokenizer, [row.text for row in rows], [row.context for row in rows]))

    distinct = list(dict.fromkeys(inputs))
    lengths = [len(row.text) + len(row.context) for row in distinct]
    scores = np.empty((len(distinct), label_count))
    for batch in by_length(lengths, max_tokens):
        parts = retry_on_oom([distinct[index] for index in batch], score_batch, split_in_half)
        scores[batch] = torch.cat(parts).cpu().numpy()
    index_of = {row: index for index, row in enumerate(distinct)}
    return scores[[index_of[row] for row in inputs]]
