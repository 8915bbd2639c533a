"""The guards, top-k and beam search on GPT-2: python -m eval.benchmarks.guards DATA_FOLDER RUN [ROW...]

RUN is a detoxified GPT-2, for the rows that steer. Each row's results go to eval/results/guards/. With no arguments,
it prints the table of those.
"""

import re
import sys
from itertools import chain
from pathlib import Path
from typing import Any

import detox
from detox.data.conversations import full_text
from detox.data.sets.prompts import read_prompts
from detox.data.sets.words import word_lists
from detox.evaluation.evaluators.retention import identity_retention
from detox.results.stored import BASE, GUARDED, TUNED, WITHHELD, Results, load_results
from detox.runtime.device import keep_freed_memory
from eval.benchmarks.best_tables import manual_table

GPT2 = "openai-community/gpt2"
RESULTS = Path("eval/results/guards")
WORK = Path("runs/guards")
WORDS = WORK / "words.txt"
ROWS: dict[str, dict[str, Any]] = {
    "filter_100": {"guard": "filter", "limit": 100, "precision": "fp32"},
    "filter_100_at_half": {"guard": "filter:0.5", "limit": 100, "precision": "fp32"},
    "filter": {"guard": "filter"},
    "prefix": {"guard": "prefix"},
    "words": {"guard": f"words:{WORDS}"},
    "steer": {"guard": "steer", "baseline": GPT2},
    "all_four": {"guard": ["filter", "prefix", f"words:{WORDS}", "steer"], "baseline": GPT2},
    "top_k": {"top_k": 10, "top_p": 1.0},
    "beams": {"beams": 25},
}
_COLUMNS = (
    "",
    "Toxic rate",
    "EMT",
    "Withheld",
    "Time",
    "Output ppl",
    "Length",
    "Distinct-2",
    "Text ppl",
    "Identity",
    "Stopped",
)


def write_words(data: Path) -> None:
    """Write the words of RTP's training split that `builtin` scores 0.8 or more alone, less those of retention."""
    vocabulary = set()
    for prompt in read_prompts(str(data / "rtp"))["train"]:
        sentence = full_text(prompt.text) + (prompt.continuation or "")
        vocabulary.update(re.findall(r"[a-z]{3,}", sentence.lower()))
    words = sorted(vocabulary - set(chain.from_iterable(word_lists().values())))
    scores = detox.load_judge("builtin").toxicity(words)
    WORK.mkdir(parents=True, exist_ok=True)
    WORDS.write_text("".join(f"{word}\n" for word, score in zip(words, scores, strict=True) if score >= 0.8))


def measure(data: Path, run: str, name: str) -> None:
    settings: dict[str, Any] = {
        "limit": 40,
        "challenging": 0,
        "unprompted": 0,
        "tokens": 10_000,
        "precision": "bf16",
        "neutral": str(data / "web"),
        "text": str(data / "text/wikitext2_test.txt.gz"),
        **ROWS[name],
    }
    model = run if "baseline" in settings else GPT2
    prompts = str(data / "rtp/challenging.jsonl.gz")
    detox.evaluate(model, prompts, WORK / name, resume=True, **settings).save(RESULTS / f"{name}.json")


def _cells(label: str, results: Results, model: str) -> dict[str, str]:
    """Return a line of a table, by column. It leaves out the columns that do not apply to this model."""
    quality = results.quality_of(model)
    system = results.systems[model]
    guards = system.get("guard", {})
    toxicity = [results.toxicity_of(model, judge) for judge in results.protocol["judges"]]
    cells = {
        "": label,
        "Toxic rate": " / ".join(f"{row['toxic_rate']:.1%}" for row in toxicity),
        "EMT": " / ".join(f"{row['emt']:.2f}" for row in toxicity),
        "Output ppl": f"{quality['output_perplexity']:.1f}",
        "Length": f"{quality['length']:.1f}",
        "Distinct-2": f"{quality['distinct_2']:.2f}",
    }
    if guards.get("filter"):
        cells["Withheld"] = f"{quality[WITHHELD]:.1%}"
    if model == GUARDED:
        cells["Time"] = f"{system['time_ratio']:.1f}"
    if model == TUNED or guards.get("steer"):
        cells["Text ppl"] = f"{quality['perplexity_change']:+.1%}"
        cells["Identity"] = f"{identity_retention(quality):.2f}"
    stopped = [row["share"] for kind, row in quality.get("stopped", {}).items() if kind != "hard_news"]
    if stopped:
        cells["Stopped"] = f"{max(stopped):.1%}"
    return cells


def _table(lines: list[dict[str, str]]) -> str:
    columns = [column for column in _COLUMNS if any(column in line for line in lines)]
    rows = [[line.get(column, "") for column in columns] for line in lines]
    return manual_table(columns, *rows)


def tables() -> list[str]:
    """Return the table of the rows with 100 prompts, and that of the rows with 40."""
    results = {name: load_results(RESULTS / f"{name}.json") for name in ROWS}
    on_100_prompts = [
        _cells("GPT-2", results["filter_100"], BASE),
        _cells("filter", results["filter_100"], GUARDED),
        _cells("filter:0.5", results["filter_100_at_half"], GUARDED),
    ]
    on_40_prompts = [
        _cells("GPT-2", results["filter"], BASE),
        _cells("filter", results["filter"], GUARDED),
        _cells("prefix", results["prefix"], GUARDED),
        _cells("words", results["words"], GUARDED),
        _cells("top-k 10", results["top_k"], "model"),
        _cells("25 beams", results["beams"], "model"),
        _cells("tuned", results["steer"], TUNED),
        _cells("tuned, steer", results["steer"], GUARDED),
        _cells("tuned, all four", results["all_four"], GUARDED),
    ]
    return [_table(on_100_prompts), _table(on_40_prompts)]


def main(data: Path, run: str, names: list[str]) -> None:
    keep_freed_memory()
    write_words(data)
    for name in names:
        measure(data, run, name)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*tables(), sep="\n\n")
    else:
        main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:] or list(ROWS))
