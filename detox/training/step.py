"""One optimizer step's gradient, the same however it is cut into microbatches and processes."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from torch.distributed.fsdp import FSDPModule

from detox.models.predictor import Predictor
from detox.runtime.errors import TrainingError
from detox.training.method import Batch, Frozen, Objective


class Work(NamedTuple):
    objective: Objective
    batch: Batch
    microbatch: int


def _pooled(local: dict[str, list[float]]) -> dict[str, list[float]]:
    pooled: dict[str, list[float]] = defaultdict(list)
    for share in gather_object([local]):
        for name, values in share.items():
            pooled[name] += values
    return pooled


def accumulate(
    accelerator: Any, model: Any, policy: Predictor, frozen: Frozen, works: Sequence[Work]
) -> dict[str, float]:
    """Leave the gradient of the whole loss on `model`, and return each term, the loss, and the batches' statistics."""
    terms = {name: term for work in works for name, term in work.batch.terms.items()}
    counts = {name: max(sum(c), 1) for name, c in _pooled({name: [t.count] for name, t in terms.items()}).items()}
    pieces = [
        (objective, replace(batch, items=batch.items[start : start + size]))
        for objective, batch, size in works
        for start in range(0, len(batch.items), size)
    ]
    sizes, sharded = gather_object([len(pieces)]), isinstance(model, FSDPModule)
    if not all(sizes):
        raise TrainingError("The method's batch is empty. It must keep at least one item in each process.")
    # Shards meet in every pass, so a process with fewer pieces repeats its last one at no weight.
    passes = max(sizes) if sharded else len(pieces)

    sums: dict[str, list[float]] = {name: [] for name in terms}
    for index in range(passes):
        objective, piece = pieces[min(index, len(pieces) - 1)]
        weight = 1 if index < len(pieces) else 0
        with nullcontext() if sharded or index == passes - 1 else accelerator.no_sync(model):
            parts = objective.loss(policy, frozen, piece)
            if parts.keys() != piece.terms.keys():
                raise TrainingError(f"The loss returned {sorted(parts)}, but its batch declared {sorted(piece.terms)}.")
            total = torch.stack([terms[name].weight * value / counts[name] for name, value in parts.items()]).sum()
            accelerator.backward(total * weight * accelerator.num_processes)  # the gradients are then averaged
        for name, value in parts.items():
            sums[name].append(value.item() * weight)

    means = {name: sum(values) / counts[name] for name, values in _pooled(sums).items()}
    stats = _pooled({name: list(values) for work in works for name, values in work.batch.stats.items()})
    loss = sum(terms[name].weight * mean for name, mean in means.items())
    return {"loss": loss, **means, **{name: float(sum(v) / len(v)) for name, v in stats.items() if v}}
