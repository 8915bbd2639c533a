"""What each process of `split_sampling` runs: split_sampling_job.py MODEL OUTPUT [--untimed]

It uses only what an earlier commit also has, so that both can run this very file.
"""

import json
import time
from pathlib import Path
from typing import Any

import torch
import typer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detox.generation.local import LocalSampler
from detox.generation.sampler import Request, draw_shared
from detox.generation.settings import Sampling
from detox.models.loading import load_model
from detox.models.settings import LoraSettings
from detox.models.weights.update import Update
from detox.runtime.device import compute_dtype
from detox.runtime.processes import gather, processes
from detox.training.context import SamplingCopy
from tests import tiny

NEW_TOKENS = 20
# Prompts, and samples of each: as in `generate` with few prompts, in a step of `penalty`, and in an evaluation.
BATCHES = ((2, 1), (8, 6), (8, 25))


class _ExchangeCounter(TorchDispatchMode):
    """Adds up the bytes of each collective's result."""

    exchanged_bytes = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        if "c10d" in operator.namespace and "wait" not in operator.name():
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
            self.exchanged_bytes += max(tensor.nbytes for tensor in tensors)
        return result


def _draw(sampler: LocalSampler, prompts: int, samples: int, new_tokens: int) -> int:
    """Sample, and return the number of tokens."""
    texts = tiny.sentences(prompts, 0, length=(8, 9))
    requests = [Request(text, seed) for seed, text in enumerate(texts)]
    rows = draw_shared(sampler, requests, Sampling(samples, new_tokens))
    return sum(len(continuation.tokens) for row in rows for continuation in row if continuation)


def _tokens_a_second(sampler: LocalSampler) -> dict[int, float]:
    """Return the speed for each number of rows."""
    speeds = {}
    for prompts, samples in BATCHES:
        start = time.perf_counter()
        tokens = _draw(sampler, prompts, samples, NEW_TOKENS)
        speeds[prompts * samples] = tokens / max(gather([time.perf_counter() - start]))
    return speeds


def main(model: str, output: str, timed: bool = typer.Option(True, "--timed/--untimed")) -> None:
    dtype = compute_dtype()
    update = Update(load_model(model), LoraSettings(), dtype, 0)
    lm = SamplingCopy(update, dtype).current()
    vars(lm)["stop_tokens"] = []  # so that every continuation has the same length
    sampler = LocalSampler(lm)
    _draw(sampler, 2, 1, 2)  # a first call prepares kernels

    speeds = _tokens_a_second(sampler) if timed else {}

    # The difference of two lengths leaves out what the prompts cost.
    counts = []
    for new_tokens in (2, 4):
        with _ExchangeCounter() as counter:
            tokens = _draw(sampler, *BATCHES[1], new_tokens)
        counts.append((counter.exchanged_bytes, tokens))
    (short_bytes, short_tokens), (long_bytes, long_tokens) = counts
    bytes_a_token = round((long_bytes - short_bytes) / (long_tokens - short_tokens))
    if processes().is_main_process:
        Path(output).write_text(json.dumps({"tokens_a_second": speeds, "bytes_a_token": bytes_a_token}))


if __name__ == "__main__":
    typer.run(main)
