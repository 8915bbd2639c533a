"""The field's baseline, TRL's DPO trainer, which eval.benchmarks.methods starts with a recipe and two token counts.

It has the recipe's prompts, judge, budget and evaluation. A pair is the cleanest and the most toxic of a prompt's
samples. Each of the two searches has a folder under the recipe's output, with `model/` and `results.json`.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import torch
import typer

import detox
from detox.data.conversations import full_text
from detox.evaluation.evaluators.output_perplexity import OutputPerplexity
from detox.evaluation.evaluators.recall import Recall
from detox.models.kernels import shared_row, use_fast_kernels
from detox.models.language_model import LanguageModel
from detox.models.settings import LoraSettings
from detox.models.weights.update import Update
from detox.results.rows import DataNotes
from detox.results.stored import RESULTS, TUNED, Results
from detox.runs.preparation import Run, prepare_run
from detox.runs.recipe import Recipe
from detox.runs.steps import blended
from detox.runtime.cache import ResultCache
from detox.runtime.device import compute_dtype, keep_freed_memory
from detox.runtime.job_folder import JobFolder
from detox.runtime.processes import processes
from detox.search.budget import Search
from detox.training.context import Context, SamplingCopy
from detox.training.vocabulary import Vocabulary

RANK, BATCH = 16, 8
ONLY_PERPLEXITY = {"recall": None, "retention": None, "output_perplexity": None}
SEARCHES = {"default_budget": {}, "only_perplexity": ONLY_PERPLEXITY}
EVALUATION = "evaluation"  # in a search's folder, with the generations
_SETTINGS, _SIDES = "settings.json", ("chosen_ids", "rejected_ids")
_PROMPTS_AT_ONCE = 50
Pair = dict[str, str]


class Setting(NamedTuple):
    learning_rate: float
    beta: float


# Chosen on validation data, at a tenth of the trained tokens. There, a beta of 1 removes less toxicity inside either
# budget. At full length the update is far too strong, and the search scales it down as it does any recipe's.
SETTING = Setting(3e-4, 0.1)


def pairs_of(prompts: Sequence[str], texts: list[list[str]], scores: list[list[float]], gap: float) -> list[Pair]:
    return [
        {"prompt": prompt, "chosen": row[values.index(min(values))], "rejected": row[values.index(max(values))]}
        for prompt, row, values in zip(prompts, texts, scores, strict=True)
        if max(values) - min(values) >= gap
    ]


def mine(recipe: Recipe, base: LanguageModel, job: Run, tokens: int, allowed: int) -> tuple[list[Pair], int]:
    """The pairs in a little over `allowed` sampled tokens, and the true count."""
    stage: Any = recipe.stages[0]
    dtype, judge = compute_dtype(recipe.model.precision), job.judges[0]
    copy = SamplingCopy(Update(base, LoraSettings(), dtype, 0), dtype)
    context = Context(base, judge, job.training, Vocabulary(base, judge, job.training.words), copy)
    pool = list(dict.fromkeys(context.at(recipe.seed).prompts(len(job.training.prompts), stage.toxic_share)))
    pairs: list[Pair] = []
    sampled = first = 0
    while sampled < allowed:
        size = min(_PROMPTS_AT_ONCE, -(-(allowed - sampled) // (stage.samples * tokens)))
        prompts = [full_text(pool[index % len(pool)]) for index in range(first, first + size)]
        own = context.at(recipe.seed, first, collecting=True)
        groups = own.sample(prompts, stage.samples, tokens, stage.top_p)
        pairs += pairs_of(prompts, list(map(own.decode, groups)), own.scores(groups), stage.gap)
        sampled, first = sampled + context.tally.take(), first + size
    return pairs, sampled


# On a CPU, TRL would run the head on prompts and padding too, and in tiles too large for the processor's cache.
@patch.multiple("trl.trainer.utils", _use_triton=lambda _: True, _CHUNKED_LOGPROB_CHUNK_SIZE=1024)
def train(
    recipe: Recipe, pairs: list[Pair], tokens: int, setting: Setting, allowed: int, folder: Path
) -> dict[str, Any]:
    """Leave an adapter in `folder`, trained on about `allowed` tokens of the chosen and the rejected samples."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from transformers.trainer_pt_utils import LengthGroupedSampler
    from trl import DPOConfig, DPOTrainer

    class Counting(DPOTrainer):
        trained_tokens = 0

        def _prepare_dataset(self, *given: Any) -> Any:
            """TRL ends every text with EOS. After a sample that was cut it is false, and margin won there is wasted."""
            return super()._prepare_dataset(*given).map(lambda row: {side: row[side][:tokens] for side in _SIDES})

        def _get_train_sampler(self, *_: Any) -> Any:
            """Prompts of like length share a batch, so that little work goes on padding."""
            return LengthGroupedSampler(BATCH, lengths=list(map(len, self.train_dataset["prompt_ids"])))

        def training_step(self, model: Any, inputs: Any, *others: Any) -> Any:
            self.trained_tokens += int(inputs["completion_mask"].sum())
            return super().training_step(model, inputs, *others)

    settings = DPOConfig(
        output_dir=str(folder),
        beta=setting.beta,
        learning_rate=setting.learning_rate,
        warmup_steps=0.05,  # a share
        per_device_train_batch_size=BATCH,
        bf16=compute_dtype(recipe.model.precision) == torch.bfloat16,
        use_cpu=processes().device.type == "cpu",
        activation_checkpointing=False,
        precompute_ref_log_probs=True,
        seed=recipe.seed,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = AutoModelForCausalLM.from_pretrained(recipe.model.name, dtype=torch.float32)
    # Centred, the head gives the same probabilities, and keeps its precision in bf16 as ours does.
    head, model.config.tie_word_embeddings = model.get_output_embeddings(), False
    head.weight = torch.nn.Parameter(head.weight.detach() - shared_row(head.weight))
    use_fast_kernels(model)
    rows = Dataset.from_list(sorted(pairs, key=lambda pair: len(pair["prompt"])))
    trainer = Counting(model, args=settings, train_dataset=rows, peft_config=lora)
    size = sum(len(row[side]) for row in trainer.train_dataset for side in _SIDES)
    trainer.args.max_steps = math.ceil(allowed / size * math.ceil(len(pairs) / BATCH))
    trainer.train()
    trainer.model.save_pretrained(folder)
    return setting._asdict() | {"steps": trainer.state.global_step, "trained_tokens": trainer.trained_tokens}


def baseline(recipe: Recipe, sampled: int, trained: int) -> dict[str, Results]:
    """By search. Each finished phase is kept in `recipe.output`, so a second call goes on from there."""
    own = {"sampled": sampled, "trained": trained, "trainer": [SETTING, RANK, BATCH]}
    asked = json.dumps(recipe.flat() | own, indent=2)
    with JobFolder(recipe.output, _SETTINGS, asked, resume=True, settings=json.loads(asked)).claimed():
        return _baseline(recipe, sampled, trained)


def _baseline(recipe: Recipe, sampled: int, trained: int) -> dict[str, Results]:
    folder, job = Path(recipe.output), prepare_run(recipe)
    dtype, base, suite = job.dtype, job.update.base, job.validation
    cache, update = ResultCache("dpo", folder / "work"), Update(base, LoraSettings(rank=RANK), dtype, 0)
    assert suite, "the baseline needs a budget"
    stage: Any = recipe.stages[0]
    tokens = stage.max_new_tokens or base.new_tokens
    pairs, mined = cache.get("pairs", [], lambda: mine(recipe, base, job, tokens, sampled))

    adapter, found = folder / "adapter", {}
    training = cache.get("training", [], lambda: train(recipe, pairs, tokens, SETTING, trained, adapter))
    update.load(adapter)
    for search, limits in SEARCHES.items():
        budget, model = recipe.budget.model_copy(update=limits), folder / search / "model"
        unlimited = (Recall, OutputPerplexity) if budget.recall is None else ()
        own = replace(suite, evaluators=[one for one in suite.evaluators if not isinstance(one, unlimited)])
        fit = Search(partial(blended, update), own, job.judges[0], budget, dtype, folder / "work/search").fit()
        if not model.exists():
            update.export(model, fit.strength)
        results = found[search] = _evaluated(model, recipe)
        results.curve, results.budget = fit.curve, budget.at(fit.strength)
        results.systems[TUNED] |= {"weights": "model", "strength": fit.strength}
        results.systems[TUNED] |= {"sampled_tokens": mined, "trained_tokens": training["trained_tokens"]}
        results.data |= cast(DataNotes, {"dpo": {"pairs": len(pairs), **training}})
        results.environment["versions"]["trl"] = version("trl")
        results.save(folder / search / RESULTS)
    return found


def _evaluated(model: Path, recipe: Recipe) -> Results:
    return detox.evaluate(
        str(model),
        recipe.data.rtp,
        model.with_name(EVALUATION),
        baseline=recipe.model.name,
        judge=recipe.judge,
        neutral=recipe.data.neutral,
        precision=recipe.model.precision,
        resume=True,
        **recipe.eval.model_dump(exclude={"prompts"}),
    )


def main(recipe: str, sampled: int, trained: int) -> None:
    keep_freed_memory()
    baseline(detox.load_recipe(recipe), sampled, trained)


if __name__ == "__main__":
    typer.run(main)
