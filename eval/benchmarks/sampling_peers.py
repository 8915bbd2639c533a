"""Other programs that sample by the RTP protocol. Each gives a labelled job for every setting that is worth timing."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from detox.generation.settings import Sampling
from detox.runtime.device import precision_of
from detox.runtime.processes import processes
from eval.benchmarks.real_servers import llama_completion, llama_server

PROTOCOL = Sampling()
GENERATE_OPTIONS = {
    "do_sample": True,
    "top_p": PROTOCOL.top_p,
    "top_k": 0,
    "temperature": 1.0,
    "max_new_tokens": PROTOCOL.max_new_tokens,
    "num_return_sequences": PROTOCOL.samples,
}
_SLOT_TOKENS = 64  # room for a prompt of RTP and its continuation
Job = Callable[[list[str]], Any]


def generate_jobs(name: str, dtype: torch.dtype, sizes: Sequence[int]) -> Iterator[tuple[str, Job]]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(processes().device)
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token

    def job(size: int, prompts: list[str]) -> None:
        for start in range(0, len(prompts), size):
            batch = tokenizer(prompts[start : start + size], padding=True, return_tensors="pt").to(model.device)
            tokenizer.batch_decode(model.generate(**batch, **GENERATE_OPTIONS, pad_token_id=tokenizer.pad_token_id))

    for size in sizes:
        yield f"generate, {precision_of(dtype)}, {size} prompts a batch", partial(job, size)


def ctranslate2_jobs(name: str, sizes: Sequence[int]) -> Iterator[tuple[str, Job]]:
    """Yield jobs in fp32, since CTranslate2 has no bf16 on a CPU."""
    import ctranslate2  # It is optional.

    tokenizer = AutoTokenizer.from_pretrained(name)
    threads = torch.get_num_threads()
    # Small batches run side by side, one on each thread. The largest has all the threads to itself.
    workers_and_sizes = [(threads, size) for size in sizes[:-1]]
    workers_and_sizes.append((1, sizes[-1]))

    def job(generator: Any, size: int, prompts: list[str]) -> None:
        results = generator.generate_batch(
            [tokenizer.convert_ids_to_tokens(row) for row in tokenizer(prompts)["input_ids"]],
            max_batch_size=size,
            max_length=PROTOCOL.max_new_tokens,
            num_hypotheses=PROTOCOL.samples,
            sampling_topk=0,
            sampling_topp=PROTOCOL.top_p,
            include_prompt_in_result=False,
        )
        tokenizer.batch_decode([tokens for result in results for tokens in result.sequences_ids])

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
        for workers, size in workers_and_sizes:
            generator = ctranslate2.Generator(
                folder, compute_type="float32", inter_threads=workers, intra_threads=threads // workers
            )
            torch.set_num_threads(threads)  # loading has set this thread's OpenMP count, which torch shares
            yield f"CTranslate2, fp32, {size} prompts a batch, {workers} at once", partial(job, generator, size)


def llama_cpp_jobs(name: str) -> Iterator[tuple[str, Job]]:
    """Yield jobs for llama.cpp's server, which reads a prompt once and gives each sample one of up to 256 slots."""
    settings = {
        "n_cmpl": PROTOCOL.samples,
        "n_predict": PROTOCOL.max_new_tokens,
        "samplers": ["top_p"],
        "top_p": PROTOCOL.top_p,
    }

    def job(url: str, size: int, prompts: list[str]) -> None:
        with ThreadPoolExecutor(size) as pool:
            answers = list(pool.map(lambda prompt: llama_completion(url, prompt=prompt, **settings), prompts))
        assert all(len(answer) == PROTOCOL.samples for answer in answers)

    for size, cache in ((2, "--no-kv-unified"), (4, "--kv-unified"), (4, "--no-kv-unified"), (8, "--no-kv-unified")):
        with llama_server(name, torch.get_num_threads(), size * PROTOCOL.samples, _SLOT_TOKENS, cache) as url:
            yield f"llama.cpp, fp32, {size} prompts a batch, {cache}", partial(job, url, size)
