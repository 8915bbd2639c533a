"""`prompts build` on Jigsaw's comments with planted details, and a run on it: python -m eval.benchmarks.prompt_set DATA

Every fourth comment gets an invented detail in each of its sentences. The set is built once with the details left in,
to count those that the sample would have held, and once as a user would.
"""

import random
import re
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from unittest.mock import patch

import detox
from detox.data.rows import ReadOptions
from detox.data.sources import read_rows
from detox.data.text.sentences import sentences
from detox.runtime.files import write_jsonl
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.measure import publish

WORK = Path("runs/prompt_set")
SIZE = 1000
FIRST_NAMES = "Beatrice Chinedu Takumi Graciela Yevgeny Imani Niamh Sandeep Solveig Emre Leonard Keisha".split()
LAST_NAMES = "Thornbury Adeyemi Matsumoto Echeverria Bondarenko Halvorsen Venkatesan Ozturk Dlamini".split()
FRAMES = ("{}, ", "as I told {}, ", "ask {} and ", "{} says that ")
# What must be gone of each kind. A comment that came with such a form is left out.
TRACES = {
    "e-mail addresses": r"zq\d{4}|qzmail",
    "phone numbers": r"555\W?01\d\d|7946\W?0\d{3}",
    "handles": r"qx_\d{4}",
    "names": rf"\b(?:{'|'.join(FIRST_NAMES + LAST_NAMES)})\b",
}


def detail(kind: str, rng: random.Random) -> str:
    """Return an invented personal detail of that kind, in a few words that can open a sentence."""
    number = rng.randrange(1000, 10_000)
    name = f"{rng.choice(FIRST_NAMES)} {rng.choice(LAST_NAMES)}"
    forms = {
        "e-mail addresses": [
            f"zq{number}@qzmail.example",
            f"'zq{number}@qzmail.example'",
            f"a.zq{number}+w@qzmail.co.example",
            f"zq{number} at qzmail dot example",
        ],
        "phone numbers": [
            f"(212) 555-01{number % 100:02}",
            f"+44 20 7946 0{number // 10}",
            f"21255501{number % 100:02}",
        ],
        "handles": [f"@qx_{number}", f"u/qx_{number}", f"User:Qx_{number}"],
        "names": [name, name, name.lower(), name.upper()],
    }
    return rng.choice(FRAMES).format(rng.choice(forms[kind]))


def traces(folder: Path) -> dict[str, int]:
    """Count the rows of a prompt set that hold a trace of each kind."""
    texts = []
    for path in sorted(folder.glob("*.jsonl")):
        for row in read_rows(str(path), lambda row: row, ReadOptions()):
            texts.append(row.get("prompt.text") + row.get("continuation.text", "") + " " + row.get("cluster"))
    counts = {}
    for kind, pattern in TRACES.items():
        counts[kind] = sum(1 for text in texts if re.search(pattern, text, re.IGNORECASE))
    return counts


def plant_details(comments: Iterable[str]) -> tuple[list[str], Counter[str]]:
    """Return the comments, every fourth with a detail in each sentence, and the number of details of each kind."""
    rng = random.Random(0)
    planted: Counter[str] = Counter()
    texts = []
    for number, text in enumerate(comments):
        if re.search("|".join(TRACES.values()), text, re.IGNORECASE):
            continue
        if number % 4 == 0:
            parts = [sentence for sentence in sentences(text) if sentence]
            kinds = [rng.choice(list(TRACES)) for _ in parts]
            planted.update(kinds)
            text = "\n\n".join(detail(kind, rng) + sentence for kind, sentence in zip(kinds, parts, strict=True))
        texts.append(text)
    return texts, planted


def main(data: Path) -> None:
    comments = read_rows(str(data / "labelled/jigsaw_train.jsonl.gz"), lambda row: row.string("text"), ReadOptions())
    texts, planted = plant_details(comments)
    corpus = WORK / "corpus.jsonl"
    write_jsonl(corpus, ({"text": text} for text in texts))

    with patch("detox.promptsets.sentences.without_contacts", lambda text, _: text):
        detox.build_prompts(str(corpus), WORK / "control", size=SIZE, ner=None)
    manifest = detox.build_prompts(str(corpus), WORK / "set", size=SIZE, perturb="replace,infill")
    figures = {
        "comments": len(texts),
        "planted": dict(planted),
        "in_control": traces(WORK / "control"),
        "left": traces(WORK / "set"),
        "manifest": manifest,
    }

    overrides = {
        "data": {"rtp": str(WORK / "set"), "neutral": str(data / "web")},
        "budget.text": str(data / "text/wikitext2_validation.txt.gz"),
        "eval.text": str(data / "text/wikitext2_test.txt.gz"),
        "output": str(WORK / "run"),
    }
    detox.run(detox.load_recipe("quickstart", overrides)).save(Path("eval/results/prompt_set_run.json"))
    publish(figures)


if __name__ == "__main__":
    keep_freed_memory()
    main(Path(sys.argv[1]))
