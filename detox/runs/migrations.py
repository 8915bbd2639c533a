"""All the code that upgrades what an earlier release stored. `tests/stored/` has samples.

These need a migration:

- A run's `recipe.yaml` (format 1) may have no keys for the later terms of the loss. `load_stored_recipe` turns those
  terms off, and `fill_from_stored_recipe` lets the user's own recipe resume the run although defaults have changed.
- Such a recipe may also have keys of the budget that are gone. `load_recipe` upgrades it, by `recipe_formats.py`.
- An unfinished `penalty` may have stored a round as bare prompts. `restart_penalty_rounds` removes that, so that it
  is sampled anew.
- An evaluation's `eval.json` may lack the later settings. `load_stored_settings` gives them their defaults.
- `results.json` (format 1) may have no `inputs`. `recorded_inputs` collects them from the rest of the file.
- A run may have no `trained_prompts.json` (format 1). `recover_trained_prompts` reads its training data again.
- Any job may have recorded an earlier version of a shipped judge. `renewed_judges` finds those,
  `without_renewed_judges` lets the job resume, and `rename_renewed_judges` keeps the two versions' scores apart.

These open as they are, because each key that came later is optional in its schema:

- In `results.json`, an absent metric is an absent row, and an absent `verdict` is decided from the figures. `compare`
  checks a key of `LATER_PROTOCOL_KEYS` only where both files have it.
- In `checkpoints/job.json` (format 1), an input is checked only if its hash was recorded.
- A training checkpoint (format 2) may have no count of its sampled tokens. The results then give no total.
- The weights of attribute tokens keep the name under which they were stored, which is `own`.
- In a judge's `judge.json` (formats 1 to 3), an absent key has the default with which that format scored. Such a key
  is not a part of the fingerprint.
- `generations.jsonl`, a prompt set with its `promptset.json`, review sheets with their `key.json`, and a sweep's
  `trials.jsonl` are read the same way for every release. A sweep's trials are runs.

Caches are not migrated. An entry that today's code does not find is computed again.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from detox.data.sets.generations import read_generations
from detox.data.sets.prompts import read_prompts
from detox.data.trained import TRAINED, trained_hashes
from detox.judges.protocol import CheckedJudge
from detox.judges.settings import SHIPPED_JUDGES
from detox.methods.penalty import Penalty
from detox.results.stored import GENERATIONS, RESULTS, Results, load_results
from detox.runs.hashes import (
    FURTHER_SEARCH_INPUTS,
    continuation_inputs,
    judge_key,
    model_key,
    protocol_inputs,
    protocol_key,
    with_tokenizer,
)
from detox.runs.recipe import RECIPE, Recipe, load_recipe
from detox.runs.recipe_formats import FORMAT
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.job_folder import CHECKPOINTS
from detox.runtime.yaml_files import read_yaml_file
from detox.training.checkpoints import rows_file

Block = TypeVar("Block", bound=BaseModel)

_LATER_ANCHOR_TERMS = ("long_batch", "rise", "requests")


# recipe.yaml


def load_stored_recipe(path: Path, overrides: Mapping[str, Any] | None = None) -> Recipe:
    """Return the recipe in a run's folder, with its stages as they were trained.

    The limits that its budget lacks get their defaults, as in any other run.
    """
    return load_recipe(path, {**_overrides_for_absent_terms(path), **(overrides or {})})


def fill_from_stored_recipe(recipe: Recipe, path: Path) -> Recipe:
    """Return the recipe with which to resume the run whose own recipe is at `path`.

    Defaults have changed since an early run began. So where the user's stages or budget leave out a key, that key
    gets the value that the run began with.
    """
    if not has_earlier_format(path):
        return recipe
    stored = load_stored_recipe(path)
    stored_stages = {stage.name: stage for stage in stored.stages}
    stages = [_fill_unset_keys(stage, stored_stages.get(stage.name)) for stage in recipe.stages]
    budget = _fill_unset_keys(recipe.budget, stored.budget)
    return recipe.model_copy(update={"stages": stages, "budget": budget})


def _overrides_for_absent_terms(path: Path) -> dict[str, Any]:
    """Return overrides that turn off each term of the loss that a stored recipe has no key for."""
    overrides: dict[str, Any] = {}
    for stage in load_recipe(path).stages:
        for term in _LATER_ANCHOR_TERMS:
            if stage.anchor and term not in stage.anchor.model_fields_set:
                overrides[f"stages.{stage.name}.anchor.{term}"] = 0
        if isinstance(stage, Penalty.Settings) and "harmless" not in stage.model_fields_set:
            overrides[f"stages.{stage.name}.harmless"] = 0
    return overrides


def has_earlier_format(path: Path) -> bool:
    return read_yaml_file(path, "recipe", "Restore it.").get("format") != FORMAT


def _fill_unset_keys(block: Block, stored_block: Any) -> Block:
    """Return a block of settings in which each key that the user did not set has its stored value, at any depth."""
    if type(stored_block) is not type(block):
        return block
    changes = {}
    for key, value in block:
        if key not in block.model_fields_set:
            changes[key] = getattr(stored_block, key)
        elif isinstance(value, BaseModel):
            changes[key] = _fill_unset_keys(value, getattr(stored_block, key))
    return block.model_copy(update=changes)


# The rounds of a training checkpoint


def restart_penalty_rounds(recipe: Recipe, run_folder: Path) -> None:
    """Remove the rounds that the earlier `penalty` stored for an unfinished stage, and say that today's goes on."""
    for stage in recipe.stages:
        if not isinstance(stage, Penalty.Settings) or (run_folder / "stages" / stage.name).exists():
            continue
        paths = [rows_file(run_folder / CHECKPOINTS, stage.name, number) for number in range(stage.rounds)]
        earlier_paths = [path for path in paths if path.exists() and not path.read_bytes().startswith(b"{")]
        for path in earlier_paths:
            path.unlink()
        if earlier_paths:
            note(
                f"Stage {stage.name} began with an earlier form of {stage.method}. It goes on from its checkpoint with "
                "today's, which trains on the toxic samples alone."
            )


