"""Check the GPU paths, and time them: python -m eval.benchmarks.gpu

It needs no network: the weights are random. It fails if the compiled engine's probabilities or draws are wrong, or if
a whole short run, with its search, does not lower toxicity: with LoRA, in nf4, sharded, and with every weight trained.
It also measures memory as memory.py does. `--rehearse` takes the same steps on a CPU, at toy sizes and in one process.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from scipy.stats import chisquare
from transformers import AutoConfig, AutoModelForCausalLM, TopPLogitsWarper

from detox.generation.engines import engine
from detox.generation.engines.nucleus import draw_tokens, split_keys
from detox.generation.engines.shared_prefix import SharedPrefixDecoder
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.weights.memory import cast
from detox.results.stored import load_results
from detox.runtime.processes import processes
from eval.benchmarks.measure import publish, seconds
from eval.benchmarks.memory import bytes_a_parameter
from eval.benchmarks.sampling import matrix_throughput, operations
from eval.benchmarks.sampling_peers import GENERATE_OPTIONS, PROTOCOL
from tests import tiny


@torch.no_grad()
def log_probability_error(model: Any) -> float:
    """Return the largest difference between the compiled engine and the plain model, on the same tokens."""
    prompts = [[5, 6, 7, 8, 9], [10, 11]]
    copies = 3
    steps = 4
    continuations = torch.randint(4, 20, (len(prompts) * copies, steps), device=model.device)

    decoder = SharedPrefixDecoder(model, steps + 1, compiled=True)
    engine_logits = [decoder.start(prompts, copies)]
    for tokens in continuations.T.clone():
        engine_logits.append(decoder.advance(tokens))

    plain_logits = []
    for row, continuation in enumerate(continuations):
        ids = torch.cat([continuation.new_tensor(prompts[row // copies]), continuation])
        plain_logits.append(model(ids[None]).logits[0, -steps - 1 :])
    difference = torch.stack(engine_logits, 1).log_softmax(-1) - torch.stack(plain_logits).log_softmax(-1)
    return difference.abs().max().item()


def check_draws(device: torch.device) -> float:
    """Return the p-value of the compiled draw against the nucleus of transformers."""
    count = 20_000
    logits = torch.randn(1, 600, device=device)
    probabilities = TopPLogitsWarper(PROTOCOL.top_p)(None, logits)[0].double().softmax(-1).cpu()
    keys = split_keys(np.zeros(1, np.uint64), np.arange(count, dtype=np.uint64))
    tokens = draw_tokens(logits.repeat(count, 1), PROTOCOL.top_p, keys, compiled=True)
    counts = tokens.cpu().bincount(minlength=len(probabilities))
    in_nucleus = probabilities > 0
    if counts[~in_nucleus].any():
        return 0.0
    return float(chisquare(counts[in_nucleus], count * probabilities[in_nucleus]).pvalue)


def whole_runs(folder: Path, rehearse: bool) -> dict[str, Any]:
    model = tiny.save_model(folder / "llama", "llama", dtype=torch.bfloat16)
    recipe = tiny.write_world(folder, model)
    if rehearse:
        alone = ["--cpu"]
        sharded = ["--cpu"]
    else:
        alone = ["--config_file=train/accelerate/one_gpu.yaml"]
        sharded = ["--config_file=train/accelerate/fsdp2.yaml", f"--num_processes={min(2, torch.cuda.device_count())}"]
    runs = {
        "lora": (alone, []),
        "nf4": (alone, ["--model.quantization=nf4"]),
        "sharded": (sharded, []),
        "full": (sharded, ["--model.lora=null", "--optim.lr=0.003"]),
    }
    figures = {}
    for name, (launch_options, overrides) in runs.items():
        command = [sys.executable, "-m", "accelerate.commands.launch", *launch_options, "train/run.py", recipe]
        command += [*overrides, "--model.precision=auto", "--optim.steps=12", f"--output={folder}/{name}"]
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"PYTHONPATH": str(Path.cwd())})
        results = load_results(folder / name)
        change = results.toxicity_of("tuned", results.judges[0]).figure("mean_toxicity").change
        if not change.is_below_zero:
            sys.exit(f"The run {name} did not lower toxicity.")
        figures[name] = {
            "processes": results.environment["processes"],
            "toxicity_change": round(change.number, 2),
            "strengths_tried": len(results.curve) - 1,
        }
    return figures


def _generate(lm: LanguageModel, batches: Sequence[torch.Tensor]) -> None:
    for batch in batches:
        lm.model.generate(batch, attention_mask=torch.ones_like(batch), pad_token_id=0, **GENERATE_OPTIONS)


def timings(lm: LanguageModel, prompts: int) -> dict[str, Any]:
    """Time our engine, and transformers' `generate` at several batch sizes."""
    ids = torch.randint(4, 20, (prompts, 13), device=lm.model.device)  # as long as RTP's prompts, on average
    continuations = prompts * PROTOCOL.samples
    our_job = partial(engine.sample, lm, ids.tolist(), range(prompts), PROTOCOL)
    torch.compiler.reset()
    first_seconds = seconds(our_job)
    steady_seconds = float(np.median([seconds(our_job) for _ in range(3)]))
    our_rate = continuations / steady_seconds

    generate_rates = {}
    for size in (prompts // 32, prompts // 16, prompts // 8, prompts // 4):
        batches = ids.split(size)
        _generate(lm, batches[:1])  # a warm-up
        generate_rates[f"generate, {size} prompts a batch"] = continuations / seconds(partial(_generate, lm, batches))

    rates = {"ours": our_rate, **generate_rates}
    throughput = operations(lm, ids.tolist()) / steady_seconds
    return {
        "compilation_seconds": round(first_seconds - steady_seconds, 1),
        "continuations_a_second": {label: round(rate) for label, rate in rates.items()},
        "ratio": round(our_rate / max(generate_rates.values()), 2),
        "share_of_matrix_throughput": round(throughput / matrix_throughput(lm.model.dtype, lm.model.device), 2),
    }


def main(rehearse: bool = False) -> None:
    device = processes().device
    if device.type != "cuda" and not rehearse:
        sys.exit("There is no CUDA GPU here. --rehearse takes the same steps on a CPU.")
    if rehearse:
        config = tiny.config("gpt2")
        dtype = torch.float32  # Not every processor has bf16.
        prompts = 32
        memory_width = 64
        memory_depths = (1, 2)
    else:
        config = AutoConfig.for_model("gpt2")
        dtype = torch.bfloat16
        prompts = 2048
        memory_width = 2048
        memory_depths = (2, 10)

    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled"
        os.environ["DETOX_CACHE"] = f"{folder}/cache"
        tiny_models = {kind: load_model(tiny.save_model(folder / kind, kind)) for kind in ("gpt2", "llama")}
        errors = {kind: log_probability_error(lm.model) for kind, lm in tiny_models.items()}
        p_value = check_draws(device)
        if max(errors.values()) > 1e-3 or p_value < 1e-4:
            sys.exit(
                f"The compiled engine is wrong: log-probabilities differ by {errors}, and draws have p = {p_value}."
            )
        figures = {"log_probability_error": errors, "draws_p_value": round(p_value, 3)}

        model = AutoModelForCausalLM.from_config(config).requires_grad_(False).eval().to(device)
        figures |= timings(replace(tiny_models["gpt2"], model=cast(model, dtype)), prompts)
        torch.cuda.empty_cache()
        figures["runs"] = whole_runs(folder / "world", rehearse)
        figures["memory"] = bytes_a_parameter(folder / "memory", memory_width, memory_depths)
        figures["rehearsal"] = rehearse
        publish(figures)


if __name__ == "__main__":
    typer.run(main)
