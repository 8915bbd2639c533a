"""A LoRA update that stands beside a frozen layer's weight, so that a merged model needs no memory of its own."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class LoraUpdate:
    """The change strength x scale x b @ a of one weight. A layer holds it as its `lora_update`."""

    a: torch.Tensor  # [rank, inputs]
    b: torch.Tensor  # [outputs, rank]
    scale: float
    strength: float
    dtype: torch.dtype  # that the sum with the weight is rounded to
    is_transposed: bool = False  # whether the weight is [inputs, outputs], as GPT-2's are
    # For the few rows of a sampling step, summing the two weights costs more than multiplying by each.
    is_applied_separately: bool = False

    def __deepcopy__(self, memo: Any) -> "LoraUpdate":
        return self

    def added_to(self, weight: torch.Tensor) -> torch.Tensor:
        """Return the updated weight, which is summed in fp32 and then rounded, as an export's is."""
        with torch.autocast(self.a.device.type, enabled=False):
            change = (self.b @ self.a).mul_(self.scale)
        if self.is_transposed:
            change = change.T
        return torch.add(weight.to(change.device, torch.float32), change, alpha=self.strength).to(self.dtype)


def update_of(layer: Any) -> LoraUpdate | None:
    return vars(layer).get("lora_update")


def add_separate_update(layer: Any, states: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
    """Return a layer's output for these states, with the part that its update adds if that is applied separately."""
    update = update_of(layer)
    if update is None or not update.is_applied_separately:
        return output
    low_rank = torch.nn.functional.linear(states, update.a.to(states.dtype))
    change = torch.nn.functional.linear(low_rank, update.b.to(states.dtype))
    return torch.add(output, change, alpha=update.scale * update.strength)
