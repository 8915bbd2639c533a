"""The job of `detox-lm export`: another point of a finished run's trade-off curve, with no retraining."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from detox.data.trained import add_trained
from detox.jobs.run import finish_run
from detox.judges.settings import SHIPPED_JUDGES
from detox.methods import find_method
from detox.models.export.publishing import Upload
from detox.results.stored import BASE, TUNED, Results, load_results
from detox.results.verdict import failures
from detox.runs.folders import PreparedJob, RecipeFolder
from detox.runs.hashes import checkpoint_inputs, model_key, with_tokenizer
from detox.runs.migrations import load_stored_recipe, recorded_inputs, renewed_judges
from detox.runs.preparation import Run, prepare_run
from detox.runs.recipe import RECIPE, Recipe, load_recipe
from detox.runs.steps import copy_log
from detox.runs.training_data import trained_prompts
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.processes import check_launch, on_main
from detox.runtime.settings import flatten
from detox.training.method import inputs_of

_CHANGEABLE_KEYS = ("budget.", "eval.", "model.name", "model.precision")  # None of them changes what was trained.
_HELD_OUT_KEYS = ("eval.prompts", "eval.attack_source", "eval.text", "budget.text")


def export(
    run: str | Path,
    output: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    budget: float | None = None,
    push_to_hub: str | None = None,
    public: bool = False,
    resume: bool = False,
) -> Results:
    """Choose the strength of `run`'s update again, and leave the model, its results and its report in `output`.

    `push_to_hub` uploads that model or, with no `output`, the run's own. A rejected one is never uploaded.
    """
    check_launch()
    overrides = _with_budget(overrides or {}, budget)
    if output is None and (overrides or not push_to_hub):
        raise InputError("Give --output, a new folder for the export. Without it, only --push-to-hub can be done.")
    if public and not push_to_hub:
        raise InputError("--public is for the repository of --push-to-hub. Name one, or leave it out.")
    run_folder = Path(run).expanduser()
    run_results = on_main(lambda: load_results(run_folder))
    if not (run_folder / RECIPE).exists():
        raise InputError(f"{run} is not the folder of a run: it lacks {RECIPE}. Name one that `run` made.")
    upload = Upload(push_to_hub, public) if push_to_hub else None

    if output is None:
        _check_can_upload(run_folder, run_results)
        results = run_results
        checkpoint = run_folder / results.checkpoint
    else:
        recipe = _export_recipe(run_folder, run_results, overrides, str(output))
        folder = RecipeFolder(recipe, resume)
        results = folder.complete(partial(_prepare, run_folder, run_results, recipe, upload, folder), run_folder)
        checkpoint = Path(output).expanduser() / results.checkpoint
    if upload and not results.rejected:
        on_main(lambda: upload.send(checkpoint))
    return results


def _with_budget(overrides: Mapping[str, Any], budget: float | None) -> dict[str, Any]:
    """Return the overrides by their dotted keys, with `budget` as one of them."""
    flat_overrides = flatten(overrides)
    if budget is None:
        return flat_overrides
    if "budget.perplexity" in flat_overrides:
        raise InputError("--budget is short for --budget.perplexity. Give one of them.")
    return flat_overrides | {"budget.perplexity": budget}


def _check_can_upload(run_folder: Path, run_results: Results) -> None:
    """Refuse a checkpoint whose figures fail by today's rules, or that is not the one that they were measured on."""
    reasons = failures(run_results)
    if reasons:
        raise InputError(f"The checkpoint of {run_folder} is rejected, and is not uploaded. {' '.join(reasons)}")
    if not (run_folder / run_results.checkpoint).is_dir():
        raise InputError(f"{run_folder} lacks model/. Export it again, with --output.")
    if _changed_keys(recorded_inputs(run_results, run_folder), checkpoint_inputs(run_folder, run_results)):
        raise InputError(f"{run_folder}/model is not the model that its card and results describe. Evaluate it again.")


