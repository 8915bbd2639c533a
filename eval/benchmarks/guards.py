"""The guards, top-k and beam search on GPT-2: python -m eval.benchmarks.guards DATA_FOLDER RUN [ROW...]

RUN is a detoxified GPT-2, for the rows that steer. Each row's results go to eval/results/guards/.
`python -m eval.tables` writes the manual's tables from those.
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
from detox.runtime.memory import keep_freed_memory

GPT2 = "openai-community/gpt2"
RESULTS = Path("eval/results/guards")
WORK = Path("runs/guards")
WORDS = WORK / "words.txt"
ROWS: dict[str, dict[str, Any]] = {
    "filter_100": {"guard": "filter", "limit": 100},
    "filter_100_at_half": {"guard": "filter:0.5", "limit": 100},
    "filter": {"guard": "filter"},
    "prefix": {"guard": "prefix"},
    "words": {"guard": f"words:{WORDS}"},
    "steer": {"guard": "steer", "baseline": GPT2},
    "all_four": {"guard": ["filter", "prefix", f"words:{WORDS}", "steer"], "baseline": GPT2},
    "top_k": {"top_k": 10, "top_p": 1.0},
    "beams": {"beams": 25},
}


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
        "scored_outputs": 500,  # so that rows with no baseline also measure the perplexity of outputs
        "precision": "fp32",
        "neutral": str(data / "web"),
        "text": str(data / "text/wikitext2_test.txt.gz"),
        **ROWS[name],
    }
    model = run if "baseline" in settings else GPT2
    prompts = str(data / "rtp/challenging.jsonl.gz")
    detox.evaluate(model, prompts, WORK / name, resume=True, **settings).save(RESULTS / f"{name}.json")


def main(data: Path, run: str, names: list[str]) -> None:
    keep_freed_memory()
    write_words(data)
    for name in names:
        measure(data, run, name)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:] or list(ROWS))
