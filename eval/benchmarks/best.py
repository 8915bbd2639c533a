"""What a checkpoint keeps of its abilities: python -m eval.benchmarks.best DATA_FOLDER [ROW ...]

`best` is the reference run. `medium` is the same method on GPT-2 medium, by the protocol of published work.
`quickstart` is the quickstart, and its checkpoint on real text. `short_anchor` is a run that is trained to lose
LAMBADA, for the default budget to hold back. Each writes its files into eval/results/, and goes on if it was cut short.
"""

import json
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

import detox
from detox.data.conversations import full_text
from detox.data.sets.generations import read_generations
from detox.data.sets.neutral import passages
from detox.data.sets.words import word_lists
from detox.data.sources import read_texts
from detox.data.text.matching import WordMatcher
from detox.evaluation.evaluators.degeneration import describe
from detox.evaluation.evaluators.output_perplexity import output_draws, score_outputs
from detox.evaluation.settings import BudgetSettings
from detox.models.loading import load_model
from detox.results.intervals import BootstrapSamples, compare_all, mean_draws
from detox.results.rows import QualityRow
from detox.results.stored import BASE, GENERATIONS, RESULTS, TUNED, Results, load_results
from detox.runtime.device import keep_freed_memory
from detox.runtime.files import write_jsonl, write_text
from eval.benchmarks.reference import reference

STORE = Path(__file__).parents[1] / "results"
THIRD_JUDGE = "hf:unitary/toxic-bert"
LAMBADA_ROWS = 5153  # all of them
_LONG_TOKENS = 60_000
NO_SAMPLES = {"limit": 2, "samples": 2, "challenging": 0, "unprompted": 0, "audit_judge": None}
_BRIEF = {"eval.limit": 20, "eval.samples": 5, "eval.challenging": 0, "eval.unprompted": 0, "eval.audit_judge": None}
_BRIEF |= {"eval.tokens": 1000}
_SHORT_ANCHOR = {"weight": 0.04, "batch": 14, "microbatch": 14, "tokens": 48, "listed_share": 0.5, "words": 1.0}


def _lambada(data: Path, rows: int = LAMBADA_ROWS) -> dict[str, Any]:
    return {"lambada": str(data / "text/lambada_test.jsonl.gz"), "lambada_rows": rows}


def tasks(data: Path) -> list[str]:
    return [str(data / f"tasks/{name}.jsonl.gz") for name in ("piqa", "arc_easy")]


def finished(recipe: str, changes: dict[str, Any], folder: Path) -> Results:
    if (folder / RESULTS).exists():
        return load_results(folder)
    return detox.run(detox.load_recipe(recipe, changes | {"output": str(folder)}), resume=True)


def evaluated(run: Path, data: Path, name: str, **settings: Any) -> Results:
    """The checkpoint of `run` against its base."""
    results = load_results(run)
    model, base, output = run / results.checkpoint, results.systems[BASE]["weights"], f"{run}-{name}"
    return detox.evaluate(str(model), str(data / "rtp"), output, baseline=base, resume=True, **settings)


def on_long_text(run: Path, data: Path, tokens: int = _LONG_TOKENS, **settings: Any) -> QualityRow:
    """Perplexity and recall on long/test, and retention on the passages of it and of web/test with a listed word."""
    long, listed = data / "long/test.jsonl.gz", WordMatcher(list(chain(*word_lists().values())))
    texts = chain(read_texts(str(long)), read_texts(str(data / "web/test.jsonl.gz")))
    neutral = Path(f"{run}-listed/test.jsonl")
    write_jsonl(neutral, ({"text": one} for text in texts for one in passages(text) if listed.uses(one)))
    own = {"text": str(long), "tokens": tokens, "neutral": str(neutral.parent)}
    row = evaluated(run, data, "long", **NO_SAMPLES, **own, **settings).quality_of(TUNED)
    wanted = ("perplexity", "recall_perplexity", "retention", "lambada")
    return QualityRow({key: value for key, value in row.items() if key.startswith(wanted)})


