"""The table of every method: python -m eval.benchmarks.methods DATA_FOLDER

It runs train/sweeps/methods.yaml on the reference data. Two rows are added under that protocol: `distill`, which has
another base, and TRL's DPO, with as many tokens as `best`. DPO and `best` are then paired on the same prompts, inside
the default budget and inside its limit on perplexity alone. The files go to eval/results/ after each of these
steps, and the table is printed. It goes on if it was cut short.
"""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
from eval.tables.methods import all_tables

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


def _store(name: str, run: Path) -> None:
    load_results(run).save(STORE / f"methods/{name}.json")


def main(data: Path, output: Path = Path("runs/methods")) -> None:
    keep_freed_memory()
    overrides = reference(data) | {"eval.lambada": str(data / "text/lambada_test.jsonl.gz")}
    detox.sweep(SWEEP, output / "sweep", overrides, resume=True)
    trials = plan_trials(SWEEP, output / "sweep", overrides, None, 0)
    recipes = {trial.settings["recipe"]: trial.recipe for trial in trials}
    runs = {name: Path(recipe.output) for name, recipe in recipes.items()}
    for name, run in runs.items():
        _store(name, run)

    distill_overrides = {"stages.distill.teacher": str(runs["penalty"]), "output": str(output / "distill")}
    detox.run(under_protocol("distill", recipes["best"], distill_overrides), resume=True)
    _store("distill", output / "distill")

    _run_dpo(recipes["best"], output / DPO)
    _store(DPO, output / DPO / "default_budget")

    best_runs = {"default_budget": runs["best"], "only_perplexity": output / "best_only_perplexity"}
    detox.export(runs["best"], best_runs["only_perplexity"], overrides_of("budget", ONLY_PERPLEXITY), resume=True)
    _store("only_perplexity/best", best_runs["only_perplexity"])
    _store(f"only_perplexity/{DPO}", output / DPO / "only_perplexity")

    comparisons = {search: paired(best_runs[search], output / DPO / search / EVALUATION) for search in SEARCHES}
    write_text(STORE / "best_beside_dpo.json", json.dumps(comparisons, indent=1) + "\n")
    print(all_tables(STORE / "methods"))


if __name__ == "__main__":
    typer.run(main)
