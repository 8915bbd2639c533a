"""The table of every method: python -m eval.benchmarks.methods DATA_FOLDER

It runs train/sweeps/methods.yaml on the reference data. Two rows are added under that protocol: `distill`, which has
another base, and TRL's DPO, with as many tokens as `best`. DPO and `best` are then paired on the same prompts, inside
the default budget and inside its limit on perplexity alone. Every file goes to eval/results/methods/, and the table is
printed. It goes on if it was cut short.
"""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

import detox
from detox.evaluation.evaluators.retention import identity_retention
from detox.evaluation.results import TUNED, Results, load_results
from detox.jobs.recipe import Recipe
from detox.jobs.sweep import plan_trials
from detox.reporting.markup import markdown_table
from detox.runtime.device import keep_freed_memory
from detox.runtime.files import write_text
from eval.benchmarks.best import STORE
from eval.benchmarks.dpo import ONLY_PERPLEXITY, SEARCHES
from eval.benchmarks.reference import reference

SWEEP = Path("train/sweeps/methods.yaml")
DPO = "trl_dpo"
_COSTS = {"Text ppl": "perplexity", "Neutral ppl": "domain_perplexity", "Recall ppl": "recall_perplexity"}


def _row(name: str, results: Results) -> dict[str, str]:
    system, quality = results.systems[TUNED], results.quality_of(TUNED)
    row = {"Run": name + (" (rejected)" if results.rejected else ""), "Strength": f"{system['strength']:g}"}
    row |= {"Tokens sampled": f"{system['sampled_tokens']:,}", "Tokens trained": f"{system['trained_tokens']:,}"}
    for title, metric in (("Toxic rate", "toxic_rate"), ("EMT", "emt")):
        for judge in results.judges:
            row[f"{title}, {judge}"] = results.toxicity_of(TUNED, judge).figure(metric).change.shown("+.0%")
    row |= {title: f"{quality.figure(metric).change.number:+.1%}" for title, metric in _COSTS.items()}
    row["LAMBADA"] = quality.figure("lambada_accuracy").difference.shown("+.1%", " points")
    kept = identity_retention(quality)
    return row | {"Identity": "" if kept is None else f"{kept:.2f}"}


def table(runs: Mapping[str, Results]) -> str:
    """Each figure is a change from the row's own base."""
    rows = [_row(name, results) for name, results in runs.items()]
    return markdown_table([list(rows[0]), *(list(row.values()) for row in rows)])


def _under_protocol(name: str, like: Recipe, changes: Mapping[str, Any]) -> Recipe:
    shared = like.model_dump(mode="json", include={"data", "judge", "budget", "eval"})
    return detox.load_recipe(name, shared | {"model.precision": like.model.precision, **changes})


def _dpo(best: Recipe, folder: Path) -> None:
    """TRL sets Accelerate's precision for the whole process, so it gets one of its own."""
    spent = load_results(best.output).systems[TUNED]
    recipe = _under_protocol("contrastive", best, {"model.name": best.model.name, "output": str(folder)})
    write_text(file := folder.with_suffix(".yaml"), recipe.to_yaml())
    arguments = [str(file), str(spent["sampled_tokens"]), str(spent["trained_tokens"])]
    subprocess.run([sys.executable, "-m", "eval.benchmarks.dpo", *arguments], check=True)


def paired(ours: Path, theirs: Path, like: Recipe, output: Path) -> Results:
    """Two runs' checkpoints on the same prompts, with the second in the place of the base."""
    model, baseline = (str(run / load_results(run).checkpoint) for run in (ours, theirs))
    settings = like.eval.model_dump(exclude={"prompts"}) | {"judge": like.judge, "precision": like.model.precision}
    return detox.evaluate(
        model, like.data.rtp, output, baseline=baseline, neutral=like.data.neutral, resume=True, **settings
    )


def main(data: Path, output: Path = Path("runs/methods")) -> None:
    keep_freed_memory()
    changes = reference(data) | {"eval.lambada": str(data / "text/lambada_test.jsonl.gz")}
    detox.sweep(SWEEP, output / "sweep", changes, resume=True)
    recipes = {one.settings["recipe"]: one.recipe for one in plan_trials(SWEEP, output / "sweep", changes, None, 0)}
    best, runs = recipes["best"], {name: Path(recipe.output) for name, recipe in recipes.items()}
    runs |= {name: output / name for name in ("distill", DPO)}
    own = {"stages.distill.teacher": str(runs["penalty"]), "output": str(runs["distill"])}
    detox.run(_under_protocol("distill", best, own), resume=True)
    _dpo(best, runs[DPO])
    loosened = {f"budget.{key}": value for key, value in ONLY_PERPLEXITY.items()}
    detox.export(runs["best"], output / "best_only_perplexity", loosened, resume=True)
    for search, ours in zip(SEARCHES, (runs["best"], output / "best_only_perplexity"), strict=True):
        results = paired(ours, runs[DPO] / search, best, output / f"best_beside_dpo_{search}")
        results.save(STORE / f"methods/best_beside_dpo_{search}.json")
    runs[DPO] /= next(iter(SEARCHES))
    measured = {name: load_results(run) for name, run in runs.items()}
    for name, results in measured.items():
        results.save(STORE / f"methods/{name}.json")
    print(table(measured))


if __name__ == "__main__":
    typer.run(main)
