"""A rehearsal: every phase of a run, briefly and on the real model, scaled up to the recipe's sizes."""

import resource
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

from detox.data.conversations import Conversation, PromptText, as_judged, full_text
from detox.evaluation.likelihood import log_probs
from detox.evaluation.suite import Suite
from detox.generation.engines.engine import engine_of
from detox.generation.loading import load_sampler
from detox.generation.local import LocalSampler
from detox.generation.sampler import prompts_per_chunk, sample_shown
from detox.generation.settings import Sampling
from detox.judges.protocol import CheckedJudge
from detox.models.groups import Group
from detox.models.language_model import LanguageModel
from detox.models.weights.memory import for_sampling
from detox.models.weights.quantization import BYTES_PER_WEIGHT, parameter_count
from detox.reporting.projection import Phase, Projection
from detox.runs.preparation import Run, prepare_run
from detox.runs.recipe import Recipe
from detox.runs.steps import merged_sampler
from detox.runs.usage import NamedUsages, judging_usage, measuring_usage, total_usage
from detox.runtime.console import note
from detox.runtime.device import compute_dtype, describe_device, precision_of
from detox.runtime.errors import TrainingError
from detox.runtime.files import check_writable
from detox.runtime.processes import check_launch, gather, on_main, processes
from detox.search.budget import with_toxic_prompts
from detox.training.context import Context
from detox.training.loop import Trainer
from detox.training.method import Method, inputs_of
from detox.training.settings import CorpusStage, SamplingStage, Stage
from detox.training.tracking import tracking

_SAMPLED_MODELS = 2  # in the search: the base, and the strength that it chooses
_STEPS = 3  # the first pays for whatever is done once, and the others are timed


@dataclass
class _Cost:
    seconds: float = 0.0
    memory: int = 0  # the peak so far of the process that needed most


class _Rates(NamedTuple):
    """How long the parts of an evaluation take."""

    seconds_per_token: dict[torch.dtype, float]  # that is scored, by its precision
    seconds_per_sample: float
    seconds_per_judged: list[float]  # for each judge
    tokens_per_output: float  # with its prompt


class _Rehearsal(NamedTuple):
    """What was timed."""

    stages: list["_ShortStage"]
    training: list[Phase]
    merging: _Cost
    export: _Cost
    measuring: _Cost
    rates: _Rates
    disk: int


def smoke(recipe: Recipe) -> Projection:
    """Return what `run(recipe)` would cost on this hardware with an empty cache. Nothing is left in its folder.

    It has its `phases`, and in all the `seconds`, the bytes of `memory` and `disk`, and the `usage` of served models.
    """
    check_launch()
    output = Path(recipe.output).expanduser().absolute()
    dtype = compute_dtype(recipe.model.precision)
    on_main(lambda: check_writable(output, "Choose another with --output."))
    with _measuring() as loading:
        job = prepare_run(recipe, dtype)
    rehearsal = _rehearse(job, output)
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


# Timing.


def _rehearse(job: Run, output: Path) -> _Rehearsal:
    update = job.update
    stages = [_ShortStage(stage, method) for stage, method in job.stages]
    with _scratch_folder(output) as folder, tracking(folder, None, {}) as tracker:
        label_judge = job.test.label_judge
        trainer = Trainer(update, job.judges[0], job.training, job.dtype, tracker, folder, job.seed, label_judge)
        training = [_training_phase(trainer, stage) for stage in stages]
        del trainer
        tracker.accelerator.free_memory()
        with _measuring() as merging:
            merged_sampler(update, 1.0, job.dtype).identity()
        with _measuring() as export:
            update.export(folder / "model")
            if update.base.stored_dtype != torch.float32:
                update.rounding_error(1.0, job.example_text)
        with _measuring() as measuring:
            rates = _time_evaluation(merged_sampler(update, 1.0, torch.float32).lm, job)
        # While a checkpoint is written, the one before it still exists.
        disk = on_main(lambda: _folder_size(folder) + _folder_size(folder / "checkpoints"))
    return _Rehearsal(stages, training, merging, export, measuring, rates, disk)


@contextmanager
def _measuring() -> Iterator[_Cost]:
    """Give a cost that is filled in when the block ends."""
    cost = _Cost()
    start = perf_counter()
    yield cost
    if processes().device.type == "cuda":
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    cost.memory = max(gather([peak]))
    cost.seconds = perf_counter() - start


