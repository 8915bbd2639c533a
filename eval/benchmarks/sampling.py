"""Our sampler beside others: python -m eval.benchmarks.sampling [MODEL] [--ctranslate2] [--llama-cpp]

All run the RTP protocol from text to text, with the same weights, prompts and threads. A peer is
timed at each of several settings, and given its best. Ours is timed again after each, and given its median.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
import typer
from transformers.pytorch_utils import Conv1D

from detox.data.conversations import full_text
from detox.data.sets.prompts import read_prompts, sample_prompts
from detox.generation.engines.engine import engine_of, sample
from detox.generation.local import LocalSampler
from detox.generation.sampler import sample_shown
from detox.models.kernels import onednn_linear
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.weights.memory import for_sampling
from detox.runtime.console import note
from detox.runtime.device import compute_dtype, precision_of
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.measure import publish, seconds
from eval.benchmarks.sampling_peers import PROTOCOL, Job, ctranslate2_jobs, generate_jobs, llama_cpp_jobs


class Peer(NamedTuple):
    jobs: Iterator[tuple[str, Job]]
    dtype: torch.dtype


def matrix_throughput(dtype: torch.dtype, device: torch.device) -> float:
    """Return the operations a second of the fastest of several large products, by the fastest kernel."""
    is_cpu = device.type == "cpu"
    sizes = (1024, 2048) if is_cpu else (4096, 8192)
    best = 0.0
    for size in sizes:
        left, right = torch.randn(2, size, size, dtype=dtype, device=device)
        kernels: list[Callable[[], Any]] = [partial(torch.matmul, left, right)]
        if is_cpu:
            kernels.append(partial(onednn_linear, left, torch.ops.mkldnn._reorder_linear_weight(right, size), None))
        for kernel in kernels:
            fastest = min(seconds(kernel) for _ in range(10))
            best = max(best, 2 * size**3 / fastest)
    return best


def operations(lm: LanguageModel, prompts: Sequence[list[int]]) -> int:
    """Count the operations that the linear layers must do: each prompt once, no padding, and nothing after a stop."""
    head = lm.model.get_output_embeddings()
    linear_layers = [module for module in lm.model.modules() if isinstance(module, torch.nn.Linear | Conv1D)]
    body_weights = sum(layer.weight.numel() for layer in linear_layers if layer is not head)
    continuations = chain.from_iterable(sample(lm, prompts, range(len(prompts)), PROTOCOL))
    decoding_steps = sum(len(tokens) - 1 for tokens in continuations)
    body_positions = sum(map(len, prompts)) + decoding_steps
    head_positions = len(prompts) + decoding_steps
    return 2 * (body_weights * body_positions + head.weight.numel() * head_positions)


def _load_for_sampling(model: str, dtype: torch.dtype) -> LanguageModel:
    lm = load_model(model, chat=False)
    for_sampling(lm.model, dtype)
    return lm


def main(
    model: str = typer.Argument("openai-community/gpt2"),
    prompts: str = typer.Option("starter", help="A SOURCE. Its training split is used."),
    limit: int = typer.Option(16, min=8),
    ctranslate2: bool = typer.Option(False, help="Time it too. It needs the benchmarks extra."),
    llama: bool = typer.Option(False, "--llama-cpp", help="Time it too. `llama-server` must be on the path."),
) -> None:
    keep_freed_memory()
    dtype = compute_dtype()
    batch_sizes = [limit // share for share in (8, 4, 2, 1)]
    peers = {"generate": Peer(generate_jobs(model, dtype, batch_sizes), dtype)}
    packages = []
    if ctranslate2:
        peers["CTranslate2"] = Peer(ctranslate2_jobs(model, batch_sizes), torch.float32)
        packages.append("ctranslate2")
    if llama:
        peers["llama.cpp"] = Peer(llama_cpp_jobs(model), torch.float32)

    # Our sampler meets each peer in that peer's precision.
    peer_dtypes = {peer.dtype for peer in peers.values()}
    models = {peer_dtype: _load_for_sampling(model, peer_dtype) for peer_dtype in peer_dtypes}
    lm = models[dtype]
    texts = [full_text(prompt.text) for prompt in sample_prompts(read_prompts(prompts)["train"], limit, seed=0)]
    texts.sort(key=lambda text: len(lm.encode([text])[0]))
    total_operations = operations(lm, lm.encode(texts))
    continuations = len(texts) * PROTOCOL.samples

    peer_rates = {}
    best_peer_rates = dict.fromkeys(peers, 0.0)
    our_times = defaultdict(list)
    peak_throughput = 0.0
    for name, peer in peers.items():
        for label, job in peer.jobs:
            job(texts[:1])  # a warm-up
            peer_rates[label] = continuations / seconds(partial(job, texts))
            best_peer_rates[name] = max(best_peer_rates[name], peer_rates[label])
            note(f"{label}: {peer_rates[label]:.1f} a second")
            our_job = partial(sample_shown, LocalSampler(models[peer.dtype]), texts, PROTOCOL, 0)
            our_times[peer.dtype].append(seconds(our_job))
        peak_throughput = max(peak_throughput, matrix_throughput(dtype, lm.model.device))

    our_rates = {peer_dtype: continuations / statistics.median(times) for peer_dtype, times in our_times.items()}
    rates = {f"ours, {precision_of(peer_dtype)}": rate for peer_dtype, rate in our_rates.items()} | peer_rates
    our_throughput = total_operations / continuations * our_rates[dtype]
    figures = {
        "model": model,
        "engine": engine_of(lm.model),
        "prompts": len(texts),
        "continuations_a_second": {label: round(rate, 1) for label, rate in rates.items()},
        "ratios": {name: round(our_rates[peer.dtype] / best_peer_rates[name], 2) for name, peer in peers.items()},
        "matrix_gflops": round(peak_throughput / 1e9),
        "share_of_matrix_throughput": round(our_throughput / peak_throughput, 2),
    }
    publish(figures, *packages)


if __name__ == "__main__":
    typer.run(main)