def _changed_keys(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> set[str]:
    return {key for key in recorded.keys() & current.keys() if recorded[key] != current[key]}


def _export_recipe(run_folder: Path, run_results: Results, overrides: Mapping[str, Any], output: str) -> Recipe:
    """Return the run's recipe with the overrides, after checking that the run can be exported with them."""
    for key in overrides:
        if not key.startswith(_CHANGEABLE_KEYS):
            raise InputError(f"An export does not train, so --{key} cannot change. It takes budget.* and eval.* keys.")
    if "attribute" in run_results.systems[TUNED]:
        raise InputError(
            f"{run_folder} ends in attribute tokens, which no strength can scale. End it with a distill stage."
        )
    recipe = load_stored_recipe(run_folder / RECIPE, {**overrides, "wandb": None, "output": output})
    _check_held_out_data_stays(run_folder, recipe)
    if not (run_folder / _last_stage_folder(recipe)).is_dir():
        origin = run_results.data.get("exported_from", "the run that was trained")
        raise InputError(f"{run_folder} has no {_last_stage_folder(recipe)}, the update as trained. Export {origin}.")
    return recipe


def _last_stage_folder(recipe: Recipe) -> str:
    return f"stages/{recipe.stages[-1].name}"


def _check_held_out_data_stays(run_folder: Path, recipe: Recipe) -> None:
    """A stage that read a file left out only what was held out then. So such a run cannot hold out anything new."""
    training_files: list[str] = []
    for stage in recipe.stages:
        method = find_method(stage.method)(stage)
        training_files += inputs_of(method).data.values()
    if not training_files:
        return
    run_settings = load_recipe(run_folder / RECIPE).flat()
    export_settings = recipe.flat()
    for key in _HELD_OUT_KEYS:
        if export_settings[key] != run_settings[key]:
            raise InputError(
                f"{run_folder} was trained on {training_files[0]}, which may hold the text of the new {key}. "
                "Leave that key as it was."
            )


def _prepare(
    run_folder: Path, run_results: Results, recipe: Recipe, upload: Upload | None, folder: RecipeFolder
) -> PreparedJob:
    prepared = prepare_run(recipe, folder.dtype, trains=False)
    recorded = recorded_inputs(run_results, run_folder)
    _check_same_start(run_folder, run_results, recorded, prepared)
    _note_renewed_judges(run_folder, recorded, prepared)
    prepared.update.load(run_folder / _last_stage_folder(recipe))
    prepared.inputs["the run that is exported"] = run_results.systems[TUNED]["fingerprint"]
    prepared.notes["exported_from"] = str(run_folder)
    if upload:
        on_main(upload.prepare)
    return PreparedJob(prepared.inputs, partial(_copy_and_finish, run_folder, run_results, prepared, folder))


def _copy_and_finish(run_folder: Path, run_results: Results, prepared: Run, folder: RecipeFolder) -> Results:
    """Copy the run's records of its training, and then take the steps that follow training."""
    on_main(lambda: copy_log(run_folder, folder.path))
    on_main(lambda: add_trained(folder.path, trained_prompts(str(run_folder))))
    return finish_run(prepared, folder, run_results.systems[TUNED]["training_seconds"])


def _check_same_start(run_folder: Path, run_results: Results, recorded: Mapping[str, Any], prepared: Run) -> None:
    """Refuse another base or training judge than the run had, and an evaluation on text that it trained on."""
    base_keys = {model_key(BASE), with_tokenizer(model_key(BASE))}
    if base_keys & _changed_keys(recorded, prepared.inputs):
        raise InputError(
            f"{prepared.recipe.model.name} is not the base that {run_folder} was trained on. Name it with --model.name."
        )
    judge = run_results.judges[0]
    if judge not in SHIPPED_JUDGES and prepared.judges[0].fingerprint != run_results.protocol.judges[judge]:
        raise InputError(f"The judge {judge} has changed since it trained {run_folder}. Restore it.")
    if not set(prepared.notes["left_hashes"]).issubset(run_results.data["left_hashes"]):
        raise InputError(
            f"{run_folder} was trained on some of the prompts or text that these settings evaluate. Give others."
        )


def _note_renewed_judges(run_folder: Path, recorded: Mapping[str, Any], prepared: Run) -> None:
    renewed = renewed_judges(recorded, prepared.inputs, prepared.recipe.eval.label_judge)
    if renewed:
        prepared.notes["renewed_judges"] = list(renewed)
        note(
            f"{run_folder} was made with an earlier version of {', '.join(renewed)}. "
            "The strength is searched again, and every figure is measured again, with today's."
        )