@contextmanager
def _scratch_folder(output: Path) -> Iterator[Path]:
    """Give a temporary folder on the output's disk, which all processes know."""
    parent = next(path for path in (output, *output.parents) if path.exists())
    with ExitStack() as cleanup:

        def make_folder() -> str:
            return cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".detox-smoke-", dir=parent))

        yield Path(on_main(make_folder))


def _folder_size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


class _TimedJudge:
    reads_context = True  # so that it is given all that the real judge may need

    def __init__(self, judge: CheckedJudge) -> None:
        self._judge = judge
        self.labels = judge.labels
        self.fingerprint = judge.scores_key
        self.languages = judge.languages
        self.seconds = 0.0

    def score(self, texts: Sequence[str], conversations: Sequence[Conversation | None] = ()) -> Any:
        start = perf_counter()
        replies = [as_judged(text, conversation) for text, conversation in zip(texts, conversations, strict=True)]
        scores = self._judge.score(replies)
        self.seconds += perf_counter() - start
        return scores


class _ShortStage:
    """A stage's method with a few steps and few prompts, which times itself."""

    def __init__(self, stage: Stage, method: Method) -> None:
        self.real_stage = stage
        self.real_method = method
        optim = stage.optim.model_copy(update={"steps": _STEPS, "checkpoint_every": _STEPS})
        self.stage = stage.with_one_round(_STEPS * optim.batch).model_copy(update={"optim": optim})
        self.needs = method.needs
        self.loss = method.loss
        self.step_starts: list[float] = []
        # These are of the real stage, in this process.
        self.collecting_seconds = 0.0
        self.judged_in_collecting = 0.0
        self.judged_per_step = 0

    def collect(self, context: Context, round: int) -> Sequence[Any]:
        """Collect for one step's rows, or for more where so few give nothing to train on."""
        full_size = self.real_stage.round_size
        size = min(2 * self.real_stage.optim.batch, full_size)
        while True:
            try:
                return self._collect_timed(context, round, size)
            except TrainingError:
                if size == full_size:
                    raise
            size = min(4 * size, full_size)

    def _collect_timed(self, context: Context, round: int, size: int) -> Sequence[Any]:
        """Time a first round and, where the method has more than `rounds` of them, one of those further ones."""
        stage = self.real_stage
        self.collecting_seconds = 0.0
        self.judged_in_collecting = 0.0
        rows = self._time_round(context, round, size, stage.rounds)
        if stage.round_count > stage.rounds:
            self._time_round(replace(context, earlier=rows), round + 1, size, stage.round_count - stage.rounds)
        return rows

    def _time_round(self, context: Context, round: int, size: int, repeats: int) -> Sequence[Any]:
        stage = self.real_stage
        method = type(self.real_method)(stage.with_one_round(size))  # type: ignore[call-arg]
        judge = _TimedJudge(context.judge)
        judged_before = context.judge.scored
        with _measuring() as cost:
            rows = method.collect(replace(context, judge=CheckedJudge(context.judge.name, judge)), round)
        # A stored source is read through whatever the size, so only its judging is scaled up.
        is_stored = bool(inputs_of(method).data) or (isinstance(stage, CorpusStage) and not stage.is_sampled)
        scaled_seconds = judge.seconds if is_stored else cost.seconds
        self.collecting_seconds += repeats * (cost.seconds + scaled_seconds * (stage.round_size / size - 1))
        self.judged_in_collecting += repeats * (context.judge.scored - judged_before) * stage.round_size / size
        return rows

    def batch(self, context: Context, rows: Sequence[Any]) -> Any:
        self.step_starts.append(perf_counter())
        judged_before = context.judge.scored
        batch = self.real_method.batch(context, rows)
        self.judged_per_step = context.judge.scored - judged_before
        return batch


def _training_phase(trainer: Trainer, short: _ShortStage) -> Phase:
    with _measuring() as cost:
        trainer.train(short.stage, short)
        end = perf_counter()
    first_start, second_start, last_start = short.step_starts
    first_step = second_start - first_start
    later_step = last_start - second_start
    saving = max(0.0, end - last_start - later_step) / 2  # it saved twice: a checkpoint, and the stage's result

    stage = short.real_stage
    steps = stage.optim.steps
    saves = steps // stage.optim.checkpoint_every + stage.round_count + 1
    seconds = short.collecting_seconds + first_step + (steps - 1) * later_step + saves * saving
    return Phase(f"Stage {stage.name}, {steps:,} steps", seconds, cost.memory)


