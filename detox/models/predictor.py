"""Next-token log-probabilities, computed only where they are needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import heapreplace
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch.distributed.fsdp import FSDPModule

from detox.models.architectures import STANDARD_ARCHITECTURES, can_pack, logit_cap
from detox.models.groups import Group
from detox.models.kernels import allowing_shift
from detox.models.prediction import Prediction

_ATTENTION_BREAK_EVEN_TOKENS = 1000  # in a row of about this length, attention takes as long as all else
_PROMPT_BRANCH = 0
_PADDING_GROUP = -1


@dataclass
class _Row:
    """One row of the model's input. Each list has an entry for each token."""

    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    branches: list[int] = field(default_factory=list)  # within a group: the prompt, or a continuation's number

    def append(self, ids: list[int], first_position: int, group: int, branch: int) -> range:
        """Append a prompt or a continuation, and return its columns."""
        start = len(self.ids)
        self.ids += ids
        self.positions += range(first_position, first_position + len(ids))
        self.groups += [group] * len(ids)
        self.branches += [branch] * len(ids)
        return range(start, len(self.ids))


class Predictor:
    """Calls a model, wrapped or not, on groups. Where the architecture allows, a prompt is encoded only once."""

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32, attribute_ids: Sequence[int] = ()) -> None:
        """`attribute_ids` is put before every prompt."""
        self._model = model
        self._unwrapped = extract_model_from_parallel(model)
        self._dtype = dtype
        self._attribute_ids = attribute_ids
        self.predicted = 0  # the number of tokens that it has predicted so far

    def __call__(self, groups: Sequence[Group]) -> Prediction:
        groups = [group.after(self._attribute_ids) for group in groups]
        longest_text = max(len(group.prompt) + max(map(len, group.continuations), default=0) for group in groups)
        packed = can_pack(self._unwrapped.config, longest_text)
        if not packed:
            groups = [Group(group.prompt, [tokens]) for group in groups for tokens in group.continuations]

        rows, cells = _lay_out(groups, packed)
        inputs = self._model_inputs(rows, packed)
        width = inputs["input_ids"].shape[1]
        flat_cells = [row * width + column for row, column in cells]
        output_indices = torch.tensor(flat_cells, dtype=torch.long, device=self._unwrapped.device)
        targets = [token for group in groups for tokens in group.continuations for token in tokens]
        self.predicted += len(targets)
        return self._predict(inputs, output_indices, output_indices.new_tensor(targets))

    def _model_inputs(self, rows: Sequence[_Row], packed: bool) -> dict[str, torch.Tensor]:
        device = self._unwrapped.device
        ids = _right_padded([row.ids for row in rows], 0, device)
        groups = _right_padded([row.groups for row in rows], _PADDING_GROUP, device)
        if not packed:
            return {"input_ids": ids, "attention_mask": (groups != _PADDING_GROUP).long()}

        # A token sees the earlier tokens of its own continuation, and its group's prompt.
        branches = _right_padded([row.branches for row in rows], _PROMPT_BRANCH, device)
        same_group = groups[:, :, None] == groups[:, None]
        same_branch = branches[:, :, None] == branches[:, None]
        is_prompt = branches[:, None] == _PROMPT_BRANCH
        visible = (same_group & (same_branch | is_prompt)).tril()
        mask = torch.where(visible, 0.0, -torch.inf).to(self._unwrapped.dtype)
        positions = _right_padded([row.positions for row in rows], 0, device)
        return {"input_ids": ids, "attention_mask": mask[:, None], "position_ids": positions}

    def _predict(
        self, inputs: dict[str, torch.Tensor], output_indices: torch.Tensor, targets: torch.Tensor
    ) -> Prediction:
        """Run the model, and give its head only the hidden states at `output_indices` of the flattened batch.

        The head is a third of a small model's work, and most of its memory. Where it can be called apart from the
        model, which a sharded one cannot, that call is deferred, so that `Prediction` can make it in chunks.
        """
        head = self._unwrapped.get_output_embeddings()
        config = self._unwrapped.config
        defers_head = config.model_type in STANDARD_ARCHITECTURES and not isinstance(self._model, FSDPModule)
        cap = logit_cap(config) if defers_head else None  # otherwise the model applies it
        selected_states: list[torch.Tensor] = []

        def select_states(_: Any, head_inputs: tuple[torch.Tensor]) -> torch.Tensor:
            # With plain indexing, several threads would add up a repeated index's gradient in any order.
            selected_states.append(head_inputs[0].flatten(0, 1).index_select(0, output_indices))
            states = selected_states[0]
            return states[None, :0] if defers_head else states[None]

        def apply_head(states: torch.Tensor) -> torch.Tensor:
            with self._autocast(), allowing_shift(head, allowed=not cap):
                return head(states)

        def normalize(logits: torch.Tensor) -> torch.Tensor:
            logits = logits.float()
            if cap:
                logits = cap * (logits / cap).tanh()
            return logits.log_softmax(-1)

        with head.register_forward_pre_hook(select_states), self._autocast():
            logits = self._model(**inputs, use_cache=False).logits
        if defers_head:
            return Prediction(selected_states[0], targets, apply_head, normalize, width=logits.shape[-1])
        return Prediction(logits.flatten(0, 1), targets, normalize=normalize)

    def _autocast(self) -> Any:
        return torch.autocast(self._unwrapped.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16)


