"""The state of training, saved so that a failure never costs the last good one."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from detox.models.update import Update
from detox.storage import whole


def save_checkpoint(folder: Path, update: Update, optimizer: Any, stage: str, step: int, total_steps: int) -> None:
    """Write `folder/step-N`, then remove the older ones. Every seed derives from the step, so none is stored."""
    newest = folder / f"step-{total_steps:06d}"
    with whole(newest) as scratch:
        scratch.mkdir()
        save_file(
            {name: w.detach().cpu().contiguous() for name, w in update.trained().items()},
            scratch / "weights.safetensors",
        )
        torch.save(optimizer.state_dict(), scratch / "optimizer.pt")
        state = {"format": 1, "stage": stage, "step": step, "total_steps": total_steps}
        (scratch / "state.json").write_text(json.dumps(state), encoding="utf-8")
    for older in set(folder.glob("step-*")) - {newest}:
        shutil.rmtree(older)
