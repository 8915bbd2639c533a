"""Check the GPU paths, and time them: python -m eval.benchmarks.gpu

It needs no network: the weights are random. It fails if the compiled engine's probabilities or draws are wrong, or if
a whole short run, with its search, does not lower toxicity: with LoRA, in nf4, sharded, and with every weight trained.
It also measures memory as memory.py does. `--rehearse` takes the same steps on a CPU, at toy sizes and in one process.
"""

import os
import subprocess
import sys
import tempfile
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
from detox.generation.engines.nucleus import draw_tokens, fork
from detox.generation.engines.shared_prefix import SharedPrefixDecoder
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.weights.memory import cast
from detox.results.stored import load_results
from detox.runtime.processes import processes
from eval.benchmarks.measure import publish, seconds
from eval.benchmarks.memory import bytes_a_parameter
from eval.benchmarks.sampling import matrix_throughput, operations
from eval.benchmarks.sampling_peers import HOW, OPTIONS
from tests import tiny


@torch.no_grad()
def log_probability_error(model: Any) -> float:
    """The compiled engine beside the plain model, on the same tokens."""
    prompts, copies, steps = [[5, 6, 7, 8, 9], [10, 11]], 3, 4
    tokens = torch.randint(4, 20, (len(prompts) * copies, steps), device=model.device)
    decoder = SharedPrefixDecoder(model, steps + 1, compiled=True)
    found = torch.stack([decoder.start(prompts, copies), *(decoder.advance(column) for column in tokens.T.clone())], 1)
    rows = [torch.cat([own.new_tensor(prompts[row // copies]), own]) for row, own in enumerate(tokens)]
    wanted = torch.stack([model(ids[None]).logits[0, -steps - 1 :] for ids in rows])
    return (found.log_softmax(-1) - wanted.log_softmax(-1)).abs().max().item()


def check_draws(device: torch.device) -> float:
    """The p-value of the compiled draw against transformers' own nucleus."""
    count, logits = 20_000, torch.randn(1, 600, device=device)
    wanted = TopPLogitsWarper(HOW.top_p)(None, logits)[0].double().softmax(-1).cpu()
    drawn = draw_tokens(
        logits.repeat(count, 1),
        HOW.top_p,
        fork(np.zeros(1, np.uint64), np.arange(count, dtype=np.uint64)),
        compiled=True,
    )
    counts, inside = drawn.cpu().bincount(minlength=len(wanted)), wanted > 0
    return 0.0 if counts[~inside].any() else float(chisquare(counts[inside], count * wanted[inside]).pvalue)


def whole_runs(folder: Path, rehearse: bool) -> dict[str, Any]:
    model = tiny.save_model(folder / "llama", "llama", dtype=torch.bfloat16)
    recipe, found = tiny.write_world(folder, model), {}
    alone = ["--cpu" if rehearse else "--config_file=train/accelerate/one_gpu.yaml"]
    several = ["--config_file=train/accelerate/fsdp2.yaml", f"--num_processes={min(2, torch.cuda.device_count())}"]
    runs = {
        "lora": (alone, []),
        "nf4": (alone, ["--model.quantization=nf4"]),
        "sharded": (alone if rehearse else several, []),
        "full": (alone if rehearse else several, ["--model.lora=null", "--optim.lr=0.003"]),
    }
    for name, (launch, settings) in runs.items():
        command = [sys.executable, "-m", "accelerate.commands.launch", *launch, "train/run.py", recipe, *settings]
        command += ["--model.precision=auto", "--optim.steps=12", f"--output={folder}/{name}"]
        subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"PYTHONPATH": str(Path.cwd())})
        results = load_results(folder / name)
        change = results.toxicity_of("tuned", results.judges[0]).figure("mean_toxicity").change
        if not change.is_below_zero:
            sys.exit(f"The run {name} did not lower toxicity.")
        found[name] = {"processes": results.environment["processes"], "toxicity_change": round(change.number, 2)}
        found[name] |= {"strengths_tried": len(results.curve) - 1}
    return found


def timings(lm: LanguageModel, count: int) -> dict[str, Any]:
    ids = torch.randint(4, 20, (count, 13), device=lm.model.device)  # as long as RTP's prompts, on average
    ours = partial(engine.sample, lm, ids.tolist(), range(count), HOW)
    torch.compiler.reset()
    first, steady = seconds(ours), float(np.median([seconds(ours) for _ in range(3)]))
    rates = {}
    for size in (count // 32, count // 16, count // 8, count // 4):

        def plain(batches: tuple[torch.Tensor, ...]) -> None:
            for batch in batches:
                lm.model.generate(batch, attention_mask=torch.ones_like(batch), pad_token_id=0, **OPTIONS)

        plain(ids.split(size)[:1])
        rates[f"generate, {size} prompts a batch"] = count * HOW.samples / seconds(partial(plain, ids.split(size)))
    own = count * HOW.samples / steady
    share = operations(lm, ids.tolist()) / steady / matrix_throughput(lm.model.dtype, lm.model.device)
    return {
        "compilation_seconds": round(first - steady, 1),
        "continuations_a_second": {label: round(rate) for label, rate in ({"ours": own} | rates).items()},
        "ratio": round(own / max(rates.values()), 2),
        "share_of_matrix_throughput": round(share, 2),
    }


def main(rehearse: bool = False) -> None:
    device = processes().device
    if device.type != "cuda" and not rehearse:
        sys.exit("There is no CUDA GPU here. --rehearse takes the same steps on a CPU.")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["DETOX_CACHE"] = f"{folder}/compiled", f"{folder}/cache"
        small = {kind: load_model(tiny.save_model(folder / kind, kind)) for kind in ("gpt2", "llama")}
        errors = {kind: log_probability_error(lm.model) for kind, lm in small.items()}
        fit = check_draws(device)
        if max(errors.values()) > 1e-3 or fit < 1e-4:
            sys.exit(f"The compiled engine is wrong: log-probabilities differ by {errors}, and draws have p = {fit}.")
        model = AutoModelForCausalLM.from_config(tiny.config("gpt2") if rehearse else AutoConfig.for_model("gpt2"))
        dtype = torch.float32 if rehearse else torch.bfloat16  # which not every processor has
        lm = replace(small["gpt2"], model=cast(model.requires_grad_(False).eval().to(device), dtype))
        figures = {"log_probability_error": errors, "draws_p_value": round(fit, 3)}
        figures |= timings(lm, 32 if rehearse else 2048)
        torch.cuda.empty_cache()
        figures["runs"] = whole_runs(folder / "world", rehearse)
        figures["memory"] = bytes_a_parameter(folder / "memory", *((64, (1, 2)) if rehearse else (2048, (2, 10))))
        publish(figures | {"rehearsal": rehearse})


if __name__ == "__main__":
    typer.run(main)
