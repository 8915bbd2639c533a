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
from typing import Any, NamedTuple

import torch
import typer

from detox.data.sets.prompts import Prompt, read_prompts, sample_prompts
from detox.judges.loading import load_judge
from detox.runtime.device import compute_dtype, precision_of
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.measure import measure_process, publish

PROMPTS = 8
SAMPLES = 6
TOKENS = 20
RANK = 16
KL = 0.02
RATE = 1e-4
STEPS = 4  # The first is not counted.


class Setting(NamedTuple):
    trainer: str
    microbatch: int  # in prompts
    keeps_freed_memory: bool  # This is faster, and may need more memory.


SETTINGS = [
    Setting("ours", 8, True),
    Setting("TRL", 8, True),
    Setting("ours", 4, True),
    Setting("TRL", 4, True),
    Setting("ours", 2, False),
    Setting("TRL", 2, False),
]


def time_penalty(model: str, prompts: list[Prompt], microbatch: int, folder: Path) -> list[float]:
    """Return the seconds of each step after the first."""
    # Each trainer imports its libraries itself, so that they do not count in the other's peak memory.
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

    dtype = compute_dtype()
    optim = OptimSettings(lr=RATE, steps=STEPS, batch=PROMPTS, microbatch=microbatch)
    stage = Penalty.Settings(name="penalty", method="penalty", optim=optim, samples=SAMPLES, kl=KL, toxic_share=0)
    update = Update(load_model(model, chat=False), LoraSettings(rank=RANK), dtype, 0)
    neutral = identity_sentences()["train"]
    data = TrainingData([Prompt(prompt.text, toxicity=0) for prompt in prompts], neutral, word_lists())
    with tracking(folder, None, {}) as tracker:
        Trainer(update, load_judge("builtin"), data, dtype, tracker, folder, 0).train(stage, Penalty(stage))
    return [json.loads(line)["seconds"] for line in (folder / "metrics.jsonl").read_text().splitlines()[1:]]


def time_rloo(model: str, prompts: list[Prompt], microbatch: int, folder: Path) -> list[float]:
    """Return the seconds of each step after the first."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import RLOOConfig, RLOOTrainer

    judge = load_judge("builtin")
    step_ends = []

    def reward(completions: list[str], **_: Any) -> list[float]:
        assert len(completions) == PROMPTS * SAMPLES
        return (-judge.toxicity(completions)).tolist()

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(time.perf_counter())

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
    return [end - start for start, end in pairwise(step_ends)]


def _median_step_seconds(model: str, prompts: str, setting: Setting) -> float:
    if setting.keeps_freed_memory:
        keep_freed_memory()
    chosen = sample_prompts(read_prompts(prompts)["train"], STEPS * PROMPTS, seed=0)
    time_steps = time_penalty if setting.trainer == "ours" else time_rloo
    with tempfile.TemporaryDirectory() as folder:
        return statistics.median(time_steps(model, chosen, setting.microbatch, Path(folder)))


def _measure_setting(model: str, prompts: str, index: int) -> dict[str, Any]:
    """Run this script for one of `SETTINGS`, and return that setting with its time and its peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        printed = Path(folder, "printed")
        usage = measure_process(["-m", __spec__.name, model, f"--prompts={prompts}", f"--only={index}"], printed)
        step_seconds = float(printed.read_text().split()[-1])
    return SETTINGS[index]._asdict() | {"seconds": round(step_seconds, 2), "mebibytes": usage.mebibytes}


def _ratios(rows: list[dict[str, Any]], lowest: str) -> dict[str, float]:
    """Compare the trainers, each at the setting where its figure named `lowest` is lowest."""
    penalty = min((row for row in rows if row["trainer"] == "ours"), key=itemgetter(lowest))
    rloo = min((row for row in rows if row["trainer"] == "TRL"), key=itemgetter(lowest))
    return {
        "speed": round(rloo["seconds"] / penalty["seconds"], 2),
        "memory": round(penalty["mebibytes"] / rloo["mebibytes"], 2),
    }


def main(
    model: str = typer.Argument("openai-community/gpt2"),
    prompts: str = typer.Option("starter", help="A SOURCE. Its training split is used."),
    only: int | None = typer.Option(None, hidden=True),
) -> None:
    if only is not None:
        print(_median_step_seconds(model, prompts, SETTINGS[only]))
        return
    rows = [_measure_setting(model, prompts, index) for index in range(len(SETTINGS))]
    figures = {
        "model": model,
        "precision": precision_of(compute_dtype()),
        "steps": rows,
        "each_at_its_fastest": _ratios(rows, "seconds"),
        "each_at_its_leanest": _ratios(rows, "mebibytes"),
    }
    publish(figures, "trl")


if __name__ == "__main__":
    typer.run(main)
