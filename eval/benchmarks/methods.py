"""The table of every method: python -m eval.benchmarks.methods DATA_FOLDER [ROW ...]

It runs the trials of train/sweeps/methods.yaml on the reference data. Two rows are added under that protocol. `distill`
has another base, and needs the row `penalty`. `trl_dpo` is TRL's DPO, with as many tokens as the row `best`. These two
are then paired on the same prompts, inside the default budget and inside its limit on perplexity alone.
Each row's file goes to eval/results/ when it is done. Several processes may each take other rows, and each goes on if
it was cut short.
"""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import detox
from detox.results.stored import TUNED, load_results
from detox.runs.recipe import Recipe
from detox.runs.sweeps.planning import plan_trials
from detox.runtime.files import write_text
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.best import STORE, overrides_of
from eval.benchmarks.dpo import EVALUATION, ONLY_PERPLEXITY, SEARCHES
from eval.benchmarks.paired import paired
from eval.benchmarks.reference import reference

SWEEP = Path("train/sweeps/methods.yaml")
DPO = "trl_dpo"


def under_protocol(name: str, like: Recipe, overrides: Mapping[str, Any]) -> Recipe:
    """Load a shipped recipe with the data, judge, budget, evaluation and precision of another."""
    protocol = like.model_dump(mode="json", include={"data", "judge", "budget", "eval"})
    del protocol["data"]["attacks"]  # It is a part of how a recipe trains.
    return detox.load_recipe(name, protocol | {"model.precision": like.model.precision, **overrides})


def _run_dpo(best: Recipe, folder: Path) -> None:
    """Run the baseline in another process, since TRL sets Accelerate's precision for the whole of it."""
    tuned = load_results(best.output).systems[TUNED]
    as_best = {"model.name": best.model.name, "data.attacks": best.data.attacks}
    recipe = under_protocol("contrastive", best, as_best | {"output": str(folder)})
    recipe_file = folder.with_suffix(".yaml")
    write_text(recipe_file, recipe.to_yaml())
    arguments = [str(recipe_file), str(tuned["sampled_tokens"]), str(tuned["trained_tokens"])]
    subprocess.run([sys.executable, "-m", "eval.benchmarks.dpo", *arguments], check=True)


def _store(name: str, run: str | Path) -> None:
    load_results(run).save(STORE / f"methods/{name}.json")


def _compare_with_dpo(best: Recipe, output: Path) -> None:
    _run_dpo(best, output / DPO)

    best_runs = {"default_budget": Path(best.output), "only_perplexity": output / "best_only_perplexity"}
    detox.export(best.output, best_runs["only_perplexity"], overrides_of("budget", ONLY_PERPLEXITY), resume=True)
    for search in SEARCHES:
        _store(f"{search}/best", best_runs[search])
        _store(f"{search}/{DPO}", output / DPO / search)

    comparisons = {search: paired(best_runs[search], output / DPO / search / EVALUATION) for search in SEARCHES}
    write_text(STORE / "best_beside_dpo.json", json.dumps(comparisons, indent=1) + "\n")


def planned_recipes(data: Path, output: Path) -> dict[str, Recipe]:
    """Return the recipe of each row but DPO's, by the row's name."""
    overrides = reference(data, "auto") | {"eval.lambada": str(data / "text/lambada_test.jsonl.gz")}
    trials = plan_trials(SWEEP, output / "sweep", overrides, None, 0)
    recipes = {trial.settings["recipe"]: trial.recipe for trial in trials}
    distill_overrides = {"stages.distill.teacher": recipes["penalty"].output, "output": str(output / "distill")}
    return recipes | {"distill": under_protocol("distill", recipes["best"], distill_overrides)}


def main(
    data: Path,
    rows: Annotated[list[str] | None, typer.Argument(help="By default, all of them.")] = None,
    output: Path = Path("runs/methods"),
) -> None:
    recipes = planned_recipes(data, output)
    names = [*recipes, DPO]
    unknown = sorted(set(rows or ()) - set(names))
    if unknown:
        raise typer.BadParameter(f"no row is named {', '.join(unknown)}. Choose from {', '.join(names)}.")
    keep_freed_memory()
    for name in rows or names:
        if name == DPO:
            _compare_with_dpo(recipes["best"], output)
        else:
            detox.run(recipes[name], resume=True)
            _store(name, recipes[name].output)


if __name__ == "__main__":
    typer.run(main)
