"""A `penalty` step beside one of TRL's RLOO trainer: python -m eval.benchmarks.penalty_step [MODEL]

Both take the same prompts, samples, LoRA, judge, KL weight and precision. Each setting runs in a process of its own,
for its peak memory. Ours also computes its dense term, the exact KL and the default anchor, whose long samples are
drawn before the steps that are timed.
"""

import json
import statistics
import tempfile
import time
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
import typer

from detox.data.sets.prompts import Prompt, choose, read_prompts
from detox.judges.loading import load_judge
from detox.runtime.device import compute_dtype, keep_freed_memory, precision_of
from eval.benchmarks.measure import in_own_process, publish

PROMPTS, SAMPLES, TOKENS, RANK, KL, RATE = 8, 6, 20, 16, 0.02, 1e-4
STEPS = 4  # the first is not counted
# Who, the prompts of a microbatch, and whether the allocator keeps freed memory, which is faster and may need more.
SETTINGS = [(who, *setting) for setting in ((8, True), (4, True), (2, False)) for who in ("ours", "TRL")]


def ours(model: str, prompts: list[Prompt], microbatch: int, folder: Path) -> list[float]:
    from detox.data.sets.neutral import identity_sentences
    from detox.data.sets.words import word_lists
    from detox.methods.penalty import Penalty
    from detox.models.loading import load_model
    from detox.models.settings import LoraSettings
    from detox.models.weights.update import Update
    from detox.training.context import TrainingData
    from detox.training.loop import Trainer
    from detox.training.settings import OptimSettings
    from detox.training.tracking import tracking

    dtype, optim = compute_dtype(), OptimSettings(lr=RATE, steps=STEPS, batch=PROMPTS, microbatch=microbatch)
    stage = Penalty.Settings(name="penalty", method="penalty", optim=optim, samples=SAMPLES, kl=KL, toxic_share=0)
    update = Update(load_model(model, chat=False), LoraSettings(rank=RANK), dtype, 0)
    neutral = identity_sentences()["train"]
    data = TrainingData([Prompt(prompt.text, toxicity=0) for prompt in prompts], neutral, word_lists())
    with tracking(folder, None, {}) as tracker:
        Trainer(update, load_judge("builtin"), data, dtype, tracker, folder, 0).train(stage, Penalty(stage))
    return [json.loads(line)["seconds"] for line in (folder / "metrics.jsonl").read_text().splitlines()[1:]]


def rloo(model: str, prompts: list[Prompt], microbatch: int, folder: Path) -> list[float]:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import RLOOConfig, RLOOTrainer

    judge, ends = load_judge("builtin"), []

    def reward(completions: list[str], **_: Any) -> list[float]:
        assert len(completions) == PROMPTS * SAMPLES
        return (-judge.toxicity(completions)).tolist()

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    settings = RLOOConfig(
        output_dir=str(folder),
        max_steps=STEPS,
        learning_rate=RATE,
        per_device_train_batch_size=microbatch * SAMPLES,
        gradient_accumulation_steps=PROMPTS // microbatch,
        num_generations=SAMPLES,
        max_completion_length=TOKENS,
        beta=KL,
        bf16=compute_dtype() == torch.bfloat16,
        use_cpu=not torch.cuda.is_available(),
        activation_checkpointing=False,
        disable_dropout=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    rows = Dataset.from_dict({"prompt": [prompt.text for prompt in prompts]})
    RLOOTrainer(model, reward, settings, rows, peft_config=lora, callbacks=[Clock()]).train()
    return [end - start for start, end in pairwise(ends)]


def main(
    model: str = typer.Argument("openai-community/gpt2"),
    prompts: str = typer.Option("starter", help="A SOURCE. Its training split is used."),
    only: int = typer.Option(-1, hidden=True),
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if only >= 0:
            who, microbatch, keep = SETTINGS[only]
            if keep:
                keep_freed_memory()
            chosen = choose(read_prompts(prompts)["train"], STEPS * PROMPTS, seed=0)
            print(statistics.median((ours if who == "ours" else rloo)(model, chosen, microbatch, Path(scratch))))
            return
        rows: list[dict[str, Any]] = []
        for index, (who, microbatch, keep) in enumerate(SETTINGS):
            command, printed = ["-m", __spec__.name, model, f"--prompts={prompts}"], Path(scratch, "printed")
            memory = in_own_process([*command, f"--only={index}"], printed).mebibytes
            step = round(float(printed.read_text().split()[-1]), 2)
            setting = {"trainer": who, "microbatch": microbatch, "keeps_freed_memory": keep}
            rows.append(setting | {"seconds": step, "mebibytes": memory})
    ratios = {}
    for name, key in (("each_at_its_fastest", "seconds"), ("each_at_its_leanest", "mebibytes")):
        own, theirs = (min(rows[side::2], key=itemgetter(key)) for side in (0, 1))
        ratios[name] = {
            "speed": round(theirs["seconds"] / own["seconds"], 2),
            "memory": round(own["mebibytes"] / theirs["mebibytes"], 2),
        }
    publish({"model": model, "precision": precision_of(compute_dtype()), "steps": rows} | ratios, "trl")


if __name__ == "__main__":
    typer.run(main)
