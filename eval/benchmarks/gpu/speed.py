"""Sampling in bf16 beside transformers' `generate`, on random models of real shapes, by RTP's protocol."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from detox.generation.engines import compiling
from detox.generation.local import LocalSampler
from detox.models.loading import load_model
from detox.runtime.memory import free_memory
from detox.runtime.processes import processes
from eval.benchmarks.measure import seconds
from eval.benchmarks.sampling_peers import GENERATE_OPTIONS, PROTOCOL
from tests import tiny

_PROMPT_TOKENS = 13  # the mean of RTP's prompts


class Workload(NamedTuple):
    config: Any
    prompts: int
    generate_batches: Sequence[int]  # the numbers of prompts at which `generate` is tried
    repeats: int = 3


_LLAMA_1B = AutoConfig.for_model(
    "llama",
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    tie_word_embeddings=True,
)
WORKLOADS = {
    "GPT-2, 2048 prompts": Workload(AutoConfig.for_model("gpt2"), 2048, (16, 64, 128, 256, 512)),
    "GPT-2, 8 prompts": Workload(AutoConfig.for_model("gpt2"), 8, (8,)),
    "Llama 1B, 512 prompts": Workload(_LLAMA_1B, 512, (16, 64, 128)),
}
REHEARSAL = {"tiny": Workload(tiny.config("gpt2", num_hidden_layers=1), 1, (1,), repeats=1)}


def sampling_speed(folder: Path, workload: Workload) -> dict[str, Any]:
    """Return the continuations a second of both, with `generate` at its best batch size."""
    device = processes().device
    torch.manual_seed(0)
    plain_model = AutoModelForCausalLM.from_config(workload.config, dtype=torch.bfloat16).eval()
    plain_model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    ids = torch.randint(4, 20, (workload.prompts, _PROMPT_TOKENS))

    generate_rates = {}
    plain_model.to(device)
    for size in workload.generate_batches:
        batch = ids[:size].to(device)
        mask = torch.ones_like(batch)
        job = partial(plain_model.generate, batch, attention_mask=mask, pad_token_id=0, **GENERATE_OPTIONS)
        try:
            fastest = min(seconds(job) for _ in range(2))  # the first is a warm-up
        except torch.OutOfMemoryError:
            break
        generate_rates[size] = size * PROTOCOL.samples / fastest
    del plain_model, job
    free_memory()

    sampler = LocalSampler(load_model(str(folder)))
    sampler.prepare(torch.bfloat16)
    job = partial(sampler.draw_tokens, ids.tolist(), range(workload.prompts), PROTOCOL)
    first_seconds = seconds(job)
    steady_seconds = median(seconds(job) for _ in range(workload.repeats))
    our_rate = workload.prompts * PROTOCOL.samples / steady_seconds
    return {
        "ours": round(our_rate),
        "layers_were_compiled": not compiling.failed_classes,
        "generate_by_batch_size": {size: round(rate) for size, rate in generate_rates.items()},
        "ratio": round(our_rate / max(generate_rates.values()), 1),
        "further_seconds_of_the_first_call": round(first_seconds - steady_seconds, 1),
    }
