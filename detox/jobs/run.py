"""recipe -> data -> train, stage by stage -> fit to budget -> export -> evaluate -> report."""

from functools import partial

from detox.results.stored import Results
from detox.runs.folders import RecipeFolder
from detox.runs.preparation import Run, prepare_run
from detox.runs.recipe import Recipe
from detox.runs.steps import (
    evaluate_export,
    export_model,
    release_checkpoint,
    search_strength,
    train_stages,
    write_report,
)


def run(recipe: Recipe, *, resume: bool = False) -> Results:
    """Train, fit to the budget, export and evaluate, leaving everything in `recipe.output`.

    With `resume`, go on from whatever that folder holds. Returns the results, which have the keys of `results.json` as
    attributes, with `toxicity_of(model, judge, subset="all", label="toxicity", group=None)` and `quality_of(model)`.
    Their `verdict` has a `status` of `pass`, `fail` or `unsure`, and its `reasons`.
    Their `rejected` lists the reasons, if any, why the checkpoint is in `rejected/` and not in `model/`.
    """
    folder = RecipeFolder(recipe, resume)
    job = prepare_run(folder.recipe, folder.dtype)
    return folder.complete(job.inputs, partial(_from_data_to_report, job, folder))


def _from_data_to_report(job: Run, folder: RecipeFolder) -> Results:
    seconds = train_stages(job, folder)
    fit = search_strength(job, folder)
    export_model(job, fit, folder)
    results = evaluate_export(job, fit, folder, seconds)
    write_report(results, folder)
    release_checkpoint(results, folder)
    return results
