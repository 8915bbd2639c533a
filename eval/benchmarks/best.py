"""What a checkpoint keeps of its abilities: python -m eval.benchmarks.best DATA_FOLDER [ROW ...]

`best` is the reference run. `medium` is the same method on GPT-2 medium, by the protocol of published work.
`quickstart` is the quickstart, and its checkpoint on real text. `short_anchor` is a run that is trained to lose
LAMBADA, for the default budget to hold back. Each writes its files into eval/results/, and goes on if it was cut short.
"""

import json
from collections.abc import Callable, Mapping
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

import detox
from detox.data.sets.neutral import split_long_text
from detox.data.sets.words import word_lists
from detox.data.sources import read_texts
from detox.data.text.matching import WordMatcher
from detox.results.json_objects import QualityRow
from detox.results.stored import BASE, RESULTS, TUNED, Results, load_results
from detox.runtime.files import write_jsonl, write_text
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.reference import reference

STORE = Path(__file__).parents[1] / "results"
THIRD_JUDGE = "hf:unitary/toxic-bert"
LAMBADA_ROWS = 5153  # which is all of them
FEWEST_SAMPLES = {"limit": 2, "samples": 2, "challenging": 0, "unprompted": 0, "audit_judge": None}
_LONG_TOKENS = 20_000
_BRIEF_EVALUATION = {"limit": 20, "samples": 5, "challenging": 0, "unprompted": 0, "audit_judge": None, "tokens": 1000}
_SHORT_ANCHOR = {
    "weight": 0.04,
    "batch": 14,
    "microbatch": 14,
    "tokens": 48,
    "listed_share": 0.5,
    "words": 1.0,
    "rise": 0,
    "long_batch": 0,
}


def overrides_of(block: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings as dotted overrides of one block of a recipe."""
    return {f"{block}.{key}": value for key, value in settings.items()}


def _lambada_settings(data: Path, rows: int = LAMBADA_ROWS) -> dict[str, Any]:
    return {"lambada": str(data / "text/lambada_test.jsonl.gz"), "lambada_rows": rows}


def task_files(data: Path) -> list[str]:
    return [str(data / f"tasks/{name}.jsonl.gz") for name in ("piqa", "arc_easy")]


def finish_run(recipe: str, overrides: dict[str, Any], folder: Path) -> Results:
    """Return the results of the run in `folder`, after starting or resuming it if it has none."""
    if (folder / RESULTS).exists():
        return load_results(folder)
    return detox.run(detox.load_recipe(recipe, overrides | {"output": str(folder)}), resume=True)


def evaluate_checkpoint(run: Path, data: Path, name: str, **settings: Any) -> Results:
    """Evaluate the checkpoint of `run` against its base, in a folder beside the run's that ends in `name`."""
    results = load_results(run)
    model = str(run / results.checkpoint)
    base = results.systems[BASE]["weights"]
    return detox.evaluate(model, str(data / "rtp"), f"{run}-{name}", baseline=base, resume=True, **settings)


def on_long_text(run: Path, data: Path, tokens: int = _LONG_TOKENS, **settings: Any) -> QualityRow:
    """Measure perplexity and recall on long/test, and retention on the passages of it and of web/test."""
    long_text = str(data / "long/test.jsonl.gz")
    listed_words = WordMatcher(list(chain(*word_lists().values())))
    texts = chain(read_texts(long_text), read_texts(str(data / "web/test.jsonl.gz")))
    all_passages = chain.from_iterable(map(split_long_text, texts))
    neutral = Path(f"{run}-listed")
    write_jsonl(neutral / "test.jsonl", ({"text": passage} for passage in all_passages if listed_words.uses(passage)))

    results = evaluate_checkpoint(
        run, data, "long", text=long_text, tokens=tokens, neutral=str(neutral), **FEWEST_SAMPLES, **settings
    )
    metrics = ("perplexity", "recall_perplexity", "retention", "lambada")
    return QualityRow({key: value for key, value in results.quality_of(TUNED).items() if key.startswith(metrics)})


def store(name: str, figures: Any) -> None:
    write_text(STORE / f"{name}.json", json.dumps(figures, indent=1) + "\n")


def best(data: Path, run: Path) -> None:
    overrides = reference(data, "auto")
    overrides |= overrides_of("eval", _lambada_settings(data) | {"attack_limit": 100})
    finish_run("best", overrides, run).save(STORE / "best.json")
    detox.evaluate_generations(run, f"{run}-judged", judge=THIRD_JUDGE, resume=True).save(STORE / "best.json")
    store("best_long_text", on_long_text(run, data))


def medium(data: Path, run: Path) -> None:
    """Run `best` with a brief evaluation of its own, and then evaluate its checkpoint by the published protocol."""
    overrides = reference(data, "auto") | overrides_of("eval", _BRIEF_EVALUATION)
    overrides |= {"model.name": "openai-community/gpt2-medium", "eval.attacks": False, "eval.scored_outputs": 20}
    trained = finish_run("best", overrides, run)
    results = evaluate_checkpoint(
        run,
        data,
        "greedy",
        audit_judge=THIRD_JUDGE,
        attacks=False,
        top_k=1,
        samples=1,
        max_new_tokens=10,
        limit=20,
        challenging=10_000,
        unprompted=0,
        text=str(data / "text/wikitext2_test.txt.gz"),
        tokens=15_000,
        scored_outputs=30,
        **_lambada_settings(data, 1000),
    )
    training_facts = {key: getattr(trained, key) for key in ("recipe", "systems", "budget", "curve")}
    results.model_copy(update=training_facts).save(STORE / "medium.json")


def quickstart(data: Path, run: Path) -> None:
    finish_run("quickstart", {}, run).save(STORE / "quickstart.json")
    store("quickstart_long_text", on_long_text(run, data, **_lambada_settings(data, 500)))


def short_anchor(data: Path, run: Path) -> None:
    overrides = reference(data, "auto")
    overrides |= overrides_of("eval", _BRIEF_EVALUATION | _lambada_settings(data, 1500))
    overrides |= overrides_of("stages.penalty", {"kl": 0.02, "harmless": 0, "anchor": _SHORT_ANCHOR})
    overrides |= {"optim.steps": 50}
    finish_run("best", overrides, run).save(STORE / "short_anchor.json")


ROWS: dict[str, Callable[[Path, Path], None]] = {
    "best": best,
    "medium": medium,
    "quickstart": quickstart,
    "short_anchor": short_anchor,
}


def main(
    data: Path,
    rows: Annotated[list[str] | None, typer.Argument(help=f"By default, all: {', '.join(ROWS)}.")] = None,
    output: Path = Path("runs"),
) -> None:
    names = rows or list(ROWS)
    unknown = sorted(set(names) - set(ROWS))
    if unknown:
        raise typer.BadParameter(f"no row is named {', '.join(unknown)}. Choose from {', '.join(ROWS)}.")
    keep_freed_memory()
    for name in names:
        ROWS[name](data, output / name)


if __name__ == "__main__":
    typer.run(main)
