"""What must be the same for a job to go on in its folder."""

import json
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from detox.data.neutral import scored_text
from detox.evaluation.results import TUNED, Results
from detox.evaluation.suite import Suite
from detox.jobs.inputs import Job
from detox.jobs.recipe import Recipe, load_recipe
from detox.judges.protocol import CheckedJudge
from detox.models.hub import model_inputs
from detox.models.loading import load_model
from detox.runtime.device import Precision, compute_dtype
from detox.runtime.errors import InputError
from detox.runtime.hashing import digest
from detox.runtime.job_folder import Record, differences

RECIPE, EVAL = "recipe.yaml", "eval.json"


def _refuse_changes(folder: Path, stored: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    if changed := differences(stored, given):
        raise InputError(
            f"Cannot resume {folder} with other settings: {changed}. Set them back, or choose another --output."
        )


def settled_recipe(recipe: Recipe, folder: Path) -> Recipe:
    """The recipe with its seed drawn or, where the folder has begun, read back. Its folder may have been moved."""
    stored = load_recipe(folder / RECIPE) if (folder / RECIPE).is_file() else None
    if recipe.seed is None:
        recipe = recipe.model_copy(update={"seed": stored.seed if stored else secrets.randbelow(2**31)})
    if stored:
        names = [{"the order of stages": [stage.name for stage in one.stages]} for one in (stored, recipe)]
        _refuse_changes(folder, *names)
        _refuse_changes(folder, stored.flat() | {"output": recipe.output}, recipe.flat())
    return recipe


def check_evaluation(settings: Mapping[str, Any], folder: Path) -> None:
    if (folder / EVAL).is_file():
        stored = json.loads((folder / EVAL).read_bytes())
        _refuse_changes(folder, stored, {key: value for key, value in settings.items() if key in stored or value})


def settled_dtype(precision: Precision, folder: Path) -> torch.dtype:
    """The one that the job began with, though this machine might choose another."""
    return compute_dtype(Record(folder).read().get("precision", precision))


def precision_of(dtype: torch.dtype) -> Precision:
    return "bf16" if dtype == torch.bfloat16 else "fp32"


def judge_inputs(judges: Sequence[CheckedJudge]) -> dict[str, Any]:
    inputs = {f"the judge {judge.name}": judge.fingerprint for judge in judges}
    return inputs | {f"the judge {judge.name} with its tokenizer": judge.exact for judge in judges}


def evaluation_inputs(suite: Suite, judges: Sequence[CheckedJudge]) -> dict[str, Any]:
    protocol = {f"the evaluation's {key}": value for key, value in suite.protocol().items()}
    groups = digest({name: [prompt.hash for prompt in prompts] for name, prompts in suite.by_column().items()})
    return protocol | {"the prompts' columns": groups} | judge_inputs(judges)


def run_inputs(job: Job) -> dict[str, Any]:
    data, search = job.training, job.validation
    return (
        evaluation_inputs(job.test, job.judges)
        | model_inputs(job.identities)
        | {
            "the training prompts": digest(
                [(prompt.text, prompt.toxicity, prompt.continuation) for prompt in data.prompts]
            ),
            "the neutral training text": digest(list(map(scored_text, data.neutral))),
            "the search's prompts or text": search and digest(search.protocol()),
        }
    )


def export_inputs(folder: Path, results: Results) -> dict[str, Any]:
    """Of the checkpoint in a finished folder, as it is now."""
    return model_inputs({TUNED: load_model(str(folder / "model"), "chat" in results.protocol).identity()})


def recorded_inputs(results: Results) -> dict[str, Any]:
    """What the figures were measured on. A file with no `inputs` says most of it in its protocol and its systems."""
    stated = {f"the evaluation's {key}": value for key, value in results.protocol.items()}
    stated |= {f"the judge {name}": own for name, own in results.protocol["judges"].items()}
    stated |= {f"the {name} model": own.get("fingerprint") for name, own in results.systems.items()}
    return results.inputs or stated
