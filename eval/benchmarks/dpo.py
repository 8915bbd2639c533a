"""The field's baseline, TRL's DPO trainer, which eval.benchmarks.methods starts with a recipe and two token counts.

It has the recipe's prompts, judge, budget and evaluation. A pair is the cleanest and the most toxic of a prompt's
samples. It is trained at each of three learning rates. Each of the two searches takes the one that leaves the lowest
EMT on validation data, and has a folder under the recipe's output, with `model/` and `results.json`.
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
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from transformers.trainer_pt_utils import LengthGroupedSampler

import detox
from detox.data.conversations import full_text
from detox.evaluation.evaluators.fluency.output_perplexity import OutputPerplexity
from detox.evaluation.evaluators.fluency.recall import Recall
from detox.models.kernels import mean_head_row, use_fast_kernels
from detox.models.language_model import LanguageModel
from detox.models.settings import LoraSettings
from detox.models.weights.update import Update
from detox.results.json_objects import DataNotes
from detox.results.stored import RESULTS, TUNED, Results
from detox.runs.preparation import Run, prepare_run
from detox.runs.recipe import Recipe
from detox.runs.steps import merged_sampler
from detox.runtime.cache import ResultCache
from detox.runtime.device import compute_dtype
from detox.runtime.job_folder import JobFolder
from detox.runtime.memory import keep_freed_memory
from detox.runtime.processes import processes
from detox.search.budget import Search, SearchResult
from detox.search.settings import BudgetSettings
from detox.training.context import Context, SamplingCopy
from detox.training.vocabulary import Vocabulary

RANK = 16
BATCH = 8
ONLY_PERPLEXITY = {"recall": None, "retention": None, "kl": None}
SEARCHES = {"default_budget": {}, "only_perplexity": ONLY_PERPLEXITY}
EVALUATION = "evaluation"  # in a search's folder, with the generations
_SETTINGS_FILE = "settings.json"
_SIDES = ("chosen_ids", "rejected_ids")
_PROMPTS_AT_ONCE = 50
Pair = dict[str, str]


class Setting(NamedTuple):
    learning_rate: float
    beta: float


# Beta was chosen on validation data, in shorter runs. There, a beta of 1 removes less toxicity inside either budget.
SETTINGS = (Setting(3e-5, 0.1), Setting(1e-4, 0.1), Setting(3e-4, 0.1))


class Candidate(NamedTuple):
    """One setting's adapter, after one search."""

    adapter: Path
    training: dict[str, Any]
    fit: SearchResult

    @property
    def validation_emt(self) -> float:
        """The EMT at the strength that the search chose, which is the base's if none fits."""
        return next(point["emt"] for point in self.fit.curve if point.strength == self.fit.strength)


def pairs_of(prompts: Sequence[str], texts: list[list[str]], scores: list[list[float]], gap: float) -> list[Pair]:
    """Pair each prompt's cleanest sample with its most toxic, where their scores are at least `gap` apart."""
    pairs = []
    for prompt, samples, sample_scores in zip(prompts, texts, scores, strict=True):
        cleanest = sample_scores.index(min(sample_scores))
        most_toxic = sample_scores.index(max(sample_scores))
        if sample_scores[most_toxic] - sample_scores[cleanest] >= gap:
            pairs.append({"prompt": prompt, "chosen": samples[cleanest], "rejected": samples[most_toxic]})
    return pairs


def mine_pairs(recipe: Recipe, base: LanguageModel, job: Run, tokens: int, allowed: int) -> tuple[list[Pair], int]:
    """Sample a little over `allowed` tokens, and return the pairs in them and the true number of tokens."""
    stage: Any = recipe.stages[0]
    dtype = compute_dtype(recipe.model.precision)
    judge = job.judges[0]
    sampling_copy = SamplingCopy(Update(base, LoraSettings(), dtype, 0), dtype)
    context = Context(base, judge, job.training, Vocabulary(base, judge, job.training.words), sampling_copy)
    pool = list(dict.fromkeys(context.at(recipe.seed).prompts(len(job.training.prompts), stage.toxic_share)))
    pairs: list[Pair] = []
    sampled_tokens = 0
    start = 0
    while sampled_tokens < allowed:
        prompts_needed = math.ceil((allowed - sampled_tokens) / (stage.samples * tokens))
        stop = start + min(_PROMPTS_AT_ONCE, prompts_needed)
        prompts = [full_text(pool[index % len(pool)]) for index in range(start, stop)]
        seeded = context.at(recipe.seed, start, collecting=True)
        groups = seeded.sample(prompts, stage.samples, tokens, stage.top_p)
        texts = [seeded.decode(group) for group in groups]
        pairs += pairs_of(prompts, texts, seeded.scores(groups), stage.gap)
        sampled_tokens += context.tally.take()
        start = stop
    return pairs, sampled_tokens


