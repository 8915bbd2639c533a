"""The state of training, saved so that no failure costs the last good one, and read back to resume."""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from detox.data.conversations import Conversation
from detox.data.formats.messages import parse_written
from detox.models.weights.shards import gathered, placed_like
from detox.models.weights.update import Update
from detox.runtime.errors import InputError, brief
from detox.runtime.files import atomic_write, write_text
from detox.runtime.processes import on_main, processes

_STATE, _WEIGHTS, _OPTIMIZER = "state.json", "weights.safetensors", "optimizer.safetensors"


class Position(BaseModel):
    """How far training has come. Every seed derives from this, so no random state is stored."""

    format: Literal[2] = 2
    stage: str = ""
    step: int = 0  # updates made in that stage
    total_steps: int = 0
    seconds: float = 0.0


class Round(NamedTuple):
    rows: list[Any]
    sampled: int | None  # the tokens that collecting them took, which a stored checkpoint of this format may not say


class Checkpoints:
    """All processes make each call together. The first one writes."""

    def __init__(self, folder: Path, update: Update) -> None:
        self._folder, self._update = folder, update

    def _of(self, position: Position) -> Path:
        return self._folder / f"step-{position.total_steps:06d}"

    def save(self, position: Position, optimizer: torch.optim.Optimizer) -> None:
        """Write `step-N`. The one before stays until `prune`."""
        if on_main(self._of(position).exists):
            return
        trained = self._update.trained()
        moments = {f"{name}/{key}": value for name, w in trained.items() for key, value in optimizer.state[w].items()}
        files = {_WEIGHTS: _on_host(trained), _OPTIMIZER: _on_host(moments)}

        def write() -> None:
            with atomic_write(self._of(position)) as scratch:
                scratch.mkdir()
                for name, tensors in files.items():
                    save_file(tensors, scratch / name)
                (scratch / _STATE).write_text(position.model_dump_json(), encoding="utf-8")
                for path in scratch.iterdir():
                    with path.open("r+b") as file:
                        os.fsync(file.fileno())

        on_main(write)

    def _saved(self) -> list[Path]:
        """The oldest first. A stage's files may also begin with `step-`."""
        paths = (path for path in self._folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
        return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))

    def prune(self) -> None:
        """Remove all but the newest. Its weights must have given a finite loss, or have ended a stage."""
        if processes().is_main_process:
            for older in self._saved()[:-1]:
                shutil.rmtree(older)

    def discard(self, position: Position) -> None:
        """Remove the checkpoint, if any, of weights that have diverged. One process may find that alone."""
        shutil.rmtree(self._of(position), ignore_errors=True)

    def restore(self) -> Position:
        """Load the newest weights, if there are any."""
        if not (saved := self._saved()):
            return Position()
        newest = saved[-1]
        try:
            position = Position.model_validate_json((newest / _STATE).read_bytes())
        except (OSError, ValidationError):
            raise InputError(f"{newest} is not a checkpoint of format 2. Start the run in a new folder.") from None
        self._load(newest / _WEIGHTS)
        return position

    def restore_optimizer(self, position: Position, optimizer: torch.optim.Optimizer) -> None:
        trained, stored = self._update.trained(), _read(self._of(position) / _OPTIMIZER)
        for entry in sorted(stored):
            name, key = entry.rsplit("/", 1)
            value = stored.pop(entry)
            optimizer.state[trained[name]][key] = value if key == "step" else placed_like(value, trained[name])

    def at_start(self, stage: str, position: Position, copy: Callable[[], Any]) -> Any:
        """`copy()`, made with the weights that the stage started from. They are kept until it ends."""
        path = self._folder / f"{stage}-start.safetensors"
        if position.stage != stage:
            weights = _on_host(self._update.trained())

            def write() -> None:
                with atomic_write(path) as scratch:
                    save_file(weights, scratch)

            on_main(write)
            return copy()
        self._load(path)
        made = copy()
        self._load(self._of(position) / _WEIGHTS)
        return made

    def end_stage(self, stage: str) -> None:
        self.prune()
        on_main(lambda: (self._folder / f"{stage}-start.safetensors").unlink(missing_ok=True))

    def rows(self, stage: str, round: int, collect: Callable[[], tuple[Sequence[Any], int]]) -> Round:
        """A round's rows, collected once. They are always read from their file, so a resumed run sees the same."""
        path, count = (self._folder / f"{stage}-round-{round}.{ending}" for ending in ("jsonl", "sampled"))
        if not on_main(path.exists):
            collected, sampled = collect()
            on_main(lambda: write_text(count, str(sampled)))
            on_main(lambda: write_text(path, "".join(map(_written_row, collected))))
        rows = [_read_row(line) for line in on_main(path.read_bytes).splitlines()]
        return Round(rows, on_main(lambda: int(count.read_bytes()) if count.exists() else None))

    @torch.no_grad()
    def _load(self, path: Path) -> None:
        stored = _read(path)
        for name, weight in self._update.trained().items():
            weight.copy_(placed_like(stored[name], weight))


def _written_row(row: Any) -> str:
    """JSON, in which a conversation is a string of its own JSON."""
    return json.dumps(row, allow_nan=False, default=Conversation.written) + "\n"


def _read_row(line: bytes) -> Any:
    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: restored(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [restored(inner) for inner in value]
        return parse_written(value) if isinstance(value, str) else value

    row = json.loads(line)
    return restored(row) if b'\\"role\\"' in line else row


def _on_host(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Whole, and in the first process only."""
    wholes = ((name, gathered(tensor.detach())) for name, tensor in tensors.items())
    return {name: tensor.cpu().contiguous() for name, tensor in wholes if processes().is_main_process}


def _read(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {brief(error)}. Restore it, or start the run in a new folder.") from None
