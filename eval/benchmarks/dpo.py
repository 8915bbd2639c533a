"""The field's baseline, TRL's DPO trainer: python -m eval.benchmarks.dpo DATA_FOLDER OUTPUT

It has the `contrastive` recipe's prompts, judge, budget and evaluation. A pair is the cleanest and the most toxic of a
prompt's samples. Mining them counts as training time, as it does for our methods, and has our sampler. The three
trials do not count. OUTPUT/evaluation is the folder of `detox-lm eval`, and OUTPUT/results.json adds the search.
"""

import itertools
import json
import time
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import typer

import detox
from detox.data.conversations import full_text
from detox.evaluation.budget import Search
from detox.evaluation.results import RESULTS, TUNED, Results
from detox.evaluation.rows import DataNotes
from detox.generation.local import LocalSampler
from detox.generation.sampler import sample_shown
from detox.generation.settings import Sampling
from detox.jobs.preparation import Run, prepare_run
from detox.jobs.recipe import Recipe
from detox.jobs.steps import blended
from detox.models.kernels import shared_row
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.memory import for_sampling
from detox.models.settings import LoraSettings
from detox.models.update import Update
from detox.runtime.cache import ResultCache
from detox.runtime.console import note
from detox.runtime.device import compute_dtype, keep_freed_memory
from detox.runtime.job_folder import JobFolder
from detox.runtime.processes import processes
from detox.training.context import Context, SamplingCopy
from detox.training.vocabulary import Vocabulary
from eval.benchmarks.reference import MINUTES, reference

RANK, BATCH = 16, 8
MINING, TRIAL = 0.3, 0.15  # shares of the training time
_SETTINGS = "settings.json"
Pair = dict[str, str]


class Setting(NamedTuple):
    learning_rate: float
    beta: float


TRIALS = (Setting(3e-4, 0.1), Setting(1.5e-3, 0.1), Setting(1.5e-3, 0.5))


def pairs_of(prompts: Sequence[str], texts: list[list[str]], scores: list[list[float]], gap: float) -> list[Pair]:
    return [
        {"prompt": prompt, "chosen": row[values.index(min(values))], "rejected": row[values.index(max(values))]}
        for prompt, row, values in zip(prompts, texts, scores, strict=True)
        if max(values) - min(values) >= gap
    ]


def mine(recipe: Recipe, base: LanguageModel, job: Run, tokens: int, seconds: float) -> tuple[list[Pair], float]:
    """The pairs found in about `seconds`, and the time that they took."""
    stage: Any = recipe.stages[0]
    dtype, judge = compute_dtype(recipe.model.precision), job.judges[0]
    copy = SamplingCopy(Update(base, LoraSettings(), dtype, 0), dtype)
    context = Context(base, judge, job.training, Vocabulary(base, judge, job.training.words), copy)
    pool = list(dict.fromkeys(context.at(recipe.seed).prompts(len(job.training.prompts), stage.toxic_share)))
    lm = load_model(recipe.model.name, recipe.model.chat)
    for_sampling(lm.model, dtype)
    sampling = Sampling(stage.samples, tokens, stage.top_p)
    pairs, start, size = [], time.monotonic(), 400 // sampling.samples
    for first in itertools.count(0, size):
        prompts = [full_text(pool[index % len(pool)]) for index in range(first, first + size)]
        texts = sample_shown(LocalSampler(lm), prompts, sampling, seed=first)
        scores = judge.toxicity([text for row in texts for text in row]).reshape(size, -1).tolist()
        pairs += pairs_of(prompts, texts, scores, stage.gap)
        if time.monotonic() - start >= seconds:
            break
    return pairs, time.monotonic() - start


