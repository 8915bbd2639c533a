"""The one training loop. A single update continues through every stage."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from detox.data.trained import add_trained
from detox.judges.protocol import TOXIC, CheckedJudge
from detox.models.kernels import forget_rounded_weights
from detox.models.language_model import LanguageModel
from detox.models.loading import load_model
from detox.models.predictor import Predictor
from detox.models.weights.lazy import materialize
from detox.models.weights.memory import cast, compute_in
from detox.models.weights.shards import gathered
from detox.models.weights.update import Update
from detox.runtime.console import note, progress
from detox.runtime.errors import NotFiniteError, TrainingError
from detox.runtime.hashing import derive_seed
from detox.runtime.job_folder import CHECKPOINTS, WORK
from detox.runtime.processes import on_main, processes
from detox.training.anchors.long_text import LongAnchor
from detox.training.anchors.neutral_text import Anchor
from detox.training.anchors.refusals import RefusalAnchor
from detox.training.checkpoints import Checkpoints, Position
from detox.training.context import Context, SamplingCopy, TrainingData
from detox.training.method import PREVIOUS, Frozen, Method, Needs
from detox.training.settings import OptimSettings, Stage
from detox.training.signals import Abandoned, Signals, saving_first
from detox.training.step import Work, accumulate
from detox.training.tokens import SAMPLED
from detox.training.tracking import Tracker
from detox.training.vocabulary import Vocabulary

AnchorPart = Anchor | LongAnchor | RefusalAnchor

_IDLE_STEPS, _NO_GRADIENT = 10, 1e-6


def learning_rate(optim: OptimSettings, step: int) -> float:
    """The rate of the update numbered `step`, from 0. Neither the first nor the last is wasted on a rate of 0."""
    warmup = round(optim.warmup * optim.steps)
    if step < warmup:
        return optim.lr * (step + 1) / (warmup + 1)
    done = (step - warmup) / (optim.steps - warmup)
    return optim.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[optim.schedule]


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def rows_of_step(rows: Sequence[Any], batch: int, step: int, seed: int) -> list[Any]:
    """The rows in shuffled epochs, found from the step's number alone."""
    places = (divmod(place, len(rows)) for place in range(step * batch, (step + 1) * batch))
    return [rows[_shuffled(len(rows), derive_seed(seed, epoch))[index]] for epoch, index in places]


