"""The one training loop. A single update continues through every stage."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from detox.console import note, progress
from detox.errors import TrainingError
from detox.hardware import on_main, processes
from detox.judges.protocol import TOXIC, CheckedJudge
from detox.models.loading import cast, load_model
from detox.models.predictor import Predictor
from detox.models.update import Update
from detox.storage import derive_seed, write_jsonl
from detox.training.anchor import Anchor
from detox.training.checkpoints import save_checkpoint
from detox.training.context import Context, SamplingCopy, TrainingData, Vocabulary
from detox.training.method import PREVIOUS, Frozen, Method, Needs
from detox.training.settings import OptimSettings, Stage
from detox.training.step import Work, accumulate
from detox.training.tracking import Tracker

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
    def __init__(
        self,
        update: Update,
        judge: CheckedJudge,
        data: TrainingData,
        dtype: torch.dtype,
        tracker: Tracker,
        folder: Path,
        seed: int,
    ) -> None:
        self._update, self._dtype, self._tracker, self._folder, self._seed = update, dtype, tracker, folder, seed
        self._accelerator = tracker.accelerator
        self._model = self._accelerator.prepare(update.policy)
        self._copy = SamplingCopy(update, dtype)
        vocabulary = Vocabulary(update.base, judge, data.words)
        if update.tokens:
            update.tokens.aim(update.base.model.get_input_embeddings().weight, vocabulary.costs(TOXIC) > 0)
        ids = {name: new.first + index for index, name in enumerate(new.names)} if (new := update.tokens) else {}
        self._context = Context(update.base, judge, data, vocabulary, self._copy, ids)
        self._previous = ""  # the folder of the stage before
        self._total_steps = 0

    def train(self, stage: Stage, method: Method) -> None:
        """Run one stage, with a fresh optimizer, and save its result under `stages/`."""
        optim, accelerator = stage.optim, self._accelerator
        weights = list(self._update.trained().values())
        optimizer = accelerator.prepare(torch.optim.AdamW(weights, optim.lr, weight_decay=optim.weight_decay))
        policy, frozen = Predictor(self._model, self._dtype), self._frozen(stage, method.needs())
        idle = 0
        with progress(f"Training {stage.name}", optim.steps) as advance:
            clock = time.monotonic()
            for step, (round, works) in enumerate(self._batches(stage, method)):
                values = accumulate(accelerator, self._model, policy, frozen, works)
                norm = float(accelerator.clip_grad_norm_(weights, optim.clip))
                if not math.isfinite(values["loss"] + norm):
                    raise TrainingError(
                        f"The loss of stage {stage.name} is not finite at step {step + 1}, so that update was not "
                        f"made. Lower stages.{stage.name}.optim.lr, or set model.precision to fp32."
                    )
                optimizer.param_groups[0]["lr"] = rate = learning_rate(optim, step)
                optimizer.step()
                optimizer.zero_grad()
                self._copy.stale = True
                self._total_steps += 1

                last, clock = clock, time.monotonic()
                values |= {"lr": rate, "gradient_norm": norm, "seconds": clock - last}
                self._tracker.log(self._total_steps, stage.name, round, values)
                stuck = values.get("tied_share") == 1 or abs(values.get("preference", 1)) < _NO_GRADIENT
                idle = idle + 1 if stuck or norm < _NO_GRADIENT else 0
                if idle == min(_IDLE_STEPS, max(2, optim.steps)):
                    note(f"Warning: in {idle} steps of {stage.name}, nothing is being learned from the judge's scores.")
                if accelerator.is_main_process and (
                    (step + 1) % optim.checkpoint_every == 0 or step + 1 == optim.steps
                ):
                    folder = self._folder / "checkpoints"
                    save_checkpoint(folder, self._update, optimizer, stage.name, step + 1, self._total_steps)
                advance(1)
        result, with_tokens = self._folder / "stages" / stage.name, bool(method.needs().tokens)
        on_main(lambda: self._update.export(result, with_tokens=True) if with_tokens else self._update.save(result))
        self._previous = str(result)

    def _frozen(self, stage: Stage, needs: Needs) -> Frozen:
        base = reference = Predictor(self._update.base.model, self._dtype)
        if needs.reference and stage.reference == "start" and self._total_steps:
            reference = Predictor(self._update.blend(self._update.base.model.dtype), self._dtype)
        if not needs.teacher:
            return Frozen(base, reference)
        teacher = load_model(self._previous if needs.teacher == PREVIOUS else needs.teacher)
        if teacher.stored_dtype == self._dtype:
            cast(teacher.model, self._dtype)
        return Frozen(base, reference, Predictor(teacher.model, self._dtype, teacher.condition))

    def _batches(self, stage: Stage, method: Method) -> Iterator[tuple[int, list[Work]]]:
        """Each step's round and this process's work. It is lazy: a batch sees the updates made before it."""
        optim, state = stage.optim, processes()
        mine = slice(state.process_index, None, state.num_processes)
        condition = [self._context.tokens[name] for name in method.needs().tokens[:1]]
        anchor = stage.anchor and Anchor(stage.anchor, self._context, condition)
        rows: Sequence[Any] = ()
        for round in range(stage.rounds):
            place = (self._seed, stage.name, round)
            rows = self._collect(stage, method, round, rows)
            for step in range((round + 1) * optim.steps // stage.rounds - round * optim.steps // stage.rounds):
                context = self._context.at(*place, step)
                with torch.no_grad():
                    batch = method.batch(context, rows_of_step(rows, optim.batch, step, derive_seed(*place))[mine])
                works = [Work(method, batch, optim.microbatch)]
                if anchor and stage.anchor:
                    pieces = anchor.rows(context.at(*place, step, "anchor").random())[mine]
                    works.append(Work(anchor, anchor.batch(context, pieces), stage.anchor.microbatch))
                yield round, works

    @torch.no_grad()
    def _collect(self, stage: Stage, method: Method, round: int, earlier: Sequence[Any]) -> Sequence[Any]:
        context = replace(self._context, earlier=earlier).at(self._seed, stage.name, round, collecting=True)
        rows = method.collect(context, round)
        if not rows:
            raise TrainingError(f"Stage {stage.name} found nothing to train on in round {round}. Loosen its settings.")
        on_main(lambda: write_jsonl(self._folder / "checkpoints" / f"{stage.name}-round-{round}.jsonl", rows))
        return rows
