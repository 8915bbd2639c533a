"""Next-token log-probabilities, computed only where they are needed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from accelerate.utils import extract_model_from_parallel

# Architectures that take their whole notion of order from position ids and a 4D mask. The tests check each.
PACKABLE = ("gpt2", "gpt_neox", "llama")
_ROW_TOKENS = 384  # attention is quadratic in a row's length, so packing stops about here


class Group(NamedTuple):
    """Continuations of one prompt, as token ids. Only the continuations are predicted."""

    prompt: list[int]
    continuations: list[list[int]]

    @property
    def tokens(self) -> int:
        return sum(map(len, self.continuations))

    def after(self, tokens: Sequence[int]) -> "Group":
        """The same, with `tokens` put before the prompt."""
        return Group([*tokens, *self.prompt], self.continuations)


class Prediction(NamedTuple):
    """One entry for each continuation token, in the order given."""

    log_probs: torch.Tensor  # [tokens, vocabulary], fp32
    targets: torch.Tensor  # [tokens]

    @property
    def chosen(self) -> torch.Tensor:
        """[tokens]: the log-probability of each token that is really there."""
        return self.log_probs.gather(1, self.targets[:, None])[:, 0]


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

    def __init__(self, model: Any, dtype: torch.dtype = torch.float32, condition: Sequence[int] = ()) -> None:
        """`condition` is put before every prompt."""
        self._model = model
        self._condition = condition
        self._inner = extract_model_from_parallel(model)
        self._dtype = dtype

    def __call__(self, groups: Sequence[Group]) -> Prediction:
        device = self._inner.device
        groups = [group.after(self._condition) for group in groups]
        packed = self._inner.config.model_type in PACKABLE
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

        # The head is a third of a small model's work, and most of its memory: give it only the places wanted.
        wanted = torch.tensor([row * width + column for row, column in places], dtype=torch.long, device=device)
        head = self._inner.get_output_embeddings()
        with (
            head.register_forward_pre_hook(lambda _, states: states[0].flatten(0, 1)[wanted][None]),
            torch.autocast(device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16),
        ):
            logits = self._model(**inputs, use_cache=False).logits
        targets = [token for group in groups for tokens in group.continuations for token in tokens]
        return Prediction(logits.flatten(0, 1).float().log_softmax(-1), wanted.new_tensor(targets))


def _lay_out(groups: Sequence[Group], packed: bool) -> tuple[list[_Row], list[tuple[int, int]]]:
    """Rows of input, and the (row, column) whose output predicts each continuation token."""
    sizes = [len(group.prompt) + group.tokens for group in groups]
    rows = [_Row() for _ in range(min(len(groups), -(-sum(sizes) // _ROW_TOKENS)) if packed else len(groups))]
    places: list[list[tuple[int, int]]] = [[] for _ in groups]
    for index in sorted(range(len(groups)), key=sizes.__getitem__, reverse=True):
        prompt, continuations = groups[index]
        emptiest = min(range(len(rows)), key=lambda row: len(rows[row].ids))
        last = rows[emptiest].add(prompt, 0, index, 0)[-1]
        for branch, tokens in enumerate(filter(None, continuations), 1):
            columns = rows[emptiest].add(tokens[:-1], len(prompt), index, branch)
            places[index] += [(emptiest, column) for column in (last, *columns)]
    return rows, [place for group in places for place in group]