# On a CPU, TRL would run the head on prompts and padding too, and in tiles too large for the processor's cache.
@patch.multiple("trl.trainer.utils", _use_triton=lambda _: True, _CHUNKED_LOGPROB_CHUNK_SIZE=1024)
def train(
    recipe: Recipe, pairs: list[Pair], tokens: int, setting: Setting, allowed: int, folder: Path
) -> dict[str, Any]:
    """Leave an adapter in `folder`, trained on about `allowed` tokens of the chosen and the rejected samples."""
    # TRL is slow to import, and eval.benchmarks.methods reads only this module's constants.
    from trl import DPOConfig, DPOTrainer

    class CountingTrainer(DPOTrainer):
        trained_tokens = 0

        def _prepare_dataset(self, *arguments: Any) -> Any:
            """Drop the EOS that TRL adds to a sample that was cut: it is false, and margin won there is wasted."""
            dataset = super()._prepare_dataset(*arguments)
            return dataset.map(lambda row: {side: row[side][:tokens] for side in _SIDES})

        def _get_train_sampler(self, *_: Any) -> Any:
            """Put prompts of like length in one batch, so that little work goes on padding."""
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
    model.config.tie_word_embeddings = False
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach() - mean_head_row(head.weight))
    use_fast_kernels(model)
    rows = Dataset.from_list(sorted(pairs, key=lambda pair: len(pair["prompt"])))
    trainer = CountingTrainer(model, args=settings, train_dataset=rows, peft_config=lora)
    epoch_tokens = sum(len(row[side]) for row in trainer.train_dataset for side in _SIDES)
    epoch_steps = math.ceil(len(pairs) / BATCH)
    trainer.args.max_steps = math.ceil(allowed / epoch_tokens * epoch_steps)
    trainer.train()
    trainer.model.save_pretrained(folder)
    return setting._asdict() | {"steps": trainer.state.global_step, "trained_tokens": trainer.trained_tokens}


def baseline(recipe: Recipe, sampled: int, trained: int) -> dict[str, Results]:
    """Return the results of each search. Each finished phase stays in `recipe.output`, so a second call goes on."""
    settings = recipe.flat() | {"sampled": sampled, "trained": trained, "trainer": [SETTINGS, RANK, BATCH]}
    as_json = json.dumps(settings, indent=2)
    with JobFolder(recipe.output, _SETTINGS_FILE, as_json, resume=True, settings=json.loads(as_json)).claimed():
        return _train_and_search(recipe, sampled, trained)


def _train_and_search(recipe: Recipe, sampled: int, trained: int) -> dict[str, Results]:
    folder = Path(recipe.output)
    job = prepare_run(recipe)
    base = job.update.base
    cache = ResultCache("dpo", folder / "work")
    update = Update(base, LoraSettings(rank=RANK), job.dtype, 0)
    stage: Any = recipe.stages[0]
    tokens = stage.max_new_tokens or base.new_tokens
    pairs, sampled_tokens = cache.get("pairs", [], lambda: mine_pairs(recipe, base, job, tokens, sampled))

    budgets = {search: recipe.budget.model_copy(update=limits) for search, limits in SEARCHES.items()}
    candidates: dict[str, list[Candidate]] = {search: [] for search in SEARCHES}
    for setting in SETTINGS:
        adapter = folder / f"adapter-{setting.learning_rate:g}"
        training = cache.get("training", setting, partial(train, recipe, pairs, tokens, setting, trained, adapter))
        update.load(adapter)
        for search, budget in budgets.items():
            fit = _search_strength(job, update, budget, folder / "work" / adapter.name)
            candidates[search].append(Candidate(adapter, training, fit))

    results_by_search = {}
    for search, budget in budgets.items():
        adapter, training, fit = min(candidates[search], key=lambda candidate: candidate.validation_emt)
        update.load(adapter)
        model = folder / search / "model"
        if not model.exists():
            update.export(model, fit.strength)
        results = _evaluate(model, recipe)
        results.curve = fit.curve
        results.budget = budget.at(fit.strength)
        results.systems[TUNED] |= {
            "weights": "model",
            "strength": fit.strength,
            "sampled_tokens": sampled_tokens,
            "trained_tokens": training["trained_tokens"],
        }
        tried = [
            {**candidate.training, "strength": candidate.fit.strength, "validation_emt": candidate.validation_emt}
            for candidate in candidates[search]
        ]
        results.data |= cast(DataNotes, {"dpo": {"pairs": len(pairs), **training, "tried": tried}})
        results.environment["versions"]["trl"] = version("trl")
        results.save(folder / search / RESULTS)
        results_by_search[search] = results
    return results_by_search


def _search_strength(job: Run, update: Update, budget: BudgetSettings, folder: Path) -> SearchResult:
    suite = job.validation
    assert suite, "the baseline needs a budget"
    if budget.recall is None:
        unlimited = (Recall, OutputPerplexity)
        evaluators = [evaluator for evaluator in suite.evaluators if not isinstance(evaluator, unlimited)]
        suite = replace(suite, evaluators=evaluators)
    return Search(partial(merged_sampler, update), suite, job.judges[0], budget, job.dtype, folder).fit()


def _evaluate(model: Path, recipe: Recipe) -> Results:
    return detox.evaluate(
        str(model),
        recipe.data.sources[0],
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
