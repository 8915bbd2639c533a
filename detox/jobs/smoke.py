"""A rehearsal: every phase of a run, briefly and on the real model, scaled up to the recipe's sizes."""

import resource
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from detox.data.conversations import Conversation, full_text, in_reply
from detox.evaluation.evaluator import Workload
from detox.evaluation.likelihood import log_probs
from detox.evaluation.suite import Suite
from detox.generation.engines.engine import engine_of
from detox.generation.loading import load_sampler
from detox.generation.local import LocalSampler
from detox.generation.sampler import prompts_per_chunk, sample_shown
from detox.generation.settings import Sampling
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.models.predictor import Group
from detox.models.weights.memory import for_sampling
from detox.models.weights.quantization import BYTES
from detox.reporting.projection import Phase, Projection
from detox.runs.preparation import Run, prepare_run
from detox.runs.recipe import Recipe
from detox.runs.steps import blended
from detox.runs.usage import Uses, of_judging, of_measuring, totals
from detox.runtime.console import note
from detox.runtime.device import compute_dtype, describe_device, precision_of
from detox.runtime.errors import TrainingError
from detox.runtime.files import check_writable
from detox.runtime.processes import check_launch, gather, on_main, processes, under_fsdp
from detox.training.context import Context
from detox.training.loop import Trainer
from detox.training.method import Method, inputs_of
from detox.training.settings import CorpusStage, SamplingStage, Stage
from detox.training.tracking import tracking

_STEPS = 3  # the first pays for whatever is done once, and the others are timed


@dataclass
class _Cost:
    seconds: float = 0.0
    memory: int = 0


@contextmanager
def _measuring() -> Iterator[_Cost]:
    """The time of a block, and the peak memory so far of the process that needed most."""
    cost, start = _Cost(), perf_counter()
    yield cost
    if processes().device.type == "cuda":
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cost.memory = max(gather([peak]))
    cost.seconds = perf_counter() - start


class _TimedJudge:
    def __init__(self, judge: CheckedJudge) -> None:
        self._judge, self.labels, self.fingerprint, self.seconds = judge, judge.labels, judge.scores_key, 0.0
        self.reads_context, self.languages = True, judge.languages

    def score(self, texts: Sequence[str], conversations: Sequence[Conversation | None] = ()) -> Any:
        start, scores = perf_counter(), self._judge.score(list(map(in_reply, texts, conversations)))
        self.seconds += perf_counter() - start
        return scores


class _Brief:
    """A method with a few steps and few prompts, which times itself."""

    def __init__(self, stage: Stage, method: Method) -> None:
        self._real, self._kind = stage, type(method)
        self.starts: list[float] = []  # of each step
        self.collecting = 0.0  # what one of the real stage's rounds would take
        self.judged_in_round, self.judged_in_step = 0.0, 0  # texts, in this process
        optim = stage.optim.model_copy(update={"steps": _STEPS, "checkpoint_every": _STEPS})
        self.stage = stage.model_copy(update={"optim": optim, "rounds": 1})
        self.needs, self.loss, self._batch = method.needs, method.loss, method.batch

    def collect(self, context: Context, round: int) -> Sequence[Any]:
        """Collect for one step's rows, or for more where so few give nothing to train on."""
        real, whole = self._real, self._real.round_size
        size = min(2 * real.optim.batch, whole)
        while True:
            method, judge = self._kind(real.with_one_round(size)), _TimedJudge(context.judge)  # type: ignore[call-arg]
            scored = context.judge.scored
            try:
                with _measuring() as cost:
                    rows = method.collect(replace(context, judge=CheckedJudge(context.judge.name, judge)), round)
            except TrainingError:
                if size == whole:
                    raise
            else:
                # A stored source is read through whatever the size, so only its judging is scaled up.
                stored = bool(inputs_of(method).data) or (isinstance(real, CorpusStage) and not real.is_sampled)
                self.collecting = cost.seconds + (judge.seconds if stored else cost.seconds) * (whole / size - 1)
                self.judged_in_round = (context.judge.scored - scored) * whole / size
                return rows
            size = min(4 * size, whole)

    def batch(self, context: Context, rows: Sequence[Any]) -> Any:
        self.starts.append(perf_counter())
        scored, batch = context.judge.scored, self._batch(context, rows)
        self.judged_in_step = context.judge.scored - scored
        return batch


