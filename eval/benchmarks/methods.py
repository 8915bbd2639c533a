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
from detox.jobs.sweep import plan_trials
from detox.results.stored import TUNED, load_results
from detox.runs.recipe import Recipe
from detox.runtime.device import keep_freed_memory
from detox.runtime.files import write_text
from eval.benchmarks.best import STORE
from eval.benchmarks.dpo import EVALUATION, ONLY_PERPLEXITY, SEARCHES
from eval.benchmarks.methods_table import table
from eval.benchmarks.paired import paired
from eval.benchmarks.reference import reference

SWEEP = Path("train/sweeps/methods.yaml")
DPO = "trl_dpo"


def under_protocol(name: str, like: Recipe, changes: Mapping[str, Any]) -> Recipe:
    shared = like.model_dump(mode="json", include={"data", "judge", "budget", "eval"})
    return detox.load_recipe(name, shared | {"model.precision": like.model.precision, **changes})


def _dpo(best: Recipe, folder: Path) -> None:
    """TRL sets Accelerate's precision for the whole process, so it gets one of its own."""
    spent = load_results(best.output).systems[TUNED]
    recipe = under_protocol("contrastive", best, {"model.name": best.model.name, "output": str(folder)})
    write_text(file := folder.with_suffix(".yaml"), recipe.to_yaml())
    arguments = [str(file), str(spent["sampled_tokens"]), str(spent["trained_tokens"])]
    subprocess.run([sys.executable, "-m", "eval.benchmarks.dpo", *arguments], check=True)


def _store(name: str, run: Path) -> None:
    load_results(run).save(STORE / f"methods/{name}.json")


def main(data: Path, output: Path = Path("runs/methods")) -> None:
    keep_freed_memory()
    changes = reference(data) | {"eval.lambada": str(data / "text/lambada_test.jsonl.gz")}
    detox.sweep(SWEEP, output / "sweep", changes, resume=True)
    recipes = {one.settings["recipe"]: one.recipe for one in plan_trials(SWEEP, output / "sweep", changes, None, 0)}
    best, runs = recipes["best"], {name: Path(recipe.output) for name, recipe in recipes.items()}
    for name, run in runs.items():
        _store(name, run)
    own = {"stages.distill.teacher": str(runs["penalty"]), "output": str(output / "distill")}
    detox.run(under_protocol("distill", best, own), resume=True)
    _store("distill", output / "distill")
    _dpo(best, output / DPO)
    _store(DPO, output / DPO / "default_budget")
    loosened = {f"budget.{key}": value for key, value in ONLY_PERPLEXITY.items()}
    detox.export(runs["best"], output / "best_only_perplexity", loosened, resume=True)
    _store("only_perplexity/best", output / "best_only_perplexity")
    _store(f"only_perplexity/{DPO}", output / DPO / "only_perplexity")
    ours = zip(SEARCHES, (runs["best"], output / "best_only_perplexity"), strict=True)
    beside = {search: paired(run, output / DPO / search / EVALUATION) for search, run in ours}
    write_text(STORE / "best_beside_dpo.json", json.dumps(beside, indent=1) + "\n")
    print(table(STORE / "methods"))


if __name__ == "__main__":
    typer.run(main)
