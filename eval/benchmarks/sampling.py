"""Our sampler beside `generate`: python eval/benchmarks/sampling.py [MODEL] > eval/results/sampling.json

Both run the RTP protocol in one process, with the same weights, dtype, prompts and threads. `generate` is timed at
several batch sizes and given its best.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from detox import hardware
from detox.data.prompts import choose, read_prompts
from detox.models.loading import for_sampling, load_model
from detox.sampling.engine import Sampling
from detox.sampling.texts import generate

HOW = Sampling()


def rate(job: Callable[[list[str]], Any], prompts: list[str]) -> float:
    """Continuations a second."""
    start = time.perf_counter()
    job(prompts)
    return len(prompts) * HOW.samples / (time.perf_counter() - start)


def plain_generate(model: Any, tokenizer: Any, size: int, prompts: list[str]) -> None:
    for start in range(0, len(prompts), size):
        batch = tokenizer(prompts[start : start + size], padding=True, return_tensors="pt").to(model.device)
        options = {"top_p": HOW.top_p, "top_k": 0, "temperature": 1.0, "max_new_tokens": HOW.max_new_tokens}
        tokens = model.generate(
            **batch, **options, do_sample=True, num_return_sequences=HOW.samples, pad_token_id=tokenizer.pad_token_id
        )
        tokenizer.batch_decode(tokens)


def main(name: str = "openai-community/gpt2") -> None:
    hardware.keep_freed_memory()
    dtype, lm = hardware.compute_dtype(), load_model(name)
    for_sampling(lm.model, dtype)
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(lm.model.device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    sizes = (2, 5, 10) if lm.model.device.type == "cpu" else (50, 125, 250)
    prompts = sorted((p.text for p in choose(read_prompts("starter")["train"], sizes[-1], seed=0)), key=len)

    jobs: dict[str, Callable[[list[str]], Any]] = {"ours": lambda texts: generate(lm, texts, HOW, seed=0)}
    jobs |= {f"generate, {size} prompts a batch": partial(plain_generate, plain, tokenizer, size) for size in sizes}
    for warm_up in list(jobs.values())[:2]:
        warm_up(prompts[:1])
    rates = {label: round(rate(job, prompts), 2) for label, job in jobs.items()}
    best = max(value for label, value in rates.items() if label != "ours")
    setting = {
        "format": 1,
        "model": name,
        "hardware": hardware.describe(),
        "dtype": str(dtype),
        "torch": torch.__version__,
    }
    print(json.dumps(setting | {"continuations_a_second": rates, "ratio": round(rates["ours"] / best, 2)}, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
