"""The training log: `metrics.jsonl` always, and W&B when the recipe asks. Neither is given a prompt or a reply."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import wandb
from accelerate import Accelerator

from detox.data.privacy.secrets import without_secrets
from detox.runtime.errors import InputError, first_line_of
from detox.runtime.files import needing_space
from detox.runtime.job_folder import TRAINING_LOG
from detox.runtime.processes import on_main
from detox.runtime.settings import flatten
from detox.runtime.yaml_files import read_yaml_file
from detox.training.settings import WandbSettings


class Tracker:
    def __init__(self, accelerator: Any, folder: Path, artifact: bool = False) -> None:
        self.accelerator = accelerator
        self._folder = folder
        self._uploads_adapter = artifact
        self._path = folder / TRAINING_LOG

    @property
    def _wandb_run(self) -> Any:
        """The W&B run. It is None if the recipe asks for none, and in every process but the first."""
        if self.accelerator.trackers and self.accelerator.is_main_process:
            return self.accelerator.get_tracker("wandb", unwrap=True)
        return None

    @property
    def run_id(self) -> str | None:
        """The id of the W&B run, if this process has one."""
        run = self._wandb_run
        return None if run is None else run.id

    def rewind(self, steps: int) -> None:
        """Cut the log to its first `steps` lines, since a resumed run makes the later steps again."""

        def truncate() -> None:
            if self._path.exists():
                with self._path.open("r+b") as file:
                    file.truncate(sum(map(len, islice(file, steps))))

        on_main(truncate)

    def log(self, step: int, stage: str, round: int, values: Mapping[str, float]) -> None:
        def append() -> None:
            with needing_space(self._path), self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"step": step, "stage": stage, "round": round, **values}) + "\n")

        on_main(append)
        self.accelerator.log({f"{stage}/{name}": value for name, value in values.items()}, step=step)

    def finish(self, figures: Mapping[str, float], curve: Sequence[Mapping[str, Any]], is_rejected: bool) -> None:
        """Give W&B the run's figures, which become its summary, the trade-off curve and, if asked, the adapter."""
        run = self._wandb_run
        if run is None:
            return
        figures = _masked(figures)  # A figure's name has its judge's, which may be an address.
        logged: dict[str, Any] = dict(figures)
        if curve:
            table = wandb.Table(columns=list(curve[0]), data=[list(row.values()) for row in curve])
            cost_column, toxicity_column, *_ = curve[0]
            plot = wandb.plot.line(table, cost_column, toxicity_column, title="Validation toxicity against its cost")
            logged |= {"curve": table, "trade_off": plot}
        run.log(logged)
        run.summary.update(dict(figures))
        if self._uploads_adapter and not is_rejected:
            run.log_artifact(str(self._folder / "adapter"), name=f"adapter-{run.id}", type="model")


@contextmanager
def tracking(
    folder: Path, settings: WandbSettings | None, config: Mapping[str, Any], run_id: str | None = None
) -> Iterator[Tracker]:
    """Open a run's log, and a W&B run if there are settings for one. `run_id` names a W&B run to go on with."""
    # The recipe's precision is applied where the model is called, and the loop does its own accumulation.
    accelerator = Accelerator(log_with="wandb" if settings else None, mixed_precision="no")
    accelerator.gradient_accumulation_steps = 1
    if settings:
        on_main(lambda: _start_wandb(accelerator, settings, config, run_id))
    exit_code = 1
    try:
        yield Tracker(accelerator, folder, artifact=settings is not None and settings.artifact)
        exit_code = 0
    finally:
        if settings and accelerator.is_main_process:
            accelerator.get_tracker("wandb", unwrap=True).finish(exit_code)


def _masked(value: Any) -> Any:
    """Return a JSON value with the secrets in its keys and texts masked."""
    if isinstance(value, Mapping):
        return {_masked(key): _masked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_masked(item) for item in value]
    return without_secrets(value) if isinstance(value, str) else value


def _without_swept_blocks(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the flat config, less the keys inside any block that a sweep's agent sets as one parameter.

    W&B adds an agent's parameters to the config as they are, so those keys would stand there twice.
    """
    path = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    if not path:
        return dict(config)
    blocks = {}
    for key, parameter in read_yaml_file(Path(path), "sweep trial", "Start the agent again.").items():
        if isinstance(parameter, dict) and isinstance(parameter["value"], dict):
            blocks[key] = parameter["value"]
    swept_keys = flatten(blocks)
    return {key: value for key, value in config.items() if key not in swept_keys}


def _start_wandb(accelerator: Any, settings: WandbSettings, config: Mapping[str, Any], run_id: str | None) -> None:
    options = settings.model_dump(exclude={"project", "artifact"}, exclude_none=True)
    options["config"] = _without_swept_blocks(config)
    options = _masked(options)
    if _masked(sys.argv) != sys.argv:  # W&B would record the command line as it is.
        options["settings"] = wandb.Settings(x_disable_meta=True)
    if run_id:
        options |= {"id": run_id, "resume": "allow"}
    try:
        accelerator.init_trackers(settings.project, init_kwargs={"wandb": options})
    except wandb.Error as error:
        raise InputError(
            f"W&B did not start: {first_line_of(error)}. Run `wandb login`, or set wandb.mode to offline."
        ) from None