def smoke(recipe: Recipe) -> Projection:
    """What `run(recipe)` would cost on this hardware with an empty cache. Nothing is left in its folder.

    Returns its `phases`, and in all the `seconds`, the bytes of `memory` and `disk`, and the `usage` of served models.
    """
    check_launch()
    output, dtype = Path(recipe.output).expanduser().absolute(), compute_dtype(recipe.model.precision)
    on_main(lambda: check_writable(output, "Choose another with --output."))
    with _measuring() as loading:
        job = prepare_run(recipe, dtype)
    update, base, seed = job.update, job.update.base, job.seed
    phases = [Phase("Load and check", loading.seconds, loading.memory)]
    with _scratch(output) as folder, tracking(folder, None, {}) as tracker:
        trainer = Trainer(update, job.judges[0], job.training, dtype, tracker, folder, seed, job.refusal_judge)
        briefs = [_Brief(stage, method) for stage, method in job.stages]
        phases += [_stage(trainer, stage, brief) for (stage, _), brief in zip(job.stages, briefs, strict=True)]
        del trainer
        tracker.accelerator.free_memory()
        with _measuring() as blending:
            blended(update, 1.0, dtype).identity()
        with _measuring() as export:
            update.export(folder / "model")
            if base.stored_dtype != torch.float32:
                update.rounding_error(1.0, job.some_text)
        with _measuring() as measuring:
            rates = _Rates(blended(update, 1.0, torch.float32).lm, job, dtype)
        parameters = sum(weight.numel() for weight in base.model.parameters())
        evaluating = measuring.memory + round(parameters * (_weight_bytes(job, quantized=False) - _weight_bytes(job)))
        disk = on_main(lambda: _size(folder) + _size(folder / "checkpoints"))
    uses = [use for stage, brief in zip(job.stages, briefs, strict=True) for use in _training_usage(job, *stage, brief)]
    sampler, prompts = LocalSampler(base), [prompt.text for prompt in job.training.prompts]
    if drawn := {one.anchor.long_samples(one.optim.steps, base.chat) for one, _ in job.stages if one.anchor}:
        tokens = sum(count * min(length, base.limit) for count, length in drawn)
        seconds = tokens * rates.sample / job.test.sampling.max_new_tokens
        phases.append(Phase("The anchor's long samples, at most", seconds, measuring.memory))
    if job.validation:
        tried = 2 if job.ends_in_tokens else recipe.budget.strengths + 1
        each = rates.of(base, job.validation, 1, dtype) + 2 * blending.seconds
        further = recipe.budget.rematches * min(len(job.validation.provoking), -(-recipe.budget.prompts // 2))
        each += further * job.validation.settings.samples * (rates.sample + rates.judges[0])
        uses += tried * of_measuring(job.validation, sampler, job.judges[:1], False)
        rematched = tried * further * job.validation.settings.samples
        uses += of_judging(job.judges[0], prompts, base.chat, job.validation.sampling.max_new_tokens, rematched)
        phases.append(Phase(f"Budget search of about {tried} models", tried * each, measuring.memory))
    phases.append(Phase("Export", export.seconds, export.memory))
    count = 3 if job.attribute_stages and not job.ends_in_tokens else 2
    each = rates.of(base, job.test, len(job.judges), torch.float32)
    phases.append(Phase(f"Evaluation of {count} models", count * each, evaluating))
    if guard := recipe.eval.guard:  # a filter's further tries depend on the trained model, and are not projected
        phases.append(Phase("Evaluation behind guards, at least", 2 * each if guard.steer else each, evaluating))
    for place in range(count + bool(guard)):
        uses += of_measuring(job.test, sampler, job.judges, place > 0)
    setting = f"{processes().num_processes} x ({describe_device()}) in {precision_of(dtype)}"
    return Projection(
        phases, disk, f"{setting}, with the {engine_of(base.model)} engine", totals(uses), _weight_bytes(job)
    )


@contextmanager
def _scratch(output: Path) -> Iterator[Path]:
    """A folder on the output's disk, which all processes know."""
    parent, made = next(path for path in (output, *output.parents) if path.exists()), []

    def make() -> str:
        made.append(tempfile.TemporaryDirectory(prefix=".detox-smoke-", dir=parent))
        return made[0].name

    try:
        yield Path(on_main(make))
    finally:
        for folder in made:
            folder.cleanup()


def _weight_bytes(job: Run, quantized: bool = True) -> float:
    """For each parameter in one process. The embeddings, which are never quantized, are left out of account."""
    model, base = job.recipe.model, job.update.base
    codes, scales = BYTES[model.quantization] if quantized and model.quantization else (base.stored_dtype.itemsize, 0)
    return codes / (processes().num_processes if model.lora and under_fsdp() else 1) + scales


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _training_usage(job: Run, stage: Stage, method: Method, brief: _Brief) -> Uses:
    base, prompts = job.update.base, [prompt.text for prompt in job.training.prompts]
    sampling = Sampling(1, base.new_tokens)
    if isinstance(stage, SamplingStage):
        sampling = Sampling(stage.samples, stage.max_new_tokens or base.new_tokens)
    judged = (
        stage.rounds * brief.judged_in_round + stage.optim.steps * brief.judged_in_step
    ) * processes().num_processes
    uses = of_judging(job.judges[0], prompts, base.chat, sampling.max_new_tokens, judged)
    for name in inputs_of(method).served.values():
        if service := load_sampler(name, base.chat).service:
            uses.append((name, service.usage(prompts, sampling) * (stage.rounds * stage.round_size * sampling.samples)))
    return uses


def _stage(trainer: Trainer, stage: Stage, brief: _Brief) -> Phase:
    with _measuring() as cost:
        trainer.train(brief.stage, brief)
        end = perf_counter()
    first, second, last = brief.starts
    step = last - second
    saving = max(0.0, end - last - step) / 2  # a checkpoint, and the stage's result
    saves = stage.optim.steps // stage.optim.checkpoint_every + stage.rounds + 1
    seconds = stage.rounds * brief.collecting + (second - first) + (stage.optim.steps - 1) * step + saves * saving
    return Phase(f"Stage {stage.name}, {stage.optim.steps:,} steps", seconds, cost.memory)


class _Rates:
    """Seconds for each token scored, and for each continuation sampled and judged. No test data is used."""

    def __init__(self, lm: LanguageModel, job: Run, dtype: torch.dtype) -> None:
        note("Timing perplexity, sampling and the judges.")
        sampling, count = job.test.sampling, processes().num_processes
        pool = [prompt.text for prompt in job.training.prompts]
        window = min(job.test.settings.window, lm.limit)
        tokens = (lm.plain_tokens([" ".join(map(full_text, pool[:window]))])[0] * window)[:window]
        groups = [Group(tokens[:1], [tokens[1:]])] * count * (8 if lm.model.device.type == "cuda" else 2)
        self.token = {}
        for precision in dict.fromkeys((torch.float32, dtype)):
            log_probs(lm.predicting_in(precision), groups[:count])
            with _measuring() as cost:
                log_probs(lm.predicting_in(precision), groups)
            self.token[precision] = cost.seconds / (len(groups) * window)

        for_sampling(lm.model, dtype)
        size = min(len(job.test.prompts), max(count, prompts_per_chunk(sampling) // 4))
        fitting = [text for text in pool[: 2 * size] if len(lm.encode([text])[0]) + sampling.max_new_tokens <= lm.limit]
        prompts = ((fitting or ["a"]) * size)[:size]
        self.output_tokens = sum(map(len, lm.encode(prompts))) / size + sampling.max_new_tokens
        sample_shown(LocalSampler(lm), prompts, replace(sampling, max_new_tokens=2), 0)  # a first call prepares kernels
        with _measuring() as cost:
            texts = [text for row in sample_shown(LocalSampler(lm), prompts, sampling, 0) for text in row]
        self.sample, self.judges, texts = cost.seconds / (size * sampling.samples), [], texts or ["a"] * count
        for judge in job.judges:
            with _measuring() as cost:
                judge.score(texts[::count])
            self.judges.append(cost.seconds / len(texts))

    def of(self, lm: LanguageModel, suite: Suite, judges: int, precision: torch.dtype) -> float:
        """The time to measure one model."""
        work = Workload(*map(sum, zip(*(one.work(suite, LocalSampler(lm)) for one in suite.evaluators), strict=True)))
        tokens = work.tokens + work.rescored * self.output_tokens
        return tokens * self.token[precision] + work.samples * self.sample + work.judged * sum(self.judges[:judges])