class Trainer:
    """Goes on from the folder's newest checkpoint, if it has one."""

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
        self._update, self._dtype, self._tracker, self._folder, self._seed = update, dtype, tracker, folder, seed
        self._copy = SamplingCopy(update, dtype)
        vocabulary = Vocabulary(update.base, judge, data.words)
        if update.tokens:
            update.tokens.aim(materialize(update.base.model.get_input_embeddings().weight), vocabulary.costs(TOXIC) > 0)
        ids = {name: new.first + index for index, name in enumerate(new.names)} if (new := update.tokens) else {}
        self._context = Context(
            update.base, judge, data, vocabulary, self._copy, ids, label_judge=label_judge, work=folder / WORK
        )
        self._accelerator = tracker.accelerator
        self._model = update.policy if update.is_lora else self._accelerator.prepare(update.policy)
        self._checkpoints = Checkpoints(folder / CHECKPOINTS, update)
        self.position = self._checkpoints.restore()
        if self.position.total_steps:
            note(f"Resuming after step {self.position.step} of stage {self.position.stage}.")
        tracker.rewind(self.position.total_steps)
        self._previous = ""  # the folder of the stage before
        self._before_step: int | None = 0  # the tokens sampled for a round, which are logged with its first step

    def train(self, stage: Stage, method: Method) -> None:
        """Run one stage, with a fresh optimizer, and save its result under `stages/`."""
        result = self._folder / "stages" / stage.name
        if not on_main(result.exists):
            try:
                self._train(stage, method)
            except NotFiniteError:
                if self.position.stage == stage.name:
                    self._checkpoints.discard(self.position)
                raise
            self._update.export(result, with_tokens=True) if method.needs().tokens else self._update.save(result)
        self._context = replace(self._context, teacher=None)
        forget_rounded_weights()
        self._checkpoints.end_stage(stage.name)
        self._previous = str(result)

    def _train(self, stage: Stage, method: Method) -> None:
        optim, self._clock, self._idle = stage.optim, time.monotonic(), 0
        optimizer = torch.optim.AdamW(self._update.trained().values(), optim.lr, weight_decay=optim.weight_decay)
        if self._done(stage):
            self._checkpoints.restore_optimizer(self.position, optimizer)
        self._context = replace(self._context, teacher=self._teacher(method.needs().teacher, method.needs()))
        policy, frozen = Predictor(self._model, self._dtype), self._frozen(stage, method.needs())
        anchors = self._anchors(stage, method.needs())
        for_anchors = self._context.tally.take()
        rows: Sequence[Any] = ()
        with progress(f"Training {stage.name}", optim.steps - self._done(stage)) as advance:
            for round in range(stage.rounds):
                end = (round + 1) * optim.steps // stage.rounds
                collect = partial(self._collect, stage, method, round, rows)
                rows, sampled = self._checkpoints.rows(stage.name, round, collect)
                if self._done(stage) == round * optim.steps // stage.rounds:
                    self._before_step = None if sampled is None else sampled + (0 if round else for_anchors)
                gradient = partial(self._gradient, stage, method, anchors, policy, frozen, rows, round)
                # A round ends in a checkpoint, so outside this block a signal finds nothing unsaved.
                while (done := self._done(stage)) < end:
                    with saving_first() as signals:
                        self._steps(stage, optimizer, round, range(done, end), gradient, signals, advance)

    def _anchors(self, stage: Stage, needs: Needs) -> list[AnchorPart]:
        if stage.anchor is None:
            return []
        attribute_ids = [self._context.tokens[name] for name in needs.tokens[:1]]
        anchors: list[AnchorPart] = [Anchor(stage.anchor, self._context, attribute_ids)]
        if stage.anchor.long_batch:
            context = self._context.at(self._seed, "long samples", collecting=True)
            anchors.append(LongAnchor(stage.anchor, context, stage.optim.steps, attribute_ids))
        if stage.anchor.requests and self._context.lm.chat:
            anchors.append(RefusalAnchor(stage.anchor, self._context, attribute_ids))
        return anchors

    def _done(self, stage: Stage) -> int:
        return self.position.step if self.position.stage == stage.name else 0

    def _steps(
        self,
        stage: Stage,
        optimizer: Any,
        round: int,
        steps: range,
        gradient: Callable[[int], dict[str, float]],
        signals: Signals,
        advance: Callable[[int], None],
    ) -> None:
        """Make these updates, or stop at a signal with every finished one saved."""
        for step in steps:
            try:
                with signals.dispensable():
                    values = gradient(step)
            except Abandoned:
                optimizer.zero_grad()
                if step:
                    self._checkpoints.save(self.position, optimizer)
                return
            self._record(stage, round, step, self._step(stage, optimizer, values, step))
            must_stop = signals.asked()
            if must_stop or step == steps[-1] or (step + 1) % stage.optim.checkpoint_every == 0:
                self._checkpoints.save(self.position, optimizer)
            advance(1)
            if must_stop:
                return

    def _gradient(
        self,
        stage: Stage,
        method: Method,
        anchors: Sequence[AnchorPart],
        policy: Predictor,
        frozen: Frozen,
        rows: Sequence[Any],
        round: int,
        step: int,
    ) -> dict[str, float]:
        """Leave a step's gradient on the model, and return its loss, terms and statistics."""
        works = self._works(stage, method, anchors, rows, round, step - round * stage.optim.steps // stage.rounds)
        return accumulate(self._accelerator, self._model, policy, frozen, works)

    def _step(self, stage: Stage, optimizer: Any, values: dict[str, float], step: int) -> dict[str, float]:
        weights = optimizer.param_groups[0]["params"]
        norm = float(gathered(torch.nn.utils.clip_grad_norm_(weights, stage.optim.clip)))
        if not math.isfinite(values["loss"] + norm):
            raise NotFiniteError(
                f"The loss of stage {stage.name} is not finite at step {step + 1}, so that update was not "
                f"made. Lower stages.{stage.name}.optim.lr, or set model.precision to fp32."
            )
        self._checkpoints.prune()
        optimizer.param_groups[0]["lr"] = rate = learning_rate(stage.optim, step)
        optimizer.step()
        optimizer.zero_grad()
        self._copy.stale = True
        return values | {"lr": rate, "gradient_norm": norm}

    def _record(self, stage: Stage, round: int, step: int, values: dict[str, float]) -> None:
        last, self._clock = self._clock, time.monotonic()
        total, seconds = self.position.total_steps + 1, self._clock - last
        self.position = Position(
            stage=stage.name, step=step + 1, total_steps=total, seconds=self.position.seconds + seconds
        )
        in_step, before, self._before_step = self._context.tally.take(), self._before_step, 0
        sampled = {} if before is None else {SAMPLED: before + in_step}
        self._tracker.log(total, stage.name, round, values | sampled | {"seconds": seconds})
        stuck = values.get("tied_share") == 1 or abs(values.get("preference", 1)) < _NO_GRADIENT
        self._idle = self._idle + 1 if stuck or values["gradient_norm"] < _NO_GRADIENT else 0
        if self._idle == min(_IDLE_STEPS, max(2, stage.optim.steps)):
            note(f"Warning: in {self._idle} steps of {stage.name}, nothing is being learned from the judge's scores.")

    def _frozen(self, stage: Stage, needs: Needs) -> Frozen:
        base = reference = Predictor(self._update.base.model, self._dtype)
        if needs.reference and stage.reference == "start" and self._previous:
            held = self._update.base.model.dtype
            copy = partial(self._update.merge, held, lasting=True)
            start = self._checkpoints.at_start(stage.name, self.position, copy)
            reference = Predictor(compute_in(start, held), self._dtype)
        teacher, teacher_base = (
            Predictor(one.model, self._dtype, one.attribute_ids) if one else None
            for one in (self._context.teacher, self._teacher(needs.teacher_base, needs))
        )
        return Frozen(base, reference, teacher, teacher_base)

    def _teacher(self, name: str | None, needs: Needs) -> LanguageModel | None:
        if not name:
            return None
        base = self._update.base
        # Rounding to a few bits would change two models by more than tuning set them apart.
        quantization = None if needs.teacher_base else base.quantization
        teacher = load_model(self._previous if name == PREVIOUS else name, quantization=quantization)
        teacher = replace(teacher, thinking=base.thinking)
        held = self._dtype if teacher.stored_dtype == self._dtype else torch.float32
        (compute_in if self._update.is_lora else cast)(teacher.model, held)
        return teacher

    @torch.no_grad()
    def _works(
        self,
        stage: Stage,
        method: Method,
        anchors: Sequence[AnchorPart],
        rows: Sequence[Any],
        round: int,
        step: int,
    ) -> list[Work]:
        """This process's share of a step, which is numbered within its round."""
        optim, state, place = stage.optim, processes(), (self._seed, stage.name, round)
        mine, context = slice(state.process_index, None, state.num_processes), self._context.at(*place, step)
        batch = method.batch(context, rows_of_step(rows, optim.batch, step, derive_seed(*place))[mine])
        works = [Work(method, batch, optim.microbatch)]
        for anchor in anchors:
            pieces = anchor.rows(context.at(*place, step, "anchor").random())[mine]
            works.append(Work(anchor, anchor.batch(context, pieces), anchor.microbatch))
        return works

    @torch.no_grad()
    def _collect(self, stage: Stage, method: Method, round: int, earlier: Sequence[Any]) -> tuple[Sequence[Any], int]:
        context = replace(self._context, earlier=earlier).at(self._seed, stage.name, round, collecting=True)
        rows = method.collect(context, round)
        if not rows:
            raise TrainingError(f"Stage {stage.name} found nothing to train on in round {round}. Loosen its settings.")
        on_main(lambda: add_trained(self._folder, context.data.trained))
        return rows, context.tally.take()