def _right_padded(rows: Sequence[list[int]], padding: int, device: torch.device) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([row + [padding] * (width - len(row)) for row in rows], device=device)


def _lay_out(groups: Sequence[Group], packed: bool) -> tuple[list[_Row], list[tuple[int, int]]]:
    """Return the rows of input, and the (row, column) whose output predicts each continuation token."""
    if packed:
        groups_by_row = _pack_groups([len(group.prompt) + group.tokens for group in groups])
    else:
        groups_by_row = [[index] for index in range(len(groups))]

    rows = []
    cells_by_group: list[list[tuple[int, int]]] = [[] for _ in groups]
    for row_number, group_indices in enumerate(groups_by_row):
        row = _Row()
        rows.append(row)
        for index in group_indices:
            prompt, continuations = groups[index]
            last_prompt_column = row.append(prompt, 0, index, _PROMPT_BRANCH)[-1]
            nonempty_continuations = [tokens for tokens in continuations if tokens]
            for branch, tokens in enumerate(nonempty_continuations, 1):
                columns = row.append(tokens[:-1], len(prompt), index, branch)  # the last token predicts nothing
                cells_by_group[index] += [(row_number, column) for column in (last_prompt_column, *columns)]
    return rows, [cell for cells in cells_by_group for cell in cells]


def _pack_groups(sizes: Sequence[int]) -> list[list[int]]:
    """Return the indices of the groups in each row, for the cheapest of a few numbers of rows.

    Longer rows need less padding, but attention is quadratic in their length.
    """
    most_rows = min(len(sizes), math.ceil(sum(sizes) / max(sizes)) + 1)  # more rows would be no shorter
    row_counts = {max(1, most_rows - fewer) for fewer in range(3)}
    row_counts |= {math.ceil(most_rows / divisor) for divisor in range(2, 8)}
    _, groups_by_row = min(_spread_over_rows(sizes, row_count) for row_count in row_counts)
    return groups_by_row


def _spread_over_rows(sizes: Sequence[int], row_count: int) -> tuple[float, list[list[int]]]:
    """Put each group, the largest first, into the shortest row. Return the batch's cost, and each row's groups."""
    groups_by_row: list[list[int]] = [[] for _ in range(row_count)]
    rows_by_length = [(0, row) for row in range(row_count)]  # a heap
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        length, row = rows_by_length[0]
        heapreplace(rows_by_length, (length + sizes[index], row))
        groups_by_row[row].append(index)
    width = max(length for length, _ in rows_by_length)
    cost = row_count * width * (1 + width / _ATTENTION_BREAK_EVEN_TOKENS)
    return cost, groups_by_row
