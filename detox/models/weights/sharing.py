"""Several models around one copy of the weights: the base, the policy, the sampler and each strength of the search."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from detox.models.weights.tensor_parallel import connect_layers


class Slot(NamedTuple):
    """A place in a model that holds a weight."""

    name: str  # within the model
    layer: Any
    key: str  # within the layer

    @property
    def weight(self) -> torch.nn.Parameter:
        return self.layer._parameters[self.key]

    def put(self, weight: torch.Tensor) -> None:
        self.layer._parameters[self.key] = weight


def slots(model: Any) -> Iterator[Slot]:
    """Yield every place that holds a weight. A tied weight has several."""
    for path, layer in model.named_modules():
        for key, weight in layer._parameters.items():
            if weight is not None:
                yield Slot(f"{path}.{key}".removeprefix("."), layer, key)


def replace_weights(model: Any, convert: Callable[[Slot], torch.Tensor]) -> Any:
    """Replace each weight by a frozen `convert(slot)`, in place and one at a time. Return the model.

    Tied weights stay tied, and another model that shares a weight keeps the old one.
    """
    slots_by_weight: dict[int, list[Slot]] = {}
    for slot in slots(model):
        slots_by_weight.setdefault(id(slot.weight), []).append(slot)
    for tied_slots in slots_by_weight.values():
        replacement = convert(tied_slots[0])
        if not isinstance(replacement, torch.nn.Parameter):
            replacement = torch.nn.Parameter(replacement.detach(), requires_grad=False)
        for slot in tied_slots:
            slot.put(replacement)
    return model


def sharing_weights(model: Any) -> Any:
    """Return a copy of the model's layers around the same weights."""
    copied = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    connect_layers(copied)
    return copied
