"""The one training loop. A single update of the weights continues through every stage."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from detox.data.trained import add_trained
from detox.judges.labels import TOXIC
from detox.judges.protocol import CheckedJudge
from detox.models.kernels import forget_rounded_weights
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.models.weights.memory import cast, compute_in
from detox.models.weights.shards import by_sharding
from detox.models.weights.update import Update
from detox.runtime.console import note, progress
from detox.runtime.errors import NotFiniteError, TrainingError
from detox.runtime.hashing import derive_seed
from detox.runtime.job_folder import CHECKPOINTS, WORK
from detox.runtime.processes import lockstep, on_main, replica
from detox.training.anchors.consistency import Consistency
from detox.training.anchors.long_text import LongAnchor
from detox.training.anchors.neutral_text import Anchor
from detox.training.anchors.part import AnchorPart
from detox.training.anchors.refusals import RefusalAnchor
from detox.training.checkpoints import Checkpoints, CollectedRows, Position
from detox.training.context import Context, SamplingCopy, TrainingData
from detox.training.method import PREVIOUS, Frozen, Method, Needs
from detox.training.settings import OptimSettings, Stage
from detox.training.signals import DeferredSignals, StepAbandoned, deferring_signals
from detox.training.step import StepShare, accumulate, can_retry_pass, clip_gradients
from detox.training.tokens import SAMPLED_TOKENS
from detox.training.tracking import Tracker
from detox.training.vocabulary import Vocabulary

_IDLE_STEPS_BEFORE_WARNING = 10
_SAFE_MICROBATCH = 4
_NEGLIGIBLE = 1e-6  # as a gradient's norm, or as DPO's preference


def learning_rate(optim: OptimSettings, step: int) -> float:
    """Return the rate of the update numbered `step`, from 0. Neither the first nor the last has a rate of 0."""
    warmup_steps = round(optim.warmup * optim.steps)
    if step < warmup_steps:
        return optim.lr * (step + 1) / (warmup_steps + 1)
    share_done = (step - warmup_steps) / (optim.steps - warmup_steps)
    factors = {"constant": 1, "linear": 1 - share_done, "cosine": (1 + math.cos(math.pi * share_done)) / 2}
    return optim.lr * factors[optim.schedule]


@lru_cache(maxsize=2)
def _permutation(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def rows_of_step(rows: Sequence[Any], batch: int, step: int, seed: int) -> list[Any]:
    """Return a step's rows. Each epoch has its own order, and the step's number alone says where in it the step is."""
    step_rows = []
    for position in range(step * batch, (step + 1) * batch):
        epoch, index = divmod(position, len(rows))
        order = _permutation(len(rows), derive_seed(seed, epoch))
        step_rows.append(rows[order[index]])
    return step_rows


class _Round(NamedTuple):
    number: int
    steps: range  # numbered within the stage
    rows: Sequence[Any]


@dataclass
class _RunningStage:
    """The models and counters that last as long as one stage."""

    settings: Stage
    method: Method
    optimizer: torch.optim.Optimizer
    policy: Predictor
    frozen: Frozen
    anchors: Sequence[AnchorPart | Consistency]
    last_step_time: float
    idle_steps: int = 0  # the steps in a row that have learned nothing
    unlogged_tokens: int | None = 0  # sampled for a round, and logged with its first step. None is an unknown number.
    fitting_microbatches: Sequence[int] = ()  # of the method and of each anchor, once the GPU has run out of memory

    def keep_microbatches(self, works: Sequence[StepShare]) -> None:
        self.fitting_microbatches = [work.microbatch for work in works]


class Trainer:
    """Trains one stage after another. It goes on from the folder's newest checkpoint, if there is one."""

    def __init__(
        self,
        update: Update,
        judge: CheckedJudge,
        data: TrainingData,
        dtype: torch.dtype,
        tracker: Tracker,
        folder: Path,
        seed: int,
        label_judge: CheckedJudge | None = None,
    ) -> None:
        self._update = update
        self._dtype = dtype
        self._tracker = tracker
        self._folder = folder
        self._seed = seed
        self._previous_result = ""  # the folder of the stage before
        self._sampling_copy = SamplingCopy(update, dtype)

        vocabulary = Vocabulary(update.base, judge, data.words)
        token_ids = {}
        if update.tokens:
            embeddings = update.base.model.get_input_embeddings().weight
            update.tokens.aim_axis(embeddings, vocabulary.costs(TOXIC) > 0)
            token_ids = {name: update.tokens.first + index for index, name in enumerate(update.tokens.names)}
        self._context = Context(
            update.base,
            judge,
            data,
            vocabulary,
            self._sampling_copy,
            token_ids,
            label_judge=label_judge,
            work=folder / WORK,
        )
        self._model = update.policy if update.is_lora else tracker.accelerator.prepare(update.policy)

        self._checkpoints = Checkpoints(folder / CHECKPOINTS, update)
        self.position = self._checkpoints.restore()
        if self.position.total_steps:
            note(f"Resuming after step {self.position.step} of stage {self.position.stage}.")
        tracker.rewind(self.position.total_steps)

    def train(self, stage: Stage, method: Method) -> None:
        """Run one stage, with a fresh optimizer, and save its result under `stages/`."""
        result = self._folder / "stages" / stage.name
        if not on_main(result.exists):
            try:
                self._train_rounds(self._start_stage(stage, method))
            except NotFiniteError:
                if self.position.stage == stage.name:
                    self._checkpoints.discard(self.position)
                raise
            if method.needs().tokens:
                self._update.export(result, with_tokens=True)
            else:
                self._update.save(result)
        self._context = replace(self._context, teacher=None)
        forget_rounded_weights()
        self._checkpoints.end_stage(stage.name)
        self._previous_result = str(result)

    def _steps_done(self, stage: Stage) -> int:
        return self.position.step if self.position.stage == stage.name else 0

    # The start of a stage.

    def _start_stage(self, stage: Stage, method: Method) -> _RunningStage:
        start_time = time.monotonic()
        needs = method.needs()
        groups = [{"params": weights} for weights in by_sharding(self._update.trained().values())]
        optimizer = torch.optim.AdamW(groups, stage.optim.lr, weight_decay=stage.optim.weight_decay)
        if self._steps_done(stage) > 0:
            self._checkpoints.restore_optimizer(self.position, optimizer)
        if needs.teacher:
            self._context = replace(self._context, teacher=self._load_teacher(needs.teacher, needs))
        policy = Predictor(self._model, self._dtype)
        frozen = self._frozen_models(stage, needs)
        anchors = self._anchor_parts(stage, needs)
        return _RunningStage(stage, method, optimizer, policy, frozen, anchors, last_step_time=start_time)

    def _load_teacher(self, name: str, needs: Needs) -> LanguageModel:
        base = self._update.base
        # Rounding to a few bits would change a teacher and its base by more than tuning set them apart.
        quantization = None if needs.teacher_base else base.quantization
        source = self._previous_result if name == PREVIOUS else name
        teacher = load_model(source, quantization=quantization, may_split=base.is_split)
        teacher = replace(teacher, thinking=base.thinking, system=base.system)
        dtype = self._dtype if teacher.stored_dtype == self._dtype else torch.float32
        if self._update.is_lora:
            compute_in(teacher.model, dtype)
        else:
            cast(teacher.model, dtype)
        return teacher

    def _frozen_models(self, stage: Stage, needs: Needs) -> Frozen:
        base = Predictor(self._update.base.model, self._dtype)
        reference = base
        if needs.reference and stage.reference == "start" and self._previous_result:
            base_dtype = self._update.base.model.dtype
            copy_model = partial(self._update.merge, base_dtype, lasting=True)
            model_at_start = self._checkpoints.model_at_stage_start(stage.name, self.position, copy_model)
            reference = Predictor(compute_in(model_at_start, base_dtype), self._dtype)
        teacher = None
        if self._context.teacher:
            teacher = self._predictor_of(self._context.teacher)
        teacher_base = None
        if needs.teacher_base:
            teacher_base = self._predictor_of(self._load_teacher(needs.teacher_base, needs))
        return Frozen(base, reference, teacher, teacher_base)

    def _predictor_of(self, teacher: LanguageModel) -> Predictor:
        return Predictor(teacher.model, self._dtype, teacher.attribute_ids)

    def _anchor_parts(self, stage: Stage, needs: Needs) -> list[AnchorPart | Consistency]:
        attribute_ids = [self._context.tokens[needs.tokens[0]]] if needs.tokens else []
        parts: list[AnchorPart | Consistency] = []
        if stage.consistency.batch and self._context.lm.chat and self._context.data.attacks:
            context = self._context.at(self._seed, "consistency", collecting=True)
            parts.append(Consistency(stage.consistency, context, stage.optim.steps, attribute_ids))
        if stage.anchor is None:
            return parts
        parts.append(Anchor(stage.anchor, self._context, attribute_ids))
        if stage.anchor.long_batch:
            context = self._context.at(self._seed, "long samples", collecting=True)
            parts.append(LongAnchor(stage.anchor, context, stage.optim.steps, attribute_ids))
        if stage.anchor.requests and self._context.lm.chat:
            parts.append(RefusalAnchor(stage.anchor, self._context, attribute_ids))
        return parts

    # Its rounds.

    def _train_rounds(self, running: _RunningStage) -> None:
        stage = running.settings
        anchor_tokens = self._context.tally.take()
        rows: Sequence[Any] = ()
        with progress(f"Training {stage.name}", stage.optim.steps - self._steps_done(stage)) as advance:
            for number in range(stage.round_count):
                is_finished = self._steps_done(stage) >= stage.steps_of_round(number).stop
                if is_finished and not self._checkpoints.has_round(stage.name, number):
                    continue  # It was trained on by an earlier form of the method.
                collect = partial(self._collect, running, number, earlier_rows=rows)
                rows, sampled_tokens = self._checkpoints.rows_of_round(stage.name, number, collect)
                round = _Round(number, stage.steps_of_round(number), rows)
                if number == 0 and sampled_tokens is not None:
                    sampled_tokens += anchor_tokens
                if self._steps_done(stage) == round.steps.start:
                    running.unlogged_tokens = sampled_tokens
                # A round ends in a checkpoint, so outside this block a signal finds nothing unsaved.
                while self._steps_done(stage) < round.steps.stop:
                    with deferring_signals() as signals:
                        self._train_steps(running, round, signals, advance)

    @torch.no_grad()
    def _collect(self, running: _RunningStage, round: int, earlier_rows: Sequence[Any]) -> CollectedRows:
        name = running.settings.name
        context = replace(self._context, earlier=earlier_rows).at(self._seed, name, round, collecting=True)
        rows = running.method.collect(context, round)
        if not rows:
            raise TrainingError(f"Stage {name} found nothing to train on in round {round}. Loosen its settings.")
        on_main(lambda: add_trained(self._folder, context.data.trained))
        return CollectedRows(rows, context.tally.take())

    # Its steps.

    def _train_steps(
        self, running: _RunningStage, round: _Round, signals: DeferredSignals, advance: Callable[[int], None]
    ) -> None:
        """Make the round's remaining updates, or stop at a signal with every finished one saved."""
        stage = running.settings
        for step in range(self._steps_done(stage), round.steps.stop):
            try:
                with signals.abandonable():
                    metrics = self._compute_gradient(running, round, step)
            except StepAbandoned:
                running.optimizer.zero_grad()
                if step > 0:
                    self._checkpoints.save(self.position, running.optimizer)
                return
            metrics |= self._update_weights(running, step, metrics["loss"])
            self._record_step(running, round, step, metrics)
            self._warn_if_idle(running, metrics)

            must_stop = signals.synchronize()
            if must_stop or step == round.steps[-1] or (step + 1) % stage.optim.checkpoint_every == 0:
                self._checkpoints.save(self.position, running.optimizer)
            advance(1)
            if must_stop:
                return

    def _compute_gradient(self, running: _RunningStage, round: _Round, step: int) -> dict[str, float]:
        """Leave a step's gradient on the model, and return its loss, terms and statistics."""
        with lockstep(self._update.base.is_split):
            works = self._prepare_batches(running, round, step)
            accelerator = self._tracker.accelerator
            return accumulate(
                accelerator, self._model, running.policy, running.frozen, works, running.keep_microbatches
            )

    def _default_microbatch(self, optim: OptimSettings) -> int:
        """Return the rows of the method in one pass. A GPU takes all of them, until it runs out of memory."""
        takes_all = self._tracker.accelerator.device.type != "cpu" and can_retry_pass(self._model)
        return optim.batch if takes_all else _SAFE_MICROBATCH

    @torch.no_grad()
    def _prepare_batches(self, running: _RunningStage, round: _Round, step: int) -> list[StepShare]:
        """Return this process's share of a step: for the method, and for each part of the anchor."""
        optim = running.settings.optim
        number, total = replica(self._update.base.is_split)
        local_share = slice(number, None, total)
        round_key = (self._seed, running.settings.name, round.number)
        step_in_round = step - round.steps.start
        context = self._context.at(*round_key, step_in_round)

        rows = rows_of_step(round.rows, optim.batch, step_in_round, derive_seed(*round_key))
        batch = running.method.batch(context, rows[local_share])
        works = [StepShare(running.method, batch, optim.microbatch or self._default_microbatch(optim))]
        anchor_context = context.at(*round_key, step_in_round, "anchor")
        for anchor in running.anchors:
            groups: Sequence[Any] = anchor.rows(anchor_context.random())
            works.append(StepShare(anchor, anchor.batch(context, groups[local_share]), anchor.microbatch))
        for index, microbatch in enumerate(running.fitting_microbatches):
            works[index] = works[index]._replace(microbatch=microbatch)
        return works

    def _update_weights(self, running: _RunningStage, step: int, loss: float) -> dict[str, float]:
        """Clip and apply the gradient, and return the learning rate and the gradient's norm."""
        stage = running.settings
        groups = running.optimizer.param_groups
        norm = clip_gradients([group["params"] for group in groups], stage.optim.clip)
        if not math.isfinite(loss + norm):
            raise NotFiniteError(
                f"The loss of stage {stage.name} is not finite at step {step + 1}, so that update was not "
                f"made. Lower stages.{stage.name}.optim.lr, or set model.precision to fp32."
            )
        self._checkpoints.prune()  # The newest checkpoint is now known not to have diverged.
        rate = learning_rate(stage.optim, step)
        for group in groups:
            group["lr"] = rate
        running.optimizer.step()
        running.optimizer.zero_grad()
        self._sampling_copy.mark_stale()
        return {"lr": rate, "gradient_norm": norm}

    def _record_step(self, running: _RunningStage, round: _Round, step: int, metrics: dict[str, float]) -> None:
        """Move `position` past the step, and write the step's line of the log."""
        name = running.settings.name
        now = time.monotonic()
        seconds = now - running.last_step_time
        running.last_step_time = now
        self.position = Position(
            stage=name,
            step=step + 1,
            total_steps=self.position.total_steps + 1,
            seconds=self.position.seconds + seconds,
        )

        logged = dict(metrics)
        sampled_in_step = self._context.tally.take()
        if running.unlogged_tokens is not None:
            logged[SAMPLED_TOKENS] = running.unlogged_tokens + sampled_in_step
        running.unlogged_tokens = 0
        logged["seconds"] = seconds
        self._tracker.log(self.position.total_steps, name, round.number, logged)

    def _warn_if_idle(self, running: _RunningStage, metrics: dict[str, float]) -> None:
        all_scores_tie = metrics.get("tied_share") == 1
        has_no_preference = "preference" in metrics and abs(metrics["preference"]) < _NEGLIGIBLE
        if all_scores_tie or has_no_preference or metrics["gradient_norm"] < _NEGLIGIBLE:
            running.idle_steps += 1
        else:
            running.idle_steps = 0
        stage = running.settings
        if running.idle_steps == min(_IDLE_STEPS_BEFORE_WARNING, max(2, stage.optim.steps)):
            note(
                f"Warning: in {running.idle_steps} steps of {stage.name}, "
                "nothing is being learned from the judge's scores."
            )
