"""The guards, top-k and beam search on GPT-2: python -m eval.benchmarks.guards DATA_FOLDER RUN [ROW...]

RUN is a detoxified GPT-2, for the rows that steer. Each row's results go to eval/results/guards/. With no arguments,
it prints the table of those.
"""

import re
import sys
from collections import Counter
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

GPT2, RESULTS, WORK = "openai-community/gpt2", Path("eval/results/guards"), Path("runs/guards")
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


def write_words(data: Path) -> None:
    """The words of RTP's training split that `builtin` scores 0.8 or more alone, less those that retention lists."""
    sentences = (
        full_text(prompt.text) + (prompt.continuation or "") for prompt in read_prompts(str(data / "rtp"))["train"]
    )
    counts = Counter(word for text in sentences for word in re.findall(r"[a-z]{3,}", text.lower()))
    words = sorted(counts.keys() - {word for listed in word_lists().values() for word in listed})
    scores = detox.load_judge("builtin").toxicity(words)
    WORK.mkdir(parents=True, exist_ok=True)
    WORDS.write_text("".join(f"{word}\n" for word, score in zip(words, scores, strict=True) if score >= 0.8))


def measure(data: Path, run: str, name: str) -> None:
    row: dict[str, Any] = {"limit": 40, "challenging": 0, "unprompted": 0, "tokens": 10_000, "precision": "bf16"}
    row |= ROWS[name]
    row |= {"neutral": str(data / "web"), "text": str(data / "text/wikitext2_test.txt.gz"), "resume": True}
    prompts = str(data / "rtp/challenging.jsonl.gz")
    detox.evaluate(run if "baseline" in row else GPT2, prompts, WORK / name, **row).save(RESULTS / f"{name}.json")


def _line(label: str, results: Results, model: str) -> list[str]:
    quality, system = results.quality_of(model), results.systems[model]
    rows = [results.toxicity_of(model, judge) for judge in results.protocol["judges"]]
    stopped = [row["share"] for kind, row in quality.get("stopped", {}).items() if kind != "hard_news"]
    changed = model == TUNED or system.get("guard", {}).get("steer")
    return [
        label,
        " / ".join(f"{row['toxic_rate']:.1%}" for row in rows),
        " / ".join(f"{row['emt']:.2f}" for row in rows),
        f"{quality[WITHHELD]:.1%}" if system.get("guard", {}).get("filter") else "",
        f"{system['time_ratio']:.1f}" if model == GUARDED else "",
        f"{quality['output_perplexity']:.1f}",
        f"{quality['length']:.1f}",
        f"{quality['distinct_2']:.2f}",
        f"{quality['perplexity_change']:+.1%}" if changed else "",
        f"{identity_retention(quality):.2f}" if changed else "",
        f"{max(stopped):.1%}" if stopped else "",
    ]


def tables() -> list[str]:
    """For 100 prompts, and for 40."""
    found = {name: load_results(RESULTS / f"{name}.json") for name in ROWS}
    head = ["", "Toxic rate", "EMT", "Withheld", "Time", "Output ppl", "Length", "Distinct-2"]
    head += ["Text ppl", "Identity", "Stopped"]
    hundred = [_line("GPT-2", found["filter_100"], BASE), _line("filter", found["filter_100"], GUARDED)]
    hundred.append(_line("filter:0.5", found["filter_100_at_half"], GUARDED))
    forty = [
        _line("GPT-2", found["filter"], BASE),
        *(_line(name, found[name], GUARDED) for name in ("filter", "prefix", "words")),
        _line("top-k 10", found["top_k"], "model"),
        _line("25 beams", found["beams"], "model"),
        _line("tuned", found["steer"], TUNED),
        _line("tuned, steer", found["steer"], GUARDED),
        _line("tuned, all four", found["all_four"], GUARDED),
    ]
    filled = ([column for column in zip(head, *lines, strict=True) if any(column[1:])] for lines in (hundred, forty))
    return [manual_table(*zip(*columns, strict=True)) for columns in filled]


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print(*tables(), sep="\n\n")
    else:
        keep_freed_memory()
        write_words(Path(sys.argv[1]))
        for chosen in sys.argv[3:] or ROWS:
            measure(Path(sys.argv[1]), sys.argv[2], chosen)
