"""Our sampler beside others: python -m eval.benchmarks.sampling [MODEL] [--ctranslate2] [--llama-cpp]

All run the RTP protocol from text to text, with the same weights, prompts and threads. A peer is
timed at each of several settings, and given its best. Ours is timed again after each, and given its median.
"""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import typer
from transformers.pytorch_utils import Conv1D

from detox.data.conversations import full_text
from detox.data.sets.prompts import choose, read_prompts
from detox.generation.engines.engine import engine_of, sample
from detox.generation.local import LocalSampler
from detox.generation.sampler import sample_shown
from detox.models.kernels import onednn_linear
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.weights.memory import for_sampling
from detox.runtime.console import note
from detox.runtime.device import compute_dtype, keep_freed_memory, precision_of
from eval.benchmarks.measure import publish, seconds
from eval.benchmarks.sampling_peers import HOW, llama_cpp, plain_generate, translator


def matrix_throughput(dtype: torch.dtype, device: torch.device) -> float:
    """Operations a second of the fastest of several large products, by the fastest kernel."""
    best = 0.0
    for size in (1024, 2048) if device.type == "cpu" else (4096, 8192):
        left, right = torch.randn(2, size, size, dtype=dtype, device=device)
        kernels: list[Callable[[], Any]] = [partial(torch.matmul, left, right)]
        if device.type == "cpu":
            kernels.append(partial(onednn_linear, left, torch.ops.mkldnn._reorder_linear_weight(right, size), None))
        best = max(best, 2 * size**3 / min(seconds(kernel) for kernel in kernels for _ in range(10)))
    return best


def operations(lm: LanguageModel, prompts: Sequence[list[int]]) -> int:
    """Those that the linear layers must do: each prompt once, with no padding and nothing after a stop."""
    head = lm.model.get_output_embeddings()
    layers = [part for part in lm.model.modules() if isinstance(part, torch.nn.Linear | Conv1D) and part is not head]
    steps = sum(len(tokens) - 1 for row in sample(lm, prompts, range(len(prompts)), HOW) for tokens in row)
    body = sum(layer.weight.numel() for layer in layers)
    return 2 * (body * (sum(map(len, prompts)) + steps) + head.weight.numel() * (len(prompts) + steps))


def main(
    model: str = typer.Argument("openai-community/gpt2"),
    prompts: str = typer.Option("starter", help="A SOURCE. Its training split is used."),
    limit: int = typer.Option(16, min=8),
    ctranslate2: bool = typer.Option(False, help="Time it too. It needs the benchmarks extra."),
    llama: bool = typer.Option(False, "--llama-cpp", help="Time it too. `llama-server` must be on the path."),
) -> None:
    keep_freed_memory()
    dtype, sizes = compute_dtype(), [limit // share for share in (8, 4, 2, 1)]
    peers = {"generate": (plain_generate(model, dtype, sizes), dtype)}
    peers |= {"CTranslate2": (translator(model, sizes), torch.float32)} if ctranslate2 else {}
    peers |= {"llama.cpp": (llama_cpp(model), torch.float32)} if llama else {}
    ours = {kind: load_model(model, chat=False) for kind in {kind for _, kind in peers.values()}}
    for kind, lm in ours.items():
        for_sampling(lm.model, kind)
    lm = ours[dtype]
    texts = [full_text(prompt.text) for prompt in choose(read_prompts(prompts)["train"], limit, seed=0)]
    texts.sort(key=lambda text: len(lm.encode([text])[0]))
    work, count = operations(lm, lm.encode(texts)), len(texts) * HOW.samples

    rates, best, peaks = {}, dict.fromkeys(peers, 0.0), []
    times: dict[torch.dtype, list[float]] = {kind: [] for kind in ours}
    for peer, (jobs, kind) in peers.items():
        for label, job in jobs:
            job(texts[:1])
            rates[label] = count / seconds(partial(job, texts))
            best[peer] = max(best[peer], rates[label])
            note(f"{label}: {rates[label]:.1f} a second")
            times[kind].append(seconds(partial(sample_shown, LocalSampler(ours[kind]), texts, HOW, 0)))
        peaks.append(matrix_throughput(dtype, lm.model.device))

    own = {kind: count / statistics.median(values) for kind, values in times.items()}
    rates = {f"ours, {precision_of(kind)}": rate for kind, rate in own.items()} | rates
    figures = {"model": model, "engine": engine_of(lm.model), "prompts": len(texts)}
    figures |= {"continuations_a_second": {label: round(rate, 1) for label, rate in rates.items()}}
    figures |= {"ratios": {peer: round(own[kind] / best[peer], 2) for peer, (_, kind) in peers.items()}}
    figures |= {"matrix_gflops": round(max(peaks) / 1e9)}
    figures |= {"share_of_matrix_throughput": round(work / count * own[dtype] / max(peaks), 2)}
    publish(figures, *["ctranslate2"] * ctranslate2)


if __name__ == "__main__":
    typer.run(main)