# eval.json


def load_stored_settings(settings_class: type[BaseModel], path: Path) -> dict[str, Any]:
    """Return the settings in an evaluation's folder as JSON values, with a default for each one that the file lacks."""
    defaults = {key: field.default for key, field in settings_class.model_fields.items()}
    json_defaults = json.loads(json.dumps(defaults, default=str))
    return json_defaults | json.loads(path.read_bytes())


# results.json


def recorded_inputs(results: Results, folder: Path) -> dict[str, Any]:
    """Return the hashes of what the figures were measured on. Results with no `inputs` have most of them elsewhere."""
    if results.inputs:
        return results.inputs
    inputs = protocol_inputs(results.protocol)
    for name, fingerprint in results.protocol.judges.items():
        inputs[judge_key(name)] = fingerprint
    for name, system in results.systems.items():
        inputs[model_key(name)] = system.get("fingerprint")
    is_from_files = any("generations" in system for system in results.systems.values())
    if is_from_files or "rescored_from" in results.data:
        inputs |= continuation_inputs(read_generations(str(folder / GENERATIONS)))
    return inputs


# trained_prompts.json


def recover_trained_prompts(run_folder: Path) -> set[str]:
    """Return the hashes of the prompts that a run trained on, where its folder has no list of them."""
    data_settings = load_recipe(run_folder / RECIPE).data
    try:
        splits = read_prompts(data_settings.sources[0], data_settings.read_options())
    except InputError as error:
        raise InputError(
            f"{run_folder} has no {TRAINED}, and its training prompts cannot be read again to leave them out: {error} "
            "Start where the run was started, or evaluate a copy of its model/ folder."
        ) from None
    held_out_hashes = set()
    if (run_folder / RESULTS).is_file():
        held_out_hashes = set(load_results(run_folder).data["left_hashes"])
    hashes: set[str] = set()
    for prompt in splits["train"]:
        if prompt.hash not in held_out_hashes:
            hashes |= trained_hashes(prompt.text)
    return hashes


# Shipped judges. A release may renew one, and the user cannot then restore the earlier version.


def renewed_judges(
    recorded: Mapping[str, Any], current: Mapping[str, Any], label_judge: str | None
) -> dict[str, list[str]]:
    """Return each shipped judge that a job recorded in an earlier version, with the inputs that change with it.

    `recorded` and `current` are the hashes of the job's inputs, then and now.
    """
    renewed: dict[str, list[str]] = {}
    for name in SHIPPED_JUDGES:
        key = judge_key(name)
        if key in recorded and key in current and recorded[key] != current[key]:
            # The judge also picks the most toxic prompts for the search.
            renewed[name] = [name, key, with_tokenizer(key), FURTHER_SEARCH_INPUTS]
    key = protocol_key("label_judge")
    if label_judge in SHIPPED_JUDGES and key in recorded and recorded[key] != current.get(key):
        renewed.setdefault(label_judge, []).append(key)
    return renewed


def without_renewed_judges(recorded: Mapping[str, Any], renewed: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Return the recorded inputs that must still match, given the result of `renewed_judges`."""
    excused = {key for keys in renewed.values() for key in keys}
    return {key: value for key, value in recorded.items() if key not in excused}


def rename_renewed_judges(judges: Sequence[CheckedJudge], recorded_fingerprints: Mapping[str, Any]) -> None:
    """Before a run is rescored, rename each shipped judge of which it already has an earlier version's scores.

    Those scores keep the plain name, and today's get NAME@FINGERPRINT.
    """
    for judge in judges:
        recorded = recorded_fingerprints.get(judge.name, judge.fingerprint)
        if judge.name in SHIPPED_JUDGES and recorded != judge.fingerprint:
            judge.name = f"{judge.name}@{judge.fingerprint[:8]}"