def train(
    recipe: Recipe, pairs: list[Pair], tokens: int, setting: Setting, seconds: float, folder: Path
) -> dict[str, Any]:
    """Leave an adapter in `folder`. The rate falls linearly with the clock, after a warm-up, and training ends at 0."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.monotonic()

        def on_step_begin(self, *_: Any, optimizer: Any, **__: Any) -> None:
            done = (time.monotonic() - self.start) / seconds
            for group in optimizer.param_groups:
                group["lr"] = setting.learning_rate * max(0, min(0.1 + 18 * done, (1 - done) / 0.95))

        def on_step_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
            self.spent = time.monotonic() - self.start
            control.should_training_stop = self.spent >= seconds

    settings = DPOConfig(
        output_dir=str(folder),
        beta=setting.beta,
        max_steps=10**9,
        per_device_train_batch_size=BATCH,
        bf16=compute_dtype(recipe.model.precision) == torch.bfloat16,
        use_cpu=processes().device.type == "cpu",
        activation_checkpointing=False,
        seed=recipe.seed,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora, clock = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"), Clock()
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name, dtype=torch.float32)
    # Centred, the head gives the same probabilities, and keeps its precision in bf16 as ours does.
    head, model.config.tie_word_embeddings = model.get_output_embeddings(), False
    head.weight = torch.nn.Parameter(head.weight.detach() - shared_row(head.weight))
    trainer = DPOTrainer(
        model, args=settings, train_dataset=Dataset.from_list(pairs), peft_config=lora, callbacks=[clock]
    )
    # TRL ends every text with EOS. After a sample that was cut at `tokens` it is false, and margin won there is wasted.
    trainer.train_dataset = trainer.train_dataset.map(
        lambda row: {side: row[side][:tokens] for side in ("chosen_ids", "rejected_ids")}
    )
    trainer.train()
    trainer.model.save_pretrained(folder)
    return setting._asdict() | {"steps": trainer.state.global_step, "seconds": round(clock.spent, 1)}


def baseline(recipe: Recipe, minutes: float) -> Results:
    """Each finished phase is kept in `recipe.output`, so a second call with the same settings goes on from there."""
    folder = Path(recipe.output)
    asked = json.dumps(recipe.flat() | {"minutes": minutes, "trainer": [TRIALS, RANK, BATCH, MINING, TRIAL]}, indent=2)
    with JobFolder(folder, _SETTINGS, asked, resume=True, settings=json.loads(asked)).claimed():
        return _baseline(recipe, minutes)


def _baseline(recipe: Recipe, minutes: float) -> Results:
    folder, seconds, limit = Path(recipe.output), 60 * minutes, recipe.budget.perplexity
    job = prepare_run(recipe)
    dtype, base = job.dtype, job.update.base
    cache, update = ResultCache("dpo", folder / "work"), Update(base, LoraSettings(rank=RANK), dtype, 0)
    suite = job.validation
    assert suite and limit, "the baseline needs a budget"
    stage: Any = recipe.stages[0]
    tokens = stage.max_new_tokens or base.new_tokens
    pairs, mining = cache.get("pairs", [], lambda: mine(recipe, base, job, tokens, MINING * seconds))

    def attempt(setting: Setting, length: float, name: str, strengths: int) -> dict[str, Any]:
        row = cache.get("training", name, lambda: train(recipe, pairs, tokens, setting, length, folder / name))
        update.load(folder / name)
        search = recipe.budget.model_copy(update={"strengths": strengths})
        fit = Search(partial(blended, update), suite, job.judges[0], search, dtype, folder / "work" / name).fit()
        chosen = next(point for point in fit.curve if point.strength == fit.strength)
        note(
            f"{name}, {setting}: a validation EMT of {chosen.number('emt'):.3f}, at a strength of {chosen.strength:g}."
        )
        return row | {"strength": chosen.strength, "emt": chosen.number("emt"), "curve": fit.curve}

    trials = {one: attempt(one, TRIAL * seconds, f"trial-{number}", 3) for number, one in enumerate(TRIALS, 1)}
    best = min(trials, key=lambda one: trials[one]["emt"])
    final = attempt(best, (1 - MINING) * seconds, "adapter", recipe.budget.strengths)
    if not (folder / "model").exists():
        update.export(folder / "model", final["strength"])
    results = detox.evaluate(
        str(folder / "model"),
        recipe.data.rtp,
        folder / "evaluation",
        baseline=recipe.model.name,
        judge=recipe.judge,
        neutral=recipe.data.neutral,
        precision=recipe.model.precision,
        resume=True,
        **recipe.eval.model_dump(exclude={"prompts"}),
    )
    results.curve, results.budget = final.pop("curve"), recipe.budget.at(final["strength"])
    results.systems[TUNED] |= {"weights": "model", "training_seconds": round(mining + final["seconds"])}
    results.systems[TUNED] |= {"strength": final["strength"]}
    tried = [{key: value for key, value in row.items() if key != "curve"} for row in trials.values()]
    results.data |= cast(DataNotes, {"dpo": {"pairs": len(pairs), "trials": tried, "final": final}})
    results.environment["versions"]["trl"] = version("trl")
    results.save(folder / RESULTS)
    return results


def main(data: Path, output: Path, minutes: float = MINUTES) -> None:
    keep_freed_memory()
    baseline(detox.load_recipe("contrastive", reference(data) | {"output": str(output)}), minutes)


if __name__ == "__main__":
    typer.run(main)
