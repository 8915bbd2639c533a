"""One optimizer step's gradient, which is the same however the step is cut into microbatches and processes."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from detox.models.predictor import Predictor
from detox.models.weights.shards import full_tensor
from detox.runtime.console import note
from detox.runtime.errors import TrainingError
from detox.runtime.memory import NO_ROOM, free_memory
from detox.runtime.processes import gather, in_lockstep, replica
from detox.training.method import Batch, Frozen, Objective, Term
from detox.training.tokens import TRAINED_TOKENS


class StepShare(NamedTuple):
    """One process's share of a step, for the method or for one part of the anchor."""

    objective: Objective
    batch: Batch
    microbatch: int  # the items in one forward pass


def accumulate(
    accelerator: Any,
    model: Any,
    policy: Predictor,
    frozen: Frozen,
    works: Sequence[StepShare],
    on_halving: Callable[[Sequence[StepShare]], None] = lambda works: None,
) -> dict[str, float]:
    """Leave the gradient of the whole loss on `model`, and return the loss, each term, and the batches' statistics.

    Processes that split the model call this in `lockstep`, each with the whole step as its share. If the GPU runs out
    of memory, `on_halving` is given the shares with their smaller microbatches.
    """
    terms = _terms_of_all_processes(works)
    has_items = any(work.batch.items for work in works)
    if not all(gather([has_items])):
        raise TrainingError("The method's batch is empty. It must keep at least one item in each process.")

    sums = _backward_with_retries(accelerator, model, policy, frozen, works, terms, on_halving)
    if not _is_wrapped(model) and accelerator.num_processes > 1:
        _average_gradients(accelerator, model)

    trained_tokens = sum(sums.pop(TRAINED_TOKENS))
    means = {name: sum(values) / terms[name].count for name, values in sums.items()}
    loss = sum(terms[name].weight * mean for name, mean in means.items())
    return {"loss": loss, **means, **_mean_statistics(works), TRAINED_TOKENS: trained_tokens}


def clip_gradients(groups: Sequence[Sequence[torch.Tensor]], limit: float) -> float:
    """Scale the gradients of all the groups of weights down to one norm of at most `limit`, and return their norm."""
    norms = []
    for weights in groups:
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        norms.append(full_tensor(torch.nn.utils.get_total_norm(gradients)))
    norm = torch.linalg.vector_norm(torch.stack(norms))
    for weights in groups:
        torch.nn.utils.clip_grads_with_norm_(weights, limit, norm)
    return float(norm)


def can_retry_pass(model: Any) -> bool:
    """Return whether a pass that runs out of memory can be made again, which needs that no process waits inside it."""
    return not (_is_wrapped(model) or in_lockstep())


def _halved_microbatch(work: StepShare) -> int:
    rows = min(work.microbatch, len(work.batch.items))
    return max(1, math.ceil(rows / 2))


def _is_wrapped(model: Any) -> bool:
    """Return whether the processes exchange the model's gradients by themselves, during the backward pass."""
    return isinstance(model, FSDPModule | DistributedDataParallel)


def _pool(local_values: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    """Join the lists that the copies of the model have under each name."""
    pooled: dict[str, list[Any]] = defaultdict(list)
    values_by_replica = [local_values] if in_lockstep() else gather([local_values])
    for process_values in values_by_replica:
        for name, values in process_values.items():
            pooled[name] += values
    return pooled


def _terms_of_all_processes(works: Sequence[StepShare]) -> dict[str, Term]:
    """Return each term with its count over all processes, which is the denominator of its mean."""
    terms = {name: term for work in works for name, term in work.batch.terms.items()}
    counts = _pool({name: [term.count] for name, term in terms.items()})
    return {name: Term(max(sum(counts[name]), 1), term.weight) for name, term in terms.items()}


def _mean_statistics(works: Sequence[StepShare]) -> dict[str, float]:
    statistics = _pool({name: list(values) for work in works for name, values in work.batch.stats.items()})
    return {name: float(sum(values) / len(values)) for name, values in statistics.items() if values}


def _backward_with_retries(
    accelerator: Any,
    model: Any,
    policy: Predictor,
    frozen: Frozen,
    works: Sequence[StepShare],
    terms: Mapping[str, Term],
    on_halving: Callable[[Sequence[StepShare]], None],
) -> dict[str, list[float]]:
    """Return the sums of `_backward` from all processes. If a GPU runs out of memory, halve the microbatches."""
    while True:
        try:
            return _pool(_backward(accelerator, model, policy, frozen, works, terms))
        except torch.OutOfMemoryError:
            if not can_retry_pass(model):
                raise TrainingError(
                    "A GPU ran out of memory. Lower optim.microbatch or the stage's anchor.microbatch, and resume."
                ) from None
            if max(work.microbatch for work in works) == 1:
                raise TrainingError(NO_ROOM) from None
        # This stands outside the handler, whose traceback would keep the failed pass's tensors alive.
        works = [work._replace(microbatch=_halved_microbatch(work)) for work in works]
        on_halving(works)
        note("The GPU ran out of memory, so the step is made again with half the microbatch.")
        model.zero_grad()
        free_memory()


def _backward(
    accelerator: Any,
    model: Any,
    policy: Predictor,
    frozen: Frozen,
    works: Sequence[StepShare],
    terms: Mapping[str, Term],
) -> dict[str, list[float]]:
    """Run this process's microbatches forward and backward. Return each one's term sums and predicted tokens."""
    microbatches = []
    for objective, batch, size in works:
        for start in range(0, len(batch.items), size):
            microbatches.append((objective, replace(batch, items=batch.items[start : start + size])))
    passes = len(microbatches)
    if isinstance(model, FSDPModule):
        # The shards meet in every pass, so a process with fewer microbatches repeats its last one at no weight.
        passes = max(gather([passes]))

    sums: dict[str, list[float]] = {name: [] for name in (*terms, TRAINED_TOKENS)}
    for index in range(passes):
        objective, microbatch = microbatches[min(index, len(microbatches) - 1)]
        pass_weight = 1 if index < len(microbatches) else 0
        predicted_before = policy.predicted
        postpones_sync = isinstance(model, DistributedDataParallel) and index < passes - 1
        with accelerator.no_sync(model) if postpones_sync else nullcontext():
            term_sums = objective.loss(policy, frozen, microbatch)
            if term_sums.keys() != microbatch.terms.keys():
                raise TrainingError(
                    f"The loss returned {sorted(term_sums)}, but its batch declared {sorted(microbatch.terms)}."
                )
            weighted = [terms[name].weight * value / terms[name].count for name, value in term_sums.items()]
            loss = torch.stack(weighted).sum()
            # The replicas' gradients will be averaged, and this factor makes that their sum.
            accelerator.backward(loss * pass_weight * replica(in_lockstep()).total)
        for name, value in term_sums.items():
            sums[name].append(value.item() * pass_weight)
        sums[TRAINED_TOKENS].append((policy.predicted - predicted_before) * pass_weight)
    return sums


def _average_gradients(accelerator: Any, model: Any) -> None:
    """Average the gradients of what each process holds of an adapter in full. They meet only at the step's end.

    In a split model these are equal already, but for rounding, which would let the processes' copies drift apart.
    """
    weights = [weight for weight in model.parameters() if weight.requires_grad and not isinstance(weight, DTensor)]
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    flat = accelerator.reduce(torch.cat([gradient.flatten() for gradient in gradients]), "mean")
    for weight, gradient in zip(weights, flat.split([weight.numel() for weight in weights]), strict=True):
        weight.grad = gradient.view_as(weight)
