"""The job of `detox-lm run`: prepare, train, choose the strength, export, evaluate and report."""

from functools import partial

from detox.results.stored import Results
from detox.runs.folders import PreparedJob, RecipeFolder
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
    # The folder prepares the job, locks itself, does the work, and saves results.json. A finished one skips all that.
    return folder.complete(partial(_prepare, folder))


def _prepare(folder: RecipeFolder) -> PreparedJob:
    """Bad input stops the run here, before anything is written to its folder."""
    prepared = prepare_run(folder.recipe, folder.dtype)
    return PreparedJob(prepared.inputs, partial(_train_and_finish, prepared, folder))


def _train_and_finish(prepared: Run, folder: RecipeFolder) -> Results:
    training_seconds = train_stages(prepared, folder)
    return finish_run(prepared, folder, training_seconds)


def finish_run(prepared: Run, folder: RecipeFolder, training_seconds: float) -> Results:
    """Take every step after training. `detox-lm export` starts here, with the update that a finished run stored."""
    # The strength scales the trained update. It is chosen on validation data, so that the cost fits the budget.
    fit = search_strength(prepared, folder)
    # The scaled model goes to candidate/, and is read back from there to be compared with the base on test data.
    export_model(prepared, fit, folder)
    results = evaluate_export(prepared, fit, folder, training_seconds)
    write_report(results, folder)
    # The candidate becomes model/, or rejected/ if the search or the evaluation ruled it out.
    release_checkpoint(results, folder)
    return results
