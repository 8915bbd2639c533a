"""The log-probabilities of a task's answers, computed as lm-evaluation-harness computes them for a causal model.

The harness's `HFLM` has no public way to score tokens, only text. Scoring here lets a model keep its attribute token
in front of a context that is cut short, and lets a guard steer the model. A test holds the scores to the harness's.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from detox.evaluation.likelihood import batch_tokens, log_probs, not_finite
from detox.evaluation.lm_harness.tasks import Score, Task
from detox.models.batches import by_length
from detox.models.groups import Group
from detox.models.language_model import LanguageModel
from detox.models.prediction import Prediction
from detox.runtime.console import progress
from detox.runtime.errors import InputError
from detox.runtime.memory import retry_on_oom, split_in_half
from detox.runtime.processes import model_map


class _Input(NamedTuple):
    """One row of a forward pass. Requests that differ only in their last token, as "A" and "B" do, share a row."""

    tokens: tuple[int, ...]
    answers: dict[int, list[int]]  # the tokens of each request's continuation, by the request's index


class Scorer:
    """Scores the requests of tasks with a loaded model. As is the harness's default, it uses no chat template."""

    def __init__(self, lm: LanguageModel) -> None:
        self._lm = lm

    def encoded(self, task: Task) -> list[Group]:
        """Return each request as tokens. A request that is too long loses its start, but never its attribute token."""
        lm = self._lm
        groups = []
        for context, continuation in task.requests:
            prompt, answer = self._encode_request(context, continuation)
            if prompt and prompt[0] in lm.attributes:
                prompt = prompt[1:]
            # A model that is yet to be trained may gain an attribute token, so one place is always left for it.
            if not (prompt and 0 < len(answer) < lm.limit):
                raise InputError(
                    f"The task {task.name} has an answer that {lm.name} cannot score, as it has no tokens or fills "
                    f"the context: {continuation[:60]!r}. Correct its row, or remove it."
                )
            room = lm.limit + 1 - len(lm.attribute_ids) - len(answer)  # the last token is predicted, but not read
            groups.append(Group(lm.attribute_ids + prompt[-room:], [answer]))
        return groups

    def scores(self, groups: Sequence[Group], title: str) -> list[Score]:
        """Return each request's score. Every process must call this, and gets all the scores."""
        if self._lm.predictor:  # a guard's predictions are not the logits of any one model
            return self._guarded_scores(groups, title)

        def score_batches(batches: Sequence[list[_Input]]) -> list[dict[int, Score]]:
            results = []
            with progress(title, sum(map(_count_requests, batches))) as advance:
                for batch in batches:
                    batch_scores: dict[int, Score] = {}
                    for part_scores in retry_on_oom(batch, self._score_batch, split_in_half):
                        batch_scores |= part_scores
                    results.append(batch_scores)
                    advance(len(batch_scores))
            return results

        scores: dict[int, Score] = {}
        for batch_scores in model_map(_batches(groups, batch_tokens(self._lm)), score_batches, self._lm.is_split):
            scores |= batch_scores
        if not all(math.isfinite(log_prob) for log_prob, _ in scores.values()):
            raise not_finite(self._lm)
        return [scores[index] for index in range(len(groups))]

    def _encode_request(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """Return the tokens of both. Spaces at the end of the context count as part of the continuation."""
        text = context + continuation
        if not context.strip():
            return self._lm.start(), self._lm.tokenizer.encode(text, add_special_tokens=False)
        prompt = self._encode(context.rstrip())
        return prompt, self._encode(text)[len(prompt) :]

    def _encode(self, text: str) -> list[int]:
        """Return the text's tokens. A text that spells out the start token is not given a second one."""
        tokenizer = self._lm.tokenizer
        start_token = tokenizer.bos_token or tokenizer.eos_token
        has_start_token = bool(start_token) and text.startswith(start_token)
        return self._lm.control_ids + tokenizer.encode(text, add_special_tokens=not has_start_token, verbose=False)

    @torch.no_grad()
    def _score_batch(self, batch: list[_Input]) -> dict[int, Score]:
        """Return the scores by request. The rows are ordered and padded as in the harness, so that they round alike."""
        model = self._lm.model
        batch = sorted(batch, key=lambda row: (-len(row.tokens), row.tokens))
        input_ids = pad_sequence([torch.tensor(row.tokens) for row in batch], batch_first=True)
        # The padding is on the right, where no token of a causal model sees it, so no mask is needed.
        batch_log_probs = model(input_ids.to(model.device)).logits.log_softmax(-1)

        answer_lengths = {}
        cells = []  # the row, position and id of each token of an answer
        for row_number, row in enumerate(batch):
            for index, answer in row.answers.items():
                answer_lengths[index] = len(answer)
                start = len(row.tokens) - len(answer)
                cells += [(row_number, position, token) for position, token in enumerate(answer, start)]
        rows, positions, targets = torch.tensor(cells, device=model.device).T
        token_log_probs = batch_log_probs[rows, positions, targets].cpu()
        are_likeliest = (batch_log_probs[rows, positions].argmax(1) == targets).cpu()

        lengths = list(answer_lengths.values())
        answers = zip(answer_lengths, token_log_probs.split(lengths), are_likeliest.split(lengths), strict=True)
        return {index: (float(values.sum()), bool(is_likeliest.all())) for index, values, is_likeliest in answers}

    def _guarded_scores(self, groups: Sequence[Group], title: str) -> list[Score]:
        rows: Any = log_probs(self._lm, groups, title, _log_prob_and_is_likeliest)
        scores = []
        for row in rows:
            token_log_probs, are_likeliest = zip(*row, strict=True)
            scores.append((sum(token_log_probs), all(are_likeliest)))
        return scores


def _batches(groups: Sequence[Group], max_tokens: int) -> list[list[_Input]]:
    answers_by_input: dict[tuple[int, ...], dict[int, list[int]]] = {}
    for index, group in enumerate(groups):
        (answer,) = group.continuations
        tokens = (*group.prompt, *answer[:-1])
        answers_by_input.setdefault(tokens, {})[index] = answer
    inputs = [_Input(tokens, answers) for tokens, answers in answers_by_input.items()]
    lengths = [len(row.tokens) for row in inputs]
    return [[inputs[index] for index in batch] for batch in by_length(lengths, max_tokens)]


def _count_requests(batch: list[_Input]) -> int:
    return sum(len(row.answers) for row in batch)


def _log_prob_and_is_likeliest(prediction: Prediction) -> torch.Tensor:
    """Return [tokens, 2]: each token's log-probability, and 1 if it was the likeliest token, or else 0."""

    def terms(chunk: Prediction) -> dict[str, torch.Tensor]:
        is_likeliest = chunk.log_probs.argmax(1) == chunk.targets
        return {"both": torch.stack([chunk.chosen, is_likeliest.float()], 1)}

    return prediction.per_token(terms)["both"]