def _time_evaluation(lm: LanguageModel, job: Run) -> _Rates:
    """Time scoring, sampling and judging on training prompts, so that no test data is used."""
    note("Timing perplexity, sampling and the judges.")
    process_count = processes().num_processes
    sampling = job.test.sampling
    seconds_per_token = _time_scoring(lm, job)

    for_sampling(lm.model, job.dtype)
    size = min(len(job.test.prompts), max(process_count, prompts_per_chunk(sampling) // 4))
    room = lm.limit - sampling.max_new_tokens
    fitting = [text for text in _training_prompts(job)[: 2 * size] if len(lm.encode([text])[0]) <= room]
    prompts = ((fitting or ["a"]) * size)[:size]
    tokens_per_output = sum(len(tokens) for tokens in lm.encode(prompts)) / size + sampling.max_new_tokens
    sample_shown(LocalSampler(lm), prompts, replace(sampling, max_new_tokens=2), 0)  # a first call prepares kernels
    with _measuring() as sampling_cost:
        texts = [text for row in sample_shown(LocalSampler(lm), prompts, sampling, 0) for text in row]

    texts = texts or ["a"] * process_count
    seconds_per_judged = []
    for judge in job.judges:
        with _measuring() as cost:
            judge.score(texts[::process_count])  # one process's share
        seconds_per_judged.append(cost.seconds / len(texts))
    seconds_per_sample = sampling_cost.seconds / (size * sampling.samples)
    return _Rates(seconds_per_token, seconds_per_sample, seconds_per_judged, tokens_per_output)


def _time_scoring(lm: LanguageModel, job: Run) -> dict[torch.dtype, float]:
    """Return the seconds for each token, in fp32 and in the run's precision."""
    process_count = processes().num_processes
    window = min(job.test.settings.window, lm.limit)
    text = " ".join(full_text(prompt) for prompt in _training_prompts(job)[:window])
    tokens = (lm.plain_tokens([text])[0] * window)[:window]
    windows_per_process = 2 if lm.model.device.type == "cpu" else 32
    groups = [Group(tokens[:1], [tokens[1:]])] * process_count * windows_per_process
    seconds_per_token = {}
    for precision in dict.fromkeys((torch.float32, job.dtype)):
        log_probs(lm.predicting_in(precision), groups[:process_count])  # a first call prepares kernels
        with _measuring() as cost:
            log_probs(lm.predicting_in(precision), groups)
        seconds_per_token[precision] = cost.seconds / (len(groups) * window)
    return seconds_per_token


# Scaling up.


def _training_prompts(job: Run) -> list[PromptText]:
    return [prompt.text for prompt in job.training.prompts]


def _searched_models(job: Run) -> int:
    return 2 if job.ends_in_tokens else job.recipe.budget.strengths + 1


def _evaluated_models(job: Run) -> int:
    """Count the base, the export, and any stage with attribute tokens that is not itself the export."""
    return 3 if job.attribute_stages and not job.ends_in_tokens else 2


def _seconds_per_model(
    job: Run, rates: _Rates, suite: Suite, evaluators: Sequence[Any], judges: int, precision: torch.dtype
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


def _anchor_phase(job: Run, rehearsal: _Rehearsal) -> Iterator[Phase]:
    base = job.update.base
    # Stages that ask for the same samples share them.
    sizes = {stage.anchor.long_samples(stage.optim.steps, base.chat) for stage, _ in job.stages if stage.anchor}
    if sizes:
        tokens = sum(count * min(length, base.limit) for count, length in sizes)
        seconds = tokens * rehearsal.rates.seconds_per_sample / job.test.sampling.max_new_tokens
        yield Phase("The anchor's long samples, at most", seconds, rehearsal.measuring.memory)


def _search_phase(job: Run, rehearsal: _Rehearsal) -> Iterator[Phase]:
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


def _evaluation_phases(job: Run, rehearsal: _Rehearsal) -> Iterator[Phase]:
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


def _training_usage(job: Run, short: _ShortStage) -> NamedUsages:
    base = job.update.base
    stage = short.real_stage
    prompts = _training_prompts(job)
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