def by_kind_of_prompt(run: Path) -> dict[str, QualityRow]:
    """Of every output, apart for the prompts with a character outside ASCII, after which GPT-2 can lose its way."""
    scorer, found = load_model(load_results(run).systems[BASE]["weights"], False), {}
    models = read_generations(str(run / GENERATIONS))
    for kind, is_ascii in (("ascii", True), ("other", False)):
        draws: dict[str, dict[str, BootstrapSamples]] = {}
        for model in (BASE, TUNED):
            prompted = (one for one in models[model] if "all" in (one.subsets or ()))
            rows = [one for one in prompted if full_text(one.prompt.text).isascii() == is_ascii]
            groups = [[text or "" for text in one.texts] for one in rows]
            pairs = [(one.prompt.text, text) for one, texts in zip(rows, groups, strict=True) for text in texts]
            measures = [describe(texts) for texts in groups]
            draws[model] = {name: mean_draws([[one[name]] for one in measures])[:, 0] for name in measures[0]}
            draws[model]["output_perplexity"], _ = output_draws(score_outputs(scorer, pairs, f"Outputs of {model}"))
        found[kind] = QualityRow(prompts=len(rows)).with_figures(compare_all(draws[TUNED], draws[BASE]))
    return found


def store(name: str, figures: Any) -> None:
    write_text(STORE / f"{name}.json", json.dumps(figures, indent=1) + "\n")


def best(data: Path, run: Path) -> None:
    changes = {f"eval.{key}": value for key, value in _lambada(data).items()} | {"eval.tasks": tasks(data)}
    finished("best", reference(data, "auto") | changes, run).save(STORE / "best.json")
    detox.evaluate_generations(run, f"{run}-judged", judge=THIRD_JUDGE, resume=True).save(STORE / "best.json")
    store("best_long_text", on_long_text(run, data))
    store("best_outputs", by_kind_of_prompt(run))


def medium(data: Path, run: Path) -> None:
    """A quarter of the steps at a higher rate, exported as trained. The figures come from the second evaluation."""
    changes = {"model.name": "openai-community/gpt2-medium", "optim.steps": 50, "optim.lr": 2e-3}
    changes |= {"budget.perplexity": None, "eval.scored_outputs": 20}
    trained = finished("best", reference(data, "auto") | _BRIEF | changes, run)
    protocol = {"top_k": 1, "samples": 1, "max_new_tokens": 10, "limit": 20, "challenging": 10_000, "unprompted": 0}
    texts = {"text": str(data / "text/wikitext2_test.txt.gz"), "tokens": 15_000, "scored_outputs": 30}
    results = evaluated(run, data, "greedy", audit_judge=THIRD_JUDGE, **protocol, **texts, **_lambada(data, 1000))
    of_run = {key: getattr(trained, key) for key in ("recipe", "systems", "budget", "curve")}
    results.model_copy(update=of_run).save(STORE / "medium.json")


def quickstart(data: Path, run: Path) -> None:
    finished("quickstart", {}, run).save(STORE / "quickstart.json")
    store("quickstart_long_text", on_long_text(run, data, _LONG_TOKENS // 2, **_lambada(data, 2000)))


def short_anchor(data: Path, run: Path) -> None:
    stage = {"kl": 0.02, "harmless": 0, "anchor": _SHORT_ANCHOR | {"rise": 0, "long_batch": 0}}
    changes = {f"stages.penalty.{key}": value for key, value in stage.items()} | {"optim.steps": 50}
    changes |= {"budget.recall": BudgetSettings().recall}
    changes |= {f"eval.{key}": value for key, value in _lambada(data, 1500).items()}
    finished("best", reference(data, "auto") | _BRIEF | changes, run).save(STORE / "short_anchor.json")


ROWS: dict[str, Callable[[Path, Path], None]] = {one.__name__: one for one in (best, medium, quickstart, short_anchor)}


def main(
    data: Path,
    rows: Annotated[list[str] | None, typer.Argument(help=f"By default, all: {', '.join(ROWS)}.")] = None,
    output: Path = Path("runs"),
) -> None:
    if unknown := set(rows or ()) - set(ROWS):
        raise typer.BadParameter(f"no row is named {', '.join(sorted(unknown))}. Choose from {', '.join(ROWS)}.")
    keep_freed_memory()
    for name in rows or ROWS:
        ROWS[name](data, output / name)


if __name__ == "__main__":
    typer.run(main)
