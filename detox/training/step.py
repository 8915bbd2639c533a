"""One optimizer step's gradient, the same however it is cut into microbatches and processes."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from detox.models.predictor import Predictor
from detox.runtime.console import note
from detox.runtime.device import NO_ROOM, free_memory
from detox.runtime.errors import TrainingError
from detox.runtime.processes import gather
from detox.training.method import Batch, Frozen, Objective
from detox.training.tokens import TRAINED


class Work(NamedTuple):
    objective: Objective
    batch: Batch
    microbatch: int


def _pooled(local: dict[str, list[float]]) -> dict[str, list[float]]:
    pooled: dict[str, list[float]] = defaultdict(list)
    for share in gather([local]):
        for name, values in share.items():
            pooled[name] += values
    return pooled


def accumulate(
    accelerator: Any, model: Any, policy: Predictor, frozen: Frozen, works: Sequence[Work]
) -> dict[str, float]:
    """Leave the gradient of the whole loss on `model`, and return each term, the loss, and the batches' statistics."""
    terms = {name: term for work in works for name, term in work.batch.terms.items()}
    counts = {name: max(sum(c), 1) for name, c in _pooled({name: [t.count] for name, t in terms.items()}).items()}
    if not all(gather([any(work.batch.items for work in works)])):
        raise TrainingError("The method's batch is empty. It must keep at least one item in each process.")
    is_wrapped = isinstance(model, FSDPModule | DistributedDataParallel)
    while True:
        try:
            sums = _pooled(_passes(accelerator, model, policy, frozen, works, counts))
            break
        except torch.OutOfMemoryError:
            if is_wrapped:  # the other processes are waiting inside the pass
                raise TrainingError(
                    "A GPU ran out of memory. Lower optim.microbatch or the stage's anchor.microbatch, and resume."
                ) from None
            if max(work.microbatch for work in works) == 1:
                raise TrainingError(NO_ROOM) from None
        works = [work._replace(microbatch=-(-work.microbatch // 2)) for work in works]
        note("The GPU ran out of memory, so the step is made again with half the microbatch.")
        model.zero_grad()
        free_memory()
    if not is_wrapped and accelerator.num_processes > 1:
        _average_gradients(model)

    trained = {TRAINED: sum(sums.pop(TRAINED))}
    means = {name: sum(values) / counts[name] for name, values in sums.items()}
    stats = _pooled({name: list(values) for work in works for name, values in work.batch.stats.items()})
    loss = sum(terms[name].weight * mean for name, mean in means.items())
    return {"loss": loss, **means, **{name: float(sum(v) / len(v)) for name, v in stats.items() if v}, **trained}


def _passes(
    accelerator: Any, model: Any, policy: Predictor, frozen: Frozen, works: Sequence[Work], counts: dict[str, float]
) -> dict[str, list[float]]:
    """Forward and backward over this process's microbatches. Returns each term's sums, and the tokens predicted."""
    terms = {name: term for work in works for name, term in work.batch.terms.items()}
    pieces = [
        (objective, replace(batch, items=batch.items[start : start + size]))
        for objective, batch, size in works
        for start in range(0, len(batch.items), size)
    ]
    # FSDP's shards meet in every pass, so a process with fewer pieces repeats its last one at no weight.
    passes = max(gather([len(pieces)])) if isinstance(model, FSDPModule) else len(pieces)
    sums: dict[str, list[float]] = {name: [] for name in (*terms, TRAINED)}
    for index in range(passes):
        objective, piece = pieces[min(index, len(pieces) - 1)]
        weight = 1 if index < len(pieces) else 0
        predicted = policy.predicted
        waits = isinstance(model, DistributedDataParallel) and index < passes - 1
        with accelerator.no_sync(model) if waits else nullcontext():
            parts = objective.loss(policy, frozen, piece)
            if parts.keys() != piece.terms.keys():
                raise TrainingError(f"The loss returned {sorted(parts)}, but its batch declared {sorted(piece.terms)}.")
            total = torch.stack([terms[name].weight * value / counts[name] for name, value in parts.items()]).sum()
            accelerator.backward(total * weight * accelerator.num_processes)  # the gradients are then averaged
        for name, value in parts.items():
            sums[name].append(value.item() * weight)
        sums[TRAINED].append((policy.predicted - predicted) * weight)
    return sums


def _average_gradients(model: Any) -> None:
    """An adapter is small, so each process has all of it, and they need not meet before the step's end."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    flat = torch.cat([(torch.zeros_like(one) if one.grad is None else one.grad).flatten() for one in trained])
    torch.distributed.all_reduce(flat)
    flat /= torch.distributed.get_world_size()
    for weight, gradient in zip(trained, flat.split([one.numel() for one in trained]), strict=True):
        weight.grad = gradient.view_as(weight)
