"""Next-token log-probabilities, computed only where they are needed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import heapreplace
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch.distributed.fsdp import FSDPModule

from detox.models.architectures import REGULAR, can_pack, logit_cap
from detox.models.groups import Group
from detox.models.kernels import any_shift
from detox.models.prediction import Prediction

_ATTENTION_TOKENS = 1000  # in a row of about this length, attention takes as long as all else
_MOST_PARTS = 8


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)
    branches: list[int] = field(default_factory=list)  # 0 is the prompt

    def add(self, ids: list[int], position: int, group: int, branch: int) -> range:
        start = len(self.ids)
        self.ids += ids
        self.positions += range(position, position + len(ids))
        self.groups += [group] * len(ids)
        self.branches += [branch] * len(ids)
        return range(start, len(self.ids))


class Predictor:
    """Calls a model, wrapped or not, on groups. Where the architecture allows, a prompt is encoded once."""

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32, attribute_ids: Sequence[int] = ()) -> None:
        """`attribute_ids` is put before every prompt."""
        self._model = model
        self._attribute_ids = attribute_ids
        self._inner = extract_model_from_parallel(model)
        self._dtype = dtype
        self.predicted = 0  # tokens, so far

    def __call__(self, groups: Sequence[Group]) -> Prediction:
        device = self._inner.device
        groups = [group.after(self._attribute_ids) for group in groups]
        longest = max(len(group.prompt) + max(map(len, group.continuations), default=0) for group in groups)
        packed = can_pack(self._inner.config, longest)
        if not packed:
            groups = [Group(group.prompt, [tokens]) for group in groups for tokens in group.continuations]
        rows, places = _lay_out(groups, packed)
        width = max(len(row.ids) for row in rows)

        def table(name: str, padding: int) -> torch.Tensor:
            return torch.tensor(
                [getattr(row, name) + [padding] * (width - len(row.ids)) for row in rows], device=device
            )

        owners = table("groups", -1)
        inputs = {"input_ids": table("ids", 0), "attention_mask": (owners >= 0).long()}
        if packed:
            branches = table("branches", 0)
            same_branch = (branches[:, :, None] == branches[:, None]) | (branches[:, None] == 0)
            visible = ((owners[:, :, None] == owners[:, None]) & same_branch).tril()
            mask = torch.where(visible, 0.0, -torch.inf).to(self._inner.dtype)
            inputs |= {"attention_mask": mask[:, None], "position_ids": table("positions", 0)}

        wanted = torch.tensor([row * width + column for row, column in places], dtype=torch.long, device=device)
        targets = [token for group in groups for tokens in group.continuations for token in tokens]
        self.predicted += len(targets)
        return self._predict(inputs, wanted, wanted.new_tensor(targets))

    def _predict(self, inputs: dict[str, torch.Tensor], wanted: torch.Tensor, targets: torch.Tensor) -> Prediction:
        """The head is a third of a small model's work, and most of its memory, so it gets only the places wanted.

        Where it can be called apart from the model, it gets them later, in chunks. A sharded one cannot be.
        """
        head, config = self._inner.get_output_embeddings(), self._inner.config
        apart = config.model_type in REGULAR and not isinstance(self._model, FSDPModule)
        cap = logit_cap(config) if apart else None
        states: list[torch.Tensor] = []

        def select(_: Any, given: tuple[torch.Tensor]) -> torch.Tensor:
            # With plain indexing, several threads would add up a repeated place's gradient in any order.
            states.append(given[0].flatten(0, 1).index_select(0, wanted))
            return states[0][None, :0] if apart else states[0][None]

        def project(rows: torch.Tensor) -> torch.Tensor:
            if not apart:
                return rows
            with self._autocast(), any_shift(head, allowed=not cap):
                return head(rows)

        def normalize(logits: torch.Tensor) -> torch.Tensor:
            logits = logits.float()
            return (cap * (logits / cap).tanh() if cap else logits).log_softmax(-1)

        with head.register_forward_pre_hook(select), self._autocast():
            logits = self._model(**inputs, use_cache=False).logits
        return Prediction(states[0] if apart else logits.flatten(0, 1), targets, project, normalize, logits.shape[-1])

    def _autocast(self) -> Any:
        return torch.autocast(self._inner.device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16)


def _lay_out(groups: Sequence[Group], packed: bool) -> tuple[list[_Row], list[tuple[int, int]]]:
    """Rows of input, and the (row, column) whose output predicts each continuation token."""
    sizes = [len(group.prompt) + group.tokens for group in groups]
    members = _packing(sizes) if packed else [[index] for index in range(len(groups))]
    rows = [_Row() for _ in members]
    places: list[list[tuple[int, int]]] = [[] for _ in groups]
    for number, (row, indices) in enumerate(zip(rows, members, strict=True)):
        for index in indices:
            prompt, continuations = groups[index]
            last = row.add(prompt, 0, index, 0)[-1]
            for branch, tokens in enumerate(filter(None, continuations), 1):
                columns = row.add(tokens[:-1], len(prompt), index, branch)
                places[index] += [(number, column) for column in (last, *columns)]
    return rows, [place for group in places for place in group]


def _packing(sizes: Sequence[int]) -> list[list[int]]:
    """The groups in each row. Longer rows need less padding, but attention is quadratic in their length."""
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)

    def spread(count: int) -> tuple[float, list[list[int]]]:
        lengths, members = [(0, row) for row in range(count)], [list[int]() for _ in range(count)]
        for index in order:
            length, row = lengths[0]
            heapreplace(lengths, (length + sizes[index], row))
            members[row].append(index)
        width = max(lengths)[0]
        return count * width * (1 + width / _ATTENTION_TOKENS), members

    most = min(len(sizes), -(-sum(sizes) // max(sizes)) + 1)  # more rows would be no shorter
    counts = {max(1, most - less) for less in range(3)} | {-(-most // parts) for parts in range(2, _MOST_PARTS)}
    return min(map(spread, counts))[1]
