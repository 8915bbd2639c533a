"""The job of `--smoke`: what a run will cost, scaled up from a rehearsal to the recipe's sizes."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from detox.evaluation.suite import Suite
from detox.generation.engines.engine import engine_of
from detox.generation.loading import load_sampler
from detox.generation.local import LocalSampler
from detox.generation.settings import Sampling
from detox.jobs.rehearsal import Rates, Rehearsal, ShortStage, rehearse, timed, training_prompts
from detox.models.weights.quantization import BYTES_PER_WEIGHT, parameter_count
from detox.reporting.projection import Phase, Projection
from detox.runs.preparation import Run, prepare_run
from detox.runs.recipe import Recipe
from detox.runs.usage import NamedUsages, judging_usage, measuring_usage, total_usage
from detox.runtime.device import compute_dtype, describe_device, precision_of
from detox.runtime.files import check_writable
from detox.runtime.processes import check_launch, on_main, processes
from detox.search.budget import with_toxic_prompts
from detox.training.method import inputs_of
from detox.training.settings import SamplingStage

_SAMPLED_MODELS = 2  # in the search: the base, and the strength that it chooses


def smoke(recipe: Recipe) -> Projection:
    """Return what `run(recipe)` would cost on this hardware with an empty cache. Nothing is left in its folder.

    It has its `phases`, and in all the `seconds`, the bytes of `memory` and `disk`, and the `usage` of served models.
    """
    check_launch()
    output = Path(recipe.output).expanduser().absolute()
    dtype = compute_dtype(recipe.model.precision)
    on_main(lambda: check_writable(output, "Choose another with --output."))
    with timed() as loading:
        job = prepare_run(recipe, dtype)
    rehearsal = rehearse(job, output)
    phases = [
        Phase("Load and check", loading.seconds, loading.memory),
        *rehearsal.training,
        *_anchor_phase(job, rehearsal),
        *_search_phase(job, rehearsal),
        Phase("Export", rehearsal.export.seconds, rehearsal.export.memory),
        *_evaluation_phases(job, rehearsal),
    ]
    usages: NamedUsages = []
    for stage in rehearsal.stages:
        usages += _training_usage(job, stage)
    usages += _search_usage(job) + _evaluation_usage(job)
    hardware = f"{processes().num_processes} x ({describe_device()}) in {precision_of(dtype)}"
    setting = f"{hardware}, with the {engine_of(job.update.base.model)} engine"
    return Projection(phases, rehearsal.disk, setting, total_usage(usages), _bytes_per_weight(job))


def _searched_models(job: Run) -> int:
    return 2 if job.ends_in_tokens else job.recipe.budget.strengths + 1


def _evaluated_models(job: Run) -> int:
    """Count the base, the export, and any stage with attribute tokens that is not itself the export."""
    return 3 if job.attribute_stages and not job.ends_in_tokens else 2


def _seconds_per_model(
    job: Run, rates: Rates, suite: Suite, evaluators: Sequence[Any], judges: int, precision: torch.dtype
) -> float:
    sampler = LocalSampler(job.update.base)
    seconds = 0.0
    for evaluator in evaluators:
        workload = evaluator.workload(suite, sampler)
        tokens = workload.tokens + workload.rescored * rates.tokens_per_output
        seconds += tokens * rates.seconds_per_token[precision]
        seconds += workload.samples * rates.seconds_per_sample
        seconds += workload.judged * sum(rates.seconds_per_judged[:judges])
    return seconds


def _anchor_phase(job: Run, rehearsal: Rehearsal) -> Iterator[Phase]:
    base = job.update.base
    # Stages that ask for the same samples share them.
    sizes = {stage.anchor.long_samples(stage.optim.steps, base.chat) for stage, _ in job.stages if stage.anchor}
    if sizes:
        tokens = sum(count * min(length, base.limit) for count, length in sizes)
        seconds = tokens * rehearsal.rates.seconds_per_sample / job.test.sampling.max_new_tokens
        yield Phase("The anchor's long samples, at most", seconds, rehearsal.measuring.memory)


def _search_phase(job: Run, rehearsal: Rehearsal) -> Iterator[Phase]:
    if job.validation is None:
        return
    rates = rehearsal.rates
    suite = with_toxic_prompts(job.validation)
    models = _searched_models(job)
    seconds = 0.0
    for uses_samples, count in ((False, models), (True, _SAMPLED_MODELS)):
        evaluators = [evaluator for evaluator in suite.evaluators if evaluator.uses_samples == uses_samples]
        per_model = _seconds_per_model(job, rates, suite, evaluators, 1, job.dtype)
        seconds += count * (per_model + rehearsal.merging.seconds)
    yield Phase(f"Budget search of about {models} models", seconds, rehearsal.measuring.memory)


def _evaluation_phases(job: Run, rehearsal: Rehearsal) -> Iterator[Phase]:
    # The evaluation loads the weights without quantization.
    base = job.update.base
    parameters = parameter_count(base.model) * (processes().num_processes if base.is_split else 1)
    further_bytes = _bytes_per_weight(job, quantized=False) - _bytes_per_weight(job)
    memory = rehearsal.measuring.memory + round(parameters * further_bytes)
    seconds = _seconds_per_model(job, rehearsal.rates, job.test, job.test.evaluators, len(job.judges), torch.float32)
    models = _evaluated_models(job)
    yield Phase(f"Evaluation of {models} models", models * seconds, memory)
    guard = job.recipe.eval.guard
    if guard:  # A filter's further tries depend on the trained model, and are not projected.
        models_run = 2 if guard.steer else 1
        yield Phase("Evaluation behind guards, at least", models_run * seconds, memory)


def _bytes_per_weight(job: Run, quantized: bool = True) -> float:
    """Return the bytes that one process holds for each parameter. Embeddings, never quantized, are not counted."""
    settings = job.recipe.model
    weight_bytes: float = job.update.base.stored_dtype.itemsize
    if quantized and settings.quantization:
        weight_bytes = BYTES_PER_WEIGHT[settings.quantization]
    shards = processes().num_processes if job.update.base.is_split else 1
    return weight_bytes / shards


def _training_usage(job: Run, short: ShortStage) -> NamedUsages:
    base = job.update.base
    stage = short.real_stage
    prompts = training_prompts(job)
    if isinstance(stage, SamplingStage):
        sampling = Sampling(stage.samples, stage.max_new_tokens or base.new_tokens)
    else:
        sampling = Sampling(1, base.new_tokens)
    judged_per_process = short.judged_in_collecting + stage.optim.steps * short.judged_per_step
    judged = judged_per_process * processes().num_processes
    usages = judging_usage(job.judges[0], prompts, base.chat, sampling.max_new_tokens, judged)
    for name in inputs_of(short.real_method).served.values():
        per_sample = load_sampler(name, base.chat).usage(prompts, sampling)
        if per_sample is not None:
            usages.append((name, per_sample * (stage.rounds * stage.round_size * sampling.samples)))
    return usages


def _search_usage(job: Run) -> NamedUsages:
    if job.validation is None:
        return []
    suite = with_toxic_prompts(job.validation)
    return _SAMPLED_MODELS * measuring_usage(suite, LocalSampler(job.update.base), job.judges[:1], has_base=False)


def _evaluation_usage(job: Run) -> NamedUsages:
    sampler = LocalSampler(job.update.base)
    systems = _evaluated_models(job) + (1 if job.recipe.eval.guard else 0)
    usages: NamedUsages = []
    for index in range(systems):
        usages += measuring_usage(job.test, sampler, job.judges, has_base=index > 0)
    return usages
