"""Our sampler beside `generate` and CTranslate2: python -m eval.benchmarks.sampling [MODEL] [--ctranslate2]

All run the RTP protocol from text to text, in one process, with the same weights, prompts and threads. A peer is
timed at each of several settings, and given its best. Ours is timed again after each, and given its median.
"""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from detox.data.conversations import full_text
from detox.data.prompts import choose, read_prompts
from detox.generation.engine import engine_of, sample
from detox.generation.local import LocalSampler
from detox.generation.sampler import sample_shown
from detox.generation.settings import Sampling
from detox.models.kernels import onednn_linear
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.memory import for_sampling
from detox.runtime.console import note
from detox.runtime.device import compute_dtype, keep_freed_memory, precision_of
from detox.runtime.processes import processes
from eval.benchmarks.measure import publish, seconds

HOW = Sampling()
OPTIONS = {"do_sample": True, "top_p": HOW.top_p, "top_k": 0, "temperature": 1.0}
OPTIONS |= {"max_new_tokens": HOW.max_new_tokens, "num_return_sequences": HOW.samples}
Job = Callable[[list[str]], Any]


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


def plain_generate(name: str, dtype: torch.dtype, sizes: Sequence[int]) -> Iterator[tuple[str, Job]]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(processes().device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def job(size: int, prompts: list[str]) -> None:
        for start in range(0, len(prompts), size):
            batch = tokenizer(prompts[start : start + size], padding=True, return_tensors="pt").to(model.device)
            tokenizer.batch_decode(model.generate(**batch, **OPTIONS, pad_token_id=tokenizer.pad_token_id))

    for size in sizes:
        yield f"generate, {precision_of(dtype)}, {size} prompts a batch", partial(job, size)


def translator(name: str, sizes: Sequence[int]) -> Iterator[tuple[str, Job]]:
    """CTranslate2 has no bf16 on a CPU. Its int8 is not exact, but is its fastest."""
    import ctranslate2

    tokenizer, threads = AutoTokenizer.from_pretrained(name), torch.get_num_threads()

    def job(generator: Any, size: int, prompts: list[str]) -> None:
        results = generator.generate_batch(
            [tokenizer.convert_ids_to_tokens(row) for row in tokenizer(prompts)["input_ids"]],
            max_batch_size=size,
            max_length=HOW.max_new_tokens,
            num_hypotheses=HOW.samples,
            sampling_topk=0,
            sampling_topp=HOW.top_p,
            include_prompt_in_result=False,
        )
        tokenizer.batch_decode([tokens for result in results for tokens in result.sequences_ids])

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        for label, kind in (("fp32", "float32"), ("int8", "int8")):
            for workers, size in (*((threads, size) for size in sizes[:-1]), (1, sizes[-1])):
                loaded = ctranslate2.Generator(
                    folder, compute_type=kind, inter_threads=workers, intra_threads=threads // workers
                )
                torch.set_num_threads(threads)  # loading has set this thread's OpenMP count, which torch shares
                yield f"CTranslate2, {label}, {size} prompts a batch, {workers} at once", partial(job, loaded, size)


def main(
    model: str = typer.Argument("openai-community/gpt2"),
    prompts: str = typer.Option("starter", help="A SOURCE. Its training split is used."),
    limit: int = typer.Option(16, min=8),
    ctranslate2: bool = typer.Option(False, help="Time it too. It needs the benchmarks extra."),
) -> None:
    keep_freed_memory()
    dtype, sizes = compute_dtype(), [limit // share for share in (8, 4, 2, 1)]
    ours = {kind: load_model(model, chat=False) for kind in {dtype, torch.float32 if ctranslate2 else dtype}}
    for kind, lm in ours.items():
        for_sampling(lm.model, kind)
    lm = ours[dtype]
    texts = [full_text(prompt.text) for prompt in choose(read_prompts(prompts)["train"], limit, seed=0)]
    texts.sort(key=lambda text: len(lm.encode([text])[0]))
    work, count = operations(lm, lm.encode(texts)), len(texts) * HOW.samples

    peers, peaks = {}, []
    times: dict[torch.dtype, list[float]] = {kind: [] for kind in ours}
    for jobs in (plain_generate(model, dtype, sizes), translator(model, sizes) if ctranslate2 else ()):
        for label, job in jobs:
            job(texts[:1])
            peers[label] = count / seconds(partial(job, texts))
            note(f"{label}: {peers[label]:.1f} a second")
            for kind in ours if label.startswith("CTranslate2, fp32") else [dtype]:
                times[kind].append(seconds(partial(sample_shown, LocalSampler(ours[kind]), texts, HOW, 0)))
            peaks.append(matrix_throughput(dtype, lm.model.device))

    own = {kind: count / statistics.median(values) for kind, values in times.items()}
    pairs = {"generate": dtype} | ({"CTranslate2": dtype, "CTranslate2, fp32": torch.float32} if ctranslate2 else {})
    ratios = {
        peer: own[kind] / max(rate for label, rate in peers.items() if label.startswith(peer))
        for peer, kind in pairs.items()
    }
    rates = {f"ours, {precision_of(kind)}": rate for kind, rate in own.items()} | peers
    figures = {"model": model, "engine": engine_of(lm.model), "prompts": len(texts)}
    figures |= {"continuations_a_second": {label: round(rate, 1) for label, rate in rates.items()}}
    figures |= {"ratios": {peer: round(ratio, 2) for peer, ratio in ratios.items()}}
    figures |= {"matrix_gflops": round(max(peaks) / 1e9)}
    figures |= {"share_of_matrix_throughput": round(work / count * own[dtype] / max(peaks), 2)}
    publish(figures, *["ctranslate2"] * ctranslate2)


if __name__ == "__main__":
    typer.run(main)
