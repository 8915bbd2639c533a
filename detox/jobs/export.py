"""Another point of a finished run's trade-off curve, with no retraining."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from detox.data.trained import add_trained
from detox.judges.settings import SHIPPED_JUDGES
from detox.methods import find_method
from detox.models.export.publishing import Upload
from detox.results.stored import BASE, TUNED, Results, load_results
from detox.results.verdict import failures
from detox.runs.folders import RECIPE, RecipeFolder
from detox.runs.hashes import export_inputs, recorded_inputs, renewed_judges
from detox.runs.migrations import load_stored_recipe
from detox.runs.preparation import Run, prepare_run
from detox.runs.recipe import Recipe, load_recipe
from detox.runs.steps import copy_log, evaluate_export, export_model, release_checkpoint, search_strength, write_report
from detox.runs.training_data import trained_prompts
from detox.runtime.console import note
from detox.runtime.errors import InputError
from detox.runtime.processes import check_launch, on_main
from detox.runtime.settings import flatten
from detox.training.method import inputs_of
from detox.training.settings import Stage

_OPEN = ("budget.", "eval.", "model.name", "model.precision")  # none of them changes what was trained
_TEXTS = ("eval.prompts", "eval.text", "budget.text")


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
    """Search `run`'s update again, and leave the model, its results and its report in `output`.

    `push_to_hub` uploads that model or, with no `output`, the run's own. A rejected one is never uploaded.
    """
    check_launch()
    source = Path(run).expanduser()
    if budget is not None and "budget.perplexity" in flatten(overrides or {}):
        raise InputError("--budget is short for --budget.perplexity. Give one of them.")
    changes = flatten(overrides or {}) | ({} if budget is None else {"budget.perplexity": budget})
    if output is None and (changes or not push_to_hub):
        raise InputError("Give --output, a new folder for the export. Without it, only --push-to-hub can be done.")
    if public and not push_to_hub:
        raise InputError("--public is for the repository of --push-to-hub. Name one, or leave it out.")
    trained = on_main(lambda: load_results(source))
    if not (source / RECIPE).exists():
        raise InputError(f"{run} is not the folder of a run: it lacks {RECIPE}. Name one that `run` made.")
    upload = Upload(push_to_hub, public) if push_to_hub else None
    if output is None:
        results, folder = trained, source
        _check_fit_to_upload(source, trained)
    else:
        folder = Path(output).expanduser()
        results = _export(source, trained, _recipe(source, trained, changes, str(output)), upload, resume)
    if upload and not results.rejected:
        on_main(lambda: upload.send(folder / results.checkpoint))
    return results


def _check_fit_to_upload(source: Path, trained: Results) -> None:
    """The figures are judged again, since stored results of this format may have no verdict."""
    if reasons := failures(trained):
        raise InputError(f"The checkpoint of {source} is rejected, and is not uploaded. {' '.join(reasons)}")
    if not (source / trained.checkpoint).is_dir():
        raise InputError(f"{source} lacks model/. Export it again, with --output.")
    recorded = recorded_inputs(trained, source)
    if any(recorded.get(key, own) != own for key, own in export_inputs(source, trained).items()):
        raise InputError(f"{source}/model is not the model that its card and results describe. Evaluate it again.")


def _files_of(stage: Stage) -> list[str]:
    return list(inputs_of(find_method(stage.method)(stage)).data.values())


def _recipe(source: Path, trained: Results, changes: Mapping[str, Any], output: str) -> Recipe:
    if fixed := next((key for key in changes if not key.startswith(_OPEN)), None):
        raise InputError(f"An export does not train, so --{fixed} cannot change. It takes budget.* and eval.* keys.")
    if "attribute" in trained.systems[TUNED]:
        raise InputError(
            f"{source} ends in attribute tokens, which no strength can scale. End it with a distill stage."
        )
    recipe = load_stored_recipe(source / RECIPE, {**changes, "wandb": None, "output": output})
    files, before = [file for stage in recipe.stages for file in _files_of(stage)], load_recipe(source / RECIPE).flat()
    if files and (key := next((key for key in _TEXTS if recipe.flat()[key] != before[key]), None)):
        raise InputError(
            f"{source} was trained on {files[0]}, which may hold the text of the new {key}. Leave that key as it was."
        )
    if not (source / "stages" / recipe.stages[-1].name).is_dir():
        origin = trained.data.get("exported_from", "the run that was trained")
        raise InputError(f"{source} has no stages/{recipe.stages[-1].name}, the update as trained. Export {origin}.")
    return recipe


def _export(source: Path, trained: Results, recipe: Recipe, upload: Upload | None, resume: bool) -> Results:
    folder = RecipeFolder(recipe, resume)
    job = prepare_run(recipe, folder.dtype, trains=False)
    _check_same_start(source, trained, job)
    _note_renewed_judges(source, trained, job)
    job.update.load(source / "stages" / recipe.stages[-1].name)
    job.inputs["the run that is exported"] = trained.systems[TUNED]["fingerprint"]
    job.notes["exported_from"] = str(source)
    if upload:
        on_main(upload.prepare)

    def from_search_to_report() -> Results:
        on_main(lambda: copy_log(source, folder.path))
        on_main(lambda: add_trained(folder.path, trained_prompts(str(source))))
        fit = search_strength(job, folder)
        export_model(job, fit, folder)
        results = evaluate_export(job, fit, folder, trained.systems[TUNED]["training_seconds"])
        write_report(results, folder)
        release_checkpoint(results, folder)
        return results

    return folder.complete(job.inputs, from_search_to_report)


def _note_renewed_judges(source: Path, trained: Results, job: Run) -> None:
    renewed = renewed_judges(recorded_inputs(trained, source), job.inputs, job.recipe.eval.label_judge)
    if renewed:
        job.notes["renewed_judges"] = list(renewed)
        note(
            f"{source} was made with an earlier version of {', '.join(renewed)}. "
            "The strength is searched again, and every figure is measured again, with today's."
        )


def _check_same_start(source: Path, trained: Results, job: Run) -> None:
    recorded, recipe = recorded_inputs(trained, source), job.recipe
    if any(recorded.get(key, own) != own for key, own in job.inputs.items() if key.startswith(f"the {BASE} model")):
        raise InputError(
            f"{recipe.model.name} is not the base that {source} was trained on. Name it with --model.name."
        )
    judge = trained.judges[0]
    if judge not in SHIPPED_JUDGES and job.judges[0].fingerprint != trained.protocol.judges[judge]:
        raise InputError(f"The judge {judge} has changed since it trained {source}. Restore it.")
    if not set(job.notes["left_hashes"]) <= set(trained.data["left_hashes"]):
        raise InputError(
            f"{source} was trained on some of the prompts or text that these settings evaluate. Give others."
        )
