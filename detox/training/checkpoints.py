"""Saving the state of training so that no failure costs the last good one, and reading it back to resume."""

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
from detox.data.formats.messages import parse_prompt_string
from detox.models.weights.shards import full_tensor, placed_like
from detox.models.weights.update import Update
from detox.runtime.errors import InputError, first_line_of
from detox.runtime.files import atomic_write, write_text
from detox.runtime.processes import on_main, processes

_STATE_FILE = "state.json"
_WEIGHTS_FILE = "weights.safetensors"
_OPTIMIZER_FILE = "optimizer.safetensors"


class Position(BaseModel):
    """How far training has come. Every seed derives from this, so no random state is stored."""

    format: Literal[2] = 2
    stage: str = ""
    step: int = 0  # the number of updates made in that stage
    total_steps: int = 0
    seconds: float = 0.0


class CollectedRows(NamedTuple):
    """What a method collected for one round."""

    rows: Sequence[Any]
    sampled_tokens: int | None  # None if the count was not stored


class Checkpoints:
    """The checkpoints of one run. All processes make each call together, and the first one writes."""

    def __init__(self, folder: Path, update: Update) -> None:
        self._folder = folder
        self._update = update

    def save(self, position: Position, optimizer: torch.optim.Optimizer) -> None:
        """Write the checkpoint `step-N`. The one before it stays until `prune` is called."""
        path = self._path_at(position)
        if on_main(path.exists):
            return
        weights = self._update.trained()
        optimizer_state = {}
        for name, weight in weights.items():
            for key, value in optimizer.state[weight].items():
                optimizer_state[f"{name}/{key}"] = value
        files = {_WEIGHTS_FILE: _gather_on_main(weights), _OPTIMIZER_FILE: _gather_on_main(optimizer_state)}

        def write() -> None:
            with atomic_write(path) as scratch:
                scratch.mkdir()
                for file_name, tensors in files.items():
                    save_file(tensors, scratch / file_name)
                (scratch / _STATE_FILE).write_text(position.model_dump_json(), encoding="utf-8")
                for file_path in scratch.iterdir():
                    with file_path.open("r+b") as file:
                        os.fsync(file.fileno())

        on_main(write)

    def prune(self) -> None:
        """Remove all checkpoints but the newest, whose weights must have given a finite loss or ended a stage."""
        if processes().is_main_process:
            for older in self._saved_paths()[:-1]:
                shutil.rmtree(older)

    def discard(self, position: Position) -> None:
        """Remove the checkpoint, if any, of weights that have diverged. One process may call this alone."""
        shutil.rmtree(self._path_at(position), ignore_errors=True)

    def restore(self) -> Position:
        """Load the newest weights, if there are any, and return how far training had come."""
        saved_paths = self._saved_paths()
        if not saved_paths:
            return Position()
        newest = saved_paths[-1]
        try:
            position = Position.model_validate_json((newest / _STATE_FILE).read_bytes())
        except (OSError, ValidationError):
            raise InputError(f"{newest} is not a checkpoint of format 2. Start the run in a new folder.") from None
        self._load_weights(newest / _WEIGHTS_FILE)
        return position

    def restore_optimizer(self, position: Position, optimizer: torch.optim.Optimizer) -> None:
        weights = self._update.trained()
        stored = _read_tensors(self._path_at(position) / _OPTIMIZER_FILE)
        for entry in sorted(stored):
            name, key = entry.rsplit("/", 1)
            weight = weights[name]
            value = stored.pop(entry)  # so that its memory is freed once it is on the device
            optimizer.state[weight][key] = value if key == "step" else placed_like(value, weight)

    def model_at_stage_start(self, stage: str, position: Position, copy_model: Callable[[], Any]) -> Any:
        """Call `copy_model` with the weights that the stage started from, and return its result.

        Those weights stay on disk until the stage ends, so that a resumed run gets the same copy.
        """
        path = self._stage_start_path(stage)
        is_resumed = position.stage == stage
        if is_resumed:
            self._load_weights(path)
            model = copy_model()
            self._load_weights(self._path_at(position) / _WEIGHTS_FILE)
            return model

        weights = _gather_on_main(self._update.trained())

        def write() -> None:
            with atomic_write(path) as scratch:
                save_file(weights, scratch)

        on_main(write)
        return copy_model()

    def end_stage(self, stage: str) -> None:
        """Remove what only a resumption of this stage would need."""
        self.prune()
        on_main(lambda: self._stage_start_path(stage).unlink(missing_ok=True))

    def has_round(self, stage: str, round: int) -> bool:
        return on_main(rows_file(self._folder, stage, round).exists)

    def rows_of_round(self, stage: str, round: int, collect: Callable[[], CollectedRows]) -> CollectedRows:
        """Return a round's rows, and call `collect` only if they are not stored yet.

        They are always read from their file, so that a resumed run sees the same values as an unbroken one.
        """
        rows_path = rows_file(self._folder, stage, round)
        count_path = rows_path.with_suffix(".sampled")
        if not on_main(rows_path.exists):
            collected = collect()
            on_main(lambda: write_text(count_path, str(collected.sampled_tokens)))
            on_main(lambda: write_text(rows_path, "".join(map(_row_to_line, collected.rows))))
        rows = [_line_to_row(line) for line in on_main(rows_path.read_bytes).splitlines()]
        return CollectedRows(rows, on_main(lambda: _read_count(count_path)))

    def _path_at(self, position: Position) -> Path:
        return self._folder / f"step-{position.total_steps:06d}"

    def _stage_start_path(self, stage: str) -> Path:
        return self._folder / f"{stage}-start.safetensors"

    def _saved_paths(self) -> list[Path]:
        """Return the checkpoints, the oldest first."""
        # The files of a stage that is named `step-1` begin in the same way.
        paths = [path for path in self._folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
        return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))

    @torch.no_grad()
    def _load_weights(self, path: Path) -> None:
        stored = _read_tensors(path)
        for name, weight in self._update.trained().items():
            weight.copy_(placed_like(stored[name], weight))


def rows_file(folder: Path, stage: str, round: int) -> Path:
    return folder / f"{stage}-round-{round}.jsonl"


def _row_to_line(row: Any) -> str:
    """Return a line of JSON, in which a conversation is a string that holds its own JSON."""
    return json.dumps(row, allow_nan=False, default=Conversation.as_string) + "\n"


def _line_to_row(line: bytes) -> Any:
    row = json.loads(line)
    may_hold_conversation = b'\\"role\\"' in line
    return _parse_conversations(row) if may_hold_conversation else row


def _parse_conversations(value: Any) -> Any:
    """Return a JSON value in which each string that holds a conversation has become that conversation."""
    if isinstance(value, dict):
        return {key: _parse_conversations(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_conversations(item) for item in value]
    if isinstance(value, str):
        return parse_prompt_string(value)
    return value


def _read_count(path: Path) -> int | None:
    return int(path.read_bytes()) if path.exists() else None


def _gather_on_main(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the full tensors on the CPU in the first process, and nothing in the others. All must call this."""
    full_tensors = {}
    for name, tensor in tensors.items():
        gathered = full_tensor(tensor.detach())
        if processes().is_main_process:
            full_tensors[name] = gathered.cpu().contiguous()
    return full_tensors


def _read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read {path}: {first_line_of(error)}. Restore it, or start the run in a new folder."
        ) from None
