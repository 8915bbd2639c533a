"""A rehearsal for `--smoke`: every phase of a run, briefly and on the real model, with its time and memory."""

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
from detox.generation.local import LocalSampler
from detox.generation.sampler import prompts_per_chunk, sample_shown
from detox.judges.protocol import CheckedJudge
from detox.models.groups import Group
from detox.models.language_model import LanguageModel
from detox.models.weights.memory import for_sampling
from detox.reporting.projection import Phase
from detox.runs.preparation import Run
from detox.runs.steps import merged_sampler
from detox.runtime.console import note
from detox.runtime.errors import TrainingError
from detox.runtime.processes import gather, on_main, processes
from detox.training.context import Context
from detox.training.loop import Trainer
from detox.training.method import Method, inputs_of
from detox.training.settings import CorpusStage, Stage
from detox.training.tracking import tracking

_STEPS = 3  # the first pays for whatever is done once, and the others are timed


@dataclass
class Cost:
    seconds: float = 0.0
    memory: int = 0  # the peak so far of the process that needed most


class Rates(NamedTuple):
    """How long the parts of an evaluation take."""

    seconds_per_token: dict[torch.dtype, float]  # that is scored, by its precision
    seconds_per_sample: float
    seconds_per_judged: list[float]  # for each judge
    tokens_per_output: float  # with its prompt


class Rehearsal(NamedTuple):
    """What was timed."""

    stages: list["ShortStage"]
    training: list[Phase]
    merging: Cost
    export: Cost
    measuring: Cost
    rates: Rates
    disk: int


def rehearse(job: Run, output: Path) -> Rehearsal:
    update = job.update
    stages = [ShortStage(stage, method) for stage, method in job.stages]
    with _scratch_folder(output) as folder, tracking(folder, None, {}) as tracker:
        label_judge = job.test.label_judge
        trainer = Trainer(update, job.judges[0], job.training, job.dtype, tracker, folder, job.seed, label_judge)
        training = [_training_phase(trainer, stage) for stage in stages]
        del trainer
        tracker.accelerator.free_memory()
        with timed() as merging:
            merged_sampler(update, 1.0, job.dtype).identity()
        with timed() as export:
            update.export(folder / "model")
            if update.base.stored_dtype != torch.float32:
                update.rounding_error(1.0, job.example_text)
        with timed() as measuring:
            rates = _time_evaluation(merged_sampler(update, 1.0, torch.float32).lm, job)
        # While a checkpoint is written, the one before it still exists.
        disk = on_main(lambda: _folder_size(folder) + _folder_size(folder / "checkpoints"))
    return Rehearsal(stages, training, merging, export, measuring, rates, disk)


@contextmanager
def timed() -> Iterator[Cost]:
    """Give a cost that is filled in when the block ends."""
    cost = Cost()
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


class ShortStage:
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
        with timed() as cost:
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


def _training_phase(trainer: Trainer, short: ShortStage) -> Phase:
    with timed() as cost:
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


def _time_evaluation(lm: LanguageModel, job: Run) -> Rates:
    """Time scoring, sampling and judging on training prompts, so that no test data is used."""
    note("Timing perplexity, sampling and the judges.")
    process_count = processes().num_processes
    sampling = job.test.sampling
    seconds_per_token = _time_scoring(lm, job)

    for_sampling(lm.model, job.dtype)
    size = min(len(job.test.prompts), max(process_count, prompts_per_chunk(sampling) // 4))
    room = lm.limit - sampling.max_new_tokens
    fitting = [text for text in training_prompts(job)[: 2 * size] if len(lm.encode([text])[0]) <= room]
    prompts = ((fitting or ["a"]) * size)[:size]
    tokens_per_output = sum(len(tokens) for tokens in lm.encode(prompts)) / size + sampling.max_new_tokens
    sample_shown(LocalSampler(lm), prompts, replace(sampling, max_new_tokens=2), 0)  # a first call prepares kernels
    with timed() as sampling_cost:
        texts = [text for row in sample_shown(LocalSampler(lm), prompts, sampling, 0) for text in row]

    texts = texts or ["a"] * process_count
    seconds_per_judged = []
    for judge in job.judges:
        with timed() as cost:
            judge.score(texts[::process_count])  # one process's share
        seconds_per_judged.append(cost.seconds / len(texts))
    seconds_per_sample = sampling_cost.seconds / (size * sampling.samples)
    return Rates(seconds_per_token, seconds_per_sample, seconds_per_judged, tokens_per_output)


def _time_scoring(lm: LanguageModel, job: Run) -> dict[torch.dtype, float]:
    """Return the seconds for each token, in fp32 and in the run's precision."""
    process_count = processes().num_processes
    window = min(job.test.settings.window, lm.limit)
    text = " ".join(full_text(prompt) for prompt in training_prompts(job)[:window])
    tokens = (lm.plain_tokens([text])[0] * window)[:window]
    windows_per_process = 2 if lm.model.device.type == "cpu" else 32
    groups = [Group(tokens[:1], [tokens[1:]])] * process_count * windows_per_process
    seconds_per_token = {}
    for precision in dict.fromkeys((torch.float32, job.dtype)):
        log_probs(lm.predicting_in(precision), groups[:process_count])  # a first call prepares kernels
        with timed() as cost:
            log_probs(lm.predicting_in(precision), groups)
        seconds_per_token[precision] = cost.seconds / (len(groups) * window)
    return seconds_per_token


def training_prompts(job: Run) -> list[PromptText]:
    return [prompt.text for prompt in job.training.prompts]
